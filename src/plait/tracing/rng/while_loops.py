"""Random numbers in a `while_loop`, whose length is not known in advance.

What is drawn in advance is a key for each example: a seed, the example's row, and the number of
rows. At each step, the seed and the step's number determine a table of outcomes, and each example
takes its row. So the graph stays pure, and the backward pass gets the same numbers as the forward
pass.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from plait.ir import Shape, Type, Value
from plait.ir.errors import ConcretizationError
from plait.ir.sizes import hint
from plait.ir.threads import new_lock
from plait.ops.base import Primitive
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Trace
from plait.tracing.rng.draws import Draw, default_generator, outcome_of

_generator_lock = new_lock()


def draw_in_while_loop(trace: Trace, draw: Draw) -> Tensor:
    """Return the outcome of `draw` in a loop body whose first argument is the step's number."""
    if draw.is_data_dependent:
        raise ConcretizationError
    keys = replace(
        draw, key=("keys", draw.key), sample=partial(_keys, draw), leading=(), shape=(3,)
    )
    key = trace.view_of(outcome_of(trace.parent, keys)).read()
    with untraced():
        outcome = Type.of(_table(draw, seed=0, rows=1)[0])
    if draw.shape is not None:
        outcome = outcome.with_shape((*draw.leading, *draw.shape))
    return trace.wrap(
        trace.emit(_DrawAtStep(draw, outcome), (key, trace.bindings.operands[0].value))[0]
    )


def _keys(draw: Draw, leading: Shape) -> Tensor:
    """Draw one seed, and return the key `(seed, row, rows)` of each example."""
    seed = torch.randint(2**62, (), generator=draw.generator, device=draw.device)
    rows = torch.arange(math.prod(leading), device=draw.device).view(leading)
    return torch.stack([seed.expand(leading), rows, torch.full_like(rows, rows.numel())], -1)


def _table(draw: Draw, seed: int, rows: int) -> Tensor:
    """Sample `rows` outcomes from this seed, and leave the generator as it was."""
    generator = draw.generator or default_generator(draw.device)
    with _generator_lock:
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            return draw.sample((rows, *map(hint, draw.leading)))
        finally:
            generator.set_state(state)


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
