"""Checks of the branches and loop bodies that control flow is given, and of their results.

In every function here, `title` is the name that opens an error message.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, located, warn_once
from plait.tracing.bodies import NeedsPython, mutation_error
from plait.tracing.core import trees


def require_functions(title: str, functions: dict[str, Any]) -> None:
    for name, function in functions.items():
        if not callable(function):
            problem = f"{title}: {name} must be callable, got {type(function).__name__}."
            raise RuntimeError(located(problem, "Pass a function, such as a lambda."))


def require_tuple(title: str, name: str, operands: Any) -> None:
    if not isinstance(operands, tuple | list):
        got = "a tensor" if isinstance(operands, Tensor) else type(operands).__name__
        problem = f"{title}: {name} must be a tuple or a list, got {got}."
        raise RuntimeError(located(problem, "Write (x,) for a single one."))


def as_predicate(title: str, name: str, pred: Any) -> bool | Tensor:
    """Convert a predicate to a bool, or to a boolean tensor with no axes."""
    if isinstance(pred, Tensor) and pred.numel() == 1:
        return pred.reshape(()).bool() if pred.ndim else pred.bool()
    if isinstance(pred, bool | int | float | numpy.bool_):
        return bool(pred)
    got = Type.of(pred) if isinstance(pred, Tensor) else type(pred).__name__
    problem = f"{title}: {name} must be a bool or a tensor with one element, got {got}."
    advice = "Reduce it with .any() or .all(). To decide for each element, use vmap or torch.where."
    raise RuntimeError(located(problem, advice))


def call_without_writes(title: str, function: Callable[..., Any], *operands: Any) -> Any:
    """Call a body as plain Python. Raise if it writes to an operand, as tracing it would."""
    tensors, _ = trees.take_tensors(operands)
    before = list(map(_torch.version_of, tensors))
    result = function(*operands)
    if list(map(_torch.version_of, tensors)) != before:
        raise mutation_error(title)
    return result


def fall_back(title: str, why: NeedsPython, in_python: Callable[[], Any]) -> Any:
    """Return `in_python()`, and warn that a body could not be traced."""
    result = in_python()
    warn_of_python(title, why)
    return result


def warn_of_python(title: str, why: NeedsPython) -> None:
    """Warn that a body could not be traced."""
    problem = f"{title}: a function that it was given {why.reason}, so it runs as plain Python."
    advice = "The answer is right, but slow. Keep to tensor operations, and return what changes."
    warn_once(problem, advice, why.source)


def take_tensors_like(
    tree: Any, like: trees.Structure, flatten: Callable[[Any], Any] = trees.flatten
) -> tuple[list[Tensor], trees.Skeleton]:
    """Like `trees.take_tensors`, with the keys of each dict in the same order as in `like`."""
    leaves, structure = flatten(tree)
    if structure != like:
        leaves, structure = _reordered(leaves, structure, like)
    return [x for x in leaves if isinstance(x, Tensor)], trees.Skeleton(leaves, structure)


def _reordered(
    leaves: list[Any], structure: trees.Structure, like: trees.Structure
) -> tuple[list[Any], trees.Structure]:
    if structure is None or like is None or len(structure[2]) != len(like[2]):
        return leaves, structure
    (kind, context, parts), rest = structure, iter(leaves)
    children = [([next(rest) for _ in range(trees.count_leaves(part))], part) for part in parts]
    if kind is dict and like[0] is dict and set(context) == set(like[1]):
        children, context = [children[context.index(key)] for key in like[1]], like[1]
    children = [_reordered(*child, part) for child, part in zip(children, like[2])]
    leaves = [leaf for own, _ in children for leaf in own]
    return leaves, (kind, context, tuple(part for _, part in children))


def same_structure(a: trees.Skeleton, b: trees.Skeleton) -> bool:
    """Whether two trees have tensors in the same places, whatever the tensors' classes."""
    return trees.without_classes(a.structure) == trees.without_classes(b.structure) and (
        a.structure != b.structure or a.is_tensor == b.is_tensor
    )


def common_types(*alternatives: Sequence[Type]) -> list[Type] | None:
    """Return the types that several lists of tensors can all take, or None if they differ.

    As in PyTorch's arithmetic, a scalar on the CPU joins one on another device.
    """
    common = []
    for types in zip(*alternatives):
        chosen = next((x for x in types if x.device.type != "cpu"), types[0])
        scalar = chosen._replace(shape=(), device=torch.device("cpu"))
        if any(x != chosen and (chosen.shape or x != scalar) for x in types):
            return None
        common.append(chosen)
    return common if len(set(map(len, alternatives))) == 1 else None


def on_devices(tensors: Sequence[Tensor], types: Sequence[Type]) -> list[Tensor]:
    """Return `tensors` on the devices of these `types`."""
    return [x if x.device == type.device else x.to(type.device) for x, type in zip(tensors, types)]


def same_leaves(a: trees.Skeleton, b: trees.Skeleton) -> bool:
    """Whether the leaves that are not tensors agree, in trees of the same structure."""
    return all(type(x) is type(y) and trees.are_equal(x, y) for x, y in zip(a.leaves, b.leaves))


def format_tree(skeleton: trees.Skeleton, types: Iterable[Type]) -> str:
    """Format a pytree as Python source, with `types` in the places of its tensors."""
    rest = iter(types)
    leaves = zip(skeleton.leaves, skeleton.is_tensor)
    texts = [str(next(rest)) if is_tensor else repr(leaf) for leaf, is_tensor in leaves]
    return trees.describe(skeleton.structure, iter(texts))


def mismatch_error(problem: str, sides: dict[str, str]) -> RuntimeError:
    lines = "".join(f"\n  {name}: {text}" for name, text in sides.items())
    advice = "Make the two alike, for example with .to(dtype), .expand(shape) or torch.zeros_like."
    return RuntimeError(located(problem + lines, advice))
