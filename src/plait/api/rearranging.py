"""`rearrange`, in the notation of einops (Rogozhnikov, ICLR 2022)."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from plait.ir import Shape, located

_REST = "..."
# One side of a pattern: for each axis of the tensor, the names that it is the product of.
Side = list[tuple[str, ...]]


def rearrange(tensor: Tensor | Sequence[Tensor], pattern: str, **axes_lengths: int) -> Tensor:
    """Split, permute and join the axes of a tensor by name, as in einops.

    Parentheses join axes, `...` stands for any others, and `1` or `()` is an axis of length 1.
    A list of tensors is stacked first. `axes_lengths` gives the lengths that cannot be inferred.

    Example:
        >>> plait.rearrange(torch.ones(2, 12, 5), "b (h w) c -> b c h w", h=4).shape
        torch.Size([2, 5, 4, 3])
    """
    if not isinstance(tensor, Tensor):
        tensor = torch.stack(list(tensor))
    for name, length in axes_lengths.items():
        if not isinstance(length, int):
            raise TypeError(located(f"rearrange: lengths must be integers, got {name}={length!r}."))
    try:
        is_fixed = all(type(n) is int for n in (*tensor.shape, *axes_lengths.values()))
        plan = _plan if is_fixed else _plan.__wrapped__  # hashing a symbolic size would fix it
        split, order, joined = plan(pattern, tuple(tensor.shape), tuple(axes_lengths.items()))
    except ValueError as error:
        call = f"rearrange(a tensor of shape {tuple(tensor.shape)}, {pattern!r})"
        raise ValueError(located(f"{call}: {error}.")) from None
    return tensor.reshape(split).permute(order).reshape(joined)


@lru_cache(maxsize=256)
def _plan(
    pattern: str, shape: Shape, given: tuple[tuple[str, int], ...]
) -> tuple[Shape, Shape, Shape]:
    """Return the shape with one axis for each name, their permutation, and the result's shape."""
    if pattern.count("->") != 1:
        raise ValueError("the pattern must contain a single '->'")
    left, right = (_parse(side) for side in pattern.split("->"))
    names, wanted = _names(left), _names(right)
    if unmatched := set(names) ^ set(wanted):
        raise ValueError(f"{sorted(unmatched)} must be on both sides")
    if unknown := dict(given).keys() - set(names):
        raise ValueError(f"{sorted(unknown)} not found in the pattern")
    if _REST in names and (_REST,) not in left:
        raise ValueError("on the left, the ellipsis cannot be in parentheses")
    spare = len(shape) - len(left) + (_REST in names)
    if spare < 0 or (spare and _REST not in names):
        raise ValueError("the number of dimensions in the pattern does not match the tensor's")
    left, right = (_with_rest_named(side, spare) for side in (left, right))
    lengths, names = _lengths(left, shape, dict(given)), _names(left)
    return (
        tuple(lengths[name] for name in names),
        tuple(names.index(name) for name in _names(right)),
        tuple(math.prod(lengths[name] for name in group) for group in right),
    )


def _parse(text: str) -> Side:
    """Parse one side of a pattern. A group that was in parentheses ends with the marker ""."""
    side: Side = []
    for inside, alone in re.findall(r"\(([^()]*)\)|([^\s()]+|[()])", text.replace(_REST, " ... ")):
        words = [word for word in ([alone] if alone else inside.split()) if word != "1"]
        for word in words:
            if word in "()":
                raise ValueError("parentheses must be balanced, and cannot be nested")
            if word != _REST and (not word.isidentifier() or word != word.strip("_")):
                raise ValueError(f"{word!r} is not a name for an axis")
        side.append((*words, *[""] * (not alone)))
    if len(set(_names(side))) < len(_names(side)):
        raise ValueError("a name appears twice on one side")
    return side


def _names(side: Side) -> list[str]:
    return [name for group in side for name in group if name]


def _with_rest_named(side: Side, count: int) -> Side:
    rest = [f"{_REST}{i}" for i in range(count)]
    named: Side = []
    for group in side:
        names = [each for name in group if name for each in (rest if name == _REST else [name])]
        named += [(name,) for name in names] if group == (_REST,) else [tuple(names)]
    return named


def _lengths(left: Side, shape: Shape, known: dict[str, int]) -> dict[str, int]:
    for group, length in zip(left, shape):
        missing = [name for name in group if name not in known]
        if len(missing) > 1:
            raise ValueError(f"the lengths of {missing} cannot be inferred: give all but one")
        if missing:
            others = math.prod(known.get(name, 1) for name in group)
            known[missing[0]] = length // max(others, 1)
        if math.prod(known[name] for name in group) != length or any(known[n] < 0 for n in group):
            raise ValueError(f"an axis of length {length} cannot be split as ({' '.join(group)})")
    return known
