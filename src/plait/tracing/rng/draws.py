"""Random numbers as inputs of a trace.

A graph stays pure, so it may be recomputed, chunked or evaluated early. A `Draw` describes a
sample, and is passed outwards from trace to trace. Each `vmap` with `randomness="different"` adds a
leading axis to it. Outside the outermost trace it is sampled at once, and a compiled function
samples it again on every call.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType

import torch
from torch import Tensor

from plait.ir import Shape, Source, located, warn_once
from plait.ir.errors import ConcretizationError
from plait.ir.sizes import fixed, hint, symbols_in
from plait.ir.source import is_library_file
from plait.ir.substitution import map_numbers
from plait.tracing.core.generators import GeneratorStates, default_generator, note_draw
from plait.tracing.core.modes import untraced, untraced_with_other_modes
from plait.tracing.core.trace import Batch, Trace
from plait.tracing.rng.distributions import Distribution

_RESEEDING = frozenset({"manual_seed", "set_rng_state", "set_state", "fork_rng", "Generator"})


@dataclass(frozen=True)
class Draw:
    """A recipe for a random tensor. Equal draws have the same distribution."""

    key: Hashable
    # Returns a sample, given the sizes of the leading axes to add to it.
    sample: Callable[[Shape], Tensor] = field(compare=False)
    device: torch.device
    generator: torch.Generator | None = field(compare=False)
    leading: Shape = ()  # one size for each enclosing `vmap` or scan that needs its own numbers
    # Whether the distribution's parameters were read from the active examples, so that the outcome
    # is valid for no others.
    is_data_dependent: bool = False
    shape: Shape | None = None  # of one sample, if that may have symbolic sizes
    is_random: bool = True  # False for a Python number of the call, which is an operand too
    # How a loop body makes the sample from random bits, if it can.
    distribution: Distribution | None = field(default=None, compare=False)


def outcome_of(trace: Trace | None, draw: Draw) -> Tensor:
    """Sample `draw`, and return the outcome as a tracer of `trace`, or if None as a real tensor."""
    if not draw.is_random:
        return draw.sample(())
    if trace is None:
        note_draw(draw.generator, draw.device)
        with untraced_with_other_modes():
            return draw.sample(tuple(map(hint, draw.leading)))
    if trace.options.is_definition:
        raise ConcretizationError
    if trace.options.control_flow is not None and trace.options.control_flow.draw is not None:
        return trace.options.control_flow.draw(trace, draw)
    batch = trace.options.batch
    if trace.options.forbids_draws or (batch is not None and batch.randomness == "error"):
        raise randomness_error("vmap" if batch else "jacfwd")
    outcome = (
        outcome_of(trace.parent, draw) if batch is None else _for_batch(trace.parent, batch, draw)
    )
    if trace.options.is_reused:
        trace.bindings.draws[len(trace.bindings.operands)] = draw
    is_outermost = trace.parent is None and batch is None
    shape = _symbolic_shape(draw, outcome) if is_outermost and trace.shapes else None
    view = trace.add_operand(outcome, is_batched=draws_per_example(trace), shape=shape)
    return trace.wrap(view.read(), view.layout)  # a write must not reach `outcome`


def _symbolic_shape(draw: Draw, outcome: Tensor) -> Shape:
    """Return the shape of a real outcome. A size that is bound only later becomes fixed."""
    own = outcome.shape[len(draw.leading) :] if draw.shape is None else draw.shape
    shape = (*draw.leading, *own)
    return map_numbers(shape, lambda n: fixed(n) if symbols_in(n.code) & n.env.from_data else n)


def draws_per_example(trace: Trace) -> bool:
    """Return whether `trace` is that of a `vmap` with `randomness="different"`."""
    return trace.options.batch is not None and trace.options.batch.randomness == "different"


class RandomnessError(RuntimeError):
    """A random operator was called under a transform with `randomness="error"`."""


def randomness_error(transform: str) -> RandomnessError:
    """Return the error for a random operator under `"vmap"` or `"jacfwd"`."""
    each = "example" if transform == "vmap" else "column"
    return RandomnessError(
        located(
            f"{transform}: called random operation while in randomness error mode.",
            f"Pass randomness='different' to {transform} for each {each} to have its own numbers, "
            "or 'same' to share them. For dropout, model.eval() turns it off.",
        )
    )


def _for_batch(outer: Trace | None, batch: Batch, draw: Draw) -> Tensor:
    """Sample once for the whole batch, however often it is split and traced again.

    With new numbers in each trace, an example would be sampled again until it agreed with the first
    of its group, which would bias the result.
    """
    if batch.randomness == "different":
        draw = replace(draw, leading=(batch.size, *draw.leading))
    batch.draw_count += 1
    earlier = batch.outcomes.setdefault((batch.draw_count, draw), [])
    with untraced():
        served = active_examples(batch) if draw.is_data_dependent else None
        found = [x for owners, x in earlier if served is None or served[0] in owners]
    outcome = found[0] if found else outcome_of(outer, draw)
    if not found:
        earlier.append((served, outcome))
    return outcome


def active_examples(batch: Batch) -> Tensor:
    """Return the positions of the active examples in the user's whole batch."""
    return torch.arange(batch.size) if batch.active is None else batch.active


@contextlib.contextmanager
def rewound_on(failure: type[Exception], draws: Iterable[Draw]) -> Iterator[None]:
    """Rewind the generators if the block raises `failure`, so a retry gets the same numbers."""
    states = GeneratorStates(
        {x.generator or default_generator(x.device) for x in draws if x.is_random}
    )
    try:
        yield
    except failure:
        states.rewind()
        raise


def may_reseed(codes: Iterable[CodeType]) -> bool:
    """Return whether any of the user's `codes` may seed a generator, and if so warn.

    A reused trace samples again, but would not seed again.
    """
    for code in codes:
        if not is_library_file(code.co_filename) and not _RESEEDING.isdisjoint(code.co_names):
            _warn_of_reseeding(Source(code.co_filename, code.co_firstlineno))
            return True
    return False


def _warn_of_reseeding(source: Source) -> None:
    problem = "compile: the function seeds a random generator, so every call is traced again."
    advice = "The answer is right, but slow. Seed it before the call instead."
    warn_once(problem, advice, source)
