"""Sums and gathers over the ranks of a process group, and the agreement that precedes each.

A rank that has failed or gone another way would leave the others waiting, or hand them the wrong
tensor. So before any data moves, the ranks tell each other what they are about to do.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from plait import _torch
from plait.ir import Type, Value, located
from plait.ir.threads import Local
from plait.ops.base import LinearOp
from plait.ops.layout import move_axis
from plait.ops.slicing import select

_MESSAGE_BYTES = 256
_FAILED = "raised "
_KNOWN_TO_ALL = "plait: the other ranks stop with an error too."


class _Thread(Local):
    is_reading = False


_thread = _Thread()


@contextlib.contextmanager
def concretizing() -> Iterator[None]:
    """Mark collectives that run early, for a value that Python reads. They will run again."""
    was_reading, _thread.is_reading = _thread.is_reading, True
    try:
        yield
    finally:
        _thread.is_reading = was_reading


@dataclass(frozen=True)
class Ranks:
    """A process group, where None is the default one, and this process's place in it."""

    group: Any
    own: int
    count: int

    @staticmethod
    def of(group: Any) -> "Ranks":
        if dist.get_rank(group) < 0:
            raise ValueError(located("This process is not a member of the group that was given."))
        # Caches hold ops, and must not keep the default group alive once it is destroyed.
        held = None if group is dist.group.WORLD else group
        return Ranks(held, dist.get_rank(group), dist.get_world_size(group))

    def agree(self, plan: str) -> None:
        """Raise on every rank, unless all have this same plan."""
        plans = self._tell(plan + (", for a value that Python reads" if _thread.is_reading else ""))
        if len(set(plans)) == 1:
            return
        failures = [f"Rank {i} {text}" for i, text in enumerate(plans) if text.startswith(_FAILED)]
        listed = "; ".join(f"rank {i} {plans[i]}" for i in map(plans.index, dict.fromkeys(plans)))
        advice = "All ranks must make the same calls, on equal shapes, and read the same values."
        message = located(*failures[:1] or (f"The ranks are out of step: {listed}.", advice))
        error = RuntimeError(message)
        error.add_note(_KNOWN_TO_ALL)
        raise error

    def announce(self, error: Exception) -> None:
        """Make the other ranks raise too, at their next collective."""
        if _KNOWN_TO_ALL not in getattr(error, "__notes__", ()):
            error.add_note(_KNOWN_TO_ALL)
            with contextlib.suppress(RuntimeError):  # they may be gone already
                self._tell(f"{_FAILED}{type(error).__name__}: {error}")

    def _tell(self, text: str) -> list[str]:
        message = text.encode()
        if len(message) > _MESSAGE_BYTES:
            message = message[: _MESSAGE_BYTES - 16] + b"... (%08x)" % crc32(message)
        with _torch.pristine_dispatcher():
            own = torch.frombuffer(bytearray(message.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
            try:
                rows = self.gathered(own.to(_torch.message_device(self.group))).cpu().numpy()
            except RuntimeError as error:
                error.add_note(_KNOWN_TO_ALL)  # the connection is lost, so nobody can be told
                raise
        return [row.tobytes().decode(errors="replace").rstrip() for row in rows]

    def gathered(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first axis."""
        result = x.new_empty((self.count, x.numel()))
        if x.numel():
            own = _flat_copy(x).view(torch.uint8)
            dist.all_gather(list(result.view(torch.uint8)), own, self.group)
        return result.view(self.count, *x.shape)

    def summed(self, x: Tensor) -> Tensor:
        result = _flat_copy(x)
        if x.numel():
            dist.all_reduce(result, group=self.group)
        return result.view(x.shape)


def _flat_copy(x: Tensor) -> Tensor:
    return x.new_empty(x.shape).copy_(x).view(-1)


def packed(collective: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """`collective` on each tensor, with one message for all those of one dtype and device."""
    results = list(tensors)
    for kind in dict.fromkeys((x.dtype, x.device) for x in tensors):
        alike = {i: x for i, x in enumerate(tensors) if (x.dtype, x.device) == kind}
        joined = collective(torch.cat([x.flatten() for x in alike.values()]))
        for i, part in zip(alike, joined.split([x.numel() for x in alike.values()], -1)):
            results[i] = part.reshape((*part.shape[:-1], *alike[i].shape))
    return results


@dataclass(frozen=True)
class Collective(LinearOp):
    """A linear map of all ranks' values. Its transpose serves the sum of all ranks' losses."""

    ranks: Ranks
    # Which of its function's collectives this is. Two of one shape must not be mistaken for each
    # other if a rank skips one, nor be merged on a rank where their operands happen to be equal.
    label: str

    is_awaited = True

    @property
    def has_effects(self) -> bool:
        return True

    @property
    def autograd_agrees(self) -> bool:
        return False

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        # Having its own rule keeps forward mode from standing in for reverse mode: one moves
        # every rank's input, and the other adds up every rank's output.
        return self(*tangents)

    def sum_back(self, cotangent: Value) -> Value:
        return AllSum(self.ranks, f"the backward of {self.label}")(cotangent)


class AllSum(Collective):
    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        self.ranks.agree(f"sums {x.dtype}{list(x.shape)} in {self.label}")
        return self.ranks.summed(x)

    def batch(self, x: Value) -> Value:
        return self(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return self.sum_back(cotangent)


class AllGather(Collective):
    """Every rank's value, along a new first axis."""

    def infer(self, x: Type) -> Type:
        return x.with_shape((self.ranks.count, *x.shape))

    def run(self, x: Tensor) -> Tensor:
        self.ranks.agree(f"gathers {x.dtype}{list(x.shape)} in {self.label}")
        return self.ranks.gathered(x)

    def batch(self, x: Value) -> Value:
        return move_axis(self(x), 1, 0)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return select(self.sum_back(cotangent), 0, self.ranks.own)
