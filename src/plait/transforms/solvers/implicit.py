"""The op that gives the solution of an equation its derivatives, by the implicit function theorem.

If `r(x, θ) = 0`, then `dx` solves `∂r/∂x dx + ∂r/∂θ dθ = 0`. That is again an equation, whose
solution gets the same op, and so does that of its transpose. Every order in both modes follows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from plait.ir import Flags, Graph, Type, Value, current_builder, inline
from plait.ops import pointwise as p
from plait.ops.base import Tangent, VjpOp
from plait.ops.constants import full
from plait.ops.convergence import CheckSolve, Failure, Solved
from plait.ops.layout import repeat_in_front
from plait.ops.markers import Detach, Marker
from plait.transforms.analysis import influences, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.control.base import both, derivatives_only, present
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.simplify import build_flat
from plait.transforms.solvers.iteration import choose
from plait.transforms.solvers.linear import LinearSystem


@dataclass(frozen=True)
class Implicit(Marker, VjpOp):
    """Returns its first operand `x`, with the derivatives of a root of `residual(x, *others)`.

    The operand's own derivative is ignored, so nothing passes through the solver that found it.
    `residual` is for one example. `levels` has an entry for each `vmap`, innermost first: flags for
    the batched operands, and the batch size.
    """

    residual: Graph
    jacobian: LinearSystem = field(repr=False)  # of `residual` in `x`
    check: CheckSolve = field(repr=False)  # for the solves of its derivatives
    # Whether the residual is a user's `matvec(x) - b`, in which `b` is the second operand.
    is_linear_solve: bool = field(default=False, repr=False)
    levels: tuple[tuple[Flags, int], ...] = field(default=(), repr=False)

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.residual,)

    @property
    def has_effects(self) -> bool:
        return False  # the op never runs its graph

    @property
    def autograd_agrees(self) -> bool:
        return False

    @property
    def modes_agree(self) -> bool:
        return True

    def infer(self, x: Type, *others: Type) -> Type:
        return x

    def run(self, x: Tensor, *others: Tensor) -> Tensor:
        return x

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Value:
        x = inputs[0] if batched[0] else repeat_in_front(inputs[0], size)
        levels = (*self.levels, ((True, *batched[1:]), size))
        return replace(self, levels=levels)(x, *inputs[1:])

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        wrt = self._differentiated(present(tangents))
        if not any(wrt):
            return None
        values = [*outputs, *inputs[1:]]
        partial = derivatives_only(jvp_graph(self.mapped_residual(), wrt, (True,)), 1)
        (change,) = inline(partial, [*values, *pick(tangents, wrt)])
        return self.solve_linear(self.jacobian, -change, values)

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        wrt = self._differentiated(wanted)
        if not any(wrt):
            return [None] * len(inputs)
        values = [*outputs, *inputs[1:]]
        adjoint = self.solve_linear(self.jacobian.transposed(self.residual), -cotangents[0], values)
        # The batch is differentiated as a whole, so that no example gets its own gradient of a
        # weight that all share.
        partial = derivatives_only(vjp_graph(self.mapped_residual(), wrt, (True,)), 1)
        return unpick(inline(partial, [*values, adjoint]), wrt)

    def mapped_residual(self) -> Graph:
        """Return the residual as a graph of the op's operands, with all their batch axes."""
        return self._mapped(self.residual, lambda batched: batched)

    def solve_linear(self, system: LinearSystem, b: Value, values: Sequence[Value]) -> Value:
        """Emit the differentiable solution of `system` for `b`, which has the result's type.

        `values` are the op's result, and its operands after the first.
        """
        source, count = current_builder().source, len(system.function.inputs)
        types = self.residual.input_types
        types = [types[0], *types[-count:]]

        def residual(v: Value, b: Value, *point: Value) -> list[Value]:
            return [system.product(point)(v) - b]

        def one_example(b: Value, *point: Value) -> list[Value]:
            current_builder().source = source
            x, code, size = system.solve(b, point)
            if self.is_linear_solve:
                code = p.where(system.is_faithful(point), code, int(Failure.HIDDEN_FROM_AUTOGRAD))
            x = choose(Solved(self.check)(code, size), x, full(x.type, torch.nan))
            op = Implicit(build_flat(residual, [types[0], *types]), system, self.check)
            return [op(Detach()(x), b, *point)]

        graph = self._mapped(build_flat(one_example, types), lambda flags: (True, *flags[-count:]))
        return inline(graph, [b, *values[-count:]])[0]

    def _mapped(self, graph: Graph, flags_for: Callable[[Flags], Flags]) -> Graph:
        """Return `graph` batched at each level. `flags_for` maps the op's flags to the graph's."""
        for batched, size in self.levels:
            graph = batch_graph(graph, flags_for(batched), size)
        return graph

    def _differentiated(self, flags: Sequence[bool]) -> Flags:
        """Return those flagged operands after the first on which the residual depends."""
        reached = influences(self.residual, (True,))
        return both((False, *flags[1:]), map(reached.__contains__, self.residual.inputs))
