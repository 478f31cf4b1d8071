"""All-reduce and all-gather over the ranks of a process group.

A rank that has failed or taken another branch would leave the others waiting, or send them the
wrong tensor. So before each collective the ranks exchange a description of it, and all raise if the
descriptions differ. Small tensors travel with the description, which saves a round trip.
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

_HEADER_BYTES = 256  # the description, and in the last byte whether tensors follow it
# The room for tensors in the messages of all ranks together. Every message has the same size, since
# a back end may abort if they differ.
_PAYLOAD_BYTES = 1 << 16
_ALIGNMENT = 16
_FAILED = "raised "
# A note on an exception, which also marks it as one that the other ranks need not be told of.
_ALL_RANKS_RAISE = "plait: the other ranks stop with an error too."


class _Thread(Local):
    is_concretizing = False


_thread = _Thread()


@contextlib.contextmanager
def concretizing(flag: bool = True) -> Iterator[None]:
    """Mark the collectives that run during tracing, to concretize a value.

    They run again with the finished graph, and a rank must not pair one kind of run with the other.
    """
    was_concretizing, _thread.is_concretizing = _thread.is_concretizing, flag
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

    def combine(
        self, description: str, summed: Sequence[Tensor], gathered: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the sums over the ranks of some tensors, and others stacked along a new axis.

        This raises on every rank unless all pass the same `description`, which must determine the
        types of the tensors.
        """
        suffix = ", for a value that Python reads" if _thread.is_concretizing else ""
        texts, stacks = self._exchange(description + suffix, [*summed, *gathered])
        self._require_same(texts)
        if stacks is None:
            sums = packed(self.summed, summed)
            return [x.clone() for x in sums] if summed[1:] else sums, packed(
                self.gathered, gathered
            )
        count = len(summed)
        return [x.sum(0, dtype=x.dtype) for x in stacks[:count]], stacks[count:]

    @staticmethod
    def _require_same(texts: list[str]) -> None:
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

    def _exchange(
        self, text: str, tensors: Sequence[Tensor] = ()
    ) -> tuple[list[str], list[Tensor] | None]:
        """All-gather a short text, and `tensors` too if they fit into every rank's message.

        A long text is truncated, and ends in a checksum of the whole.
        """
        header = text.encode()
        if len(header) >= _HEADER_BYTES:
            header = header[: _HEADER_BYTES - 17] + b"... (%08x)" % crc32(header)
        size = _HEADER_BYTES + _PAYLOAD_BYTES // self.count // _ALIGNMENT * _ALIGNMENT
        device, places = _torch.message_device(self.group, tensors), _places(tensors, size)
        message = bytearray(header.ljust(_HEADER_BYTES - 1) + bytes([places is not None]))
        message += bytes(size - _HEADER_BYTES)
        with _torch.pristine_dispatcher():
            own = torch.frombuffer(message, dtype=torch.uint8)
            for x, place in zip(tensors, places or ()):
                own[place].view(x.dtype).view(x.shape).copy_(x.detach())
            rows = torch.empty((self.count, size), dtype=torch.uint8, device=device)
            try:
                dist.all_gather([*rows.unbind()], own.to(device), self.group)
            except RuntimeError as error:
                error.add_note(_ALL_RANKS_RAISE)  # the connection is lost, so do not announce it
                raise
            rows = rows.cpu()
            headers = [row.tobytes() for row in rows.numpy()[:, :_HEADER_BYTES]]
        texts = [row[:-1].decode(errors="replace").rstrip() for row in headers]
        if places is None or not all(row[-1] for row in headers):
            return texts, None
        parts = [rows[:, place].view(x.dtype) for x, place in zip(tensors, places)]
        return texts, [y.view(self.count, *x.shape).clone() for x, y in zip(tensors, parts)]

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


def _places(tensors: Sequence[Tensor], size: int) -> list[slice] | None:
    """Return where `tensors` lie in a message of this size, or None if it cannot carry them."""
    if _torch.dispatch_mode_count():  # `make_fx` must see the tensors' own collective
        return None
    places, start = [], _HEADER_BYTES
    for x in tensors:
        if not x.is_cpu or start + x.nbytes > size:
            return None
        places.append(slice(start, start + x.nbytes))
        start += -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT
    return places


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
        return self.ranks.combine(f"sums {x.dtype}{list(x.shape)} in {self.label}", [x], [])[0][0]

    def batch(self, x: Value) -> Value:
        return self(x)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return self._sum_cotangent(cotangent)


class AllGather(Collective):
    """Every rank's value, stacked along a new first axis."""

    def infer(self, x: Type) -> Type:
        return x.with_shape((self.ranks.count, *x.shape))

    def run(self, x: Tensor) -> Tensor:
        description = f"gathers {x.dtype}{list(x.shape)} in {self.label}"
        return self.ranks.combine(description, [], [x])[1][0]

    def batch(self, x: Value) -> Value:
        return move_axis(self(x), 1, 0)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        return select(self._sum_cotangent(cotangent), 0, self.ranks.own)
