"""Lowerings of the matrix exponential and of the QR factorisation."""

from typing import Any

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.exponential import MatrixExp
from plait.ops.qr import Qr
from plait.tracing.aten.rules.registry import UNUSED, decomposes, lowers


@lowers("linalg_matrix_exp.default")
def _matrix_exp(out: Type, a: Value) -> Value:
    return p.exp(a) if a.shape[-1] == 1 else MatrixExp()(a)


def _is_real_and_filled(a: Value) -> bool:
    return not a.dtype.is_complex and 0 not in a.shape[-2:]


@lowers("linalg_qr.default")
def _qr(out: Type, a: Value, mode: str) -> Any:
    """Leave the modes that have no derivative opaque, so that PyTorch's formula says so."""
    is_reduced = mode == "reduced" or (mode == "complete" and a.shape[-2] <= a.shape[-1])
    return Qr().emit(a) if is_reduced and _is_real_and_filled(a) else NotImplemented


@decomposes("linalg_qr.default")
def _qr_without_derivative(out: Type, a: Value, mode: str) -> Any:
    if not _is_real_and_filled(a):
        return NotImplemented
    q, r = Qr(mode == "complete").emit(a)
    return UNUSED if mode == "r" else q, r
