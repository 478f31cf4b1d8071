"""A randomized test of whether a graph depends on a matrix only through its trace."""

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
    """Return whether adding traceless matrices to `hessians` leaves the graph's outputs unchanged.

    `hessians` is a stack of matrices with `size` rows. The trace here is the sum over the slice
    `window` of the diagonal.

    One random traceless perturbation is propagated through the linear ops that read it, with random
    numbers for the other factors, and must cancel before it reaches an output or any other op. The
    arithmetic is in wrapping integers, so the test is exact, and the chance of an accidental
    cancellation is negligible.
    """
    if hessians in graph.outputs or not hessians.type.size:
        return False
    with _torch.pristine_dispatcher():
        probe = _Probe(graph, hessians, size, window)
        for node in graph.nodes:
            if any(x in probe.perturbations for x in node.inputs):
                perturbation = probe.propagate(node)
                if perturbation is None:
                    return False
                if perturbation.any():
                    probe.perturbations[node.outputs[0]] = perturbation
    return probe.perturbations.keys().isdisjoint(graph.outputs)


class _Probe:
    """The integer perturbation of each value that depends on `hessians`."""

    def __init__(self, graph: Graph, hessians: Value, size: int, window: slice) -> None:
        self._producers = {y: node for node in graph.nodes for y in node.outputs}
        self._graph = graph
        self._generator = torch.Generator().manual_seed(0)
        self._factors: dict[Any, Tensor] = {}
        perturbation = self._draw(hessians.shape).view(-1, size, size)
        diagonal = perturbation.diagonal(0, 1, 2)[:, window]
        diagonal[:, 0] -= diagonal.sum(1)
        self.perturbations = {hessians: perturbation.view(hessians.shape)}

    def _draw(self, shape: Sequence[int]) -> Tensor:
        """Return random odd integers. They are invertible, so no product of them wraps to zero."""
        return torch.randint(2**62, shape, generator=self._generator, device="cpu") * 2 + 1

    def propagate(self, node: Node) -> Tensor | None:
        """Return the perturbation of the node's result, or None if it may not be linear."""
        op: Any = node.op
        inputs = node.inputs
        perturbed = [x in self.perturbations for x in inputs]
        if op.moves_data or isinstance(op, Sum) or op in (p.add, p.sub, p.neg):
            return op.run(*map(self._perturbation, inputs))
        if op == NoGrad():
            return self._perturbation(inputs[0]) * self._draw(())
        if (op is p.mul or isinstance(op, Contract)) and not all(perturbed):
            return op.run(
                *[
                    self._perturbation(x) if x in self.perturbations else self._factor(x)
                    for x in inputs
                ]
            )
        if op is p.div and not perturbed[1]:
            return self.perturbations[inputs[0]] * self._factor(inputs[1], inverted=True)
        if op is p.where and (mask := self._constant(inputs[0])) is not None:
            return torch.where(mask, self._perturbation(inputs[1]), self._perturbation(inputs[2]))
        if isinstance(op, Gather):
            indices = [index for x in inputs[1:] if (index := self._constant(x)) is not None]
            if len(indices) == len(inputs) - 1:
                return op.run(self.perturbations[inputs[0]], *indices)
        return None

    def _perturbation(self, x: Value) -> Tensor:
        zero = torch.zeros((), dtype=torch.int64, device="cpu")
        return self.perturbations.get(x, zero.expand(x.shape))

    def _factor(self, x: Value, inverted: bool = False) -> Tensor:
        """Return integers to use for the unperturbed factor `x`, or for `1 / x` if `inverted`.

        They are random, and the same at each call. Broadcasts and constant 0/1 masks are kept.
        """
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
