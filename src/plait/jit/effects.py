"""The guards of a trace that reads `.grad` or writes to tensors.

Here a call's *tensors* are its arguments, then the captured tensors, then the old gradients.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, strided

from plait import _torch
from plait._torch import autograd
from plait.tracing.core.aliases import DisjointnessTest, has_address, overlaps
from plait.tracing.core.gradients import Gradients

_grad = operator.attrgetter("grad")


class GradGuard:
    """Finds a call's old gradients by their owners, and checks the owners.

    `places` gives each operand's position among the `tensors`, of which `arguments` come first.
    """

    def __init__(
        self,
        gradients: Gradients,
        places: Mapping[int, int],
        tensors: Sequence[Tensor],
        arguments: int,
    ) -> None:
        slots = gradients.slots
        present = sorted((x for x in slots if x.before is not None), key=lambda x: x.before or 0)
        self.present = [places[x.owners[0]] for x in present]
        self.absent = [places[x.owners[0]] for x in slots if x.before is None]
        self.leaves = [places[x.owners[0]] for x in slots if x.is_accumulated]
        self.states = [
            tuple(x.copy() if isinstance(x, dict) else x for x in state)
            for state in self._states(tensors)
        ]
        # Whether an argument is also another owner can change from call to call.
        owners = [places[i] for slot in slots for i in slot.owners]
        self.owners = owners if min(owners) < arguments else []
        self.repeats = self._repeats(tensors)
        self.layouts = self._layouts(tensors)
        self.mismatch = ""  # why the latest check failed

    def read(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Return the old gradients that the trace takes. Each is None if its owner has none."""
        return [*map(_grad, map(tensors.__getitem__, self.present))]

    def completed(self, tensors: list[Tensor]) -> list[Tensor] | None:
        """Return `tensors` and the old gradients, or None if an owner is not as it was."""
        try:
            if self._states(tensors) != self.states:
                return self._fail("a tensor that gets a gradient has other hooks, or is no leaf")
            if self.owners and self._repeats(tensors) != self.repeats:
                return self._fail("other tensors with a .grad are the same one")
            grads = self.read(tensors)
            for i in self.absent:
                if tensors[i].grad is not None:
                    return self._fail("a .grad went from None to a tensor")
        except AttributeError:  # a quick match has not yet checked that the arguments are tensors
            return None
        for grad in grads:
            if grad is None or grad.layout is not strided:
                return self._fail("a .grad went from a dense tensor to None or a sparse one")
        self.mismatch = ""
        return tensors + grads

    def has_layouts(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the old gradients, which end `tensors`, are laid out as they were."""
        return self._layouts(tensors) == self.layouts or bool(
            self._fail("a .grad changed its strides, or whether it requires grad")
        )

    def _layouts(self, tensors: Sequence[Tensor]) -> list[Any]:
        # The shape is the owner's. Back ends differ in the strides of axes of size 1.
        with _torch.without_torch_function():
            return [
                (x.dtype, x.requires_grad, x.is_contiguous() or x.stride())
                for x in tensors[len(tensors) - len(self.present) :]
            ]

    def _fail(self, reason: str) -> Any:
        self.mismatch = reason

    def _states(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*map(autograd.accumulation_state, map(tensors.__getitem__, self.leaves))]

    def _repeats(self, tensors: Sequence[Tensor]) -> list[int]:
        first: dict[Hashable, int] = {}
        return [first.setdefault(id(tensors[i]), i) for i in self.owners]


class AliasGuard:
    """Checks that the `written` tensors overlap the others as they did when they were traced.

    The tensors at the `fixed` positions are the same objects in each call.
    """

    def __init__(self, tensors: Sequence[Tensor], written: Sequence[int], fixed: range) -> None:
        self.written, self.fixed = written, fixed
        self.overlaps = overlaps(tensors, written)
        self._quick: DisjointnessTest | None = None

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        return self.overlaps is not None and overlaps(tensors, self.written) == self.overlaps

    def holds_for_plain(self, tensors: Sequence[Tensor]) -> bool:
        """Like `holds`, for tensors whose classes and devices are the same in each call."""
        if (quick := self._quick) is not None and quick.passes(tensors):
            return True
        if not self.holds(tensors):
            return False
        with _torch.without_torch_function():
            if not self.overlaps and all(map(has_address, tensors)):
                self._quick = DisjointnessTest(tensors, self.written, self.fixed)
        return True
