"""Detecting the random numbers that code draws when it runs on real tensors, outside a trace."""

import contextlib
import traceback
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.rng.draws import default_generator, randomness_error


class DrawWatcher(_torch.DispatchMode):
    """Records the generators that are drawn from, or raises if a transform is `forbidden_by`.

    The draws with which a lazy module initialises its weights do not count.
    """

    supports_higher_order_operators = True

    def __init__(self, forbidden_by: str | None) -> None:
        super().__init__()
        self.forbidden_by = forbidden_by
        # Each generator, with its state before the first draw.
        self.starts: dict[Hashable, tuple[torch.Generator, Tensor]] = {}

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
            self._note_if_changed(torch.default_generator, self._state)

    def rewind(self) -> None:
        """Put each generator back to its state before the first draw."""
        for generator, state in self.starts.values():
            generator.set_state(state)

    def _mark(self) -> None:
        self._seed, self._state = torch.initial_seed(), torch.default_generator.get_state()

    def _note_if_changed(self, generator: torch.Generator, state: Tensor) -> None:
        if torch.equal(state, generator.get_state()):
            return  # such as attention with a dropout of 0
        if any(
            frame.f_code is _torch.LAZY_INITIALISATION for frame, _ in traceback.walk_stack(None)
        ):
            return self._mark()
        if self.forbidden_by:
            generator.set_state(state)
            raise randomness_error(self.forbidden_by)
        self.starts.setdefault(_torch.generator_id(generator), (generator, state))

    @_torch.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        states = [(each, each.get_state()) for each in _generators([*args, *kwargs.values()])]
        result = op(*args, **kwargs)
        for generator, state in states:
            self._note_if_changed(generator, state)
        return result


def _generators(arguments: list[Any]) -> list[torch.Generator]:
    """Return the generators that a random operator with these arguments may draw from."""
    if given := [x for x in arguments if isinstance(x, torch.Generator)]:
        return given
    devices = {x.device if isinstance(x, Tensor) else x for x in arguments if _has_device(x)}
    return [default_generator(x) for x in devices or [torch.device("cpu")] if x.type != "meta"]


def _has_device(argument: Any) -> bool:
    return isinstance(argument, Tensor | torch.device)
