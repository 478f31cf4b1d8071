"""The check that a solver has converged, and the errors that it raises."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from plait._torch import dispatch_mode_count
from plait.ir import Source, Type, located
from plait.ops.axes import AxisLabels
from plait.ops.checks import Check, Require
from plait.ops.pointwise import Elementwise


class Failure(enum.IntEnum):
    """Why a solver has no answer. 0 stands for success."""

    STEP_LIMIT = enum.auto()
    NOT_FINITE = enum.auto()
    SINGULAR = enum.auto()
    NO_DESCENT = enum.auto()
    NO_NEWTON_STEP = enum.auto()
    NO_CONTRACTION = enum.auto()
    CG_STALLED = enum.auto()
    GMRES_STALLED = enum.auto()
    NOT_LINEAR = enum.auto()
    REJECTED = enum.auto()
    HIDDEN_FROM_AUTOGRAD = enum.auto()


_PRECISION = "If the residual is small enough, pass a larger tol. If not, float64 may help."
# For each failure, the reason and the advice.
_TEXTS = {
    Failure.STEP_LIMIT: (
        "it took as many steps as max_steps allows",
        "Check that there is a solution, or pass a larger max_steps or tol.",
    ),
    Failure.NOT_FINITE: (
        "it met an infinity or a NaN",
        "Check the inputs, and that the function and its slope are finite at the start.",
    ),
    Failure.SINGULAR: (
        "the Jacobian is singular at working precision",
        "Check that the equations determine every unknown, and that autograd can differentiate "
        "them, as it cannot through .item() or NumPy. Another start, or float64, may help.",
    ),
    Failure.NO_DESCENT: (
        "no step lowers the residual, as happens where the Jacobian is nearly singular",
        f"Check that there is a root, or start closer to it. {_PRECISION}",
    ),
    Failure.NO_NEWTON_STEP: (
        "the Jacobian is singular, or too ill-conditioned for the iterative linear solver",
        'Try another start, or linear_solver="dense".',
    ),
    Failure.NO_CONTRACTION: (
        "the residual has stopped falling",
        f"If the function is no contraction, solve func(x) - x with plait.root. {_PRECISION}",
    ),
    Failure.CG_STALLED: (
        "the matrix is singular or ill-conditioned, or not symmetric and definite as cg needs",
        f'Try "gmres" or "dense", or a preconditioner. {_PRECISION}',
    ),
    Failure.GMRES_STALLED: (
        "the matrix is singular or too ill-conditioned for gmres, or the function is not linear",
        f'Try "dense", or a preconditioner. {_PRECISION}',
    ),
    Failure.NOT_LINEAR: (
        "matvec is not linear, or its matrix is ill-conditioned",
        f"Move constant terms into b, or use plait.root. {_PRECISION}",
    ),
    Failure.REJECTED: (
        "the answer of the solver that it was given is no solution",
        "Let that solver run for longer, or pass a larger tol.",
    ),
    Failure.HIDDEN_FROM_AUTOGRAD: (
        "autograd sees only a part of matvec",
        "Pass create_graph=True to torch.autograd.grad, and put NumPy in an autograd.Function.",
    ),
}
_DERIVATIVE_ADVICE = (
    "A solution has a derivative only where its Jacobian is nonsingular. Remove any symmetry from "
    'the equations, or try float64. If the loss has the same symmetry, "gmres" may succeed.'
)


@dataclass(frozen=True)
class CheckSolve(Check):
    """Raise a `RuntimeError` about `function` if a solve has failed.

    The operands are a `Failure` or 0, the norm of the residual, and then the example's position in
    each enclosing `vmap`, outermost first. All have the same shape.
    """

    function: str
    source: Source | None = field(repr=False)
    is_derivative: bool = field(default=False, repr=False)

    def axes(self, *inputs: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim) for x in inputs], [])

    def run(self, failure: Tensor, residual: Tensor, *positions: Tensor) -> tuple[()]:
        if dispatch_mode_count():  # `make_fx` can record an assertion, but not an `if`
            return Require(f"{self.function} did not converge").run(failure == 0)
        if failure.is_meta or not failure.any():
            return ()
        failed = [tuple(index) for index in failure.nonzero().tolist()]
        examples = [tuple(int(x[index]) for x in positions) for index in failed]
        place = _place("example", examples) if positions else ""
        if failure.ndim and not positions:
            # The batch may be a chunk of the user's, or hold the rows of a Jacobian.
            place = _place("row", failed) + " of a batch"
        raise self.error(int(failure[failed[0]]), float(residual[failed[0]]), place)

    def error(self, failure: int, residual: float, place: str = "") -> RuntimeError:
        """Return the error for one solve. `place` says which example it is for."""
        subject, (reason, advice) = self.function, _TEXTS[Failure(failure)]
        if self.is_derivative:
            subject = f"The linear solve for the derivative of {subject}"
            advice = advice if failure == Failure.HIDDEN_FROM_AUTOGRAD else _DERIVATIVE_ADVICE
        is_linear = self.is_derivative or self.function == "linear_solve"
        measure = "residual, relative to the right-hand side," if is_linear else "largest residual"
        problem = f"{subject} did not converge{place}: {reason}. The {measure} is {residual:.3g}."
        return RuntimeError(located(problem, advice, self.source))


@dataclass(frozen=True)
class Solved(Elementwise):
    """Runs `check` on a failure and a residual, and returns true.

    Passes drop the checks of a graph that they differentiate, since those have run already. A
    solve within a derivative has not, so its result reads this op, which stays as long as it does.
    """

    check: CheckSolve = field(repr=False)

    def infer(self, failure: Type, residual: Type) -> Type:
        return failure.with_dtype(torch.bool)

    def may_raise(self, *inputs: Type) -> bool:
        return True

    def run(self, failure: Tensor, residual: Tensor) -> Tensor:
        self.check.run(failure, residual)
        return failure == 0


def _place(noun: str, indices: Sequence[tuple[int, ...]]) -> str:
    """Name the first of `indices`, and count the others."""
    first, others = indices[0], len(set(indices)) - 1
    name = first[0] if len(first) == 1 else list(first)
    return f" in {noun} {name}" + (f" and {others} more" if others else "")
