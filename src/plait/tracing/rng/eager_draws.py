"""Detecting the random numbers that code draws when it runs on real tensors, outside a trace."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.core.generators import (
    AnyGenerator,
    GeneratorStates,
    default_generator,
    default_generators,
)
from plait.tracing.rng.draws import randomness_error


class DrawWatcher(_torch.DispatchMode):
    """Records the generators that are drawn from, or raises if a transform is `forbidden_by`.

    The draws with which a lazy module initialises its weights do not count.
    """

    supports_higher_order_operators = True

    def __init__(self, forbidden_by: str | None) -> None:
        super().__init__()
        self.forbidden_by = forbidden_by
        self.starts = GeneratorStates()  # as they were before their first draws

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the draws of a block."""
        self._mark()
        _torch.push_dispatch_mode(self)
        try:
            yield
        finally:
            _torch.pop_dispatch_mode()
        # No mode sees what C++ or a custom operator draws. Seeding changes the state too.
        if self._seed == torch.initial_seed():
            self._note_changes(self._states)

    def _mark(self) -> None:
        self._seed, self._states = torch.initial_seed(), GeneratorStates(default_generators())

    def _note_changes(self, states: GeneratorStates) -> None:
        if not [*(changed := states.changed())]:
            return  # such as attention with a dropout of 0
        if any(
            frame.f_code is _torch.LAZY_INITIALISATION for frame, _ in traceback.walk_stack(None)
        ):
            return self._mark()
        if self.forbidden_by:
            changed.rewind()
            raise randomness_error(self.forbidden_by)
        self.starts.update(changed)

    @_torch.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = [*args, *kwargs.values()]
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if not is_seeded and torch.Generator not in map(type, arguments):
            return op(*args, **kwargs)
        states = GeneratorStates(_generators(arguments))
        result = op(*args, **kwargs)
        self._note_changes(states)
        return result


def _generators(arguments: list[Any]) -> Sequence[AnyGenerator]:
    """Return the generators that a random operator with these arguments may draw from."""
    if given := [x for x in arguments if isinstance(x, torch.Generator)]:
        return given
    devices = {x.device if isinstance(x, Tensor) else x for x in arguments if _has_device(x)}
    return [*map(default_generator, devices or [torch.device("cpu")])]


def _has_device(argument: Any) -> bool:
    return isinstance(argument, Tensor | torch.device)
