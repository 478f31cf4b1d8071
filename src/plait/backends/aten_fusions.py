"""Faster ATen kernels for common patterns: the derivatives of activations, and selects."""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends.donation import OUT_VARIANTS, are_unobserved
from plait.ir import Graph, Node, Value
from plait.ir.sizes import estimate
from plait.ops.constants import Literal, Zero
from plait.ops.layout import Broadcast
from plait.ops.pointwise import Pointwise, le, mul, sigmoid, sub, tanh, where

# For a smaller select, the further calls cost more than its branches.
_LEAST_SELECTED = 16384
_SAMPLE = 256  # how many of a mask's elements decide whether it is hard to predict
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def _backward_op(name: str, *settings: Any) -> Pointwise:
    """Return an op for the ATen operator that maps a cotangent and a result to a cotangent."""
    packet = getattr(torch.ops.aten, name)
    allocating, writing = packet.default, packet.grad_input

    def kernel(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            return allocating(x, y, *settings)
        return writing(x, y, *settings, grad_input=out)

    op = Pointwise(name, kernel)
    OUT_VARIANTS[op] = kernel
    return op


_relu_backward = _backward_op("threshold_backward", 0)
_tanh_backward, _sigmoid_backward = _backward_op("tanh_backward"), _backward_op("sigmoid_backward")


def _where_without_branches(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return `torch.where(mask, a, b)`, for a dense mask of the result's shape.

    ATen's kernel branches on each element, which on a random mask takes several times as long as
    arithmetic on the operands' bits.
    """
    if _torch.dispatch_mode_count() or not are_unobserved(mask, a, b):
        return torch.where(mask, a, b)
    sample = mask.as_strided((min(mask.numel(), _SAMPLE),), (1,))
    if int(sample.diff().count_nonzero()) < _SAMPLE // 8:
        return torch.where(mask, a, b)
    result = torch.empty_like(mask, dtype=a.dtype)
    bits, a, b = (x.view(_BITS[x.dtype]) for x in (result, a, b))
    bits.copy_(mask)
    if b.ndim == 0 and not b:
        bits.mul_(a)
    else:
        bits.mul_(a ^ b).bitwise_xor_(b)
    return result


_select = Pointwise("select", _where_without_branches)


def with_faster_kernels(graph: Graph) -> Graph:
    """Return a flat graph with the same values and derivatives, whose new ops can only be run.

    The nodes that those make unnecessary are left for `prune`.
    """
    match = _Matcher({y: node for node in graph.nodes for y in node.outputs})
    return Graph(graph.inputs, map(match.fused, graph.nodes), graph.outputs)


class _Matcher:
    def __init__(self, producers: dict[Value, Node]) -> None:
        self.producers = producers

    def operands(self, x: Value, op: Pointwise) -> tuple[Value, ...]:
        """Return the operands of the node that produces `x`, or none unless its op is `op`."""
        node = self.producers.get(x)
        return node.inputs if node and node.op is op else ()

    def number(self, x: Value) -> str | None:
        """Return the text of the literal that fills `x`, if one does."""
        while (node := self.producers.get(x)) and isinstance(node.op, Broadcast):
            (x,) = node.inputs
        op = node and node.op
        return "0.0" if isinstance(op, Zero) else op.text if isinstance(op, Literal) else None

    def complement(self, x: Value) -> Value | None:
        """Return `y` if `x` is `1 - y`."""
        pair = self.operands(x, sub)
        return pair[1] if pair and self.number(pair[0]) == "1.0" else None

    def fused(self, node: Node) -> Node:
        if not (node.outputs and node.outputs[0].dtype.is_floating_point):
            return node  # for complex numbers, ATen's kernels conjugate the slope
        if node.op is where and (test := self.operands(node.inputs[0], le)):
            (_, other, x), (y, limit) = node.inputs, test
            if x.type == y.type and self.number(other) == self.number(limit) == "0.0":
                return node._replace(op=_relu_backward, inputs=(x, y))
        if node.op is where and (mask := self.producers.get(node.inputs[0])):
            out, is_dense = node.outputs[0].type, isinstance(mask.op, Pointwise)
            if is_dense and out.dtype in _BITS and estimate(out.size) >= _LEAST_SELECTED:
                return node._replace(op=_select)
        if node.op is mul:
            for x, slope in node.inputs, node.inputs[::-1]:
                if found := self.activation(slope):
                    return node._replace(op=found[0], inputs=(x, found[1]))
        return node

    def activation(self, slope: Value) -> tuple[Pointwise, Value] | None:
        """Return the backward op and the activation's result, if `slope` is the slope of one."""
        square = self.complement(slope)
        if square and (pair := self.operands(square, mul)) and pair[0] is pair[1]:
            return (_tanh_backward, pair[0]) if self.operands(pair[0], tanh) else None
        pair = self.operands(slope, mul)
        for y, rest in zip(pair, reversed(pair)):
            if self.operands(y, sigmoid) and self.complement(rest) is y:
                return _sigmoid_backward, y
        return None
