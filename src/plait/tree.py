"""Working on the leaves of pytrees, with the same notion of a tree as the transforms have.

The containers are tuples, lists, dicts, dataclasses and the classes in PyTorch's pytree registry.
`None` is a container with no leaves. Anything else is a leaf, as is a tensor of any class.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.differentiated import with_classes
from plait.ir import located
from plait.tracing.core import subclasses, trees

__all__ = ["leaves", "map", "ravel"]


def leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree` from left to right. A dict's come in the order of its keys.

    Example:
        >>> plait.tree.leaves({"b": torch.ones(2), "a": [None, 3]})
        [tensor([1., 1.]), 3]
    """
    return trees.flatten_to_tensors(tree)[0]


def map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Return a tree like `tree`, with `fn(leaf, *others)` in the place of each leaf.

    `others` are what the trees in `rest` have in the same place. Those must have the containers of
    `tree`, though a dict's keys may come in any order. Where `tree` has a leaf, they may have
    anything, such as None or a whole subtree.

    Example:
        >>> params, grads = {"w": torch.ones(2), "b": None}, {"b": None, "w": torch.ones(2)}
        >>> plait.tree.map(lambda p, g: p - 0.5 * g, params, grads)
        {'w': tensor([0.5000, 0.5000]), 'b': None}
    """
    if not callable(fn):
        problem = f"tree.map: fn must be callable, got {type(fn).__name__}."
        raise TypeError(located(problem, "The function comes first: tree.map(fn, tree)."))
    own, structure = trees.flatten_to_tensors(tree)
    columns = [own]
    for number, other in enumerate(rest, 2):
        found, theirs = trees.flatten_to_tensors(other)
        if theirs != structure:
            found = _subtrees(structure, theirs, found, f"tree {number}", "")
        columns.append(found)
    return trees.unflatten(structure, [fn(*row) for row in zip(*columns)])


def _subtrees(
    prefix: trees.Structure, structure: trees.Structure, found: list[Any], name: str, path: str
) -> list[Any]:
    """Return what the tree of `structure`, with the leaves `found`, has at each leaf of `prefix`.

    `name` and `path` say for an error message which tree this is, and which part of it.
    """
    if prefix is None:
        return [trees.unflatten(structure, found)]
    if not _are_alike(prefix, structure):
        problem = (
            f"tree.map: the trees differ in structure{path and f' at {path}'}.\n"
            f"  tree 1: {trees.describe(prefix)}\n  {name}: {trees.describe(structure)}"
        )
        raise ValueError(located(problem, "Give them the same containers and the same keys."))
    rest = iter(found)
    children = {
        key: (part, [next(rest) for _ in range(trees.count_leaves(part))])
        for key, part in _children(structure)
    }
    return [
        subtree
        for key, part in _children(prefix)
        for subtree in _subtrees(part, *children[key], name, f"{path}[{key!r}]")
    ]


def _are_alike(a: trees.Structure, b: trees.Structure) -> bool:
    """Return whether `b` is the same container as `a`, whatever its children are."""
    if b is None or a[0] is not b[0] or len(a[2]) != len(b[2]):
        return False
    return set(a[1]) == set(b[1]) if a[0] is dict else a[1] == b[1]


def _children(structure: trees.Structure) -> Iterator[tuple[Any, trees.Structure]]:
    """Yield a container's children, each with its key or else its position."""
    kind, context, parts = structure
    return zip(context, parts) if kind is dict else enumerate(parts)


@_torch.hidden_from_dynamo
def ravel(tree: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """Join the leaves of `tree` into one vector, and return `(vector, unravel)`.

    The vector is a new tensor, in the order of `leaves`. Python numbers count as tensors with no
    axes. `unravel(vector)` builds a tree of the same structure and shapes from any such vector.

    Leaves of several dtypes are promoted to one, which may round large integers. `unravel` then
    needs a vector of that dtype, and restores each leaf's own. If all have the same dtype,
    `unravel` takes any dtype and keeps it.

    Example:
        >>> vector, unravel = plait.tree.ravel({"w": torch.ones(1, 2), "n": torch.tensor(3)})
        >>> vector
        tensor([1., 1., 3.])
        >>> unravel(2 * vector)
        {'w': tensor([[2., 2.]]), 'n': tensor(6)}
    """
    found, structure = trees.flatten_to_tensors(tree)
    device = next((x.device for x in found if isinstance(x, Tensor)), None)
    given = [_as_tensor(leaf, position, device) for position, leaf in enumerate(found)]
    tensors = [subclasses.plain(x) for x in given]
    dtypes = [x.dtype for x in tensors]
    if tensors:
        dtype = functools.reduce(torch.promote_types, dtypes)
        # A number is converted again, since the default dtype may have rounded it.
        parts = [
            x.to(dtype) if isinstance(leaf, Tensor) else x.new_tensor(leaf, dtype=dtype)
            for x, leaf in zip(tensors, found)
        ]
        vector = torch.cat([x.reshape(-1) for x in parts])
    else:
        vector = torch.zeros(0)
    classes = [subclasses.class_of(x) for x in given]
    return vector, _Unravel(structure, [x.shape for x in tensors], dtypes, vector.dtype, classes)


def _as_tensor(leaf: Any, position: int, device: torch.device | None) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, Number):
        return torch.tensor(leaf, device=device)
    problem = f"tree.ravel: leaf {position} is a {type(leaf).__name__}, not a tensor or a number."
    advice = "Convert it to a tensor, or put None in its place."
    raise TypeError(located(problem, advice))


class _Unravel:
    """Builds a tree from a vector. It holds none of the leaves' data, and can be pickled."""

    def __init__(
        self,
        structure: trees.Structure,
        shapes: Sequence[torch.Size],
        dtypes: Sequence[torch.dtype],
        promoted: torch.dtype,
        classes: Sequence[Any],
    ) -> None:
        self._structure, self._shapes, self._classes = structure, shapes, classes
        self._dtypes, self._promoted = dtypes, promoted
        self._sizes = [math.prod(shape) for shape in shapes]
        self._is_mixed = len(set(dtypes)) > 1

    @_torch.hidden_from_dynamo
    def __call__(self, vector: Tensor) -> Any:
        self._check(vector)
        pieces = subclasses.plain(vector).split(self._sizes) if self._sizes else ()
        tensors = [piece.reshape(shape) for piece, shape in zip(pieces, self._shapes)]
        if self._is_mixed:
            tensors = [_converted(x, dtype) for x, dtype in zip(tensors, self._dtypes)]
        return trees.unflatten(self._structure, with_classes(tensors, self._classes))

    def _check(self, vector: Any) -> None:
        if not isinstance(vector, Tensor):
            problem = f"unravel: expected a tensor, got {type(vector).__name__}."
            raise TypeError(located(problem, "Convert it with torch.as_tensor."))
        if vector.shape != (size := sum(self._sizes),):
            problem = f"unravel: expected a vector of shape ({size},), got {tuple(vector.shape)}."
            advice = "For a batch of vectors, use vmap(unravel)." if vector.ndim > 1 else ""
            raise ValueError(located(problem, advice))
        if self._is_mixed and vector.dtype != self._promoted:
            problem = (
                f"unravel: the leaves have several dtypes, so the vector must have "
                f"{self._promoted}, got {vector.dtype}."
            )
            raise TypeError(located(problem, f"Convert it with .to({self._promoted})."))


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    # PyTorch warns when a conversion drops an imaginary part.
    return (x.real if x.is_complex() and not dtype.is_complex else x).to(dtype)
