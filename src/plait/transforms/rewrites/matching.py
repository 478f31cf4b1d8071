"""The table of rewrites, and the questions that they ask about operands."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from plait.ir import Node, Op, Shape, Value, current_builder
from plait.ops.constants import Literal, Number, Zero
from plait.ops.layout import Broadcast

Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: list[tuple[tuple[type, ...], Callable[..., Any]]] = []


def rewrites(*kinds: type) -> Callable[[Rule], Rule]:
    """Register `rule(op, *inputs)`, which emits a simpler result or returns None."""

    def register(rule: Rule) -> Rule:
        _RULES.append((kinds, rule))
        _rules_for.cache_clear()
        return rule

    return register


@cache
def _rules_for(kind: type) -> list[Callable[..., Any]]:
    return [rule for kinds, rule in _RULES if issubclass(kind, kinds)]


def rewrite(op: Op, *inputs: Value) -> Any:
    """The result of the first rule that applies, or None."""
    kind: type = type(op)
    for rule in _rules_for(kind):
        if (result := rule(op, *inputs)) is not None:
            return result
    return None


def made_by(value: Value, kind: type | Op) -> Node | None:
    """The node that computes `value`, if its op is `kind` or an instance of it."""
    node = current_builder().producers.get(value)  # type: ignore[attr-defined]
    if node is None:
        return None
    return (
        node if (isinstance(node.op, kind) if isinstance(kind, type) else node.op is kind) else None
    )


def unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """What `value` repeats, and the axis of `value` that each of its axes became."""
    node = made_by(value, Broadcast)
    return (node.inputs[0], node.op.dims) if node else (value, tuple(range(value.ndim)))


def is_zero(value: Value) -> bool:
    """Whether `value` is zero by structure."""
    return made_by(unbroadcast(value)[0], Zero) is not None


def number_in(value: Value) -> Number | None:
    """The number that fills `value`, if it is a literal."""
    node = made_by(unbroadcast(value)[0], Literal)
    return node.op.value if node else None


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair off the shortest runs of old and new axes that hold the same elements.

    Axes of length 1 are left out. The shapes must not be empty of elements.
    """
    olds = [d for d in reversed(range(len(old))) if old[d] != 1]
    news = [d for d in reversed(range(len(new))) if new[d] != 1]
    groups = []
    while olds:
        left, right = [olds.pop()], [news.pop()]
        left_size, right_size = old[left[0]], new[right[0]]
        while left_size != right_size:
            if left_size < right_size:
                left.append(olds.pop())
                left_size *= old[left[-1]]
            else:
                right.append(news.pop())
                right_size *= new[right[-1]]
        groups.append((left, right))
    return groups


def merged_axes(node: Node) -> dict[int, Shape]:
    """The axes that a reshape makes by merging several, each with the lengths that it merges."""
    old, new = node.inputs[0].shape, node.op.shape
    if 0 in old:
        return {}
    return {
        news[0]: tuple(old[d] for d in olds)
        for olds, news in reshape_groups(old, new)
        if len(olds) > 1 and len(news) == 1
    }
