"""Every private PyTorch name that plait uses, and every difference between PyTorch's versions.

No module outside this package may reach for one.
"""

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._decomp
import torch.autograd.forward_ad
import torch.overrides
import torch.utils._mode_utils
import torch.utils._python_dispatch
import torch.utils._pytree

from plait._torch.dynamo import dynamo_pause as dynamo_pause
from plait._torch.dynamo import hidden_from_dynamo as hidden_from_dynamo
from plait._torch.dynamo import never_compiled as never_compiled
from plait._torch.functions import MISSED_APPLY as MISSED_APPLY
from plait._torch.functions import direct_apply as direct_apply
from plait._torch.functions import intercept_apply as intercept_apply

_C: Any = torch._C

# The shared library through which PyTorch's own OpenMP runtime can be found.
extension_file: str = _C.__file__

# Versions

_IS_2_13 = torch.__version__.startswith("2.13.")
# Operators that only the other supported version has.
ABSENT_OPERATORS = ("linalg_matrix_sqrth", "linalg_polar") if _IS_2_13 else ("cholesky",)
# At a bound, 2.14 gives no derivative if the bound is a number, and shares it with a tensor.
CLAMP_PASSES_DERIVATIVE_AT_BOUND = _IS_2_13

# Operators

OpOverload = torch._ops.OpOverload
check_linalg_info = torch.ops.aten._linalg_check_errors.default
safe_softmax = torch.ops.aten._safe_softmax.default
pad_packed_sequence = torch._pad_packed_sequence
decompositions: dict[Any, Callable[..., Any]] = torch._decomp.decomposition_table


def schema_of(op: OpOverload) -> Any:
    return op._schema


def aten_operator(name: str) -> Any:
    """The packet `"add"`, or the overload `"add.Tensor"`. Many names begin with an underscore."""
    return functools.reduce(getattr, name.split("."), torch.ops.aten)


def has_kernel(op: OpOverload) -> bool:
    """False for the overloads that exist only in TorchScript."""
    return _C._dispatch_has_kernel(op.name())


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines `op` by other operators, and differentiates through those."""
    return has_kernel(op) and _C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _C.DispatchKey.CompositeImplicitAutograd
    )


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction():  # a function mode would call the operator afresh
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_explicit_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that serves every device. Some of these read their operands' storage."""
    with _C.DisableTorchFunction():
        return op._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


# Tensors

make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
forbid_data_pointer = _C._set_throw_on_mutable_data_ptr
set_conjugate_bit = _C._set_conj
set_negative_bit = _C._set_neg
share_storage, storage_id = _C._is_alias_of, _C._storage_id
swap_implementations = _C._swap_tensor_impl


def overwrite_metadata(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Give a tensor without data the storage, shape and strides of another such."""
    with _C._PreserveDispatchKeyGuard(), torch.no_grad():
        _C._set_meta_in_tls_dispatch_include(True)
        storage = like.untyped_storage()
        torch.ops.aten.set_.source_Storage_storage_offset(
            tensor, storage, like.storage_offset(), like.shape, like.stride()
        )


def write_unseen(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """A write that leaves no history and does not count as a new version."""
    with _C._AutoDispatchBelowADInplaceOrView():
        tensor.detach().copy_(value)


def coordinates(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A sparse matrix's entries, with their history, and their rows and columns."""
    if matrix.requires_grad:
        matrix = matrix.to_sparse_coo().coalesce()
        return matrix.values(), matrix.indices()
    matrix = matrix.to_sparse_coo()  # PyTorch's public getters would have it sorted first
    return matrix._values(), matrix._indices()


is_view = torch.Tensor._is_view
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu  # takes a shape, strides and a dtype


def likeness_test(tensors: list[torch.Tensor]) -> Callable[..., bool] | None:
    """A quick test that its arguments are tensors like these in all but their values.

    It compares class, shape, strides, dtype, device, `requires_grad` and dispatch keys. It refuses
    a tensor that is given twice. There is none for unusual tensors, on which PyTorch would abort.
    """
    for x in tensors:
        is_plain = type(x) is torch.Tensor or type(x) is torch.nn.Parameter
        if not is_plain or x.layout is not torch.strided or x.is_nested:
            return None
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check if guards.check(*tensors) else None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


# Modes

no_dispatch = torch.utils._mode_utils.no_dispatch
without_torch_function = _C.DisableTorchFunction
push_dispatch_mode = _C._push_on_torch_dispatch_stack
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports Dynamo; `hidden_from_dynamo` stands in


def pop_dispatch_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


function_mode_count = _C._len_torch_function_stack
dispatch_mode_count = _C._len_torch_dispatch_stack


def _dispatch_keys() -> tuple[Any, Any]:
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


@functools.cache
def _default_dispatch_keys() -> tuple[Any, Any]:
    found: list[tuple[Any, Any]] = []
    fresh = threading.Thread(target=lambda: found.append(_dispatch_keys()))
    fresh.start()
    fresh.join()
    return found[0]


@contextlib.contextmanager
def pristine_dispatcher() -> Iterator[None]:
    """PyTorch as a new thread finds it: no modes, no autocast, no inference mode, autograd on.

    Inside a dispatch mode autograd is otherwise off, whatever the grad mode says.
    """
    dispatch = [pop_dispatch_mode() for _ in range(dispatch_mode_count())]
    function = [pop_function_mode() for _ in range(_C._len_torch_function_stack())]
    try:
        with _C._InferenceMode(False), _C._ForceDispatchKeyGuard(*_default_dispatch_keys()):
            yield
    finally:
        for mode in reversed(function):
            push_function_mode(mode)
        for mode in reversed(dispatch):
            push_dispatch_mode(mode)


# Autograd and autocast

is_inside_torch_transform = _C._are_functorch_transforms_active
is_any_autocast_enabled = _C._is_any_autocast_enabled
autocast_off = _C._DisableAutocast
is_multithreaded_backward = _C._is_multithreading_enabled
set_multithreaded_backward = _C._set_multithreading_enabled
# Returns the previous setting.
suspend_saved_tensor_hooks = _C._autograd._saved_tensors_hooks_set_tracing


def detach_is_the_users() -> bool:
    """In a dispatch mode: whether `detach` was called by code, not by autograd saving a result."""
    return _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.PythonTLSSnapshot)


is_forward_mode_enabled = _C._is_fwd_grad_enabled


def has_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


_THREAD_FLAGS = {
    torch.is_grad_enabled: _C._set_grad_enabled,
    _C._is_fwd_grad_enabled: _C._set_fwd_grad_enabled,
    torch.is_autocast_cache_enabled: torch.set_autocast_cache_enabled,
    is_multithreaded_backward: set_multithreaded_backward,
}


def thread_state() -> tuple[Any, ...]:
    """All of this thread's settings that tracing changes."""
    hooks_off = suspend_saved_tensor_hooks(False)
    suspend_saved_tensor_hooks(hooks_off)
    flags, is_paused = [read() for read in _THREAD_FLAGS], dynamo_pause.is_held()
    return _dispatch_keys(), dispatch_modes(), function_modes(), hooks_off, flags, is_paused


def restore_thread_state(state: tuple[Any, ...]) -> None:
    keys, dispatch, function, hooks_off, flags, is_paused = state
    while dispatch_mode_count():
        pop_dispatch_mode()
    while _C._len_torch_function_stack():
        pop_function_mode()
    for mode in dispatch:
        push_dispatch_mode(mode)
    for mode in function:
        push_function_mode(mode)
    suspend_saved_tensor_hooks(hooks_off)
    for setter, flag in zip(_THREAD_FLAGS.values(), flags):
        setter(flag)
    # Only a guard can set the keys. The second remembers the first one's, and is left last.
    guards = [_C._ForceDispatchKeyGuard(*keys) for _ in range(2)]
    for guard in guards:
        guard.__enter__()
    for guard in guards:
        guard.__exit__(None, None, None)
    if not is_paused:
        dynamo_pause.end()


# Containers and modules

pytree_nodes: dict[Any, Any] = torch.utils._pytree.SUPPORTED_NODES
pytree_node_type: Callable[[Any], Any] = torch.utils._pytree._get_node_type
register_pytree_node = torch.utils._pytree.register_pytree_node


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def share_state(module: torch.nn.Module, source: torch.nn.Module) -> None:
    """Make `module` hold the very parameters, buffers and children of `source`."""
    for table in "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules":
        vars(module)[table] = getattr(source, table)


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


# make_fx


def is_making_fx() -> bool:
    has_proxies = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    return has_proxies or torch.compiler.is_exporting()


def are_values_hidden() -> bool:
    """Whether kernels are being recorded or faked, so that no Python may branch on a value."""
    if not dispatch_mode_count():
        return False
    return is_making_fx() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def switch_export_modes(on: bool) -> bool:
    """Whether the modes that `torch.export` puts above autograd see operators. Returns the last."""
    was_on = _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    if was_on != on:
        _C._dispatch_tls_set_dispatch_key_included(_C.DispatchKey.PreDispatch, on)
    return was_on


def without_mutation(run: Callable[..., Any], inputs: Any, *, keeps_views: bool) -> Any:
    """`run(*inputs)`, with the functional twin of each in-place operator that it calls."""
    wrapped = [torch._to_functional_tensor(x) for x in inputs]
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        torch._enable_functionalization(reapply_views=keeps_views)
        try:
            results = run(*wrapped)
            for result in filter(torch._is_functional_tensor, results):
                torch._sync(result)
        finally:
            torch._disable_functionalization()
    return [
        torch._from_functional_tensor(y) if torch._is_functional_tensor(y) else y for y in results
    ]


# Control flow


def version_of(tensor: torch.Tensor) -> int:
    """How often `tensor` was written to. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


fx_cond = torch.ops.higher_order.cond
fx_while_loop = torch.ops.higher_order.while_loop


def intercept_control_flow(applies: Callable[[], bool], stand_in: Callable[..., Any]) -> None:
    """While `applies()`, send `torch.cond` and its kind to `stand_in(name, *arguments)`."""
    utils: Any = importlib.import_module("torch._higher_order_ops.utils")
    original = utils._hop_compile_and_call

    @hidden_from_dynamo
    def intercepted(fn: Any, args: Any) -> Any:
        return stand_in(*_as_the_user_called(fn, args))

    def compile_and_call(fn: Any, args: Any, kwargs: Any = None) -> Any:
        return intercepted(fn, args) if applies() else original(fn, args, kwargs)

    utils._hop_compile_and_call = compile_and_call


def _as_the_user_called(fn: Any, args: Any) -> tuple[Any, ...]:
    """The operator's name, and its arguments as they were before PyTorch flattened them."""
    unflatten = torch.utils._pytree.tree_unflatten
    match fn.__name__:
        case "_cond_op_wrapper":
            return "cond", *args
        case "_while_loop_op_wrapper":
            test, step = (inspect.getclosurevars(flat).nonlocals for flat in args[:2])
            carried, _ = unflatten(args[2], step["in_spec"])
            return "while_loop", test["cond_fn"], step["body_fn"], carried
        case "run_flattened_scan":
            given = args[0].keywords
            init, xs = unflatten(args[1], given["spec_init"]), unflatten(args[2], given["spec_xs"])
            return "scan", given["combine_fn"], init, xs
        case "run_flattened_map":
            given = inspect.getclosurevars(fn).nonlocals
            xs, rest = unflatten(args[1], given["xs_spec"]), unflatten(args[2], given["args_spec"])
            return "map", lambda x: args[0](x, *rest), xs
    return (fn.__name__,)


# Compilers. They are slow to import.


def trace_to_fx(function: Callable[..., Any], inputs: Any, decompositions: Any) -> Any:
    """The ATen operators that `function` calls, found without computing anything."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*inputs)


def compile_with_inductor(module: Any, inputs: list[Any]) -> Callable[..., Any]:
    from torch._inductor import compile as inductor_compile

    return inductor_compile(module, inputs)


# Foreign code

flatten_tree = torch.utils._pytree.tree_flatten
unflatten_tree = torch.utils._pytree.tree_unflatten
spread_over_tree = torch.utils._pytree._broadcast_to_and_flatten
OpOverloadPacket = torch._ops.OpOverloadPacket
ModuleHookFunction = torch.nn.modules._functions.BackwardHookFunction
forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled
ERROR_NODE = "torch::autograd::Error"
next_node_number = _C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """A thread's autograd nodes are numbered in the order that they were made."""
    return node._sequence_nr()


def tensor_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    return tensor._backward_hooks or {}


def operator_name(op: Any) -> str:
    """`"library::name"`, for an overload or a packet."""
    return getattr(op, "overloadpacket", op)._qualified_op_name


def python_rules_of(op: Any) -> tuple[Any, Any, Any]:
    """The `setup_context`, `backward` and `vmap` of a `torch.library.custom_op`, or None."""
    found = torch._library.custom_ops.OPDEFS.get(operator_name(op))
    return (found._setup_context_fn, found._backward_fn, found._vmap_fn) if found else (None,) * 3


# Several processes


def message_device(group: Any) -> Any:
    """Where a process group's back end wants small messages."""
    return torch.distributed.distributed_c10d._get_object_coll_device(group)


def process_group(named: Any) -> Any:
    resolve = torch.distributed.distributed_c10d._resolve_process_group
    return resolve(named) if isinstance(named, str) else named  # type: ignore[arg-type]


before_replica_forward: Any = torch.nn.parallel.DistributedDataParallel._pre_forward
after_replica_forward: Any = torch.nn.parallel.DistributedDataParallel._post_forward


def copy_of_script(script: Any) -> Any:
    """A TorchScript function that has never run. A method's copy takes the module first."""
    return _C._create_function_from_graph(script.name, script.inlined_graph.copy())


def backward_pass_number() -> int:
    """Which run of autograd's engine this thread is in, or -1."""
    return _C._current_graph_task_id()


def has_other_users(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's storage. The storage's Python object counts too."""
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2
