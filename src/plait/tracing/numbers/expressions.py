"""Recording what Python computes from numbers that change.

An *early* expression depends only on the call's arguments and on Python state. Later calls compute
it in Python before the graph runs, so it may be any pure function, and it reaches the graph as an
operand. A *late* one depends on a tensor's `item()`, and is computed in the graph, in double
precision.

To *pin* an expression is to guard its value, which makes it a constant for the rest of the trace.
A comparison is an expression that is pinned at once, so it guards only its outcome.
"""

import contextlib
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.tracing.core.modes import Recording, untraced
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.execute.concretization import concretize, evaluate
from plait.tracing.guards.conditions import INTEGERS, MISSING, NUMBERS, Substitute
from plait.tracing.rng.draws import Draw

_CPU = torch.device("cpu")
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
# The functions that a graph can compute, each with its equivalent for tensors.
IN_GRAPH: dict[Any, Callable[..., Tensor]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)},
    **{f: f for f in (operator.floordiv, operator.mod, operator.neg, operator.pos, abs)},
    **{f: f for f in COMPARISONS},
    **{
        getattr(module, name): getattr(torch, name)
        for module in (math, np)
        for name in (
            "sqrt",
            "exp",
            "log",
            "log2",
            "log10",
            "sin",
            "cos",
            "tanh",
            "isnan",
            "isinf",
            "isfinite",
        )
    },
    bool: lambda x: x != 0,
    float: lambda x: x,
    # Python keeps the first operand unless the second wins, which matters for NaN.
    min: lambda x, y: torch.where(y < x, y, x),
    max: lambda x, y: torch.where(y > x, y, x),
}
# Where Python raises and a graph would not: the operand to compare with 0, and the comparison.
DOMAINS: dict[Any, tuple[int, Any]] = {
    **dict.fromkeys([operator.truediv, operator.floordiv, operator.mod], (1, operator.ne)),
    **dict.fromkeys([operator.pow, math.log, math.log2, math.log10], (0, operator.gt)),
    math.sqrt: (0, operator.ge),
}
_INVERTIBLE = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, float)
_LATE_KINDS = (float, int, np.float64, bool, np.bool_)
_from_numpy = torch.from_numpy
_serial = itertools.count()


class Expression:
    """A number of type `kind`: `function(*operands)`, or else an input that comes from `source`.

    The source of an early input is the position of an argument, or a place. That of a late one is
    a tracer. The `value` of a late expression is `MISSING` until something needs it.
    """

    __slots__ = (
        *("__weakref__", "function", "is_late", "is_pinned", "is_used", "kind", "operands"),
        *("needs_check", "recorder", "serial", "source", "tensor", "value"),
    )

    def __init__(
        self,
        recorder: "Recorder",
        kind: type,
        value: Any = MISSING,
        function: Any = None,
        operands: Sequence[Any] = (),
        source: Any = None,
    ) -> None:
        self.recorder, self.kind, self.value = recorder, kind, value
        self.function, self.operands, self.source = function, operands, source
        self.serial, self.is_late = next(_serial), value is MISSING
        self.is_pinned = self.is_used = False
        self.needs_check = False  # whether a graph must guard that the operands are in the domain
        self.tensor: Tensor | None = None  # its tracer, once it has one in the outermost trace

    @property
    def is_constant(self) -> bool:
        return self.is_pinned or self.recorder.trace is None


class StandIn(Substitute):
    """What the traced code holds in place of a number. `stand_ins` gives it a number's methods."""

    __slots__ = ("__weakref__", "_expression")

    def __init__(self, expression: Expression) -> None:
        self._expression = expression
        expression.recorder.stand_ins.append(weakref.ref(self))
        expression.recorder.has_ints |= expression.kind in INTEGERS

    @property
    def original(self) -> Any:
        return self._expression.value


def expression_of(number: StandIn) -> Expression:
    """Return the expression of a stand-in, and note that the traced code has used it."""
    expression = number._expression
    expression.is_used = True
    return expression


def pinned(number: Any) -> Any:
    """Return the value of a stand-in, and guard it. Anything else is returned as it is."""
    if not isinstance(number, StandIn):
        return number
    expression = expression_of(number)
    return expression.recorder.pin(expression)


def late_ancestors(expressions: Iterable[Any], stops: Callable[[Expression], bool]) -> list[Any]:
    """Return the late expressions that these depend on, operands first, short of any `stops`."""
    found: dict[int, Expression] = {}
    pending = list(expressions)
    while pending:
        x = pending.pop()
        if isinstance(x, Expression) and x.is_late and x.serial not in found and not stops(x):
            found[x.serial] = x
            pending += x.operands
    return [found[serial] for serial in sorted(found)]


def dtype_of(kind: type) -> torch.dtype:
    """Return the dtype in which a graph holds a number of this type."""
    return torch.int64 if kind in INTEGERS else torch.float64


class Recorder:
    """The expressions of one reused trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace: Trace | None = trace  # until `close`
        self.has_ints = False  # whether an int has had a stand-in
        self.is_abandoned = False  # whether the function has raised, so that no graph will run
        self.early: list[Expression] = []
        self.guarded_ints: list[Expression] = []  # the late ones that have been pinned
        self.stand_ins: list[weakref.ref[StandIn]] = []
        # Its `values` are those of the `early` expressions, in the call that the thread is making.
        self.call = threading.local()
        self.call.values = self._values = list[Any]()
        self._slots: dict[Expression, int] = {}
        self._known: dict[Any, Expression] = {}
        self._with_tensors: weakref.WeakSet[Expression] = weakref.WeakSet()

    def input(self, value: Any, source: Any) -> Expression:
        """Return an early input, which has `value` in this call."""
        return self._add(Expression(self, type(value), value, source=source))

    def item(self, x: Tensor, kind: type) -> Expression:
        """Return a late input: the present value of a tensor with one element."""
        with self._recording():
            copy = Tensor.detach(x).reshape(()).to(dtype_of(kind), copy=True)
        expression = Expression(self, kind, source=copy)
        self._with_tensors.add(expression)
        return expression

    def size(self, number: Any) -> Expression:
        """Return a late input for a symbolic size, or for a float that was computed from some."""
        kind = float if isinstance(number, float | torch.SymFloat) else int
        with self._recording():
            return self.item(torch.scalar_tensor(number, dtype=dtype_of(kind), device=_CPU), kind)

    def _add(self, expression: Expression) -> Expression:
        self._slots[expression] = len(self.early)
        self.early.append(expression)
        self._values.append(expression.value)
        return expression

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return `function(*operands)`: an expression, or a plain value if that is guarded."""
        operands = [x.recorder.pin(x) if self._is_fixed(x) else x for x in operands]
        symbolic = [x for x in operands if isinstance(x, Expression)]
        if not symbolic:
            return function(*operands)
        if any(x.is_late for x in symbolic):
            return self._apply_late(function, operands)
        key = function, *[x if isinstance(x, Expression) else (type(x), repr(x)) for x in operands]
        if (made := self._known.get(key)) is None:
            try:
                value = function(*[x.value if isinstance(x, Expression) else x for x in operands])
            except Exception:  # the code may catch it
                for x in symbolic:
                    self.pin(x)
                raise
            made = self._known[key] = self._add(
                Expression(self, type(value), value, function, operands)
            )
            made.is_pinned = type(value) not in NUMBERS
        return made.value if made.is_pinned else made

    def _is_fixed(self, x: Any) -> bool:
        return isinstance(x, Expression) and (x.is_constant or x.recorder is not self)

    def _apply_late(self, function: Callable[..., Any], operands: list[Any]) -> Any:
        kinds = [x.kind if isinstance(x, Expression) else type(x) for x in operands]
        is_integer_power = function is operator.pow and all(kind in INTEGERS for kind in kinds)
        kind = None
        has_base = function is math.log and len(operands) > 1
        is_rounded = function is round and kinds == [float, int]  # for a log, as a rule
        if is_rounded or (function in IN_GRAPH and not is_integer_power and not has_base):
            with contextlib.suppress(TypeError):
                kind = type(function(*[each(1) for each in kinds]))
        if kind not in _LATE_KINDS or not all(each in NUMBERS or each is bool for each in kinds):
            return self.apply(function, [self._pin_if_late(x) for x in operands])
        assert kind is not None
        made = Expression(self, kind, function=function, operands=operands)
        return made if kind in NUMBERS else self.pin(made)

    def _pin_if_late(self, x: Any) -> Any:
        return self.pin(x) if isinstance(x, Expression) and x.is_late else x

    def pin(self, expression: Expression) -> Any:
        """Guard the value of `expression`, and return it."""
        if expression.is_late and not expression.is_constant:
            with self._recording() as trace:
                real = concretize(trace, self.tensor_of(expression))
            with untraced():
                expression.value = expression.kind(real.item())
            self.guarded_ints += [expression] * (expression.kind is int)
        x, expression.is_pinned = expression, True
        while not x.is_late and x.function in _INVERTIBLE:  # so that the history learns of it
            free = [y for y in x.operands if isinstance(y, Expression) and not y.is_pinned]
            if len(free) != 1:
                break
            (x := free[0]).is_pinned = True
        return expression.value

    def peek(self, expression: Expression) -> Any:
        """Return the value of `expression` in this call, without a guard."""
        for x in late_ancestors([expression], lambda x: x.value is not MISSING):
            if self.is_abandoned:
                x.value = math.nan
            elif x.function is not None:
                x.value = x.function(*[y.value if type(y) is Expression else y for y in x.operands])
            else:
                with self._recording() as trace:
                    real = evaluate(trace, x.source).tensor
                with untraced():
                    x.value = x.kind(real.item())
        return expression.value

    def is_tracing(self) -> bool:
        """Return whether this thread's operators go to this trace, or to one inside it."""
        return tracing.trace is not None and any(x is self.trace for x in tracing.trace.lineage())

    @contextlib.contextmanager
    def _recording(self) -> Iterator[Trace]:
        trace = tracing.trace if self.is_tracing() else self.trace
        assert trace is not None
        with Recording(trace), torch.inference_mode(False):  # autograd may save the result
            yield trace

    def tensor_of(self, expression: Expression) -> Tensor:
        """Return a tracer with no axes for `expression`. It must not be written to."""
        if not expression.is_late:
            return self._operand_for(expression)
        made: dict[Expression, Tensor] = {}

        def operand(x: Any, dtype: torch.dtype) -> Any:
            if not isinstance(x, Expression):
                return x.item() if isinstance(x, np.generic) else x
            known = made.get(x, x.tensor) if x.is_late else self._operand_for(x)
            assert known is not None
            return known.to(dtype)

        with self._recording() as trace:
            for x in late_ancestors([expression], lambda x: x.tensor is not None):
                kinds = [y.kind if isinstance(y, Expression) else type(y) for y in x.operands]
                is_exact = x.kind not in (float, np.float64) and all(y in INTEGERS for y in kinds)
                dtype = torch.int64 if is_exact else torch.float64
                if x.needs_check:
                    self.check_domain(x)
                if x.function is None:
                    made[x] = x.source
                elif x.function in IN_GRAPH:
                    made[x] = IN_GRAPH[x.function](*[operand(y, dtype) for y in x.operands])
                else:  # only Python can compute it
                    values = [self.pin(y) if isinstance(y, Expression) else y for y in x.operands]
                    made[x] = torch.scalar_tensor(x.function(*values), dtype=dtype, device=_CPU)
                if trace is self.trace:  # a tracer of an inner trace must not outlive that
                    x.tensor = made[x]
                    self._with_tensors.add(x)
        result = made.get(expression, expression.tensor)
        assert result is not None
        return result

    def check_domain(self, x: Expression) -> None:
        """Guard that Python can compute a late expression. If it cannot, raise what Python does."""
        (position, test), x.needs_check = DOMAINS[x.function], False
        if not self.apply(test, [x.operands[position], 0]):
            values = [self.pin(y) if isinstance(y, Expression) else y for y in x.operands]
            if type(x.function(*values)) is complex:
                raise TypeError("SymbolicFloat cannot stand for a complex number")

    def _operand_for(self, expression: Expression) -> Tensor:
        if expression.tensor is None:
            trace, read = self.trace, self.reader_of(expression)
            dtype = dtype_of(expression.kind)
            numpy_type = np.int64 if dtype is torch.int64 else np.float64
            assert trace is not None

            def sample(leading: Any) -> Tensor:
                if tracing.trace is None:  # this is the quickest way to make a tensor
                    return _from_numpy(np.array(read(), numpy_type))
                return torch.scalar_tensor(read(), dtype=dtype, device=_CPU)

            draw = Draw(("number", self._slots[expression]), sample, _CPU, None, is_random=False)
            with untraced(), torch.inference_mode(False):
                trace.bindings.draws[len(trace.bindings.operands)] = draw
                real = torch.scalar_tensor(expression.value, dtype=dtype)
                expression.tensor = trace.wrap(trace.add_operand(real).read())
            self._with_tensors.add(expression)
        return expression.tensor

    def reader_of(self, expression: Expression) -> Callable[[], Any]:
        """Return a function that gives the value of an early expression in the call in progress."""
        call, slot = self.call, self._slots[expression]
        return lambda: call.values[slot]

    def survivors(self) -> list[StandIn]:
        """Return the stand-ins that something still refers to."""
        return [x for reference in self.stand_ins if (x := reference()) is not None]

    def close(self) -> None:
        """Drop the tracers. Any stand-in that is left then acts as a plain number."""
        for x in self._with_tensors:
            x.tensor, x.source = None, None if x.is_late else x.source
        self.trace, self._known, self.guarded_ints = None, {}, []

    def forget(self) -> None:
        """Drop the expressions. They are in a cycle with this, and refer to copies of the state."""
        for x in self.early:
            x.source = None
        self.early, self._slots = [], {}
