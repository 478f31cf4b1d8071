"""Autograd's settings, and the nodes of its graph."""

import operator
from typing import Any

import torch
import torch.autograd.forward_ad

_C: Any = torch._C

is_multithreaded_backward = _C._is_multithreading_enabled
set_multithreaded_backward = _C._set_multithreading_enabled
# Returns the previous setting.
suspend_saved_tensor_hooks = _C._autograd._saved_tensors_hooks_set_tracing
is_forward_mode_enabled = _C._is_fwd_grad_enabled
forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled
next_node_number = _C._autograd._get_sequence_nr
# The Function that a module with a full backward hook applies to its inputs and outputs.
ModuleHookFunction = torch.nn.modules._functions.BackwardHookFunction
# Takes a message and a count, and gives a function that adds a node which raises in its backward.
error_node = _C._functions.DelayedError
# Whether a tensor is a leaf, and its tables of hooks before and after accumulation, or None.
accumulation_state = operator.attrgetter(
    "is_leaf", "_backward_hooks", "_post_accumulate_grad_hooks"
)


def has_dual_level() -> bool:
    """Return whether PyTorch's own forward mode is active."""
    return torch.autograd.forward_ad._current_level >= 0


def is_explicit_detach() -> bool:
    """Return whether code called the `detach` that a dispatch mode is handling.

    Autograd also calls `detach`, to save a result for the backward pass and to unpack it.
    """
    return _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.PythonTLSSnapshot)


def backward_pass_number() -> int:
    """Return the id of the backward pass that this thread is running, or -1 outside any."""
    return _C._current_graph_task_id()


def tensor_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    """Return the table that `tensor.register_hook` fills. Changing it changes the hooks."""
    return tensor._backward_hooks or {}


def node_number(node: Any) -> int:
    """Return the sequence number of an autograd node. A thread numbers them as it makes them."""
    return node._sequence_nr()


def has_freed_tensors(node: Any) -> bool:
    """Return whether a backward pass has freed what `node` saved, so that another would raise."""
    try:
        for name in [name for name in dir(type(node)) if name.startswith("_raw_saved_")]:
            saved = getattr(node, name)
            if saved is not None and not isinstance(saved, tuple) and saved.data is None:
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def is_error_node(node: Any) -> bool:
    """Return whether `node` only raises, like those that `once_differentiable` leaves."""
    return node.name() == "torch::autograd::Error"


def is_cpp_function_node(node: Any) -> bool:
    """Return whether `node` is the backward of a `torch::autograd::Function` written in C++."""
    return "CppNode" in node.name()


def is_custom_op_function(function: type) -> bool:
    """Return whether PyTorch generated this Function for the derivative of a `custom_op`."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def accumulation_hooks(leaf: torch.Tensor) -> dict[Any, Any]:
    """Return the table that `leaf.register_post_accumulate_grad_hook` fills."""
    return leaf._post_accumulate_grad_hooks or {}


def is_reentrant_checkpoint(node: Any) -> bool:
    """Return whether `node` starts a backward pass of its own, which `autograd.grad` forbids."""
    return node.name() == "CheckpointFunctionBackward"
