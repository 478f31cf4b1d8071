"""Sparse results. Graphs hold only dense tensors, so a matrix is assembled outside them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.ir import located
from plait.tracing.core.trace import tracing
from plait.transforms.sparsity.column_sets import Indices


@dataclass(frozen=True, eq=False)
class _SparsityPattern:
    indices: Indices
    shape: tuple[int, int]

    def __eq__(self, other: Any) -> bool:
        return self.shape == other.shape and np.array_equal(self.indices, other.indices)


class SparseMatrix:
    """A sparse matrix inside a transform. The outermost transform returns it as a COO tensor."""

    def __init__(self, pattern: _SparsityPattern, entries: Any, stack: Any) -> None:
        self._pattern = pattern
        self._entries = entries
        # An empty tensor that is batched with the entries. Its shape shows where new axes went.
        self._stack = stack

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._entries.shape[:-1], *self._pattern.shape))

    def indices(self) -> Tensor:
        """Return the COO indices: a row for each axis and a column for each entry."""
        device = self._entries.device
        own = torch.tensor(self._pattern.indices, device=device)
        stack = self._entries.shape[:-1]
        if not stack:
            return own
        matrices = torch.arange(math.prod(stack), device=device).repeat_interleave(own.shape[1])
        leading = [matrices // math.prod(stack[d + 1 :]) % n for d, n in enumerate(stack)]
        return torch.stack([*leading, *own.repeat(1, math.prod(stack))])

    def values(self) -> Tensor:
        return self._entries.flatten()

    def to_dense(self) -> Tensor:
        return self._entries.new_zeros(self.shape).index_put(tuple(self.indices()), self.values())

    def __getattr__(self, name: str) -> Any:
        problem = f"Inside a transform, a sparse matrix has no attribute {name!r}."
        raise AttributeError(
            located(problem, "Use values(), indices() or to_dense(), or return it.")
        )


def sparse_matrix(indices: Indices, entries: Tensor, shape: tuple[int, int]) -> Any:
    return _assembled([entries, entries.new_empty(0)], _SparsityPattern(indices, shape))


def _assembled(children: Any, pattern: _SparsityPattern) -> Any:
    """Unflatten a sparse matrix: a `SparseMatrix` inside a trace, and a COO tensor outside."""
    entries, stack = children
    matrix = SparseMatrix(pattern, entries, stack)
    if not isinstance(entries, Tensor):
        return matrix
    if stack.shape != (*entries.shape[:-1], 0):
        problem = "A sparse matrix can gain only leading axes."
        raise RuntimeError(located(problem, "Use out_dims=0, or call to_dense() on it first."))
    if tracing.trace is not None:
        return matrix
    parts = matrix.indices(), matrix.values(), matrix.shape
    return torch.sparse_coo_tensor(
        *parts, device=matrix.values().device, is_coalesced=True, check_invariants=False
    )


_torch.register_pytree_node(
    SparseMatrix, lambda matrix: ([matrix._entries, matrix._stack], matrix._pattern), _assembled
)
