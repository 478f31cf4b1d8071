"""Buffer reuse on ATen: an elementwise op may write its result over an operand that it kills.

That saves an allocation and a third of the memory traffic, and about halves the time of an `add`.
"""

import types
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from plait import _torch
from plait._torch.tensors import is_ordinary
from plait.ir import Node, Value
from plait.ir.sizes import estimate
from plait.ops.contraction import Contract
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.layout import Broadcast, Copy, Embed, Reshape, Sum
from plait.ops.pointwise import Pointwise, Power
from plait.ops.slicing import Concat, Pad, Update

# For a smaller tensor, passing `out` costs more than it saves.
_LEAST_ELEMENTS = 4096
# The ops whose result is dense, and in memory of its own.
_ALLOCATING = (Pointwise | Power | Contract | Sum | Copy | Concat | Pad | Update | Embed) | (
    Gather | Scatter | ScatterAdd
)


class TakesOut(Pointwise):
    """A pointwise op whose kernel takes `out`, though it is not a function of PyTorch's own."""


def are_unobserved(*inputs: Tensor) -> bool:
    """Return whether nothing records or wraps ops on these tensors, so only values matter."""
    if _torch.has_dual_level() or _torch.is_inside_torch_transform():
        return False
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return not is_recorded and all(map(is_ordinary, inputs))


def _takes_out(op: object) -> bool:
    if not isinstance(op, Pointwise) or op.kernel is torch.relu:
        return False
    return isinstance(op, TakesOut) or isinstance(op.kernel, types.BuiltinFunctionType)


def donations(nodes: Sequence[Node], outputs: Collection[Value]) -> dict[Value, Value]:
    """Map the result of each node that may overwrite one of its operands to that operand."""
    owners: dict[Value, Value] = {}  # the value whose memory each one may share
    whole: set[Value] = set()  # the values that cover new memory, each element once
    last_use: dict[Value, int] = {}  # by owner
    for i, node in enumerate(nodes):
        op, used = node.op, [owners.get(x, x) for x in node.inputs]
        # Only an op with axis labels is known to be plain ATen code, which keeps no operand.
        is_plain = isinstance(op, _ALLOCATING) or _has_labels(node)
        if not (is_plain or op.autograd_agrees):
            return {}  # the user's code may return tensors that autograd watches
        last_use |= {x: max(last_use.get(x, 0), i if is_plain else len(nodes)) for x in used}
        if op.is_view and used:
            owners |= dict.fromkeys(node.outputs, used[0])
            last_use |= dict.fromkeys(used[1:], len(nodes))
            keeps_all = isinstance(op, Reshape) or (isinstance(op, Broadcast) and not op.new_dims)
            whole.update(node.outputs if keeps_all and node.inputs[0] in whole else ())
        elif isinstance(op, _ALLOCATING):
            whole.update(node.outputs)
    last_use |= {owners.get(y, y): len(nodes) for y in outputs}
    found: dict[Value, Value] = {}
    for i, node in enumerate(nodes):
        if _takes_out(node.op) and estimate((y := node.outputs[0]).type.size) >= _LEAST_ELEMENTS:
            for x in node.inputs:
                owner = owners.get(x, x)
                is_alone = all(z is x or owners.get(z, z) is not owner for z in node.inputs)
                if x in whole and x.type == y.type and last_use[owner] == i and is_alone:
                    found.setdefault(y, x)
    return found


def _has_labels(node: Node) -> bool:
    op = node.op
    return not op.has_effects and not op.subgraphs and op.axes(*node.input_types) is not None
