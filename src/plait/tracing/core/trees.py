"""Flattening nested containers into their leaves, and building them again.

The containers are those of PyTorch's pytree registry, dataclasses, and `None`, which as in JAX is
a container with no children. Only the registry is used, because PyTorch's own flattening costs more
than a small compiled call.

A tensor of a subclass, or with attributes, is a container too: of its data, and of its attributes.
So its class is part of the structure, and comes back when the tree is built from other tensors.
"""

import dataclasses
import enum
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.tracing.core import subclasses
from plait.tracing.core.subclasses import TensorClass

# None for a leaf, else `(kind, context, children)`. Structures can be hashed and compared.
Structure = Any

# A container's kind, context and children, or None for a leaf.
_Node = tuple[Any, Any, Iterable[Any]] | None

_NOTHING = (type(None), None, ())
_NUMBERS = (int, float, np.number, torch.SymInt, torch.SymFloat)
_COMPARED_BY_VALUE = (int, str, bytes, enum.Enum, range, torch.Size, torch.dtype, torch.device)


class _AuxData:
    """A hashable box for the context of a registered class, which itself may be unhashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AuxData) and are_equal(self.value, other.value)

    def __hash__(self) -> int:
        return 0


def are_equal(a: Any, b: Any) -> bool:
    """Return whether two Python values are equal, also where `==` gives an array or raises.

    Tensors are equal only to themselves, since either may change.
    """
    if a is b:
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return False
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if type(a) is type(b) and type(a) in (tuple, list):
        return len(a) == len(b) and all(map(are_equal, a, b))
    if type(a) is type(b) is dict:
        return a.keys() == b.keys() and all(are_equal(x, b[key]) for key, x in a.items())
    try:
        return bool(a == b)
    except (ValueError, RuntimeError):  # it compared arrays or tensors inside the two
        return False


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree` from left to right, and its structure."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, _open, ())


def flatten_to_tensors(tree: Any) -> tuple[list[Any], Structure]:
    """Like `flatten`, but each tensor is one leaf, whatever its class and its attributes."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, _open, None)


def flatten_to_arrays(tree: Any, dim: Any = None) -> tuple[list[Any], Structure]:
    """Like `flatten_to_tensors`, but a container that `has_batch_shape` is a leaf too.

    If `dim` is an int, the container must have that axis.
    """

    def open_node(node: Any) -> _Node:
        is_leaf = has_batch_shape(node) and (type(dim) is not int or -node.ndim <= dim < node.ndim)
        return None if is_leaf else _open(node)

    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, open_node, None)


def is_array(leaf: Any) -> bool:
    """Return whether `leaf` is a tensor, or a container that is indexed like one."""
    return isinstance(leaf, Tensor) or has_batch_shape(leaf)


def has_batch_shape(tree: Any) -> bool:
    """Return whether `tree` is a container that is indexed like a tensor, as a TensorDict is."""
    kind = type(tree)
    is_array = hasattr(kind, "unsqueeze") and kind in _torch.pytree_nodes
    return is_array and isinstance(getattr(tree, "batch_size", None), torch.Size)


def _flatten(
    tree: Any, leaves: list[Any], open_node: Callable[[Any], _Node], owners: tuple[int, ...] | None
) -> Structure:
    """Append the leaves of `tree` to `leaves`, and return its structure.

    `owners` has the `id`s of the tensors that `tree` is an attribute of, and of the containers in
    between, since attributes can form a cycle. If it is None, tensors are leaves.
    """
    kind = type(tree)
    if owners and not isinstance(tree, Tensor):
        if id(tree) in owners:
            leaves.append(tree)
            return None
        owners = (*owners, id(tree))
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(child, leaves, open_node, owners) for child in tree])
    if not isinstance(tree, Tensor):
        if node := open_node(tree):
            parts = [_flatten(child, leaves, open_node, owners) for child in node[2]]
            return node[0], node[1], tuple(parts)
    elif owners is not None and (found := subclasses.take_apart(tree)) and id(tree) not in owners:
        context, values = found
        parts = [] if context.wrapper else [None]
        leaves += [tree] * len(parts)
        parts += [_flatten(x, leaves, open_node, (*owners, id(tree))) for x in values]
        return context.kind, context, tuple(parts)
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
    if isinstance(context, TensorClass):
        return context.build(children)
    if isinstance(context, _CallTensor):
        return subclasses.with_class(children[0], kind, context.attributes)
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


def without_classes(structure: Structure) -> Structure:
    """Return the structure that `flatten_to_tensors` gives where `flatten` gives this one."""
    if structure is None or isinstance(structure[1], TensorClass):
        return None
    return *structure[:2], tuple(map(without_classes, structure[2]))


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
    if isinstance(leaf, _NUMBERS) and not issubclass(type(leaf), _NUMBERS):
        return object()  # a stand-in, which must not be asked for its value
    if isinstance(leaf, _COMPARED_BY_VALUE):
        return type(leaf), leaf
    if isinstance(leaf, float | complex | slice | np.number):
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

    def is_like(self, other: "Skeleton") -> bool:
        """Return whether the two trees are equal but for their tensors."""
        is_alike = self.structure == other.structure and self.is_tensor == other.is_tensor
        return is_alike and are_equal(self.leaves, other.leaves)

    @property
    def has_objects(self) -> bool:
        """Whether any leaf is neither a tensor nor None."""
        return any(leaf is not None for leaf in self.leaves)

    def opaque_leaf(self) -> Any:
        """Return the first leaf that may have tensors inside it, or None."""
        plain = (numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device, type(None))
        return next((leaf for leaf in self.leaves if not isinstance(leaf, plain)), None)


def take_tensors(tree: Any) -> tuple[list[Tensor], Skeleton]:
    """Split `tree` into its tensors and the rest."""
    leaves, structure = flatten(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], Skeleton(leaves, structure)


def take_call_tensors(tree: Any) -> tuple[list[Tensor], Skeleton]:
    """Like `take_tensors`, for the arguments or the result of a `Function` or an operator.

    As in PyTorch, an unregistered dataclass is a leaf, so the callee gets the caller's own object.
    `None` and a `torch.Size` are leaves too. A tensor's attributes stay in the structure.
    """
    leaves: list[Any] = []
    structure = _flatten(tree, leaves, _open_in_call, None)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if any(map(subclasses.take_apart, tensors)):
        structure = _with_classes(structure, iter(leaves))
    return tensors, Skeleton(leaves, structure)


class _CallTensor:
    """The context of a tensor in a call that has a class or attributes of its own."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.attributes = attributes
        self._key = [(name, key_of(x) or id(x)) for name, x in attributes.items()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CallTensor) and self._key == other._key

    def __hash__(self) -> int:
        return 0


def _with_classes(structure: Structure, leaves: Iterator[Any]) -> Structure:
    """Return `structure` with a node around each leaf that is more than a plain tensor."""
    if structure is not None:
        return *structure[:2], tuple([_with_classes(part, leaves) for part in structure[2]])
    leaf = next(leaves)
    found = isinstance(leaf, Tensor) and subclasses.class_of(leaf)
    return (found[0], _CallTensor(found[1]), (None,)) if found else None
