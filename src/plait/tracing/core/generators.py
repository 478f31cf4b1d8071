"""Saving and rewinding PyTorch's random generators, on every device.

Nothing here initialises a device that the program has not used.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir.threads import Local


@dataclass(frozen=True)
class _ModuleGenerator:
    """A default generator that only the functions of its device's module reach, as on MPS."""

    device: torch.device

    def get_state(self) -> Tensor:
        with _torch.pristine_dispatcher():
            return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        with _torch.pristine_dispatcher():
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        torch.get_device_module(self.device).manual_seed(seed)


AnyGenerator = torch.Generator | _ModuleGenerator


def default_generator(device: torch.device) -> AnyGenerator:
    """Return the generator that random operators use on `device` when they are given none."""
    if device.type in ("cpu", "meta"):  # nothing is drawn on `meta`
        return torch.default_generator
    module = torch.get_device_module(device)
    if not hasattr(module, "default_generators"):
        return _ModuleGenerator(device)
    module.init()
    return module.default_generators[
        module.current_device() if device.index is None else device.index
    ]


def default_generators(devices: Iterable[torch.device] = ()) -> list[AnyGenerator]:
    """Return the default generators of the CPU, of any GPUs that are in use, and of `devices`."""
    found = [torch.default_generator]
    for module in torch.cuda, torch.xpu:
        if module.default_generators and module.is_initialized():  # not so in a forked child
            found += module.default_generators
    return [*dict.fromkeys([*found, *map(default_generator, devices)])]


def generator_key(generator: AnyGenerator) -> Hashable:
    """Return a key that is equal for two Python objects of one live generator."""
    return generator if type(generator) is _ModuleGenerator else _torch.generator_id(generator)


def is_captured(generator: AnyGenerator) -> bool:
    """Return whether a CUDA graph's capture has taken over the generator, whose state is then shut.

    Each replay draws new numbers, so none of them has to be repeated.
    """
    return generator.device.type == "cuda" and _torch.is_capturing()


class GeneratorStates:
    """The states that some generators had when each was first added."""

    def __init__(self, generators: Iterable[AnyGenerator] = ()) -> None:
        self._saved: dict[Hashable, tuple[AnyGenerator, Tensor]] = {}
        for generator in generators:
            self.add(generator)

    def __iter__(self) -> Iterator[AnyGenerator]:
        return iter([generator for generator, _ in self._saved.values()])

    def add(self, generator: AnyGenerator) -> None:
        """Save the state of `generator`, unless an earlier one is saved."""
        key = generator_key(generator)
        if key not in self._saved and not is_captured(generator):
            self._saved[key] = generator, generator.get_state()

    def changed(self) -> "GeneratorStates":
        """Return the saved states of the generators that have moved on. Call it outside a trace."""
        found = GeneratorStates()
        for key, (generator, state) in self._saved.items():
            if not torch.equal(state, generator.get_state()):
                found._saved[key] = generator, state
        return found

    def update(self, later: "GeneratorStates") -> None:
        """Take over the states of generators that are not saved here."""
        self._saved = later._saved | self._saved

    def rewind(self, keys: Iterable[Hashable] | None = None) -> None:
        """Put each generator, or those with these `keys`, back to its saved state."""
        for key in self._saved if keys is None else keys:
            generator, state = self._saved[key]
            generator.set_state(state)


class _Attempts(Local):
    """The states to which each of this thread's open attempts may go back."""

    open: tuple[GeneratorStates, ...] = ()


_attempts = _Attempts()


@contextlib.contextmanager
def attempt_at_drawing() -> Iterator[GeneratorStates]:
    """Yield the states to which to rewind, for a second run of the block to draw the same numbers.

    They are those of the default generators, and of any other that a trace in the block draws from.
    """
    outer, states = _attempts.open, GeneratorStates(default_generators())
    _attempts.open = (*outer, states)
    try:
        yield states
    finally:
        _attempts.open = outer


def note_draw(generator: Any, device: torch.device) -> None:
    """Tell the open attempts that `generator`, or if None that of `device`, is about to be used."""
    for states in _attempts.open:
        states.add(generator or default_generator(device))


def has_drawn_from_others() -> bool:
    """Return whether the innermost attempt has used a generator other than `default_generators`."""
    known = {*map(generator_key, default_generators())}
    return any(generator_key(x) not in known for states in _attempts.open[-1:] for x in states)


@contextlib.contextmanager
def restored(
    generators: Iterable[AnyGenerator], seed: int | None = None
) -> Iterator[GeneratorStates]:
    """Rewind `generators` after a block. With a `seed`, each starts it on a stream of its own."""
    states = GeneratorStates(generators)
    try:
        for i, generator in enumerate(states if seed is not None else ()):
            generator.manual_seed(seed + i)  # type: ignore[operator]
        yield states
    finally:
        states.rewind()
