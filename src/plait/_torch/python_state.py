"""Reading the state that PyTorch keeps for Python code, so that it can be guarded."""

import os
import re
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType
from typing import Any

import torch

from plait._torch.modes import autocast_dtypes

_C: Any = torch._C

# Returns a number that grows whenever a dict's items change.
dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version

# The attributes in which a module keeps what `Module.__getattr__` finds.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# The attributes of a tensor, besides its type and `.grad`, that can change in place.
TENSOR_FLAGS = ("is_leaf", "retains_grad", "_version")
# The attributes of an operator that the Python dispatcher fills.
OPERATOR_CACHES = ("_dispatch_cache",)

_LAYERS = os.path.dirname(torch.nn.modules.module.__file__)
_STATELESS = re.compile(
    r"_(refs|prims|prims_common|decomp|meta_registrations)\b"
    r"|fx.experimental.sym_node|autograd.profiler\.py"
)
_SETTING = re.compile(
    r"get_num_\w*threads|is_(anomaly|inference_mode)\w*_enabled|_get_\w*"
    r"(_enabled|_allow_tf32|_benchmark|deterministic\w*|_precision|qengine|warnAlways)"
)


def _versions_follow_attributes() -> bool:
    """Return whether changing an attribute changes its dict's version. In Python 3.13.0, no."""
    item = type("Probe", (), {})()
    item.old = 0
    versions = [dict_version(vars(item))]
    for change, *arguments in (setattr, "old", 1), (setattr, "new", 1), (delattr, "old"):
        change(item, *arguments)
        versions.append(dict_version(vars(item)))
    return len(set(versions)) == len(versions)


# The most attributes that an instance can keep in itself, and change without its dict's knowledge.
_MOST_UNVERSIONED = 0 if _versions_follow_attributes() else 30


def has_dict_version(table: dict[Any, Any]) -> bool:
    """Return whether the next change to `table` is sure to change its `dict_version`."""
    # From Python 3.12, `update` on an empty dict does not.
    return dict.__len__(table) > (_MOST_UNVERSIONED if type(table) is dict else 0)


def module_tables(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the dicts of parameters, buffers and children among a module's `attributes`."""
    return [attributes[name] for name in _MODULE_TABLES if type(attributes.get(name)) is dict]


def implicit_attributes(kind: type) -> tuple[str, ...]:
    """Return the attributes that a module of this class reads, though no bytecode loads them."""
    if issubclass(kind, torch.nn.parallel.DistributedDataParallel):  # plait replaces its `forward`
        return (*_MODULE_TABLES, "module", "require_backward_grad_sync")
    return (*_MODULE_TABLES, "_c") if issubclass(kind, torch.jit.ScriptModule) else _MODULE_TABLES


def is_layer_code(code: CodeType) -> bool:
    """Return whether `code` belongs to one of PyTorch's layers."""
    return code.co_filename.startswith(_LAYERS)


def is_stateless_file(path: str) -> bool:
    """Return whether this file of PyTorch's only works out shapes, or marks profiler ranges."""
    return bool(_STATELESS.match(path))


def is_argument_error(error: Exception) -> bool:
    """Return whether PyTorch took an object with `__index__` for an int, and then failed."""
    return "python_arg_parser" in str(error)


def is_global_hook_table(name: str) -> bool:
    """Return whether PyTorch's global of this name holds hooks that run for every module."""
    return name.startswith("_global_") and "hooks" in name


def setting_getter(function: BuiltinFunctionType) -> Callable[[], Any] | None:
    """If `function` reads a global setting that no cache key includes, return a getter for that."""
    if function is torch.is_autocast_enabled:  # it may ask about a device that the machine lacks
        return autocast_dtypes
    name = function.__name__
    return function if vars(_C).get(name) is function and _SETTING.fullmatch(name) else None


def default_device() -> torch.device | None:
    """Return the device that `torch.set_default_device` or `with torch.device(...)` has set."""
    for i in reversed(range(_C._len_torch_function_stack())):
        if type(mode := _C._get_function_stack_at(i)).__name__ == "DeviceContext":
            return mode.device
    return None


def current_gpu() -> int:
    """Return the index that the device "cuda" stands for, without initialising CUDA."""
    is_usable = torch.cuda._initialized and not torch.cuda._is_in_bad_fork()
    return _C._cuda_getDevice() if is_usable else 0


def script_module_of(item: Any) -> Any:
    """Return the C++ module that `item` is, or is a method of, or else None."""
    if type(item) is _C.ScriptMethod:
        return item.owner
    return item if type(item) is _C.ScriptModule else None


def script_reader(module: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that reads the attributes of a C++ module like this and of its children.

    It returns them as nested tuples. Their names are fixed by the module's type.
    """
    listed = _C._jit_debug_module_iterators(module)
    readers = {name: script_reader(child) for name, child in listed["named_children"]}
    names = [(name, readers.get(name, _frozen)) for name, _ in listed["named_attributes"]]
    return lambda module: tuple([read(module.getattr(name)) for name, read in names])


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    if isinstance(value, _C.ScriptObject):  # its wrapper is new each time
        return value._type().qualified_name()
    if torch.jit._state._get_script_class(type(value)) is not None:
        return _frozen(vars(value))
    return value
