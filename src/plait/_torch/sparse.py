"""The parts of a sparse tensor, and its place in autograd's graph."""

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
