"""Showing symbolic sizes to PyTorch and to the user's Python.

PyTorch's C++ computes with a `torch.SymInt` by calling the methods of its `node`. Ours hand the
work to `ir.sizes`. The user's code gets subclasses that also pass for an `int` or a `float`.
"""

import builtins
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from plait import _torch
from plait.ir import sizes
from plait.ir.sizes import Formula, Symbolic, fixed, hint, resolved, unwrap

__all__ = ["SYMBOLIC_TYPES", "call_on_size", "for_python", "for_torch", "unwrap"]


class _SizeNode:
    """PyTorch's `SymNode` interface for a number, which may be a constant."""

    __slots__ = ("number",)
    shape_env = None

    def __init__(self, number: Any) -> None:
        self.number = number

    def is_float(self) -> bool:
        return isinstance(self.number, Formula | float)

    def is_int(self) -> bool:
        return not self.is_float()

    def is_bool(self) -> bool:
        return False

    is_nested_int = is_constant = is_bool

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    @property
    def hint(self) -> Any:
        return hint(self.number)

    _hint = hint

    @property
    def expr(self) -> Any:
        return sys.modules["sympy"].Symbol(sizes.code_of(self.number))  # who asks has imported it

    def sym_sum(self, nodes: Any) -> "_SizeNode":
        return _SizeNode(sum(node.number for node in nodes))

    def maybe_as_int(self) -> int | None:
        return number if type(number := resolved(self.number)) is int else None

    def guard_int(self, *place: Any) -> Any:
        return sizes.guarded(self.number)

    int_ = guard_float = guard_int

    def wrap_int(self, number: Any) -> "_SizeNode":
        return _SizeNode(number)

    wrap_float = wrap_int

    def wrap_bool(self, holds: bool) -> "_ConditionNode":
        return _ConditionNode(holds)

    def clone(self) -> "_SizeNode":
        return self

    def __repr__(self) -> str:
        return str(self.hint)  # for PyTorch's error messages

    str = _graph_repr = __repr__

    def eq(self, other: "_SizeNode") -> "_ConditionNode":
        a, b = self.number, other.number
        if a == b or sizes.is_known_less(a, b) or sizes.is_known_less(b, a):
            return _ConditionNode(a == b)
        return _ConditionNode(lambda: sizes.equal(a, b))

    def lt(self, other: "_SizeNode") -> "_ConditionNode":
        a, b = self.number, other.number
        return _ConditionNode(a != b and (sizes.is_known_less(a, b) or (lambda: a < b)))

    def ne(self, other: "_SizeNode") -> "_ConditionNode":
        return self.eq(other).sym_not()

    def gt(self, other: "_SizeNode") -> "_ConditionNode":
        return other.lt(self)

    def le(self, other: "_SizeNode") -> "_ConditionNode":
        return other.lt(self).sym_not()

    def ge(self, other: "_SizeNode") -> "_ConditionNode":
        return self.lt(other).sym_not()


def _node_method(function: Callable[..., Any]) -> Callable[..., _SizeNode]:
    return lambda *nodes: _SizeNode(function(*[node.number for node in nodes]))


_NODE_METHODS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mod": operator.mod,
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": abs,
    "floordiv int_floordiv": operator.floordiv,
    "truediv int_truediv float_truediv": operator.truediv,
    "pow float_pow pow_by_natural": operator.pow,
    "sym_min": min,
    "sym_max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sym_float": lambda x: x * 1.0,
    "sym_sqrt": lambda x: x**0.5,
}
for _names, _function in _NODE_METHODS.items():
    for _name in _names.split():
        setattr(_SizeNode, _name, _node_method(_function))


class _ConditionNode:
    """PyTorch's `SymNode` interface for a comparison. It adds a guard only once it is decided.

    `test` is a bool if the answer is the same for all sizes, and otherwise a function.
    """

    __slots__ = ("test",)
    expr = shape_env = hint = _hint = None  # PyTorch then takes it that nothing can be proved

    def __init__(self, test: bool | Callable[[], bool]) -> None:
        self.test = test

    def is_bool(self) -> bool:
        return True

    has_hint = is_symbolic = is_bool

    def is_int(self) -> bool:
        return False

    is_float = is_nested_int = is_int

    def is_constant(self) -> bool:
        return isinstance(self.test, bool)

    def guard_bool(self, *place: Any) -> bool:
        return self.test if isinstance(self.test, bool) else bool(self.test())

    bool_ = expect_true = guard_or_false = guard_or_true = guard_size_oblivious = guard_bool

    def statically_known_true(self, *place: Any) -> bool:
        return self.test is True

    def wrap_bool(self, holds: bool) -> "_ConditionNode":
        return _ConditionNode(holds)

    def wrap_int(self, number: int) -> _SizeNode:
        return _SizeNode(number)

    def clone(self) -> "_ConditionNode":
        return self

    def __repr__(self) -> str:
        return str(self.guard_bool())

    str = _graph_repr = __repr__

    def sym_not(self) -> "_ConditionNode":
        test = self.test
        return _ConditionNode(not test if isinstance(test, bool) else lambda: not test())

    def sym_or(self, other: "_ConditionNode") -> "_ConditionNode":
        if self.test is True or other.test is False:
            return self
        if other.test is True or self.test is False:
            return other
        return _ConditionNode(lambda: self.guard_bool() or other.guard_bool())

    def sym_and(self, other: "_ConditionNode") -> "_ConditionNode":
        return self.sym_not().sym_or(other.sym_not()).sym_not()

    def eq(self, other: "_ConditionNode") -> "_ConditionNode":
        return _ConditionNode(self.guard_bool() == other.guard_bool())

    def ne(self, other: "_ConditionNode") -> "_ConditionNode":
        return self.eq(other).sym_not()

    def sym_ite(self, if_true: Any, if_false: Any) -> Any:
        return if_true if self.guard_bool() else if_false


def _with_values(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    leaves, structure = _torch.flatten_tree((args, kwargs or {}))
    leaves = [fixed(x.node.number) if isinstance(x, _PythonNumber) else x for x in leaves]
    args, kwargs = structure.unflatten(leaves)
    return func(*args, **kwargs)


class _OutsideTraces:
    """A `__torch_function__` that gives real kernels a size's value, and is absent in a trace.

    In `x / n` on a real tensor, PyTorch would silently use a dummy number for a symbolic `n`.
    """

    def __get__(self, number: Any, owner: Any = None) -> Any:
        if number is None or _torch.dispatch_mode_count():
            raise AttributeError("__torch_function__")
        return _with_values


class _PythonNumber:
    """What makes a symbolic size act as a Python number. What has no symbolic form fixes it."""

    node: _SizeNode

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.node.is_float() else int

    __torch_function__ = _OutsideTraces()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.__class__, name):
            raise AttributeError(f"'{self.__class__.__name__}' object has no attribute '{name}'")
        return getattr(fixed(self.node.number), name)

    def __hash__(self) -> int:
        # Code that is written for PyTorch's symbolic sizes, as einops is, skips its cache on this.
        if "TypeError" in sys._getframe(1).f_code.co_names:
            raise TypeError("unhashable type: non-nested SymInt")
        return hash(fixed(self.node.number))

    def __eq__(self, other: object) -> Any:
        return _combine(sizes.equal, self, other)

    def __ne__(self, other: object) -> Any:
        return _combine(lambda a, b: not sizes.equal(a, b), self, other)

    def __bool__(self) -> bool:
        return bool(self.node.number)

    def __round__(self, digits: Any = None) -> Any:
        number = self.node.number
        return for_python(round(number)) if digits is None else round(fixed(number), digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(fixed(self.node.number), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (fixed(self.node.number),)

    def __copy__(self, memo: Any = None) -> Any:
        return self

    __deepcopy__ = __copy__


def _combine(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply `function` to numbers. A tensor or a sequence is left to its own reflected method."""
    numbers = [x.item() if isinstance(x, np.number) else unwrap(x) for x in operands]
    if all(type(x) in (int, float, bool) or isinstance(x, Symbolic) for x in numbers):
        return for_python(function(*numbers))
    is_foreign = any(isinstance(x, complex | np.ndarray) for x in numbers)
    return function(*map(_fixed, numbers)) if is_foreign else NotImplemented


def _fixed(x: Any) -> Any:
    return fixed(x) if isinstance(x, Symbolic) else x


def _define(name: str, function: Callable[..., Any], *, is_reflected: bool = False) -> None:
    setattr(_PythonNumber, f"__{name}__", lambda *xs: _combine(function, *xs))
    if is_reflected:
        setattr(_PythonNumber, f"__r{name}__", lambda a, b: _combine(function, b, a))


def _on_fixed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: function(*[_fixed(unwrap(x)) for x in xs])


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    _define(_name, getattr(operator, _name), is_reflected=True)
for _name in "and", "or", "xor", "lshift", "rshift":
    _define(_name, _on_fixed(getattr(operator, f"__{_name}__")), is_reflected=True)
for _name in "lt", "le", "gt", "ge", "neg", "pos", "abs":
    _define(_name, getattr(operator, _name))
for _name in "floor", "ceil", "trunc", "sym_min", "sym_max", "sym_float", "sym_sqrt":
    _define(_name, lambda *xs, name=_name: getattr(_SizeNode, name)(*map(_SizeNode, xs)).number)
_define("divmod", lambda a, b: (for_python(a // b), for_python(a % b)), is_reflected=True)
for _name in "int", "float", "complex", "repr", "str", "format":
    setattr(_PythonNumber, f"__{_name}__", _on_fixed(getattr(builtins, _name)))
_define("invert", lambda x: -1 - x)


class SizeInt(_PythonNumber, torch.SymInt):
    """A symbolic size, as the user's code gets it."""


class SizeFloat(_PythonNumber, torch.SymFloat):
    """A float that the user's code has computed from symbolic sizes."""


SYMBOLIC_TYPES = frozenset({torch.SymInt, torch.SymFloat, SizeInt, SizeFloat})


def call_on_size(function: Callable[[Any], Any], size: Any) -> Any:
    """Return `function(size)`, for `int`, `float` or a function of `math`. Those would fix it."""
    number = unwrap(size)
    if function is int or function is float:
        return for_python(math.trunc(number) if function is int else number * 1.0)
    if function.__name__ in ("sqrt", "log", "log2", "log10"):
        return for_python(sizes.of_positive(function.__name__, number))
    return function(size)


def for_torch(x: Any) -> Any:
    """Return a `Symbolic` as a `torch.SymInt` or `torch.SymFloat`, and anything else as it is."""
    if not isinstance(x := resolved(x), Symbolic):
        return x
    if (shown := x.env.shown(x)) is not None:
        return shown
    return (torch.SymFloat if isinstance(x, Formula) else torch.SymInt)(_SizeNode(x))


def for_python(x: Any) -> Any:
    """Return a symbolic size, ours or PyTorch's form of ours, as the user's code should see it."""
    if not isinstance(x := resolved(unwrap(x)), Symbolic):
        return x
    if (shown := x.env.shown(x)) is not None:
        return shown
    return (SizeFloat if isinstance(x, Formula) else SizeInt)(_SizeNode(x))
