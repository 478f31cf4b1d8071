"""A compiled call whose results are more to autograd than the outputs of one node.

A result may lie on the path to another one, or be a leaf that the function made. The graph is then
cut there, and its stages are called one after another.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plait.backends import Choice
from plait.ir import Graph, Node, Value
from plait.ops.layout import Copy
from plait.tracing.execute.program import Primal, Program
from plait.transforms.stages import cut_at


class ResultRole(NamedTuple):
    """What a result that requires grad was to autograd, when the function was traced."""

    # If it is an operand or an earlier result, its position among the operands and then results.
    same_as: int | None = None
    is_leaf: bool = False
    retains_grad: bool = False
    is_saved: bool = False  # for the backward pass
    is_reused: bool = False  # whether its own node saved it

    @property
    def is_ordinary(self) -> bool:
        """Whether any output of an autograd node has this role."""
        return self.same_as is None and not self.is_leaf and not self.retains_grad


class StagedProgram(Program):
    """A program whose results get their `roles`, which are given by position."""

    def __init__(
        self,
        graph: Graph,
        floats: Sequence[float],
        backend: Choice,
        primal: Primal,
        roles: dict[int, ResultRole],
    ) -> None:
        super().__init__(graph, floats, backend, primal)
        own = {graph.outputs[i]: role for i, role in roles.items() if role.same_as is None}
        self.own = own
        self.same_as = [roles.get(i, ResultRole()).same_as for i in range(len(graph.outputs))]
        leaves = {y for y, role in own.items() if role.is_leaf}
        whole = _with_copies(graph, [i is None for i in self.same_as], leaves)
        self.operands, self.results = whole.inputs[len(floats) :], whole.outputs
        # The caller holds the results too, and may change those that eager code would not save.
        unsaved = {self.operands[i] for i in primal.unsaved}
        unsaved.update(y for y, role in own.items() if not role.is_saved)
        self.stages = []
        for stage in cut_at(whole, own, len(floats)):
            flagged = [i for i, x in enumerate(stage.inputs[len(floats) :]) if x in unsaved]
            reused = tuple(i for i, y in enumerate(stage.outputs) if y in own and own[y].is_reused)
            origin = Primal(
                stage, range(len(stage.outputs)), frozenset(flagged), reused, primal.rule_state
            )
            self.stages.append(Program(stage, floats, backend, origin))

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        # The function may have turned grad mode on itself. The graph marks what ran without it.
        with torch.enable_grad():
            values = dict(zip(self.operands, tensors))
            for stage in self.stages:
                inputs = [values[x] for x in stage.graph.inputs[len(self.floats) :]]
                for y, tensor in zip(stage.graph.outputs, stage(*inputs)):
                    values[y] = _in_role(tensor, self.own[y]) if y in self.own else tensor
        found, results = list(tensors), iter(self.results)
        for same_as in self.same_as:
            found.append(values[next(results)] if same_as is None else found[same_as])
        return found[len(tensors) :]


def _in_role(y: Tensor, role: ResultRole) -> Tensor:
    """Return a tensor with the values of `y`, that autograd treats as `role` says."""
    if role.is_leaf:
        return y.detach().requires_grad_()
    if not y.requires_grad:  # it comes only from leaves that the function made and did not return
        y = y.requires_grad_().clone()
    if role.retains_grad:
        y.retain_grad()
    return y


def _with_copies(graph: Graph, kept: Sequence[bool], leaves: Collection[Value]) -> Graph:
    """Return `graph` with the `kept` outputs, of which none is an input.

    An input among `leaves`, such as a random draw, is copied before the graph reads it.
    """
    inputs = [Value(x.type) if x in leaves else x for x in graph.inputs]
    outputs = [y for y, flag in zip(graph.outputs, kept) if flag]
    copies = {x: Value(x.type) for x in set(inputs).intersection(outputs)}
    before = [Node(Copy(), (a,), (b,), None) for a, b in zip(inputs, graph.inputs) if a is not b]
    after = [Node(Copy(), (x,), (copies[x],), None) for x in inputs if x in copies]
    return Graph(inputs, [*before, *graph.nodes, *after], [copies.get(y, y) for y in outputs])
