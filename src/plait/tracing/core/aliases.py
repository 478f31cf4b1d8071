"""Finding which tensors share memory.

Most that do have the same storage. But a storage that borrows its memory, from NumPy or through
DLPack, can overlap any other, so those are compared by their addresses.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.core.tracer import Storage, Tracer

T = TypeVar("T")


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
    if not (positions := list(positions)):
        return False
    blocks = list(map(_block_of, tensors))
    counts = Counter(block.key for block in blocks)
    if any(counts[blocks[i].key] > 1 for i in positions):
        return True
    borrowed = [block for block in blocks if block.is_borrowed]
    return any(
        other is not blocks[i] and blocks[i].overlaps(other)
        for i in (positions if borrowed else ())
        for other in (blocks if blocks[i].is_borrowed else borrowed)
    )


class AliasIndex(Generic[T]):
    """Items that each have a tensor, indexed by its memory."""

    def __init__(self) -> None:
        self._items: dict[Hashable, list[T]] = {}
        self._blocks: list[_Block] = []
        self._borrowed: list[_Block] = []

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, tensor: Tensor, item: T) -> None:
        block = _block_of(tensor)
        if block.key not in self._items:
            self._blocks.append(block)
            self._borrowed += [block] * block.is_borrowed
        self._items.setdefault(block.key, []).append(item)

    def sharing(self, tensor: Tensor) -> list[T]:
        """Return the items whose tensors share memory with `tensor`."""
        block = _block_of(tensor)
        others = self._blocks if block.is_borrowed else self._borrowed
        keys = {block.key: None} | {x.key: None for x in others if block.overlaps(x)}
        return [item for key in keys for item in self._items.get(key, ())]
