"""Lowerings of sorting and selection."""

from typing import Any

from plait.ir import Type, Value
from plait.ops.layout import reshape
from plait.ops.order import ByRank, KthValue, Median, Sort, TopK
from plait.tracing.aten.rules.registry import axis, lowers


def _selected(op: ByRank, x: Value) -> tuple[Value, ...]:
    return op.emit(reshape(x, x.shape or (1,)))


@lowers("sort.stable")
def _sort(
    out: Type, x: Value, stable: bool | None, dim: int, descending: bool
) -> tuple[Value, ...]:
    return _selected(Sort(axis(x, dim), bool(descending), bool(stable)), x)


@lowers("topk.default")
def _topk(out: Type, x: Value, k: int, dim: int, largest: Any, is_sorted: Any) -> Any:
    return _selected(TopK(axis(x, dim), k if x.ndim else 1, bool(largest), bool(is_sorted)), x)


lowers("sort.default")(lambda out, x, *settings: _sort(out, x, False, *settings))
lowers("kthvalue.default")(lambda out, x, k, dim, _: _selected(KthValue(axis(x, dim), k), x))
lowers("median.dim")(lambda out, x, dim, _: _selected(Median(axis(x, dim)), x))
lowers("nanmedian.dim")(lambda out, x, dim, _: _selected(Median(axis(x, dim), True), x))
