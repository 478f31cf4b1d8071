"""Lowerings of matrix products and factorisations."""

from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, Value
from plait.ops import linalg
from plait.ops import pointwise as p
from plait.ops.checks import CheckInfo
from plait.ops.contraction import contract, matmul
from plait.ops.layout import expand, matrix_transpose, reshape, without
from plait.ops.markers import Overwrite
from plait.ops.precision import AMBIENT
from plait.ops.slicing import concat, split
from plait.tracing.aten.rules.registry import UNUSED, broadcast_shape, coerce, defines, lowers

lowers("mm.default", "bmm.default")(lambda out, a, b: matmul(a, b, AMBIENT))
lowers("mv")(lambda out, a, x: contract(a, "ij", x, "j", "i", AMBIENT))
lowers("dot")(lambda out, a, b: contract(a, "i", b, "i", ""))
lowers("vdot")(lambda out, a, b: contract(p.conj(a), "i", b, "i", ""))


def _scaled_sum(out: Type, bias: Value, product: Value, beta: Any, alpha: Any) -> Value:
    """Return `beta * bias + alpha * product`. With `beta=0`, even a NaN in `bias` is ignored."""
    return product * alpha if beta == 0 else product * alpha + coerce(bias, out) * beta


@lowers("addmm.default", "baddbmm.default")
def _addmm(out: Type, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    return _scaled_sum(out, bias, matmul(a, b, AMBIENT), beta, alpha)


@lowers("addmv")
def _addmv(out: Type, bias: Value, a: Value, x: Value, beta: Any, alpha: Any) -> Value:
    return _scaled_sum(out, bias, contract(a, "ij", x, "j", "i", AMBIENT), beta, alpha)


def _with_factors(name: str, at: int) -> None:
    """Define the LU factors and pivots that the operator `name` returns from position `at` on.

    Only PyTorch's backward formulas read them, so nearly every graph drops them as dead code. A
    determinant's are those of the transpose, if that needs no copy.
    """

    @defines(name)
    def definition(a: Tensor, *operands: Any) -> list[Tensor]:
        operator = _torch.aten_operator(name)
        keywords = [argument.name for argument in _torch.schema_of(operator).arguments[1:]]
        results = list(operator(a, **dict(zip(keywords, operands))))
        is_transposed = "det" in name and a.is_contiguous() and not a.is_complex()
        results[at : at + 2] = torch.linalg.lu_factor_ex(a.mT if is_transposed else a)[:2]
        return results


_with_factors("_linalg_det.default", 1)
_with_factors("_linalg_slogdet.default", 2)
_with_factors("_linalg_solve_ex.default", 1)
lowers("_linalg_slogdet")(lambda out, a: [*linalg.Slogdet().emit(a), UNUSED, UNUSED])
lowers("_linalg_det")(lambda out, a: [linalg.Det()(a), UNUSED, UNUSED])


@lowers("_linalg_check_errors")
def _check(out: None, info: Value, function: str, *_: Any) -> tuple[Value, ...]:
    return CheckInfo(function).emit(info)


def _checked(info: Value, function: str, check: bool) -> Value:
    if check:
        CheckInfo(function).emit(info)
    return info


@lowers("linalg_inv_ex")
def _inverse(out: Type, a: Value, check: bool) -> list[Value]:
    result, info = linalg.Inverse().emit(a)
    return [result, _checked(info, "linalg.inv_ex", check)]


@lowers("linalg_cholesky_ex")
def _cholesky(out: Type, a: Value, upper: bool, check: bool) -> list[Value]:
    flip = linalg.adjoint if upper else lambda x: x
    # PyTorch's gradient has a part that is not Hermitian, and `upper` does not transpose that part.
    lower = Overwrite(detached=True)(flip(a), a) if upper and a.dtype.is_complex else flip(a)
    factor, info = linalg.Cholesky().emit(lower)
    return [flip(factor), _checked(info, "linalg.cholesky_ex", check)]


def _broadcast_batches(a: Value, b: Value) -> list[Value]:
    """Broadcast the batch axes of two stacks of matrices."""
    stack = broadcast_shape(a.shape[:-2], b.shape[:-2])
    return [expand(x, stack + x.shape[-2:]) for x in (a, b)]


@lowers("_linalg_solve_ex")
def _solve(out: Type, a: Value, b: Value, left: bool, check: bool) -> list[Value]:
    if b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1]):
        b = reshape(b, (*b.shape, 1))
    flip = (lambda x: x) if left else matrix_transpose
    x, info = linalg.Solve().emit(*_broadcast_batches(flip(a), flip(b)))
    if info.shape != a.shape[:-2]:
        info = linalg.Inverse().emit(a)[1]
    return [flip(x), UNUSED, UNUSED, _checked(info, "linalg.solve_ex", check)]


@lowers("linalg_solve_triangular")
def _solve_triangular(out: Type, a: Value, b: Value, upper: bool, left: bool, unit: bool) -> Value:
    flip = (lambda x: x) if left else matrix_transpose
    a, b = _broadcast_batches(flip(p.cast(a, out.dtype)), flip(p.cast(b, out.dtype)))
    return flip(linalg.TriangularSolve(upper == left, unit)(a, b))


@lowers("cholesky.default")
def _old_cholesky(out: Type, a: Value, upper: bool) -> Value:
    return _cholesky(out, a, upper, True)[0]


@lowers("cholesky_solve.default")
def _cholesky_solve(out: Type, b: Value, factor: Value, upper: bool) -> Value:
    return linalg.CholeskySolve()(
        *_broadcast_batches(linalg.adjoint(factor) if upper else factor, b)
    )


@lowers("cholesky_inverse.default")
def _cholesky_inverse(out: Type, factor: Value, upper: bool) -> Value:
    return _cholesky_solve(out, p.identity_matrices(out), factor, upper)


@lowers("linalg_cross.default")
def _cross(out: Type, a: Value, b: Value, dim: int) -> Value:
    """Use slices, which kernels resolve at compile time. PyTorch's decomposition uses gathers."""

    def rolled(x: Value, shift: int) -> Value:
        return concat(split(coerce(x, out), dim, [shift, 3 - shift])[::-1], dim)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


@lowers("addbmm.default")
def _addbmm(out: Type, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    return _scaled_sum(out, bias, contract(a, "bik", b, "bkj", "ij", AMBIENT), beta, alpha)


@defines("_trilinear.default")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Tensor:
    """Define the sum of products behind `bilinear`. `settings` list the axes each operand lacks."""
    *lacking, summed, _ = settings
    rank = a.ndim + len(lacking[0])
    first, second, third, kept = (without(range(rank), dims) for dims in (*lacking, summed))
    needed = sorted({*first, *second} & {*third, *kept})
    return torch.einsum(torch.einsum(a, first, b, second, needed), needed, c, third, kept)
