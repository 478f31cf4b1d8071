"""Calling a PyTorch function with stand-ins among its arguments.

A stand-in becomes a tensor with no axes, of the dtype that the number would be promoted to, so
autograd and the transforms need not know of it. A function that takes no tensor in that position is
written in terms of those that do. Any other gets the number's value, which is guarded.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.tracing.aten import fused_optimizers
from plait.tracing.aten.dispatch import redispatch
from plait.tracing.aten.overrides import from_data, get_item, set_item
from plait.tracing.core.modes import Recording, overrides
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.numbers.arrays import SymbolicArray, real_array, tracer_of
from plait.tracing.numbers.expressions import Expression, StandIn, expression_of, pinned
from plait.tracing.rng.sampling import dropout_mask

Rule = Callable[..., Any]

_FUNCTION_TYPES = (BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType)
_HALF = (torch.float16, torch.bfloat16)
# By a function's name, without underscores at its ends. A rule takes the function and its
# arguments, and may return `NotImplemented`.
_RULES: dict[str, Rule] = {}


def call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return `func(*args, **kwargs)`, where some of the arguments are or hold stand-ins."""
    args, kwargs = _mapped(_simplified, args), _mapped(_simplified, kwargs)
    if _holds_stand_in((args, kwargs)) and kwargs.get("out") is None:
        name = _name_of(func)
        rule = _for_each if name.startswith("foreach_") else _RULES.get(name)
        rule = rule if isinstance(func, _FUNCTION_TYPES) else None  # not one of `torch.ops`
        if rule and (result := _attempt(rule, func, args, kwargs)) is not NotImplemented:
            return result
    return func(*_mapped(pinned, args), **_mapped(pinned, kwargs))


def _attempt(rule: Rule, func: Any, args: Any, kwargs: Any) -> Any:
    try:
        return rule(func, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return NotImplemented  # the rule does not know this spelling of the arguments


def _name_of(func: Any) -> str:
    return getattr(func, "__name__", "").strip("_")


def _is_in_place(func: Any) -> bool:
    name = func.__name__
    return name.startswith("__i") if name.endswith("__") else name.endswith("_")


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    kind = type(x)
    if kind is dict:
        return {name: _mapped(function, item) for name, item in x.items()}
    if kind is slice:
        return slice(*_mapped(function, (x.start, x.stop, x.step)))
    is_sequence = kind is tuple or kind is list
    return kind([_mapped(function, item) for item in x]) if is_sequence else function(x)


def _holds_stand_in(x: Any) -> bool:
    found: list[bool] = []
    _mapped(lambda item: found.append(isinstance(item, StandIn)), x)
    return any(found)


def _simplified(x: Any) -> Any:
    """Replace a stand-in with its value, if that is a constant or no graph can take it here."""
    if not isinstance(x, StandIn):
        return x
    expression = expression_of(x)
    return pinned(x) if expression.is_constant or not expression.recorder.is_tracing() else x


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.integer | np.floating)


def _example(x: Any) -> Any:
    """Return a plain number that promotes as the number `x` does."""
    return (0 if isinstance(x, int | np.integer) else 0.0) if type(x) is not bool else x


def _tensor(x: Any, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Return a number as a tensor with no axes, and anything else as it is."""
    if isinstance(x, StandIn) and isinstance(x := _simplified(x), StandIn):
        expression = expression_of(x)
        return expression.recorder.tensor_of(expression).to(device, dtype)
    return torch.scalar_tensor(x, dtype=dtype, device=device) if _is_number(x) else x


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    """Return the dtype of arithmetic on these tensors and numbers."""
    tensors = sorted([x for x in operands if isinstance(x, Tensor)], key=lambda x: not x.ndim)
    first, *rest = tensors + [_example(x) for x in operands if _is_number(x)]
    dtype = torch.result_type(first, first)
    for x in rest:
        dtype = torch.promote_types(dtype, torch.result_type(first, x))
    return dtype


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


# Functions that take a tensor wherever they take a number


@_rule("eq", "ne", "lt", "le", "gt", "ge", "greater", "greater_equal", "less", "less_equal")
@_rule("not_equal", "xlogy", "copysign", "rfloordiv", "rmod", "floordiv", "ifloordiv", "mod")
@_rule("imod", "floor_divide", "remainder", "fmod", "pow", "ipow", "rpow", "lerp")
def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    operands = [*args, *kwargs.values()]
    dtype, device = _promoted(operands), _device_among(operands)
    if dtype.itemsize < 4 and not dtype.is_floating_point:
        return NotImplemented  # the number may not fit

    def converted(x: Any) -> Any:
        return _tensor(x, dtype, device)

    name = _name_of(func)
    if name in _REFLECTED:
        return _REFLECTED[name](*map(converted, args[::-1]))
    return func(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})


# Their methods are written in Python, and take only numbers.
_REFLECTED = {"rpow": operator.pow, "rmod": operator.mod, "rfloordiv": operator.floordiv}


def _device_among(operands: Sequence[Any]) -> torch.device | None:
    return next((x.device for x in operands if isinstance(x, Tensor)), None)


@_rule("mul", "imul", "rmul", "multiply", "div", "idiv", "truediv", "itruediv", "divide")
@_rule("true_divide")
def _arithmetic(func: Any, input: Any, other: Any, **kwargs: Any) -> Any:
    """Like `_pointwise`, but the number is not rounded to half precision."""
    if (dtype := _promoted([input, other])) not in _HALF:
        return _pointwise(func, input, other, **kwargs)
    wide = [x.float() if isinstance(x, Tensor) else x for x in (input, other)]
    result = _pointwise(func, *wide, **kwargs)
    return input.copy_(result) if _is_in_place(func) else result.to(dtype)


@_rule("add", "iadd", "radd", "sub", "isub", "subtract")
def _add(func: Any, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if not isinstance(other, Tensor):
        return _arithmetic(func, input, other if _is_one(alpha) else other * alpha)
    if not _holds_stand_in(alpha):
        return _arithmetic(func, input, other, alpha=alpha)
    dtype = _promoted([input, other])
    if _promoted([input, other, alpha]) != dtype:
        return NotImplemented  # PyTorch raises
    return _plus(func, input, other.to(_computed_in(dtype)) * alpha, dtype)


def _is_one(x: Any) -> bool:
    return type(x) is int and x == 1


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _HALF else dtype


def _plus(func: Any, x: Tensor, term: Tensor, dtype: torch.dtype) -> Tensor:
    return func(x, term) if _is_in_place(func) else func(x, term).to(dtype)


@_rule("addcmul", "addcdiv")
def _add_product(func: Any, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any) -> Any:
    dtype = _promoted([input, tensor1, tensor2])
    if not dtype.is_floating_point and not dtype.is_complex:
        return NotImplemented
    scaled = tensor1.to(_computed_in(dtype)) * value
    term = scaled * tensor2 if _name_of(func) == "addcmul" else scaled / tensor2
    return _plus(Tensor.add_ if _is_in_place(func) else Tensor.add, input, term, dtype)


_rule("rsub")(lambda func, input, other: _arithmetic(torch.sub, other, input))
_rule("rdiv", "rtruediv")(lambda func, x, other: x.reciprocal() * other)


@_rule("clamp", "clip", "clamp_min")
def _clamp(func: Any, input: Tensor, min: Any = None, max: Any = None) -> Any:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return NotImplemented
    dtype = _promoted([input, min, max])
    low, high = _tensor(min, dtype, input.device), _tensor(max, dtype, input.device)
    if _torch.CLAMP_PASSES_DERIVATIVE_AT_BOUND:
        return (Tensor.clamp_ if _is_in_place(func) else Tensor.clamp)(input, low, high)
    # At a bound that is a tensor, the derivative would be split between the two.
    y = input if low is None else torch.where((input <= low) | low.isnan(), low, input)
    y = y if high is None else torch.where((y >= high) | high.isnan(), high, y)
    return _returned(func, input, y)


_rule("clamp_max")(lambda func, input, max: _clamp(func, input, None, max))


def _returned(func: Any, x: Tensor, result: Tensor) -> Tensor:
    return x.copy_(result) if _is_in_place(func) else result


@_rule("where")
def _where(func: Any, *args: Any, **kwargs: Any) -> Any:
    names = ("input", "condition") if func is Tensor.where else ("condition", "input")
    given = dict(zip((*names, "other"), args), **kwargs)
    if given.keys() != {*names, "other"}:
        return NotImplemented
    mask, choices = given["condition"], [given["input"], given["other"]]
    return torch.where(mask, *[_tensor(x, _promoted(choices), mask.device) for x in choices])


# Filling and indexing

_rule("fill")(lambda func, input, value: func(input, _tensor(value, input.dtype, input.device)))


@_rule("masked_fill")
def _masked_fill(func: Any, input: Tensor, mask: Tensor, value: Any) -> Any:
    return func(input, mask, _tensor(value, input.dtype, input.device))


@_rule("index_fill")
def _index_fill(func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    return func(input, pinned(dim), index, _tensor(value, input.dtype, input.device))


@_rule("broadcast_tensors")
def _broadcast(func: Any, *operands: Any) -> Any:
    """Convert the numbers as `torch.distributions` would, which takes a stand-in for a tensor."""
    like = next((x for x in operands if isinstance(x, Tensor)), torch.zeros(()))
    return func(*[_tensor(x, like.dtype, like.device) for x in operands])


@_rule("full", "full_like", "new_full", "scalar_tensor")
def _full(func: Any, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Any:
    *first, value = (*args, kwargs.pop("fill_value")) if "fill_value" in kwargs else args
    if not isinstance(value, StandIn):
        return NotImplemented
    blank = func(*_mapped(pinned, first), _example(value), **_mapped(pinned, kwargs))
    return blank.fill_(_tensor(value, blank.dtype, blank.device)).requires_grad_(requires_grad)


@overrides(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_numbers(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    at = int(func is Tensor.new_tensor)
    if len(args) > at and type(args[at]) is SymbolicArray:
        return _from_array(trace, func, args, kwargs)
    if len(args) <= at or not _holds_stand_in(data := args[at]):
        return from_data(trace, func, *args, **kwargs)

    def blank(x: Any) -> Any:  # NumPy's types decide the dtype
        return x._expression.kind(0) if isinstance(x, StandIn) else x

    requires_grad = kwargs.pop("requires_grad", False)
    like = from_data(trace, func, *args[:at], _mapped(blank, data), *args[at + 1 :], **kwargs)
    parts = _mapped(lambda x: _tensor(x, like.dtype), data)
    stacked = from_data(trace, torch.tensor, [parts], dtype=like.dtype, device=like.device)
    return stacked[0].clone().requires_grad_(bool(requires_grad))


def _from_array(trace: Trace, func: Any, args: Any, kwargs: Any) -> Tensor:
    at = int(func is Tensor.new_tensor)
    if (tracer := tracer_of(args[at])) is None:
        return from_data(trace, func, *map(real_array, args), **kwargs)
    if func is torch.as_tensor or func is torch.asarray:
        return func(tracer, *args[1:], **kwargs)
    like = args[0] if at else tracer
    device, dtype = kwargs.get("device") or like.device, kwargs.get("dtype") or like.dtype
    return tracer.to(device, dtype, copy=True).requires_grad_(kwargs.get("requires_grad", False))


def _index_from(index: Any) -> Any:
    """Turn stand-ins into tensors where those select as an int does, and pin the others."""
    items = index if type(index) is tuple else (index,)
    scalars = [x for x in items if isinstance(x, StandIn)]
    rest = [x for x in items if not isinstance(x, StandIn)]
    is_basic = all(x is None or x is ... or type(x) is int or type(x) is slice for x in rest)
    if not is_basic or not all(isinstance(x, int | np.integer) for x in scalars):
        return _mapped(pinned, index)
    return tuple(
        _tensor(x, torch.int64) if isinstance(x, StandIn) else _mapped(pinned, x) for x in items
    )


@_rule("getitem")
def _get(func: Any, x: Tensor, index: Any) -> Any:
    assert tracing.trace is not None
    return get_item(tracing.trace, func, x, _index_from(index))


@_rule("setitem")
def _set(func: Any, x: Tensor, index: Any, value: Any) -> Any:
    assert tracing.trace is not None
    value = _tensor(value, x.dtype, x.device) if isinstance(value, StandIn) else value
    return set_item(tracing.trace, func, x, _index_from(index), value)


# Optimizers


def _for_each(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply the method that a `_foreach` function is named after to each tensor in turn."""
    name = func.__name__.removeprefix("_foreach_")
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    if name.startswith("addc") and (len(args) == 4 or "scalars" in kwargs):
        args, kwargs = args[:3], {"value": (*args[3:], *kwargs.values())[0]}
    if name.rstrip("_") not in _RULES or not hasattr(Tensor, name) or kwargs.keys() - _OPTIONS:
        return NotImplemented
    columns = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
    if len(set(map(len, columns))) != 1:
        return NotImplemented
    method = getattr(Tensor if columns[0] is args[0] else torch, name)

    def result(i: int) -> Tensor:
        row = [x[i] if isinstance(x, list | tuple) else x for x in (*args, *kwargs.values())]
        return call(method, row[: len(args)], dict(zip(kwargs, row[len(args) :])))

    results = tuple(map(result, range(len(columns[0]))))
    return args[0] if _is_in_place(func) else results


_OPTIONS = frozenset({"alpha", "value"})


@_rule("fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad")
def _fused_step(func: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return fused_optimizers.DEFINITIONS[func.__name__](*args, **kwargs)


# Functions that take only numbers


def _formula(*names: str) -> Callable[[Rule], Rule]:
    """Register `formula(input, *rest)` for a function of a float tensor, and its in-place form."""

    def register(formula: Rule) -> Rule:
        def rule(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.float64):
                return NotImplemented
            source = x.clone() if _is_in_place(func) else x  # autograd may save it
            y = _attempt(formula, source, args, kwargs)
            return y if y is NotImplemented else _returned(func, x, y)

        _rule(*names)(rule)
        return formula

    return register


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (losses, losses.mean(), losses.sum())[reduction]


@_formula("huber_loss")
def _huber(x: Tensor, target: Tensor, reduction: int = 1, delta: Any = 1.0) -> Any:
    if not delta > 0:
        return NotImplemented
    error = x - target
    inner = error.clamp(-delta, delta)
    return _reduced(inner * (error - 0.5 * inner), reduction)


@_formula("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int = 1, beta: Any = 1.0) -> Any:
    return _huber(x, target, reduction, beta) / beta if beta > 0 else NotImplemented


@_formula("cross_entropy_loss")
def _cross_entropy(x: Tensor, target: Tensor, weight: Any, *options: Any) -> Any:
    reduction, ignored, smoothing = options
    if weight is not None or target.is_floating_point() or not 0 <= smoothing <= 1:
        return NotImplemented
    logs, is_ignored = x.log_softmax(axis := min(x.ndim - 1, 1)), target == ignored
    uniform = -logs.mean(axis).masked_fill(is_ignored, 0)
    uniform = (uniform, uniform.sum() / (~is_ignored).sum(), uniform.sum())[reduction]
    name = ("none", "mean", "sum")[reduction]
    exact = torch.nn.functional.nll_loss(logs, target, ignore_index=ignored, reduction=name)
    return (1 - smoothing) * exact + smoothing * uniform


@_formula("softplus")
def _softplus(x: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    is_linear = (scaled := x * beta) > threshold
    return torch.where(is_linear, x, scaled.masked_fill(is_linear, 0).exp().log1p() / beta)


@_formula("hardtanh")
def _hardtanh(x: Tensor, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return torch.where(x <= min_val, min_val, torch.where(x >= max_val, max_val, x))


@_formula("elu")
def _elu(x: Tensor, alpha: Any = 1.0) -> Any:
    return torch.where(x > 0, x, x.masked_fill(x > 0, 0).expm1() * alpha)


_formula("leaky_relu")(lambda x, negative_slope: torch.where(x > 0, x, x * negative_slope))
_formula("threshold")(lambda x, threshold, value: torch.where(x <= threshold, value, x))


@_formula("scaled_dot_product_attention")
def _attention(query: Tensor, *args: Any, scale: Any, **kwargs: Any) -> Any:
    attend: Rule = torch.nn.functional.scaled_dot_product_attention
    return attend(query * scale, *_mapped(pinned, args), scale=1.0, **_mapped(pinned, kwargs))


@_formula("batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    (is_training, momentum, eps, uses_cudnn), running = options, [mean, variance]
    is_updating = is_training and x.numel() and mean is not None and variance is not None
    # With a momentum of 1, these become the statistics of the batch.
    first, second = [*map(torch.zeros_like, running)] if is_updating else running
    y = torch.batch_norm(x, weight, bias, first, second, is_training, 1.0, pinned(eps), uses_cudnn)
    for old, new in zip(running, (first, second)) if is_updating else ():
        assert tracing.trace is not None
        with Recording(tracing.trace):  # for `.data`, since the kernel increments no version
            old.data.copy_(old * (1 - momentum) + new * momentum)
    return y


@_rule("pad")
def _pad(func: Any, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if not isinstance(value, StandIn) or mode != "constant":
        return NotImplemented
    pad = _mapped(pinned, pad)
    is_added = func(torch.zeros_like(input, dtype=torch.bool), pad, mode, 1.0)
    return func(input, pad, mode, 0.0).masked_fill(is_added, value)


# Random numbers


class _Parameter:
    """A distribution's parameter. Each time that it is sampled, PyTorch asks for the value."""

    def __init__(self, expression: Expression) -> None:
        self._read = expression.recorder.reader_of(expression)
        self._slot = expression.recorder.early.index(expression)

    def __float__(self) -> float:
        return float(self._read())

    def __repr__(self) -> str:
        return f"number {self._slot}"


def _parameter(x: Any) -> Any:
    # A loop computes its samples in its own graph, where a parameter is a literal.
    bodies = (
        [level.options.control_flow for level in tracing.trace.lineage()] if tracing.trace else []
    )
    is_in_loop = any(body and body.draw for body in bodies)
    if isinstance(x, StandIn) and not expression_of(x).is_late and not is_in_loop:
        return _Parameter(expression_of(x))
    return pinned(x)


@_rule("bernoulli", "normal", "uniform", "exponential")
def _sample(func: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    """Fill a tensor, with the same numbers as in eager code."""
    trace = tracing.trace
    if func is torch.normal:
        return _attempt(_normal, generator, args, kwargs)
    if trace is None or not _is_in_place(func) or "a" in kwargs or "b" in kwargs:
        return NotImplemented
    (x, *args), packet = args, getattr(torch.ops.aten, func.__name__)  # type: ignore[assignment]
    op = packet.float if func.__name__ == "bernoulli_" else packet.default
    options = _mapped(_parameter, kwargs) | {"generator": generator}
    with Recording(trace):
        noise = torch.empty_like(x)
        redispatch(trace, op, noise, *map(_parameter, args), **options)
    return x.copy_(noise)


def _normal(generator: Any, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    if size is not None:
        return torch.empty(_mapped(pinned, size), **options).normal_(mean, std, generator=generator)
    if isinstance(std, Tensor) or not isinstance(mean, Tensor):
        return NotImplemented
    return mean.new_empty(mean.shape).normal_(0.0, std, generator=generator) + mean.detach()


@_rule("dropout")
def _dropout(func: Any, input: Tensor, p: Any, train: bool) -> Any:
    if not train and 0 <= p <= 1:
        return input
    trace = tracing.trace
    if not (input.is_cpu or input.is_cuda) or not 0 < p < 1 or not math.prod(input.shape):
        return NotImplemented
    if trace and input.is_cuda and not _is_in_place(func):  # eager code has a fused kernel
        return input * dropout_mask(trace, input, _parameter(p)) * (1 / (1 - p))
    noise = torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)
    return input.mul_(noise) if _is_in_place(func) else input * noise
