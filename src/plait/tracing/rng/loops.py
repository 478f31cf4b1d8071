"""Random numbers in loop bodies.

What is drawn before the loop is a key for each example. The body makes its numbers from the key and
the step's number. So the graph stays pure, no table of all steps is stored, and the backward pass
gets the same numbers as the forward pass.

A draw with no `distribution`, such as a permutation, needs PyTorch's sampler. A scan then samples
all its steps in advance, and a while loop seeds the generator at each step.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait.ir import Shape, Type, Value
from plait.ir.errors import ConcretizationError
from plait.ir.sizes import hint
from plait.ir.threads import new_lock
from plait.ops.base import Primitive
from plait.ops.constants import Iota, positions
from plait.ops.layout import broadcast_in_dim
from plait.ops.pointwise import cast, to_device
from plait.ops.random import INCREMENT, RandomBits
from plait.tracing.core.generators import default_generator, restored
from plait.tracing.core.modes import untraced, untraced_with_other_modes
from plait.tracing.core.trace import Trace
from plait.tracing.rng.distributions import Bits
from plait.tracing.rng.draws import Draw, outcome_of

# A sample that was rounded to a narrower float could reach the end of its range.
_COUNTER_BASED = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)

_generator_lock = new_lock()


def draw_in_scan(length: Any, trace: Trace, draw: Draw) -> Tensor:
    """Return the outcome of `draw` in the body of a scan, which gets a new slice for it."""
    outcome, outer = _outcome_type(draw), trace.parent
    if not _is_counter_based(draw, outcome):
        table = outcome_of(outer, replace(draw, leading=(length, *draw.leading)))
        return trace.wrap(trace.add_operand(table, is_batched=True).read())
    if outer is None:
        with untraced_with_other_modes():
            steps = torch.arange(hint(length), device=draw.device)
    else:
        steps = outer.wrap(outer.emit(Iota(length, draw.device), ())[0])
    return _from_counters(trace, draw, outcome, trace.add_operand(steps, is_batched=True).read())


def draw_in_while_loop(trace: Trace, draw: Draw) -> Tensor:
    """Return the outcome of `draw` in a loop body whose first argument is the step's number."""
    outcome, step = _outcome_type(draw), trace.bindings.operands[0].value
    if _is_counter_based(draw, outcome):
        return _from_counters(trace, draw, outcome, step)
    keys = Draw(("keys", draw.key), partial(_keys, draw), draw.device, draw.generator, shape=(3,))
    key = trace.view_of(outcome_of(trace.parent, keys)).read()
    return trace.wrap(trace.emit(_DrawAtStep(draw, outcome), (key, step))[0])


def _outcome_type(draw: Draw) -> Type:
    """Return the type of one step's outcome. PyTorch's sampler checks the arguments."""
    if draw.is_data_dependent:
        raise ConcretizationError
    with untraced():
        outcome = Type.of(_table(draw, seed=0, rows=1)[0])
    return outcome if draw.shape is None else outcome.with_shape((*draw.leading, *draw.shape))


def _is_counter_based(draw: Draw, outcome: Type) -> bool:
    return draw.distribution is not None and outcome.dtype in _COUNTER_BASED


def _from_counters(trace: Trace, draw: Draw, outcome: Type, step: Value) -> Tensor:
    """Emit a sample from the step's own part of a key's stream, in row-major order."""

    def sample_keys(leading: Shape) -> Tensor:
        # The overload that takes a generator does not work with PyTorch's symbolic sizes.
        own = {} if draw.generator is None else {"generator": draw.generator}
        return torch.ops.aten.randint(-(2**63), 2**63 - 1, leading, device=draw.device, **own)

    keys = Draw(("key", draw.key), sample_keys, draw.device, draw.generator, shape=())
    keys = replace(keys, distribution=lambda bits, _: bits.key())  # in an enclosing loop

    def more() -> tuple[Value, ...]:
        key = trace.view_of(outcome_of(trace.parent, keys)).read()
        with trace:
            start = key + to_device(step, key.type.device) * outcome.size * INCREMENT
            state = broadcast_in_dim(start, outcome.shape, ())
            for dim in range(outcome.ndim):
                stride = math.prod(outcome.shape[dim + 1 :])
                state += positions(state.type, dim) * stride * INCREMENT
            return RandomBits().emit(state)

    assert draw.distribution is not None
    with trace:
        return trace.wrap(cast(draw.distribution(Bits(more), outcome.dtype), outcome.dtype))


def _keys(draw: Draw, leading: Shape) -> Tensor:
    """Draw one seed, and return the key `(seed, row, rows)` of each example."""
    seed = torch.randint(2**62, (), generator=draw.generator, device=draw.device)
    rows = torch.arange(math.prod(leading), device=draw.device).view(leading)
    return torch.stack([seed.expand(leading), rows, torch.full_like(rows, rows.numel())], -1)


def _table(draw: Draw, seed: int, rows: int) -> Tensor:
    """Sample `rows` outcomes from this seed, and leave the generator as it was."""
    with _generator_lock, restored([draw.generator or default_generator(draw.device)], seed):
        return draw.sample((rows, *map(hint, draw.leading)))


@dataclass(frozen=True)
class _DrawAtStep(Primitive):
    """Returns the outcome of `draw` for a key and a step. Both may have the same leading axes."""

    draw: Draw = field(repr=False)
    outcome: Type = field(repr=False)

    def infer(self, key: Type, step: Type) -> Type:
        return self.outcome.with_shape((*step.shape, *self.outcome.shape))

    def run(self, key: Tensor, step: Tensor) -> Tensor:
        seeds, rows, counts = key.reshape(-1, 3).unbind(1)
        # An odd factor makes the steps differ in the low bits, which seed the CPU's generator.
        seeds = seeds + step.to(key.device).flatten() * 0x9E3779B1
        shape, dtype, device = self.outcome
        result = torch.empty((len(rows), *shape), dtype=dtype, device=device)
        for seed in seeds.unique().tolist():
            own = seeds == seed
            result[own] = _table(self.draw, seed, int(counts[0]))[rows[own]]
        return result.view((*step.shape, *shape))

    def batch(self, key: Value, step: Value) -> Value:
        return self(key, step)
