"""Random numbers as inputs of a trace.

A graph stays pure, so it may be recomputed, chunked or evaluated early. Each draw is handed
outwards, level by level: a `vmap` with different randomness adds a leading axis to it, the
outermost level makes it at once, and a compiled function makes it again on every call.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType

import torch
from torch import Tensor

from plait.ir import Shape, Source, located, warn_once
from plait.ir.errors import ConcretizationError
from plait.ir.source import is_library_file
from plait.tracing.core.modes import Recording, untraced, untraced_with_other_modes
from plait.tracing.core.trace import Batch, Trace

_RESEEDING = frozenset({"manual_seed", "set_rng_state", "set_state", "fork_rng", "Generator"})


@dataclass(frozen=True)
class Draw:
    """A way to make a random tensor. Equal draws have the same distribution."""

    key: Hashable
    # Takes the lengths of the axes to put in front, one for each `vmap` that needs its own.
    sample: Callable[[Shape], Tensor] = field(compare=False)
    device: torch.device
    generator: torch.Generator | None = field(compare=False)
    leading: Shape = ()
    # Whether the distribution was read from the examples that are being traced, and suits no other.
    is_data_dependent: bool = False


def outcome_of(trace: Trace | None, draw: Draw) -> Tensor:
    """The outcome of `draw`, as a tensor of `trace`."""
    if trace is None:
        with untraced_with_other_modes():
            return draw.sample(draw.leading)
    if trace.options.is_definition:
        raise ConcretizationError
    if trace.options.control_flow is not None and trace.options.control_flow.draw is not None:
        return trace.options.control_flow.draw(trace, draw)
    batch = trace.options.batch
    if trace.options.forbids_draws or (batch is not None and batch.randomness == "error"):
        raise refusal_to_draw("vmap" if batch else "jacfwd")
    outcome = (
        outcome_of(trace.parent, draw) if batch is None else _for_batch(trace.parent, batch, draw)
    )
    if trace.options.is_reused:
        trace.bindings.draws[len(trace.bindings.operands)] = draw
    view = trace.add_operand(outcome, is_batched=draws_per_example(trace))
    return trace.wrap(view.read(), view.layout)  # a write must not reach `outcome`


def draws_per_example(trace: Trace) -> bool:
    return trace.options.batch is not None and trace.options.batch.randomness == "different"


class RandomnessError(RuntimeError):
    """A random operator was called under a transform with `randomness="error"`."""


def refusal_to_draw(transform: str) -> RandomnessError:
    each = "example" if transform == "vmap" else "column"
    return RandomnessError(
        located(
            f"{transform}: called random operation while in randomness error mode.",
            f"Pass randomness='different' to {transform} for each {each} to have its own numbers, "
            "or 'same' to share them. For dropout, model.eval() turns it off.",
        )
    )


def _for_batch(outer: Trace | None, batch: Batch, draw: Draw) -> Tensor:
    """Draw once for the whole batch, however often it is split and traced again.

    With fresh numbers, an example would be redrawn until it agreed with the first of its group.
    """
    is_different = batch.randomness == "different"
    if is_different:
        draw = replace(draw, leading=(batch.full_size, *draw.leading))
    batch.draw_count += 1
    earlier = batch.outcomes.setdefault((batch.draw_count, draw), [])
    with untraced():
        served = active_examples(batch) if draw.is_data_dependent else None
        found = [x for owners, x in earlier if served is None or served[0] in owners]
    outcome = found[0] if found else outcome_of(outer, draw)
    if not found:
        earlier.append((served, outcome))
    if not is_different or batch.indices is None:
        return outcome
    with Recording(outer) if outer else untraced():
        return outcome[batch.indices]


def active_examples(batch: Batch) -> Tensor:
    """Where the examples that are still traced stand in the whole batch."""
    examples = torch.arange(batch.size) if batch.indices is None else batch.indices
    return examples if batch.active is None else examples[batch.active]


@contextlib.contextmanager
def undone_on(failure: type[Exception], draws: Iterable[Draw]) -> Iterator[None]:
    """If the block fails, rewind the generators, so that another attempt meets the same numbers."""
    generators = {draw.generator or default_generator(draw.device) for draw in draws}
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    except failure:
        for generator, state in states:
            generator.set_state(state)
        raise


def may_reseed(codes: Iterable[CodeType]) -> bool:
    """Whether code that ran may have set a generator, which drawing again would not repeat."""
    for code in codes:
        if not is_library_file(code.co_filename) and not _RESEEDING.isdisjoint(code.co_names):
            _warn_of_reseeding(Source(code.co_filename, code.co_firstlineno))
            return True
    return False


def _warn_of_reseeding(source: Source) -> None:
    problem = "compile: the function seeds a random generator, so every call is traced again."
    advice = "The answer is right, but slow. Seed it before the call instead."
    warn_once(problem, advice, source)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]
