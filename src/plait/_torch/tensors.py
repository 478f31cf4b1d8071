"""Making tensors without data, and reading or changing a tensor's storage and metadata."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

_C: Any = torch._C

make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
forbid_data_pointer = _C._set_throw_on_mutable_data_ptr
set_conjugate_bit = _C._set_conj
set_negative_bit = _C._set_neg
share_storage, storage_id = _C._is_alias_of, _C._storage_id
swap_implementations = _C._swap_tensor_impl
is_view = torch.Tensor._is_view
increment_versions = _C._increment_version  # of a list of tensors
set_grad_mode = _C._set_grad_enabled
_foreach_copy: Any = torch._foreach_copy_
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu  # takes a shape, strides and a dtype


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """Return how often `tensor` was written to. An inference tensor has no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


_ORDINARY_KEYS = functools.reduce(
    operator.or_,
    [
        _C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr()
        for key in ("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
    ],
)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is dense and on the CPU, and no wrapper, lazy view or lazy zero."""
    is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    return is_plain and not _C._dispatch_keys(tensor).raw_repr() & ~_ORDINARY_KEYS


def without_transform_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside those that the transforms of `torch.func` have put around it."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def has_other_users(tensor: torch.Tensor) -> bool:
    """Return whether another tensor shares the storage of `tensor`."""
    # The tensor is one user, and the storage's Python object is a second.
    with _C.DisableTorchFunction():
        return _C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def overwrite_metadata(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Give `tensor` the storage, shape and strides of `like`. Neither may have data."""
    with _C._PreserveDispatchKeyGuard(), torch.no_grad():
        _C._set_meta_in_tls_dispatch_include(True)
        storage = like.untyped_storage()
        torch.ops.aten.set_.source_Storage_storage_offset(
            tensor, storage, like.storage_offset(), like.shape, like.stride()
        )


def write_untracked(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Copy `value` into `tensor`, without autograd history and without a new version."""
    with _C._AutoDispatchBelowADInplaceOrView():
        tensor.detach().copy_(value)


def write_all(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Like `write_untracked`, for many tensors in one call."""
    with _C._AutoDispatchBelowADInplaceOrView():
        _foreach_copy(tensors, values)


def coordinates(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse matrix's values, with their autograd history, and its COO indices."""
    if matrix.requires_grad:
        matrix = matrix.to_sparse_coo().coalesce()
        return matrix.values(), matrix.indices()
    matrix = matrix.to_sparse_coo()  # the public getters would need it coalesced, which sorts it
    return matrix._values(), matrix._indices()


def likeness_test(
    tensors: list[torch.Tensor], any_sizes: Container[int] = ()
) -> Callable[..., bool] | None:
    """Return a fast check that its arguments match `tensors` in everything but their values.

    The check is Dynamo's tensor guard. It compares class, shape, strides, dtype, device,
    `requires_grad` and dispatch keys, and fails if one tensor is passed twice. Returns None for
    subclasses and for sparse or nested tensors, on which PyTorch would abort. The tensors at the
    positions `any_sizes` may have other sizes and strides.
    """
    for x in tensors:
        is_plain = type(x) is torch.Tensor or type(x) is torch.nn.Parameter
        if not is_plain or x.layout is not torch.strided or x.is_nested:
            return None
    sizes, strides = (
        [[None] * x.ndim if i in any_sizes else [*read(x)] for i, x in enumerate(tensors)]
        if any_sizes
        else None
        for read in (torch.Tensor.size, torch.Tensor.stride)
    )
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    return guards.check if guards.check(*tensors) else None
