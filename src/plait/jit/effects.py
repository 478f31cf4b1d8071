"""The guards of a trace that reads `.grad` or writes to tensors.

Here a call's *tensors* are its arguments, then the captured tensors, then the old gradients.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, strided

from plait import _torch
from plait._torch import autograd
from plait.tracing.core.aliases import DisjointnessTest, has_address, overlaps, picker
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
        slots, old = gradients.slots, gradients.operands
        self._count = len(old)
        self._with_grad = picker([places[old[i]] for i in sorted(old)])
        self._without_grad = picker([places[x.owners[0]] for x in slots if x.before is None])
        self._leaves = picker([places[x.owners[0]] for x in slots if x.is_accumulated])
        self._states = [
            tuple(x.copy() if isinstance(x, dict) else x for x in state)
            for state in map(autograd.accumulation_state, self._leaves(tensors))
        ]
        # Whether an argument is also another owner can change from call to call.
        owners = [places[i] for slot in slots for i in slot.owners]
        self._owners = owners if min(owners) < arguments else []
        self._repeats = self._repeats_in(tensors)
        self._layouts = self._layouts_in(tensors)
        self.mismatch = ""  # why the latest check failed

    def read(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Return the old gradients that the trace takes. Each is None if its owner has none."""
        return [*map(_grad, self._with_grad(tensors))]

    def completed(self, tensors: list[Tensor]) -> list[Tensor] | None:
        """Return `tensors` and the old gradients, or None if an owner is not as it was."""
        try:
            if [*map(autograd.accumulation_state, self._leaves(tensors))] != self._states:
                return self._fail("a tensor that gets a gradient has other hooks, or is no leaf")
            if self._owners and self._repeats_in(tensors) != self._repeats:
                return self._fail("an argument with a .grad was the same as another tensor, or is")
            for owner in self._without_grad(tensors):
                if owner.grad is not None:
                    return self._fail("a .grad went from None to a tensor")
            grads = [*map(_grad, self._with_grad(tensors))]
        except AttributeError:  # a quick match has not yet checked that the arguments are tensors
            return None
        for grad in grads:
            if grad is None or grad.layout is not strided:
                return self._fail("a .grad went from a dense tensor to None or a sparse one")
        self.mismatch = ""
        return tensors + grads

    def has_layouts(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the old gradients, which end `tensors`, are laid out as they were."""
        if self._layouts_in(tensors) == self._layouts:
            return True
        self._fail("a .grad changed its strides, or whether it requires grad")
        return False

    def _fail(self, reason: str) -> Any:
        self.mismatch = reason

    def _layouts_in(self, tensors: Sequence[Tensor]) -> list[Any]:
        # The shape is the owner's. Back ends differ in the strides of axes of size 1.
        with _torch.without_torch_function():
            return [
                (x.dtype, x.requires_grad, x.is_contiguous() or x.stride())
                for x in tensors[len(tensors) - self._count :]
            ]

    def _repeats_in(self, tensors: Sequence[Tensor]) -> list[int]:
        first: dict[Hashable, int] = {}
        return [first.setdefault(id(tensors[i]), i) for i in self._owners]


class AliasGuard:
    """Checks that the `written` tensors overlap those that are `read` as they did in the trace.

    The tensors at the `fixed` positions are the same objects in each call.
    """

    def __init__(
        self, tensors: Sequence[Tensor], written: Sequence[int], read: Collection[int], fixed: range
    ) -> None:
        self.written = written
        used = sorted({*written, *read})
        self._used, writes = picker(used), set(written)
        self._written = [at for at, i in enumerate(used) if i in writes]
        self._fixed = [at for at, i in enumerate(used) if i in fixed]
        self.overlaps = overlaps(self._used(tensors), self._written)
        self._quick: Callable[[Sequence[Tensor]], bool] | None = None

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        found = overlaps(self._used(tensors), self._written)
        return found is not None and found == self.overlaps

    def holds_for_plain(self, tensors: Sequence[Tensor]) -> bool:
        """Like `holds`, for tensors whose classes and devices are the same in each call."""
        used = self._used(tensors)
        if (quick := self._quick) is not None and quick(used):
            return True
        if not self.holds(tensors):
            return False
        if not self.overlaps and all(map(has_address, used)):
            self._quick = DisjointnessTest(used, self._written, self._fixed).passes
        return True
