"""All-reduce and all-gather over the ranks of a process group.

A rank that has failed or taken another branch would leave the others waiting, or send them the
wrong tensor. So before each collective the ranks exchange a description of it, and all raise if the
descriptions differ.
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
# A note on an exception, which also marks it as one that the other ranks need not be told of.
_ALL_RANKS_RAISE = "plait: the other ranks stop with an error too."


class _Thread(Local):
    is_concretizing = False


_thread = _Thread()


@contextlib.contextmanager
def concretizing() -> Iterator[None]:
    """Mark the collectives that run during tracing, to concretize a value.

    They run again with the finished graph, and a rank must not pair one kind of run with the other.
    """
    was_concretizing, _thread.is_concretizing = _thread.is_concretizing, True
    try:
        yield
    finally:
        _thread.is_concretizing = was_concretizing


@dataclass(frozen=True)
class Ranks:
    """A process group (None for the default one), this process's rank in it, and its size."""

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

    def agree(self, description: str) -> None:
        """Raise on every rank, unless all pass the same description of their next collective."""
        suffix = ", for a value that Python reads" if _thread.is_concretizing else ""
        texts = self._exchange(description + suffix)
        if len(set(texts)) == 1:
            return
        failures = [f"Rank {i} {text}" for i, text in enumerate(texts) if text.startswith(_FAILED)]
        listed = "; ".join(f"rank {i} {texts[i]}" for i in map(texts.index, dict.fromkeys(texts)))
        advice = "All ranks must make the same calls, on equal shapes, and read the same values."
        message = located(*failures[:1] or (f"The ranks are out of step: {listed}.", advice))
        error = RuntimeError(message)
        error.add_note(_ALL_RANKS_RAISE)
        raise error

    def announce(self, error: Exception) -> None:
        """Report this rank's `error` to the other ranks, which raise at their next collective."""
        if _ALL_RANKS_RAISE not in getattr(error, "__notes__", ()):
            error.add_note(_ALL_RANKS_RAISE)
            with contextlib.suppress(RuntimeError):  # they may be gone already
                self._exchange(f"{_FAILED}{type(error).__name__}: {error}")

    def _exchange(self, text: str) -> list[str]:
        """All-gather a short text. A long one is truncated, and ends in a checksum of the whole."""
        message = text.encode()
        if len(message) > _MESSAGE_BYTES:
            message = message[: _MESSAGE_BYTES - 16] + b"... (%08x)" % crc32(message)
        with _torch.pristine_dispatcher():
            own = torch.frombuffer(bytearray(message.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
            try:
                rows = self.gathered(own.to(_torch.message_device(self.group))).cpu().numpy()
            except RuntimeError as error:
                error.add_note(_ALL_RANKS_RAISE)  # the connection is lost, so do not announce it
                raise
        return [row.tobytes().decode(errors="replace").rstrip() for row in rows]

    def gathered(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, stacked along a new first axis."""
        result = x.new_empty((self.count, x.numel()))
        if x.numel():
            own = _flat_copy(x).view(torch.uint8)
            dist.all_gather(list(result.view(torch.uint8)), own, self.group)
        return result.view(self.count, *x.shape)

    def summed(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x`, in a new tensor."""
        result = _flat_copy(x)
        if x.numel():
            dist.all_reduce(result, group=self.group)
        return result.view(x.shape)


def _flat_copy(x: Tensor) -> Tensor:
    return x.new_empty(x.shape).copy_(x).view(-1)


def packed(collective: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Apply `collective` to each tensor, with one call for all those of one dtype and device."""
    results = list(tensors)
    for kind in dict.fromkeys((x.dtype, x.device) for x in tensors):
        alike = {i: x for i, x in enumerate(tensors) if (x.dtype, x.device) == kind}
        joined = collective(torch.cat([x.flatten() for x in alike.values()]))
        for i, part in zip(alike, joined.split([x.numel() for x in alike.values()], -1)):
            results[i] = part.reshape((*part.shape[:-1], *alike[i].shape))
    return results


@dataclass(frozen=True)
class Collective(LinearOp):
    """A linear function of all ranks' values.

    Its transpose gives each rank the gradient of the sum of all ranks' losses.
    """

    ranks: Ranks
    # Identifies the collective within its function. Two of equal shape must not be paired up if a
    # rank skips one, nor be merged on a rank where their operands happen to be equal.
    label: str

    is_awaited = True

    @property
    def has_effects(self) -> bool:
        return True

    @property
    def autograd_agrees(self) -> bool:
        return False

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        # This equals `jvp`, but overriding it makes `modes_agree` False. Forward mode perturbs the
        # inputs of all ranks at once, whereas reverse mode sums the outputs of all ranks.
        return self(*tangents)

    def _sum_cotangent(self, cotangent: Value) -> Value:
        return AllSum(self.ranks, f"the backward of {self.label}")(cotangent)


class AllSum(Collective):
    """The sum of every rank's value: an all-reduce."""

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        self.ranks.agree(f"sums {x.dtype}{list(x.shape)} in {self.label}")
        return self.ranks.summed(x)

    def batch(self, x: Value) -> Value:
        return self(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return self._sum_cotangent(cotangent)


class AllGather(Collective):
    """Every rank's value, stacked along a new first axis."""

    def infer(self, x: Type) -> Type:
        return x.with_shape((self.ranks.count, *x.shape))

    def run(self, x: Tensor) -> Tensor:
        self.ranks.agree(f"gathers {x.dtype}{list(x.shape)} in {self.label}")
        return self.ranks.gathered(x)

    def batch(self, x: Value) -> Value:
        return move_axis(self(x), 1, 0)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return select(self._sum_cotangent(cotangent), 0, self.ranks.own)
