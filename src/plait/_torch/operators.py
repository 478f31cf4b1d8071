"""Looking up operators, and calling their kernels without going through the dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._decomp

_C: Any = torch._C

# The shared library through which PyTorch's own OpenMP runtime can be found.
extension_file: str = _C.__file__

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
check_linalg_info = torch.ops.aten._linalg_check_errors.default
safe_softmax = torch.ops.aten._safe_softmax.default
pad_packed_sequence = torch._pad_packed_sequence
decompositions: dict[Any, Callable[..., Any]] = torch._decomp.decomposition_table

# A context in which meta tensors use the meta functions in Python, which take symbolic sizes.
symbolic_meta_functions = torch._C._EnablePythonDispatcher


def schema_of(op: OpOverload) -> Any:
    """Return the `FunctionSchema` of `op`, which lists its arguments and results."""
    return op._schema


def aten_operator(name: str) -> Any:
    """Return the packet `"add"` or the overload `"add.Tensor"`, even if its name is private."""
    return functools.reduce(getattr, name.split("."), torch.ops.aten)


def operator_name(op: Any) -> str:
    """Return `"library::name"` for an overload or a packet."""
    return getattr(op, "overloadpacket", op)._qualified_op_name


def has_kernel(op: OpOverload) -> bool:
    """Return whether the dispatcher knows `op`. Some overloads exist only in TorchScript."""
    return _C._dispatch_has_kernel(op.name())


def is_composite(op: OpOverload) -> bool:
    """Return whether PyTorch defines `op` by other operators, and differentiates through those."""
    return has_kernel(op) and _C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _C.DispatchKey.CompositeImplicitAutograd
    )


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the `CompositeImplicitAutograd` kernel of `op`, which calls other operators."""
    with _C.DisableTorchFunction():  # a function mode would dispatch the operator again
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_explicit_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the `CompositeExplicitAutograd` kernel of `op`. Some of these read tensors' memory."""
    with _C.DisableTorchFunction():
        return op._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def python_rules_of(op: Any) -> tuple[Any, Any, Any]:
    """Return the `setup_context`, `backward` and `vmap` of a `torch.library.custom_op`.

    Each is None if it was not registered, or if `op` is not such an operator.
    """
    found = torch._library.custom_ops.OPDEFS.get(operator_name(op))
    return (found._setup_context_fn, found._backward_fn, found._vmap_fn) if found else (None,) * 3


def copy_of_script(script: Any) -> Any:
    """Return a copy of a TorchScript function or method that has never run, so is unoptimised.

    The copy of a method is a function that takes the module first.
    """
    return _C._create_function_from_graph(script.name, script.inlined_graph.copy())
