"""Objects that behave as a `float` or an `int` does, and record what is computed from them.

They do not derive from those types, because C code reads a subclass's value without asking. A
`__class__` property satisfies `isinstance`.
"""

import builtins
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from plait.tracing.aten.integers import read_int
from plait.tracing.aten.linalg_errors import may_be_caught
from plait.tracing.core.symints import SYMBOLIC_TYPES, call_on_size
from plait.tracing.core.trace import tracing
from plait.tracing.guards.authors import Author, author_of
from plait.tracing.guards.conditions import INTEGERS, MISSING, NUMBERS, Substitute
from plait.tracing.numbers import operators
from plait.tracing.numbers.expressions import DOMAINS, Expression, StandIn, expression_of, pinned

# The pure functions of `math` that take floats.
MATH = frozenset(
    getattr(math, name)
    for name in (
        *("sqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "fabs"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "erf"),
        *("erfc", "gamma", "lgamma", "hypot", "fmod", "copysign", "radians", "degrees"),
        *("isnan", "isinf", "isfinite"),
    )
)


def stand_in(result: Any) -> Any:
    """Return a stand-in for an expression. Anything else is returned as it is."""
    if not isinstance(result, Expression):
        return result
    return (SymbolicInt if result.kind in INTEGERS else SymbolicFloat)(result)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Return `function(*operands)` for numbers, of which at least one is a stand-in."""
    given = [expression_of(x) if isinstance(x, StandIn) else x for x in operands]
    symbolic = [x for x in given if isinstance(x, Expression)]
    if all(x.is_constant for x in symbolic):
        return function(*map(pinned, operands))
    recorder = next(x for x in symbolic if not x.is_constant).recorder
    given = [recorder.size(x) if type(x) in SYMBOLIC_TYPES else x for x in given]
    result = recorder.apply(function, given)
    if isinstance(result, Expression) and result.is_late and function in DOMAINS:
        _check_domain(result, operands)
    return stand_in(result)


def _check_domain(result: Expression, operands: Sequence[Any]) -> None:
    """Make sure that a late expression raises where Python would.

    PyTorch's own formulas, such as an optimizer's bias correction, stay in their domains.
    """
    (position, test), last = DOMAINS[result.function], operands[-1]
    is_total = result.function is operator.pow and type(last) is int and last >= 0
    is_late = isinstance(x := operands[position], StandIn) and x._expression.is_late
    if not is_total and not is_called_by_library() and (is_late or not test(x, 0)):
        result.needs_check = True
        if not is_late or (tracing.trace is not None and may_be_caught(tracing.trace)):
            result.recorder.check_domain(result)


def is_called_by_library() -> bool:
    """Return whether the code that has called plait is PyTorch's, and not the user's."""
    frame: Any = sys._getframe()
    while (author := author_of(frame.f_code.co_filename)) is Author.PLAIT and frame.f_back:
        frame = frame.f_back
    return author is Author.LIBRARY


def _is_number(x: Any) -> bool:
    kind = type(x)
    return issubclass(kind, StandIn) or kind in NUMBERS or kind is bool or kind in SYMBOLIC_TYPES


def _binary(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        if _is_number(other):
            result = apply(function, *operands)
            is_named = function is operator.eq and result and type(self) is SymbolicInt
            if is_named and type(other) is int and not self._expression.is_late:
                pinned(self)  # it has one value on this path
            return result
        if hasattr(type(other), "__torch_function__") or other is None or _is_text(function, other):
            return NotImplemented
        return function(*map(pinned, operands))

    return method


def _is_text(function: Callable[..., Any], other: Any) -> bool:
    return type(other) is str and function in (operator.eq, operator.ne)


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: apply(function, self, *rest)


def _outcome(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method that must return a plain value. It guards that value."""
    return lambda self, *rest: pinned(apply(function, self, *rest))


class _PassesForBuiltin(type):
    """Makes `type(x) == float` true of a stand-in, and `type(x)(1)` a float."""

    builtin: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin

    def __hash__(cls) -> int:
        return hash(cls.builtin)

    def __call__(cls, value: Any = 0) -> Any:
        return super().__call__(value) if type(value) is Expression else cls.builtin(value)


class _Number(StandIn):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._expression.kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operators.call(func, args, kwargs or {})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and ufunc.nout == 1 and all(map(_is_number, inputs)):
            return apply(_OPERATORS.get(ufunc) or ufunc, *inputs)
        return getattr(ufunc, method)(*map(pinned, inputs), **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(pinned(self), dtype)

    def __getattr__(self, name: str) -> Any:
        kind = self._expression.kind
        if name.startswith("__") or not hasattr(kind, name):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        if name == "item":
            return lambda: apply(operator.index if kind in INTEGERS else float, self)
        return self if name == "real" else getattr(pinned(self), name)

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __copy__(self, memo: Any = None) -> Any:
        return self

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._expression.recorder.trace is not None:  # the bytes would be unlike a number's
            raise TypeError(f"cannot pickle a {type(self).__name__}")
        return self._expression.kind, (pinned(self),)

    def __str__(self) -> str:
        # JSON's encoder hands what is not a real number to `default`, which is often `str`.
        if sys._getframe(1).f_code.co_qualname == "JSONEncoder.iterencode":
            raise TypeError(f"a {type(self).__name__} is not JSON serializable")
        return apply(str, self)


# A NumPy scalar on the left of an operator calls the ufunc.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
}

for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_Number, f"__{_name}__", _binary(getattr(operator, _name)))
    setattr(_Number, f"__r{_name}__", _binary(getattr(operator, _name), is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Number, f"__{_name}__", _binary(getattr(operator, _name)))
for _function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
    setattr(_Number, f"__{_function.__name__}__", _unary(_function))
for _name in ("bool", "int", "repr", "format"):
    setattr(_Number, f"__{_name}__", _outcome(getattr(builtins, _name)))


class SymbolicFloat(_Number, metaclass=_PassesForBuiltin):
    """Stands for a float."""

    __slots__ = ()
    builtin = float


def _instruction() -> tuple[int, int]:
    """Return what identifies the instruction that has led to the caller of this function."""
    frame = sys._getframe(2)
    return id(frame), frame.f_lasti


class _UnlessParsedAsInt:
    """Hides `__torch_function__` from PyTorch's parser, if that has just called `__index__`.

    In `torch.zeros(n, 3)`, it would otherwise take `n` for the whole shape.
    """

    def __get__(self, number: Any, owner: Any = None) -> Any:
        if number is not None:
            indexed_at, number._indexed_at = number._indexed_at, None
            if indexed_at == _instruction():
                raise AttributeError
        return _Number.__torch_function__


class SymbolicInt(_Number, metaclass=_PassesForBuiltin):
    """Stands for an int."""

    __slots__ = ("_indexed_at",)
    builtin = int
    __torch_function__ = _UnlessParsedAsInt()

    def __init__(self, expression: Expression) -> None:
        super().__init__(expression)
        self._indexed_at: tuple[int, int] | None = None

    def __index__(self) -> int:
        self._indexed_at = _instruction()
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    __invert__ = _unary(operator.invert)


for _name in ("and", "or", "xor", "lshift", "rshift"):
    _function = getattr(operator, f"__{_name}__")
    setattr(SymbolicInt, f"__{_name}__", _binary(_function))
    setattr(SymbolicInt, f"__r{_name}__", _binary(_function, is_reflected=True))


class MathFunction(Substitute):
    """Takes the place of a function of `math`, which would ask a stand-in for its value."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = self.__wrapped__ = original
        self.__name__ = original.__name__

    def __call__(self, *args: Any) -> Any:
        if any(isinstance(x, StandIn) for x in args) and all(map(_is_number, args)):
            return apply(self.original, *args)
        if len(args) == 1 and type(args[0]) in SYMBOLIC_TYPES:
            return call_on_size(self.original, *args)
        return self.original(*args)


class Builtin(Substitute):
    """A global that hides the class `float`, `int` or `type` from one module, for stand-ins."""

    original = MISSING

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 else None
        if type(x) in SYMBOLIC_TYPES and self._kind is not type and not kwargs:
            return call_on_size(self._kind, x)
        if self._kind is int:
            return read_int(x) if isinstance(x, Tensor) and not kwargs else int(*args, **kwargs)
        if issubclass(type(x), StandIn):
            return x.__class__ if self._kind is type else apply(float, x)
        if self._kind is float and isinstance(x, Tensor) and x.numel() == 1:
            return float(x) if x.is_complex() else self(x.item())
        return self._kind(*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._kind)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self._kind)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (self._kind,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)


class MinOrMax(Substitute):
    """A global that hides `min` or `max` from one module. Those would guard which float wins."""

    original = MISSING

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kinds = [x.__class__ if issubclass(type(x), StandIn) else type(x) for x in args]
        if kinds == [float, float] and not kwargs and any(isinstance(x, StandIn) for x in args):
            return apply(self._function, *args)
        return self._function(*args, **kwargs)


BUILTINS = {"float": Builtin(float), "min": MinOrMax(min), "max": MinOrMax(max)}
BUILTINS["int"] = Builtin(int)
