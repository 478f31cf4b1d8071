"""Flattening nested containers into their leaves, and building them again.

The containers are those of PyTorch's pytree registry, dataclasses, and `None`, which as in JAX is
a container with no children. Only the registry is used, because PyTorch's own flattening costs more
than a small compiled call.
"""

import dataclasses
import enum
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch

# None for a leaf, else `(kind, context, children)`. Structures can be hashed and compared.
Structure = Any

# A container's kind, context and children, or None for a leaf.
_Node = tuple[Any, Any, Iterable[Any]] | None

_NOTHING = (type(None), None, ())
_COMPARED_BY_VALUE = (int, str, bytes, enum.Enum, range, torch.Size, torch.dtype, torch.device)


class _AuxData:
    """A hashable box for the context of a registered class, which itself may be unhashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AuxData) and bool(self.value == other.value)

    def __hash__(self) -> int:
        return 0


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` from left to right, and its structure."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, _open)


def _flatten(tree: Any, leaves: list[Any], open_node: Callable[[Any], _Node]) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(child, leaves, open_node) for child in tree])
    if not isinstance(tree, Tensor) and (node := open_node(tree)):
        return node[0], node[1], tuple([_flatten(child, leaves, open_node) for child in node[2]])
    leaves.append(tree)
    return None


def _open(tree: Any) -> _Node:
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


def _open_in_call(tree: Any) -> _Node:
    """Like `_open`, but a `torch.Size` and an unregistered dataclass are leaves."""
    if type(tree) is torch.Size or _torch.pytree_node_type(tree) not in _torch.pytree_nodes:
        return None
    return _open(tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Build a tree of this structure from the first of `leaves`."""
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
    # Skip a dataclass's `__init__`: its checks and conversions were meant for the original values.
    instance = object.__new__(kind)
    for name, child in zip(context, children):
        object.__setattr__(instance, name, child)
    return instance


def count_leaves(structure: Structure) -> int:
    """Return how many leaves a tree of this structure has."""
    return 1 if structure is None else sum(map(count_leaves, structure[2]))


def broadcast_prefix(prefix: Any, structure: Structure) -> list[Any] | None:
    """Return the leaf of `prefix` that covers each leaf of `structure`, as for `in_dims`.

    Returns None if `prefix` is not a prefix of the structure. In `prefix`, `None` is a leaf.
    """
    if prefix is None or isinstance(prefix, int):
        return [prefix] * count_leaves(structure)
    is_plain = type(prefix) in (tuple, list)
    node = (type(prefix), None, prefix) if is_plain else _open(prefix)
    if node is None:
        return [prefix] * count_leaves(structure)
    children = structure and _in_order(node, structure)
    if children is None:
        return None
    parts = [broadcast_prefix(child, part) for child, part in zip(children, structure[2])]
    return None if None in parts else [item for items in parts for item in items or ()]


def _in_order(node: tuple[Any, Any, Iterable[Any]], structure: Structure) -> list[Any] | None:
    """Return a container's children in the order of `structure`, or None if it does not match.

    A dict's keys may come in any order.
    """
    kind, context, children = node
    if kind is dict and structure[0] is dict and set(context) == set(structure[1]):
        by_key = dict(zip(context, children))
        return [by_key[key] for key in structure[1]]
    children = list(children)
    return (
        children if (kind, context, len(children)) == (*structure[:2], len(structure[2])) else None
    )


def describe(structure: Structure, leaves: Iterator[str] | None = None) -> str:
    """Return the structure as Python source, with the given `leaves` or else `*` for each."""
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


def key_of(leaf: Any) -> Any:
    """Return a cache key for a leaf. Leaves with equal keys give the same trace.

    All tensors have the key None. Most other objects are compared by `id`, so whoever keeps the key
    must keep the leaf alive too.
    """
    if isinstance(leaf, Tensor):
        return None
    if isinstance(leaf, _COMPARED_BY_VALUE):
        return type(leaf), leaf
    if isinstance(leaf, float | complex | slice):
        return type(leaf), repr(leaf)
    if isinstance(leaf, types.MethodType):
        return id(leaf.__self__), id(leaf.__func__)
    return id(leaf)


class Skeleton:
    """A tree with its tensors taken out. `leaves` holds None in their places."""

    def __init__(self, leaves: Sequence[Any], structure: Structure) -> None:
        self.structure = structure
        self.is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
        self.leaves = [None if flag else leaf for leaf, flag in zip(leaves, self.is_tensor)]
        self.count = sum(self.is_tensor)

    def fill(self, tensors: Iterable[Tensor]) -> Any:
        """Build the tree, with the first `count` of `tensors` in the places of its own."""
        if self.count == len(self.leaves):
            return unflatten(self.structure, tensors)
        rest = iter(tensors)
        leaves = [next(rest) if flag else leaf for leaf, flag in zip(self.leaves, self.is_tensor)]
        return unflatten(self.structure, leaves)

    def fill_only(self, items: Iterable[Any]) -> Any:
        """Build the tree, with `items` in the tensors' places and None for every other leaf."""
        rest = iter(items)
        return unflatten(self.structure, [next(rest) if flag else None for flag in self.is_tensor])

    @property
    def has_objects(self) -> bool:
        """Whether any leaf is neither a tensor nor None."""
        return any(leaf is not None for leaf in self.leaves)

    def opaque_leaf(self) -> Any:
        """Return the first leaf that may have tensors inside it, or None."""
        plain = (numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device, type(None))
        return next((leaf for leaf in self.leaves if not isinstance(leaf, plain)), None)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a copy of `tree` with `function` applied to each tensor."""
    tensors, skeleton = take_tensors(tree)
    return skeleton.fill(map(function, tensors))


def take_tensors(tree: Any) -> tuple[list[Tensor], Skeleton]:
    """Split `tree` into its tensors and the rest."""
    leaves, structure = flatten(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], Skeleton(leaves, structure)


def take_call_tensors(tree: Any) -> tuple[list[Tensor], Skeleton]:
    """Like `take_tensors`, for the arguments or the result of a `Function` or an operator.

    As in PyTorch, an unregistered dataclass is a leaf, so the callee gets the caller's own object.
    `None` and a `torch.Size` are leaves too.
    """
    leaves: list[Any] = []
    structure = _flatten(tree, leaves, _open_in_call)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], Skeleton(leaves, structure)
