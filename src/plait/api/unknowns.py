"""The unknowns of a solver: a tree for the user, and one real vector for the solver."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.api.bodies import format_tree, mismatch_error, same_structure, take_tensors_like
from plait.api.differentiated import with_classes
from plait.ir import Type, located
from plait.tracing.core import subclasses, trees


class NeedsPromotion(Exception):
    """The scalars that `types` has, by position, must take those of the function's result."""

    def __init__(self, types: dict[int, Type]) -> None:
        self.types = types

    def applied_to(self, tree: Any) -> Any:
        leaves, structure = trees.flatten_to_tensors(tree)
        for i, (_, dtype, device) in self.types.items():
            x = leaves[i]
            is_tensor = isinstance(x, Tensor)
            leaves[i] = x.to(device) if is_tensor else torch.full((), x, dtype=dtype, device=device)
        return trees.unflatten(structure, leaves)


class Unknowns:
    """The type of `tree`, which is the argument `name` of the solver `title`.

    A complex number counts as two real ones, so that a function need not be holomorphic. Python
    numbers become tensors.
    """

    def __init__(self, title: str, name: str, tree: Any) -> None:
        self._title, self._name = title, name
        leaves, structure = trees.flatten_to_tensors(tree)
        device = next((x.device for x in leaves if isinstance(x, Tensor)), None)
        self._numbers = [i for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)]
        leaves = [self._as_tensor(leaf, device) for leaf in leaves]
        if not leaves:
            raise RuntimeError(located(f"{title}: {name} must hold at least one tensor."))
        self._skeleton = trees.Skeleton(leaves, structure)
        self._classes = [*map(subclasses.class_of, leaves)]
        tensors = [*map(subclasses.plain, leaves)]
        self._types, self._shapes = [*map(Type.of, tensors)], [x.shape for x in tensors]
        self._sizes = [x.numel() * (1 + x.is_complex()) for x in tensors]
        dtypes = [x.dtype.to_real() for x in tensors]
        self.eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        # There is no linear algebra in half precision.
        self._dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        self.vector = self._joined(tensors)

    def _as_tensor(self, leaf: Any, device: torch.device | None) -> Tensor:
        if isinstance(leaf, int | float | complex):
            return torch.full((), leaf * 1.0, device=device)
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            return leaf
        got = leaf.dtype if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
        problem = f"{self._title}: {self._name} must hold floating-point or complex tensors"
        advice = "Convert it, or close over whatever is not solved for."
        raise RuntimeError(located(f"{problem}, got {got}.", advice))

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        reals = [torch.stack([x.real, x.imag]) if x.is_complex() else x for x in tensors]
        return torch.cat([x.reshape(-1).to(self._dtype) for x in reals])

    def on_vectors(self, function: Callable[[Any], Any], name: str) -> Callable[[Tensor], Tensor]:
        """Return the user's `function`, which has this `name`, as one from vectors to vectors."""
        return lambda x: self.ravel(function(self.unravel(x)), f"the result of {name}")

    def ravel(self, tree: Any, subject: str) -> Tensor:
        """Return the vector for `tree`, or raise if it has another type. `subject` names it."""
        tensors, skeleton = take_tensors_like(
            tree, self._skeleton.structure, trees.flatten_to_tensors
        )
        tensors = [*map(subclasses.plain, tensors)]
        types = [*map(Type.of, tensors)]
        if not same_structure(skeleton, self._skeleton):
            difference = "structure"
        elif [x.shape for x in tensors] != self._shapes:
            difference = "shape"
        elif [x[1:] for x in types] != [x[1:] for x in self._types]:
            difference = "dtype or device"
            if promoted := {i: x for i, x in enumerate(types) if self._gives_way(i, x)}:
                raise NeedsPromotion(promoted)
        else:
            return self._joined(tensors)
        sides = {
            self._name: format_tree(self._skeleton, self._types),
            subject: format_tree(skeleton, types),
        }
        problem = f"{self._title}: {subject} differs from {self._name} in {difference}."
        raise mismatch_error(problem, sides)

    def _gives_way(self, position: int, other: Type) -> bool:
        """Return whether a leaf is a Python number or a CPU scalar that must take another type."""
        own = self._types[position]
        is_number = position in self._numbers
        if is_number and torch.promote_types(other.dtype, own.dtype) != own.dtype:
            return True
        is_moved = not own.shape and own.device.type == "cpu" != other.device.type
        return is_moved and own.dtype == other.dtype

    def unravel(self, vector: Tensor) -> Any:
        """Return the tree for `vector`. Its leaves share no memory, so they may be written to."""
        pieces = vector.split(self._sizes) if len(self._sizes) > 1 else [vector]
        tensors = []
        for piece, shape, (_, dtype, _) in zip(pieces, self._shapes, self._types):
            if dtype.is_complex:
                tensors.append(torch.complex(*piece.reshape(2, *shape).to(dtype.to_real())))
            else:
                tensors.append(piece.reshape(shape).to(dtype, copy=True))
        return self._skeleton.fill(with_classes(tensors, self._classes))

    def converted(self, tree: Any) -> Any:
        """Return `tree` with tensors for its NumPy arrays and numbers, if it has as many leaves.

        They get the dtypes of the unknowns, and their shapes too if the sizes allow it.
        """
        if self._skeleton.structure is None:
            leaves, structure = [tree], None
        else:
            leaves, structure = trees.flatten_to_tensors(tree)
        if len(leaves) != len(self._types):
            return tree
        for i, (shape, (_, dtype, device)) in enumerate(zip(self._shapes, self._types)):
            if not isinstance(leaves[i], Tensor | None):
                x = torch.tensor(leaves[i], dtype=dtype, device=device)
                leaves[i] = x.reshape(shape) if x.numel() == shape.numel() else x
        return trees.unflatten(structure, leaves)
