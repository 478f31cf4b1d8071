"""Finding which tensors share memory.

Most that do have the same storage. But a storage that borrows its memory, from NumPy or through
DLPack, can overlap any other, so those are compared by their addresses.
"""

import math
import operator
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.core.tracer import Storage, Tracer

T = TypeVar("T")
# For each two tensors that overlap: their positions, and how many bytes later the second starts.
Overlaps = frozenset[tuple[int, int, int]]

_address = Tensor.data_ptr


def picker(positions: Sequence[int]) -> Callable[[Sequence[T]], Sequence[T]]:
    """Return a quick function that takes the items at these positions from a sequence."""
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return operator.itemgetter(slice(start, start + len(positions)))
    return operator.itemgetter(*positions)


class _Block(NamedTuple):
    """The memory of a storage. Without real memory, its addresses are an empty range."""

    key: Hashable  # equal for tensors that have the same storage
    start: int = 0
    stop: int = 0
    is_borrowed: bool = False

    def overlaps(self, other: "_Block") -> bool:
        is_possible = self.is_borrowed or other.is_borrowed
        return is_possible and max(self.start, other.start) < min(self.stop, other.stop)


def _memory_of(tensor: Any) -> Any:
    """Return the real tensor that a tracer's memory belongs to, or else its traced `Storage`."""
    while isinstance(tensor, Tracer) and tensor.traced_view.storage.origin is not None:
        tensor = tensor.traced_view.storage.origin
    return tensor.traced_view.storage if isinstance(tensor, Tracer) else tensor


def _block_of(tensor: Any) -> _Block:
    memory = _memory_of(tensor)
    if isinstance(memory, Storage):
        return _Block(memory)
    with _torch.without_torch_function():
        if memory.layout is not torch.strided:
            return _Block(id(memory))
        key = _torch.storage_id(memory)
        if type(memory).__torch_dispatch__ is not Tensor.__torch_dispatch__ or memory.is_meta:
            return _Block(key)
        storage = memory.untyped_storage()
        start = storage.data_ptr()
        return _Block(key, start, start + storage.nbytes(), not storage.resizable())


def memory_key(tensor: Any) -> Hashable:
    """Return a key that is equal for tensors that have the same storage, as long as they live."""
    memory = _memory_of(tensor)
    return memory if isinstance(memory, Storage) else _torch.storage_id(memory)


def shares_memory(a: Any, b: Any) -> bool:
    """Return whether the storages of two tensors, each a tracer or real, have memory in common."""
    first, second = _block_of(a), _block_of(b)
    return first.key == second.key or first.overlaps(second)


def bytes_between(a: Any, b: Any) -> int:
    """Return how far the storage of `b` starts after that of `a`, with which it shares memory."""
    return _block_of(b).start - _block_of(a).start


def has_alias(tensors: Sequence[Tensor], positions: Iterable[int]) -> bool:
    """Return whether a tensor at one of the `positions` shares memory with another."""
    return overlaps(tensors, positions) != frozenset()


def overlaps(tensors: Sequence[Tensor], positions: Iterable[int]) -> Overlaps | None:
    """Return how the tensors at `positions` overlap any others, or None if that is not known.

    It is not known for tensors that have one storage and no addresses, such as tracers.
    """
    if not (chosen := set(positions)):
        return frozenset()
    with _torch.without_torch_function():
        if not all(map(has_address, tensors)):
            index = AliasIndex[int]()
            for i, x in enumerate(tensors):
                index.add(x, i)
            return None if any(len(index.sharing(tensors[i])) > 1 for i in chosen) else frozenset()
        extents = sorted((*_extent(x), i) for i, x in enumerate(tensors))
    found: list[tuple[int, int, int]] = []
    active: list[tuple[int, int, int]] = []
    for start, stop, i in extents:
        if start < stop:
            active = [x for x in active if x[1] > start]
            found += [(j, i, start - at) for at, _, j in active if i in chosen or j in chosen]
            active.append((start, stop, i))
    return frozenset(found)


def has_address(x: Tensor) -> bool:
    """Return whether `x` is a dense tensor in real memory."""
    is_real = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not isinstance(x, Tracer)
    return is_real and (x.is_cpu or x.is_cuda) and x.layout is torch.strided and not x.is_nested


def _extent(x: Tensor) -> tuple[int, int]:
    """Return the address of the first byte of `x`, and the one after its last."""
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    return start, start + x.itemsize * (1 + sum((n - 1) * k for n, k in zip(x.shape, x.stride())))


class DisjointnessTest:
    """A quick test that the written tensors of a call overlap no other tensor.

    It is made from tensors with addresses, for which that is so. Those at the `fixed` positions
    must keep their layouts. The test fails once one of them, or one that is written, has moved.
    """

    def __init__(
        self, tensors: Sequence[Tensor], written: Sequence[int], fixed: Sequence[int]
    ) -> None:
        self.fixed, is_fixed = picker(fixed), set(fixed)
        self.addresses = [*map(_address, self.fixed(tensors))]
        extents = {i: _extent(tensors[i]) for i in written}
        self.pinned = [(i, extent) for i, extent in extents.items() if i not in is_fixed]
        self.free = [i for i in range(len(tensors)) if i not in is_fixed and i not in extents]
        self.bounds = sorted(x for a, b in extents.values() if a < b for x in (a, b))

    def passes(self, tensors: Sequence[Tensor]) -> bool:
        if [*map(_address, self.fixed(tensors))] != self.addresses:
            return False
        for i, extent in self.pinned:
            if _extent(tensors[i]) != extent:
                return False
        bounds = self.bounds
        for i in self.free:
            start, stop = _extent(tensors[i])
            # After an even number of bounds comes a gap between two written tensors.
            if (at := bisect(bounds, start)) & 1 or (at < len(bounds) and bounds[at] < stop):
                return False
        return True


class AliasIndex(Generic[T]):
    """Items that each have a tensor, indexed by its memory."""

    def __init__(self) -> None:
        self._items: dict[Hashable, list[tuple[float, float, T]]] = {}  # with their addresses
        self._blocks: list[_Block] = []
        self._borrowed: list[_Block] = []

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, tensor: Tensor, item: T) -> None:
        block = _block_of(tensor)
        if block.key not in self._items:
            self._blocks.append(block)
            self._borrowed += [block] * block.is_borrowed
        self._items.setdefault(block.key, []).append((*_bounds(tensor), item))

    def sharing(self, tensor: Tensor) -> list[T]:
        """Return the items whose tensors may overlap `tensor`."""
        block, (start, stop) = _block_of(tensor), _bounds(tensor)
        others = self._blocks if block.is_borrowed else self._borrowed
        keys = {block.key: None} | {x.key: None for x in others if block.overlaps(x)}
        return [x for key in keys for a, b, x in self._items.get(key, ()) if a < stop and start < b]


def _bounds(x: Tensor) -> tuple[float, float]:
    """Like `_extent`, but all of memory for a tensor that has no address."""
    if _torch.is_making_fx():  # the function may then resize a real tensor, which moves it
        return -math.inf, math.inf
    with _torch.without_torch_function(), _torch.no_dispatch():
        return _extent(x) if has_address(x) and x.numel() else (-math.inf, math.inf)
