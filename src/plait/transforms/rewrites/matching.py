"""The table of rewrites, and the questions that they ask about operands."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

from plait.ir import Node, Op, Shape, Value
from plait.ir.graph import emitting
from plait.ops.constants import Literal, Number, Zero
from plait.ops.layout import Broadcast, reshape_groups
from plait.ops.pointwise import Pointwise

Rule = TypeVar("Rule", bound=Callable[..., Any])

# A class of ops, or one named pointwise function.
Kind = type | Pointwise

_RULES: list[tuple[tuple[type, ...], frozenset[Kind], Callable[..., Any]]] = []


def rewrites(*kinds: type, after: Iterable[Kind] = ()) -> Callable[[Rule], Rule]:
    """Register `rule(op, *inputs)`, which emits a simpler result or returns None.

    With `after`, it is tried only if one of these made an input, so most nodes meet no rule.
    """

    def register(rule: Rule) -> Rule:
        _RULES.append((kinds, frozenset(after), rule))
        _rules_for.cache_clear()
        return rule

    return register


@lru_cache(maxsize=4096)
def _rules_for(kind: type, *makers: Kind) -> list[Callable[..., Any]]:
    return [
        rule
        for kinds, after, rule in _RULES
        if issubclass(kind, kinds) and not (after and after.isdisjoint(makers))
    ]


def rewrite(op: Op, inputs: tuple[Value, ...], producers: dict[Value, Node]) -> Any:
    """The result of the first rule that applies, or None."""
    makers: dict[Any, None] = {}
    for x in inputs:
        if (node := producers.get(x)) is not None:
            kind = type(node.op)
            makers[node.op if kind is Pointwise else kind] = None
    own: type = type(op)
    for rule in _rules_for(own, *makers):
        if (result := rule(op, *inputs)) is not None:
            return result
    return None


def made_by(value: Value, kind: Kind) -> Node | None:
    """The node that computes `value`, if its op is of that kind."""
    node = emitting.builder.producers.get(value)
    return node if node is not None and (type(node.op) is kind or node.op is kind) else None


def _filler(value: Value) -> Any:
    """The op that computes what `value` repeats."""
    producers = emitting.builder.producers
    node = producers.get(value)
    if node is not None and type(node.op) is Broadcast:
        node = producers.get(node.inputs[0])
    return node and node.op


def unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """What `value` repeats, and the axis of `value` that each of its axes became."""
    node = made_by(value, Broadcast)
    return (node.inputs[0], node.op.dims) if node else (value, tuple(range(value.ndim)))


def is_zero(value: Value) -> bool:
    """Whether `value` is zero by structure."""
    return type(_filler(value)) is Zero


def number_in(value: Value) -> Number | None:
    """The number that fills `value`, if it is a literal."""
    op = _filler(value)
    return op.value if type(op) is Literal else None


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
