"""Nested containers: PyTorch's pytrees, and dataclasses. `None` is a container with nothing in it.

PyTorch's own flattening costs more than a small compiled call, so only its registry is used.
"""

import dataclasses
import enum
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch

# None for a leaf, else `(kind, context, children)`. Structures can be hashed and compared.
Structure = Any

_NOTHING = (type(None), None, ())


class _AuxData:
    """What a registered class keeps beside its children, which need not be hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AuxData) and bool(self.value == other.value)

    def __hash__(self) -> int:
        return 0


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(child, leaves) for child in tree])
    if not isinstance(tree, Tensor) and (node := _open(tree)):
        return node[0], node[1], tuple([_flatten(child, leaves) for child in node[2]])
    leaves.append(tree)
    return None


def _open(tree: Any) -> tuple[Any, Any, Iterable[Any]] | None:
    """A container's kind, context and children."""
    if tree is None:
        return _NOTHING
    if type(tree) is dict:
        return dict, tuple(tree), tree.values()
    kind = _torch.pytree_node_type(tree)
    if kind in _torch.pytree_nodes:
        children, context = _torch.pytree_nodes[kind].flatten_fn(tree)
        return kind, _AuxData(context), children
    if dataclasses.is_dataclass(kind) and not callable(tree):
        names = tuple(field.name for field in dataclasses.fields(tree))
        return kind, names, [getattr(tree, name) for name in names]
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, context, parts = structure
    children = [_unflatten(part, leaves) for part in parts]
    if kind is list or kind is tuple:
        return kind(children)
    if kind is dict:
        return dict(zip(context, children))
    if isinstance(context, _AuxData):
        return _torch.pytree_nodes[kind].unflatten_fn(children, context.value)
    if structure == _NOTHING:
        return None
    # Past `__init__`, whose checks and conversions were meant for the original values.
    instance = object.__new__(kind)
    for name, child in zip(context, children):
        object.__setattr__(instance, name, child)
    return instance


def count_leaves(structure: Structure) -> int:
    return 1 if structure is None else sum(map(count_leaves, structure[2]))


def broadcast_prefix(prefix: Any, structure: Structure) -> list[Any] | None:
    """One item of `prefix` for each leaf, or None if it is no prefix. Here `None` is an item."""
    if prefix is None or isinstance(prefix, int):
        return [prefix] * count_leaves(structure)
    is_plain = type(prefix) in (tuple, list)
    node = (type(prefix), None, prefix) if is_plain else _open(prefix)
    if node is None:
        return [prefix] * count_leaves(structure)
    children = structure and _in_order(node, structure)
    if children is None:
        return None
    spread = [broadcast_prefix(child, part) for child, part in zip(children, structure[2])]
    return None if None in spread else [item for items in spread for item in items or ()]


def _in_order(node: tuple[Any, Any, Iterable[Any]], structure: Structure) -> list[Any] | None:
    """A container's children, if it matches `structure`. A dict's keys may be in any order."""
    kind, context, children = node
    if kind is dict and structure[0] is dict and set(context) == set(structure[1]):
        by_key = dict(zip(context, children))
        return [by_key[key] for key in structure[1]]
    children = list(children)
    return (
        children if (kind, context, len(children)) == (*structure[:2], len(structure[2])) else None
    )


def describe(structure: Structure, leaves: Iterator[str] | None = None) -> str:
    """The structure as the user would write it, with `*` for each leaf unless they are given."""
    if structure is None:
        return next(leaves) if leaves else "*"
    kind, context, parts = structure
    items = [describe(part, leaves) for part in parts]
    if kind is dict:
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(context, items)) + "}"
    if kind is list:
        return f"[{', '.join(items)}]"
    if kind is tuple:
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    return "None" if structure == _NOTHING else f"{kind.__name__}({', '.join(items)})"


class Skeleton:
    """A tree without its tensors, to be filled with others."""

    def __init__(self, leaves: Sequence[Any], structure: Structure) -> None:
        self.structure = structure
        self.is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
        self.leaves = [None if flag else leaf for leaf, flag in zip(leaves, self.is_tensor)]
        self.count = sum(self.is_tensor)

    def fill(self, tensors: Iterable[Tensor]) -> Any:
        if self.count == len(self.leaves):
            return unflatten(self.structure, tensors)
        rest = iter(tensors)
        leaves = [next(rest) if flag else leaf for leaf, flag in zip(self.leaves, self.is_tensor)]
        return unflatten(self.structure, leaves)

    def opaque_leaf(self) -> Any:
        """A leaf that may have tensors inside it, or None."""
        plain = (numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device, type(None))
        return next((leaf for leaf in self.leaves if not isinstance(leaf, plain)), None)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    tensors, skeleton = take_tensors(tree)
    return skeleton.fill(map(function, tensors))


def take_tensors(tree: Any) -> tuple[list[Tensor], Skeleton]:
    leaves, structure = flatten(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], Skeleton(leaves, structure)
