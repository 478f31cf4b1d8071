"""The parts of a sparse tensor, and its place in autograd's graph."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_CONSTRUCTORS = ("SparseCooTensorWithDimsAndTensorsBackward", "SparseCompressedTensorBackward")


def parts_of(tensor: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the index tensors and the values of a COO, CSR or CSC tensor, as they are stored."""
    if tensor.layout == torch.sparse_coo:
        return (tensor._indices(),), tensor._values()  # the public getters need it coalesced
    if tensor.layout == torch.sparse_csr:
        return (tensor.crow_indices(), tensor.col_indices()), tensor.values()
    return (tensor.ccol_indices(), tensor.row_indices()), tensor.values()


def is_built_from_values(tensor: Tensor) -> bool:
    """Return whether the gradient of a sparse tensor matters only at its stored entries."""
    node = tensor.grad_fn
    while node is not None and node.name().startswith(("CoalesceBackward", "TBackward")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_CONSTRUCTORS)


def make_twice_differentiable(nodes: Iterable[Any]) -> None:
    """Repair each autograd node of `sparse_coo_tensor`, whose backward detaches its result."""
    for node in nodes:
        if node.name().startswith(_CONSTRUCTORS[0]) and __name__ not in node.metadata:
            with contextlib.suppress(RuntimeError):  # an earlier backward pass has freed it
                hook = functools.partial(_gradient_of_values, node._saved_result._indices())
                node.metadata[__name__] = node.register_hook(hook)


def _gradient_of_values(indices: Tensor, detached: Any, cotangents: Any) -> tuple[Tensor] | None:
    (cotangent,) = cotangents
    if cotangent is None or not (torch.is_grad_enabled() and cotangent.requires_grad):
        return None
    if not cotangent.is_sparse or cotangent.sparse_dim() != len(indices):
        return (cotangent.to_dense()[tuple(indices)],)
    cotangent = cotangent.coalesce()
    stored, values = cotangent.indices(), cotangent.values()
    # Equal indices get one label. An index that the cotangent lacks reads a zero.
    _, labels = torch.cat([stored, indices], 1).unique(dim=1, return_inverse=True)
    zeros = values.new_zeros(len(labels), *values.shape[1:])
    return (zeros.index_add(0, labels[: len(values)], values)[labels[len(values) :]],)
