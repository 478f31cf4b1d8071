"""The matrix exponential, and its Fréchet derivatives of every order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ops.axes import AxisLabels
from plait.ops.base import Groups, Primitive, Tangent, is_linear
from plait.ops.linalg import adjoint
from plait.ops.pointwise import add_all, imag_part, make_complex, real_part
from plait.ops.slicing import select, stack


@dataclass(frozen=True)
class MatrixExp(Primitive):
    """The exponential of each matrix in `a`, differentiated once along each of the `directions`.

    It is symmetric in the directions, so its derivative and its transpose are again a `MatrixExp`.
    With `in_parts`, which only `decompose` sets, complex matrices are held as real tensors whose
    third axis from the end has the real and the imaginary part.
    """

    in_parts: bool = False

    def infer(self, a: Type, *directions: Type) -> Type:
        assert a.shape[-1] == a.shape[-2] and all(x == a for x in directions), (a, directions)
        return a

    def axes(self, *inputs: Type) -> AxisLabels:
        core = ["part"] * self.in_parts + ["row", "column"]
        labels = [*range(inputs[0].ndim - len(core)), *core]
        return AxisLabels([labels] * len(inputs), [labels], core)

    def linear_in(self, *inputs: Type) -> Groups:
        return tuple((i,) for i in range(1, len(inputs)))

    def may_raise(self, *inputs: Type) -> bool:
        return False

    def run(self, *matrices: Tensor) -> Tensor:
        if not self.in_parts:
            return _by_blocks(*matrices)
        result = _by_blocks(*[torch.complex(*x.unbind(-3)) for x in matrices])
        return torch.stack([result.real, result.imag], -3)

    def batch(self, *inputs: Value) -> Value:
        return self(*inputs)

    def decompose(self, *inputs: Value) -> Any:
        if not inputs[0].dtype.is_complex:
            return NotImplemented
        dim = inputs[0].ndim - 2
        parts = MatrixExp(True)(*[stack([real_part(x), imag_part(x)], dim) for x in inputs])
        return make_complex(select(parts, dim, 0), select(parts, dim, 1))

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        terms = [t and self(*inputs[:i], t, *inputs[i + 1 :]) for i, t in enumerate(tangents) if i]
        return add_all([tangents[0] and self(*inputs, tangents[0]), *terms])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        cotangent = self(*[cotangents[0] if is_linear(x) else adjoint(x) for x in inputs])
        return [cotangent if is_linear(x) else None for x in inputs]


def _by_blocks(a: Tensor, *directions: Tensor) -> Tensor:
    """Compute `MatrixExp` as PyTorch's backward does, once for each direction.

    The derivative of `f(a)` along `e` is the upper right block of `f([[a, e], [0, a]])`.
    """
    if not directions:
        return torch.linalg.matrix_exp(a.contiguous())
    n, zero = a.shape[-1], torch.zeros_like(a)

    def blocks(diagonal: Tensor, corner: Tensor) -> Tensor:
        return torch.cat([torch.cat([diagonal, corner], -1), torch.cat([zero, diagonal], -1)], -2)

    others = [blocks(x, zero) for x in directions[1:]]
    return _by_blocks(blocks(a, directions[0]), *others)[..., :n, n:]
