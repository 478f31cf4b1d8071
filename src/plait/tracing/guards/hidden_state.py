"""What is known about state that C code keeps, where the walk cannot follow references."""

import _random
import builtins
import datetime
import io
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np

from plait.tracing.guards.conditions import MISSING, class_attribute, class_dict, mro_of

_IMMUTABLE_TYPE = 1 << 8
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
# The functions whose results come from outside the program, by `id`.
_OUTSIDE = {
    id(function): f"{module.__name__}.{name}".removeprefix("builtins.")
    for module, names in {
        time: (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "localtime", "gmtime"),
        os: ("urandom", "stat", "listdir", "scandir", "read", "getcwd"),
        builtins: ("open", "input"),
    }.items()
    for name in names
    if (function := getattr(module, name, None))
}
# The methods that read from outside the program. Their objects have harmless uses too.
_READING_METHODS = ("read", "readline", "readlines", "readinto", "getvalue")
_CLOCK_METHODS = ("now", "utcnow", "today")
_FILE = io.IOBase.__base__
# The modules whose C types keep nothing that changes, apart from references to other objects.
_TRANSPARENT = frozenset({
    "_abc", "_asyncio", "_collections", "_contextvars", "_struct", "_thread", "_weakref", "array",
    "builtins", "collections", "datetime", "decimal", "functools", "numpy", "operator", "os", "re",
    "sys", "time", "torch", "types", "typing", "weakref", "zoneinfo",
})  # fmt: skip
_READS_ATTRIBUTES = frozenset(map(id, [getattr, hasattr, vars]))
_PICKLES = frozenset(map(id, [pickle.dump, pickle.dumps]))


def is_immutable(kind: type) -> bool:
    """Return whether the attributes of a class cannot be assigned, as with built-in types."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def native_base(kind: type) -> type:
    """Return the first of `kind` and its bases that is implemented in C."""
    for base in mro_of(kind):
        new = class_dict(base).get("__new__")
        is_made_in_c = type(new) is BuiltinFunctionType and new.__self__ is base
        if is_made_in_c or is_immutable(base):
            return base
    return object


def is_file(item: Any) -> bool:
    """Return whether `item` is a file or another stream."""
    return _FILE in mro_of(type(item))


def is_opaque_iterator(item: Any) -> bool:
    """Return whether `item` is a generator, or an iterator that is implemented in C."""
    return class_attribute(native_base(type(item)), "__next__") is not MISSING


def outside_source(item: Any) -> tuple[str, tuple[str, ...]] | None:
    """If no guard can see the state of `item`, return a description of it.

    It comes with the methods that read that state. Without any, every use of `item` does.
    """
    if id(item) in _OUTSIDE:
        return _OUTSIDE[id(item)], ()
    if item is datetime.datetime or item is datetime.date:
        return "the clock", _CLOCK_METHODS
    kind = type(item)
    if is_file(item):
        return "a file", _READING_METHODS
    if is_opaque_iterator(item):
        return f"an iterator of type {kind.__name__}", ()
    module = str(native_base(kind).__module__)
    package = (str(kind.__module__) if module == "pybind11_builtins" else module).partition(".")[0]
    if package in _TRANSPARENT or callable(item) or has_buffer(item) or generator_state(item):
        return None
    return f"an object of the extension type {kind.__name__}", ()


def has_buffer(item: Any) -> bool:
    """Return whether `item` exposes memory that can change, as a `bytearray` does."""
    if type(class_attribute(type(item), "__buffer__")) is FunctionType:
        return False
    try:
        with memoryview(item):
            return type(item) is np.void or not issubclass(type(item), bytes | np.generic)
    except (TypeError, ValueError, BufferError):
        return False


def generator_state(item: Any) -> Callable[[Any], Any] | None:
    """If `item` is a random generator of Python's or NumPy's, return a reader of its state."""
    kind = type(item)
    if issubclass(kind, _random.Random):
        return _random.Random.getstate
    if "numpy.random" not in sys.modules:
        return None
    if issubclass(kind, np.random.RandomState):
        return lambda x: pickle.dumps(np.random.RandomState.get_state(x, legacy=False))
    if issubclass(kind, np.random.Generator):
        return lambda x: pickle.dumps(x.bit_generator.state)
    return (lambda x: pickle.dumps(x.state)) if issubclass(kind, np.random.BitGenerator) else None


def reads_any_attribute(function: Any, name: str) -> bool:
    """Return whether a C function, held under `name`, reads attributes that no bytecode shows."""
    if id(function) in _READS_ATTRIBUTES:
        return function.__name__ != name
    return id(function) in _PICKLES


def starts_a_task(code: CodeType) -> bool:
    """Return whether `code` hands work to another thread, whose reads are not watched."""
    return code.co_qualname in ("Thread.start", "ThreadPoolExecutor.submit")


def weak_target(item: Any) -> Any:
    """Return the object that a weak reference or a weak proxy refers to, or None if it has died."""
    if issubclass(type(item), weakref.ref):
        return weakref.ref.__call__(item)
    try:
        # A proxy shows its object only as the owner of a method.
        return item.__sizeof__.__self__
    except Exception:  # it has died, or has a `__getattribute__` of its own
        return None
