"""A faster `where` for large tensors on the CPU.

ATen's kernel branches on each element, which on a random mask takes several times as long as
arithmetic on the operands' bits.
"""

import torch
from torch import Tensor

from plait.backends.donation import are_unobserved
from plait.ir import Graph, Node
from plait.ir.sizes import estimate
from plait.ops.pointwise import Pointwise, where

# For a smaller select, the further calls cost more than its branches.
_LEAST_ELEMENTS = 16384
_SAMPLE = 256  # how many of a mask's elements decide whether it is hard to predict
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def with_branchless_selects(graph: Graph) -> Graph:
    """Return a flat graph with the same values and derivatives, whose new ops can only be run."""
    dense = {node.outputs[0] for node in graph.nodes if isinstance(node.op, Pointwise)}

    def replaced(node: Node) -> Node:
        if node.op is not where or node.inputs[0] not in dense:
            return node
        y = node.outputs[0].type
        is_worthwhile = y.dtype in _BITS and estimate(y.size) >= _LEAST_ELEMENTS
        return node._replace(op=_select) if is_worthwhile and y.device.type == "cpu" else node

    return Graph(graph.inputs, map(replaced, graph.nodes), graph.outputs)


def _where(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return `torch.where(mask, a, b)`, for a dense mask of the result's shape."""
    if not are_unobserved(mask, a, b):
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


_select = Pointwise("select", _where)
