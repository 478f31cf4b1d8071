"""Process groups, and the bookkeeping of `DistributedDataParallel`."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.utils
from torch.overrides import handle_torch_function, has_torch_function

from plait._torch.patching import redirect

ddp_post_forward: Any = torch.nn.parallel.DistributedDataParallel._post_forward

# The device of each group's latest message.
_message_devices: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()
_FORMER_NAMES = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}


def collective(name: str) -> Any:
    """Return the function of `torch.distributed` that has this name in the newest PyTorch."""
    found = getattr(torch.distributed, name, None)
    return found or getattr(torch.distributed, _FORMER_NAMES[name])


def add_function_hook(function: Any, applies: Callable[[], bool]) -> None:
    """Let function modes see a collective while `applies()`. Older PyTorch shows them only a few.

    They get it in PyTorch's form: the tensors by position, and every option by name.
    """
    inner = inspect.unwrap(function)
    if "handle_torch_function" in inner.__code__.co_names:
        return
    signature = inspect.signature(inner)
    required = [name for name, x in signature.parameters.items() if x.default is x.empty]

    def hooked(original: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        operands = [bound.arguments.pop(name) for name in required]
        if not has_torch_function(operands):
            return original(*args, **kwargs)
        return handle_torch_function(function, operands, *operands, **bound.arguments)

    redirect(inner, applies, hooked)


def message_device(group: Any, tensors: Sequence[torch.Tensor] = ()) -> torch.device:
    """Return the device that the group's back end needs a small message about `tensors` to be on.

    Each rank must use its own GPU, which is the current one only if the program has made it so.
    """
    group = group or torch.distributed.group.WORLD
    kind = torch.device(torch.distributed.distributed_c10d._get_object_coll_device(group))
    known = [group.bound_device_id, *(x.device for x in tensors), _message_devices.get(group)]
    device = _message_devices[group] = next((x for x in known if x and x.type == kind.type), kind)
    return device


def process_group(named: Any) -> Any:
    """Return the process group with this name. A group is returned as it is."""
    resolve = torch.distributed.distributed_c10d._resolve_process_group
    return resolve(named) if isinstance(named, str) else named  # type: ignore[arg-type]


def ddp_pre_forward(wrapper: Any) -> None:
    """Do what precedes a forward pass of `wrapper`, apart from moving the arguments."""
    wrapper._pre_forward(None)  # with `device_ids`, it needs an argument


def ddp_arguments(wrapper: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return a call's arguments on the device of `wrapper`, if it has `device_ids`."""
    if not wrapper.device_ids or not (args or kwargs):
        return args, kwargs
    (args,), (kwargs,) = torch.distributed.utils._to_kwargs(args, kwargs, wrapper.device, False)
    return args, kwargs


def ddp_begin_forward(wrapper: Any, is_grad_enabled: bool, is_synced: bool) -> None:
    """Do the communication of a forward pass, without making the reducer expect a backward pass."""
    was_synced, wrapper.require_backward_grad_sync = wrapper.require_backward_grad_sync, is_synced
    try:
        with torch.set_grad_enabled(is_grad_enabled):
            ddp_pre_forward(wrapper)
    finally:
        wrapper.require_backward_grad_sync = was_synced
    wrapper.require_forward_param_sync = is_grad_enabled and is_synced


def ddp_broadcast_buffers(wrapper: Any) -> list[torch.Tensor]:
    """Return the buffers that a forward pass of `wrapper` may overwrite with those of rank 0."""
    return list(wrapper.module.buffers()) if wrapper.broadcast_buffers else []


def ddp_unusual_option(wrapper: Any) -> str | None:
    """Return an option of `wrapper` that acts outside its usual exchanges, if it has one."""
    hooks = [getattr(hook, "__module__", "") for hook, _ in wrapper._comm_hooks]
    options = {
        "static_graph": wrapper.static_graph,
        "mixed_precision": wrapper.mixed_precision is not None,
        "a hook for buffers": hasattr(wrapper, "buffer_hook"),
        "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
        "a Python reducer": wrapper._use_python_reducer,
        "an optimizer in its hook": any(x.endswith(("overlap_hooks", "zero_hook")) for x in hooks),
    }
    return next((name for name, is_set in options.items() if is_set), None)
