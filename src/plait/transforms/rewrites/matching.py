"""The registry of rewrites, and helpers that match patterns in the graph being built."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

from plait.ir import Node, Op, Shape, Value
from plait.ir.graph import emitting
from plait.ops.constants import Literal, Number, Zero
from plait.ops.layout import Broadcast, reshape_groups
from plait.ops.pointwise import Pointwise

RewriteFn = TypeVar("RewriteFn", bound=Callable[..., Any])

# A class of ops, or one named pointwise function.
Kind = type | Pointwise

_RULES: list[tuple[tuple[type, ...], frozenset[Kind], Callable[..., Any]]] = []


def rewrites(*kinds: type, after: Iterable[Kind] = ()) -> Callable[[RewriteFn], RewriteFn]:
    """Return a decorator that registers `rule(op, *inputs)` for ops of the classes `kinds`.

    The rule emits a simpler result and returns it, or returns None. With `after`, it is tried only
    if one of those ops produced an input, so that most nodes need no rule to be tried.
    """

    def register(rule: RewriteFn) -> RewriteFn:
        _RULES.append((kinds, frozenset(after), rule))
        _rules_for.cache_clear()
        return rule

    return register


@lru_cache(maxsize=4096)
def _rules_for(kind: type, *producer_kinds: Kind) -> list[Callable[..., Any]]:
    return [
        rule
        for kinds, after, rule in _RULES
        if issubclass(kind, kinds) and not (after and after.isdisjoint(producer_kinds))
    ]


def rewrite(op: Op, inputs: tuple[Value, ...], producers: dict[Value, Node]) -> Any:
    """Return the result of the first rule that applies, or None."""
    producer_kinds: dict[Any, None] = {}
    for x in inputs:
        if (node := producers.get(x)) is not None:
            kind = type(node.op)
            producer_kinds[node.op if kind is Pointwise else kind] = None
    op_class: type = type(op)
    for rule in _rules_for(op_class, *producer_kinds):
        if (result := rule(op, *inputs)) is not None:
            return result
    return None


def made_by(value: Value, kind: Kind) -> Node | None:
    """Return the node that produces `value` if its op is exactly `kind`, and otherwise None."""
    node = emitting.builder.producers.get(value)
    return node if node is not None and (type(node.op) is kind or node.op is kind) else None


def _source_op(value: Value) -> Any:
    """Return the op that produces `value`, looking through a broadcast. It is None for an input."""
    producers = emitting.builder.producers
    node = producers.get(value)
    if node is not None and type(node.op) is Broadcast:
        node = producers.get(node.inputs[0])
    return node and node.op


def unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """Return the operand and the `dims` of the broadcast that produces `value`.

    Axis `i` of the operand is axis `dims[i]` of `value`. Any other value is its own operand.
    """
    node = made_by(value, Broadcast)
    return (node.inputs[0], node.op.dims) if node else (value, tuple(range(value.ndim)))


def is_zero(value: Value) -> bool:
    """Return whether `value` is a structural zero."""
    return type(_source_op(value)) is Zero


def number_in(value: Value) -> Number | None:
    """Return the number in `value` if it is a literal or a broadcast of one, and otherwise None."""
    op = _source_op(value)
    return op.value if type(op) is Literal else None


def merged_axes(node: Node) -> dict[int, Shape]:
    """Map each axis that a reshape forms by merging several to the lengths that it merges."""
    old, new = node.inputs[0].shape, node.op.shape
    if 0 in old:
        return {}
    return {
        news[0]: tuple(old[d] for d in olds)
        for olds, news in reshape_groups(old, new)
        if len(olds) > 1 and len(news) == 1
    }
