"""The rule that fixes the signs of compiled eigenvectors and singular vectors, for any method.

Each vector's sign, or its phase if it is complex, makes a fixed weighted sum of its entries
positive. A pair of singular vectors follows the shorter one, or the right one of a square matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.ir import Type
from plait.ops.base import Primitive


def sign_weights(length: int) -> list[float]:
    """Return weights that are irregular, so that no vector of a symmetric system sums to zero."""
    return [1 + math.sin(math.e * (i + 1) ** 1.5) / 2 for i in range(length)]


@dataclass(frozen=True)
class SignRule(Primitive):
    """LAPACK's eigenvectors, or its `U` and `Vh`, with the signs that a kernel would give them."""

    def infer(self, *vectors: Type) -> list[Type]:
        return list(vectors)

    def may_raise(self, *vectors: Type) -> bool:
        return False

    def run(self, u: Tensor, vh: Tensor | None = None) -> Sequence[Tensor]:
        if vh is None:
            return [u * _phases(u.mH).unsqueeze(-2)]
        phases = _phases(u.mH if u.shape[-2] < vh.shape[-1] else vh)
        left, right = (  # the further vectors of full matrices have no derivative
            torch.nn.functional.pad(phases, (0, count - phases.shape[-1]), value=1)
            for count in (u.shape[-1], vh.shape[-2])
        )
        return [u * left.unsqueeze(-2), vh * right.conj().unsqueeze(-1)]


def _phases(adjoint: Tensor) -> Tensor:
    """Return the unit number by which to multiply each column of a matrix, given its adjoint."""
    numbers = sign_weights(adjoint.shape[-1])
    weights = torch.tensor(numbers, dtype=adjoint.dtype, device=adjoint.device)
    totals = (adjoint * weights).sum(-1)
    return totals.sgn().masked_fill(totals == 0, 1)
