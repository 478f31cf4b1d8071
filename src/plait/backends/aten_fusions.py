"""Recognising activations and their derivatives in a flat graph, to run each as one ATen kernel.

Tracing lowers them to primitives, which gives every derivative and suits a compiler. On ATen each
primitive is a pass over memory, so the first-order forms are matched and put together again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.backends.donation import TakesOut
from plait.ir import Graph, Node, Value, prune
from plait.ops import pointwise as p
from plait.ops.constants import Literal, Zero
from plait.ops.layout import Broadcast, Sum, without
from plait.ops.markers import Detach
from plait.ops.pointwise import Pointwise, add, div, exp, mul, neg, sub, where
from plait.ops.reductions import Extremum

aten = torch.ops.aten
_SOFTMAX_BACKWARD = _torch.aten_operator("_softmax_backward_data.default")

# A pattern is a variable's name, a literal float, a tuple `(op, *operands)`, or one of these three.


class _Named(NamedTuple):
    """Matches `pattern`, and binds the value to a variable."""

    name: str
    pattern: Any


class _AnyNumber(NamedTuple):
    """Matches any literal, and binds the number to the variable "setting"."""


class _Spread(NamedTuple):
    """Matches a sum or a maximum along one axis, broadcast back. The axis is the "setting"."""

    kind: type[Sum | Extremum]
    pattern: Any


class _FusedForm(NamedTuple):
    """A pattern, and the function that takes its `variables`, then its setting if it has one."""

    pattern: tuple[Any, ...]
    variables: str
    kernel: Callable[..., Tensor]
    takes_out: bool = False


def _from_result(pattern: tuple[Any, ...], name: str, *settings: Any) -> _FusedForm:
    """Return the fusion for an ATen operator that takes a cotangent `g` and a result `y`."""
    allocating, writing = getattr(aten, name).default, getattr(aten, name).grad_input

    def kernel(g: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            return allocating(g, y, *settings)
        return writing(g, y, *settings, grad_input=out)

    return _FusedForm(pattern, "gy", kernel, takes_out=True)


def _fusions() -> Iterator[_FusedForm]:
    yield _from_result((where, (p.le, "y", 0.0), 0.0, "g"), "threshold_backward", 0)
    tanh, sigmoid = _Named("y", (p.tanh, "x")), _Named("y", (p.sigmoid, "x"))
    yield _from_result((mul, "g", (sub, 1.0, (mul, tanh, "y"))), "tanh_backward")
    yield _from_result((mul, "g", (mul, sigmoid, (sub, 1.0, "y"))), "sigmoid_backward")

    weights = (exp, (sub, "x", _Spread(Extremum, (Detach, "x"))))
    total = _Spread(Sum, weights)
    softmax = (div, weights, total)
    drift = _Spread(Sum, (mul, "g", (neg, (div, _Named("y", softmax), total))))
    yield _FusedForm(softmax, "x", torch.softmax)
    yield _FusedForm((mul, (add, (div, "g", total), drift), weights), "gy", _softmax_backward)

    half, scaled = (mul, 0.5, "x"), (mul, "x", math.sqrt(0.5))
    step = (add, 1.0, (p.erf, scaled))
    bell = (mul, 2 / math.sqrt(math.pi), (exp, (neg, (mul, scaled, scaled))))
    terms = (mul, (mul, (mul, "g", half), bell), math.sqrt(0.5)), (mul, (mul, "g", step), 0.5)
    yield _FusedForm((mul, half, step), "x", aten.gelu.default)
    yield _FusedForm((add, *terms), "gx", _gelu_backward)

    # Each of the rest is `x` above a threshold, and a curve below it.
    is_above = (p.gt, "x", 0.0)
    above, below = (where, is_above, "g", 0.0), (where, is_above, 0.0, "g")
    yield _FusedForm((where, is_above, "x", (mul, "x", _AnyNumber())), "x", aten.leaky_relu.default)
    yield _FusedForm(
        (add, above, (mul, below, _AnyNumber())),
        "gx",
        lambda g, x, slope: aten.leaky_relu_backward.default(g, x, slope, False),
    )
    curve = (p.expm1, (where, is_above, 0.0, "x"))
    yield _FusedForm((where, is_above, "x", curve), "x", aten.elu.default)
    yield _FusedForm(
        (add, above, (where, is_above, 0.0, (mul, below, (add, curve, 1.0)))),
        "gx",
        lambda g, x: aten.elu_backward.default(g, 1, 1, 1, False, x),
    )
    is_above = (p.gt, "x", 20.0)
    above, below = (where, is_above, "g", 0.0), (where, is_above, 0.0, "g")
    curve = (exp, (where, is_above, 0.0, "x"))
    yield _FusedForm((where, is_above, "x", (p.log1p, curve)), "x", aten.softplus.default)
    yield _FusedForm(
        (add, above, (where, is_above, 0.0, (mul, (div, below, (add, curve, 1.0)), curve))),
        "gx",
        lambda g, x: aten.softplus_backward.default(g, x, 1, 20),
    )


def _gelu_backward(g: Tensor, x: Tensor) -> Tensor:
    return aten.gelu_backward.default(*torch.broadcast_tensors(g, x))


def _softmax_backward(g: Tensor, y: Tensor, dim: int) -> Tensor:
    return _SOFTMAX_BACKWARD(g.expand_as(y), y, dim, y.dtype)


_FUSIONS: dict[Pointwise, list[_FusedForm]] = defaultdict(list)  # by the op that gives the result
for _fusion in _fusions():
    _FUSIONS[_fusion.pattern[0]].append(_fusion)
# A fused kernel repeats these ops, so it pays only if nothing else reads their results.
_COSTLY = frozenset({exp, p.erf, p.expm1})


def _op_of(fusion: _FusedForm, *setting: Any) -> Pointwise:
    kernel = fusion.kernel
    function = (lambda *operands: kernel(*operands, *setting)) if setting else kernel
    return (TakesOut if fusion.takes_out else Pointwise)("fused", function)


def with_fused_activations(graph: Graph) -> Graph:
    """Return a flat graph with the same values and derivatives, whose new ops can only be run."""
    matcher = _Matcher({y: node for node in graph.nodes for y in node.outputs})
    found = {i: match for i, node in enumerate(graph.nodes) if (match := matcher.fused(node))}
    while found:
        nodes = [found[i][0] if i in found else node for i, node in enumerate(graph.nodes)]
        fused = prune(Graph(graph.inputs, nodes, graph.outputs))
        live = {y for node in fused.nodes for y in node.outputs}
        profitable = {i: match for i, match in found.items() if live.isdisjoint(match[1])}
        if len(profitable) == len(found):
            return fused
        found = profitable
    return graph


class _Matcher:
    def __init__(self, producers: dict[Value, Node]) -> None:
        self.producers = producers

    def fused(self, node: Node) -> tuple[Node, list[Value]] | None:
        """Return the node that replaces one, and the costly values that it computes inside."""
        if not isinstance(node.op, Pointwise) or not node.outputs[0].dtype.is_floating_point:
            return None  # for complex numbers, ATen's kernels conjugate the slope
        (y,) = node.outputs
        for fusion in _FUSIONS.get(node.op, ()):
            for bound in self.matches(fusion.pattern, y, {}):
                inputs = tuple(bound[name] for name in fusion.variables)
                if all(x.type == y.type for x in inputs):
                    op = _op_of(fusion, *[bound["setting"]] if "setting" in bound else ())
                    costly = [x for x in bound if isinstance(x, Value)]
                    return node._replace(op=op, inputs=inputs), costly
        return None

    def matches(self, pattern: Any, x: Value, bound: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        """Yield each way to extend the variables `bound` so that `x` matches `pattern`.

        The values of costly ops are added as keys.
        """
        node = self.producers.get(x)
        if isinstance(pattern, str):
            yield from _binding(bound, pattern, x)
        elif isinstance(pattern, float | _AnyNumber):
            if (text := self.literal(x)) and isinstance(pattern, _AnyNumber):
                yield from _binding(bound, "setting", float(text)) if float(text) else ()
            elif text == repr(pattern):
                yield bound
        elif isinstance(pattern, _Named):
            for each in self.matches(pattern.pattern, x, bound):
                yield from _binding(each, pattern.name, x)
        elif isinstance(pattern, _Spread):
            if node and (reduction := self.reduction(node, pattern.kind)):
                for each in _binding(bound, "setting", reduction.op.dims[0]):
                    yield from self.matches(pattern.pattern, reduction.inputs[0], each)
        elif node and pattern[0] in (node.op, type(node.op)):
            bound = bound | {x: None} if pattern[0] in _COSTLY else bound
            yield from self.all_match(pattern[1:], node.inputs, bound)
            if node.op is add or node.op is mul:
                yield from self.all_match(pattern[1:], node.inputs[::-1], bound)

    def all_match(self, patterns: Any, values: Any, bound: Any) -> Iterator[dict[Any, Any]]:
        for each in self.matches(patterns[0], values[0], bound):
            yield from self.all_match(patterns[1:], values[1:], each) if values[1:] else [each]

    def literal(self, x: Value) -> str | None:
        """Return the text of the real literal that fills `x`, if one does."""
        while (node := self.producers.get(x)) and isinstance(node.op, Broadcast):
            (x,) = node.inputs
        op = node and x.dtype.is_floating_point and node.op
        return "0.0" if isinstance(op, Zero) else op.text if isinstance(op, Literal) else None

    def reduction(self, node: Node, kind: type[Sum | Extremum]) -> Node | None:
        """Return the sum or the maximum along one axis that `node` broadcasts back, if it does."""
        inner = self.producers.get(node.inputs[0]) if isinstance(node.op, Broadcast) else None
        if not inner or not isinstance(inner.op, kind) or not getattr(inner.op, "largest", True):
            return None
        (x,), dims = inner.inputs, inner.op.dims
        is_undone = node.op == Broadcast(x.shape, without(range(x.ndim), dims))
        return inner if is_undone and len(dims) == 1 else None


def _binding(bound: dict[Any, Any], name: str, value: Any) -> list[dict[Any, Any]]:
    """Return `bound` with a variable set, in a list that is empty if it has another value."""
    return [bound | {name: value}] if bound.get(name, value) == value else []
