"""Whether a graph reads only the trace of a matrix, however it spells that."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Node, Value
from plait.ops import pointwise as p
from plait.ops.contraction import Contract
from plait.ops.indexing import Gather
from plait.ops.layout import Broadcast, Sum
from plait.ops.markers import NoGrad
from plait.transforms.analysis import dependents, evaluate_constant


def reads_only_trace(graph: Graph, hessians: Value, size: int, window: slice) -> bool:
    """Whether adding any matrices of trace zero to `hessians` leaves the graph's results alone.

    The trace is the sum over the part `window` of the diagonal, which has length `size`.
    One random such change is followed through the linear ops that read it, with random factors
    for the unknown ones, and must cancel. In wrapping integer arithmetic that test is exact, and
    the chance that anything cancels by accident is negligible.
    """
    if hessians in graph.outputs or not hessians.type.size:
        return False
    with _torch.pristine_dispatcher():
        probe = _Probe(graph, hessians, size, window)
        for node in graph.nodes:
            if any(x in probe.changes for x in node.inputs):
                change = probe.follow(node)
                if change is None:
                    return False
                if change.any():
                    probe.changes[node.outputs[0]] = change
    return probe.changes.keys().isdisjoint(graph.outputs)


class _Probe:
    def __init__(self, graph: Graph, hessians: Value, size: int, window: slice) -> None:
        self._producers = {y: node for node in graph.nodes for y in node.outputs}
        self._graph = graph
        self._generator = torch.Generator().manual_seed(0)
        self._factors: dict[Any, Tensor] = {}
        change = self._draw(hessians.shape).view(-1, size, size)
        diagonal = change.diagonal(0, 1, 2)[:, window]
        diagonal[:, 0] -= diagonal.sum(1)
        self.changes = {hessians: change.view(hessians.shape)}

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return torch.randint(2**62, shape, generator=self._generator, device="cpu") * 2 + 1

    def follow(self, node: Node) -> Tensor | None:
        """The change in the node's result, or None unless it is linear in the changed operands."""
        op: Any = node.op
        inputs = node.inputs
        changed = [x in self.changes for x in inputs]
        if op.moves_data or isinstance(op, Sum) or op in (p.add, p.sub, p.neg):
            return op.run(*map(self._change, inputs))
        if op == NoGrad():
            return self._change(inputs[0]) * self._draw(())
        if (op is p.mul or isinstance(op, Contract)) and not all(changed):
            return op.run(
                *[self._change(x) if x in self.changes else self._factor(x) for x in inputs]
            )
        if op is p.div and not changed[1]:
            return self.changes[inputs[0]] * self._factor(inputs[1], inverted=True)
        if op is p.where and (mask := self._constant(inputs[0])) is not None:
            return torch.where(mask, self._change(inputs[1]), self._change(inputs[2]))
        if isinstance(op, Gather):
            indices = [index for x in inputs[1:] if (index := self._constant(x)) is not None]
            if len(indices) == len(inputs) - 1:
                return op.run(self.changes[inputs[0]], *indices)
        return None

    def _change(self, x: Value) -> Tensor:
        nothing = torch.zeros((), dtype=torch.int64, device="cpu")
        return self.changes.get(x, nothing.expand(x.shape))

    def _factor(self, x: Value, inverted: bool = False) -> Tensor:
        node = self._producers.get(x)
        if node and isinstance(node.op, Broadcast):
            return node.op.run(self._factor(node.inputs[0], inverted))
        known = None if inverted else self._constant(x)
        if known is not None and ((known == 0) | (known == 1)).all():
            return known.long()
        if (x, inverted) not in self._factors:
            self._factors[x, inverted] = self._draw(x.shape)
        return self._factors[x, inverted]

    @cached_property
    def _unknown(self) -> set[Value]:
        return dependents(self._graph, [True] * len(self._graph.inputs))

    def _constant(self, x: Value) -> Tensor | None:
        return None if x in self._unknown else evaluate_constant(self._graph, x, {})
