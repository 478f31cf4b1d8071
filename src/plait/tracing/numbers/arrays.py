"""A stand-in for a NumPy array among the arguments, whose contents the trace must not depend on.

It has a tracer for the array, which `torch.from_numpy` and `torch.as_tensor` return. Any other use
gets the real array, and is noted. It does not derive from `ndarray`, whose memory C code reads
without asking.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from plait import _torch
from plait.tracing.guards.conditions import Substitute

_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32")
} | {np.dtype(float): torch.float64, np.dtype(complex): torch.complex128}


def has_tensor(array: Any) -> bool:
    """Return whether `array` is one whose memory a tensor can share."""
    if type(array) is not np.ndarray or array.dtype not in _DTYPES or not array.flags.writeable:
        return False
    return all(stride >= 0 and not stride % array.itemsize for stride in array.strides)


@dataclass
class ArrayUse:
    """What the function has done with one array, and with the views of it."""

    array: Any
    seen: bytes | None = None  # its contents when NumPy was first given it
    is_tensor: bool = False  # whether PyTorch has been given its tracer


class SymbolicArray(NDArrayOperatorsMixin, Substitute):
    """Stands for the array `original`, which is the argument of `use` or is made from it."""

    def __init__(self, original: Any, tracer: Tensor | None, use: ArrayUse) -> None:
        vars(self).update(original=original, _tracer=tracer, _use=use)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def _real(self) -> Any:
        if self._use.seen is None:
            self._use.seen = self._use.array.tobytes()
        return self.original

    @property
    def _is_traced(self) -> bool:
        return self._use.seen is None

    def _derived(self, on_array: Callable[[Any], Any], on_tensor: Callable[[Tensor], Any]) -> Any:
        if not self._is_traced or not has_tensor(made := on_array(self.original)):
            return on_array(self._real())
        return SymbolicArray(made, on_tensor(self._tracer), self._use)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "ndim", "itemsize"):
            return getattr(self.original, name)
        if name.startswith("__"):
            raise AttributeError(name)
        if self._is_traced and name in ("shape", "size"):
            return tuple(self._tracer.shape) if name == "shape" else self._tracer.numel()
        return getattr(self._real(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real(), name, value)

    def __len__(self) -> int:
        return (self._tracer if self._is_traced else self.original).__len__()

    def __getitem__(self, index: Any) -> Any:
        get = operator.itemgetter(index)
        items = index if type(index) is tuple else (index,)
        is_basic = all(x is None or x is ... or type(x) in (int, slice) for x in items)
        return self._derived(get, get) if is_basic else get(self._real())

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or np.dtype(dtype) not in _DTYPES:
            return self._real().astype(dtype, *args, **kwargs)
        own = _DTYPES[np.dtype(dtype)]
        return self._derived(lambda x: x.astype(dtype), lambda x: x.to(own, copy=True))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._real(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _with_arrays(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _with_arrays(func, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _with_arrays(func, args, kwargs or {})


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *args: _with_arrays(getattr(self._real(), name), args, {})


for _name in (
    *("iter", "setitem", "contains", "bool", "int", "float", "complex", "index", "repr", "str"),
    *("format", "copy", "deepcopy", "reduce_ex"),
):
    setattr(SymbolicArray, f"__{_name}__", _delegate(f"__{_name}__"))


def real_array(x: Any) -> Any:
    """Return the array that a stand-in is for, and anything else as it is."""
    return x._real() if type(x) is SymbolicArray else x


def _with_arrays(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves, structure = _torch.flatten_tree((args, kwargs))
    args, kwargs = structure.unflatten([*map(real_array, leaves)])
    return function(*args, **kwargs)


def tracer_of(x: SymbolicArray) -> Tensor | None:
    """Return a new tracer that shares the memory of `x`, unless NumPy has had the real array."""
    if not x._is_traced:
        return None
    x._use.is_tensor = True
    return x._tracer.detach()


class FromNumpy(Substitute):
    """Takes the place of `torch.from_numpy`, which no mode sees."""

    original = staticmethod(torch.from_numpy)

    def __call__(self, array: Any) -> Tensor:
        tracer = tracer_of(array) if type(array) is SymbolicArray else None
        return self.original(real_array(array)) if tracer is None else tracer
