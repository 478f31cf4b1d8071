"""Communication that must happen exactly once in each call of a compiled function.

Parts of a graph may run twice in one call: to concretize a value, and before a guard fails. Other
processes may be making the same call from their caches, so they would not take part in a repeat.
Each exchange is therefore numbered, and a repeat gets the results of the first run.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from plait.ir import Type, Value
from plait.ir.threads import Local
from plait.ops.base import Primitive
from plait.tracing.core.modes import untraced
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace

F = TypeVar("F", bound=Callable[..., Any])
# It is hashable, and equal in two traces if it does the same. It must not write to its arguments.
Action = Callable[..., Sequence[Tensor]]
_TOKEN = Type((), torch.bool, torch.device("cpu"))


class _ExchangeLog(Local):
    """The results of the exchanges so far, if this thread is in a call that may repeat some."""

    log: dict[Hashable, Sequence[Tensor]] | None = None


_call = _ExchangeLog()


def exchanging_once(function: F) -> F:
    """Decorate the function that makes a whole call, with all its attempts."""

    @functools.wraps(function)
    def logged(*args: Any, **kwargs: Any) -> Any:
        if _call.log is not None:
            return function(*args, **kwargs)
        try:
            _call.log = {}
            return function(*args, **kwargs)
        finally:
            _call.log = None

    return logged  # type: ignore[return-value]


def has_exchanged() -> bool:
    """Return whether the call in progress has communicated."""
    return bool(_call.log)


def take_back(number: int, action: Action) -> bool:
    """Return whether this exchange has happened, for eager code that takes over the call."""
    return _call.log is not None and _call.log.pop((number, action), None) is not None


def _once(number: int, action: Action, *tensors: Tensor) -> Sequence[Tensor]:
    if (log := _call.log) is None:
        return action(*tensors)
    if (key := (number, action)) not in log:
        with untraced(), torch.no_grad():
            log[key] = action(*tensors)
    return [y.clone() for y in log[key]]


@dataclass(frozen=True)
class Exchange(Primitive):
    """Calls `action` on real tensors. It has no derivative.

    Its last result is a token, which the next exchange takes as its last operand. So a later one
    cannot be concretized before an earlier one.
    """

    action: Action
    number: int
    results: tuple[Type, ...]
    has_token: bool

    @property
    def has_effects(self) -> bool:
        return True

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, *inputs: Type) -> list[Type]:
        return [*self.results, _TOKEN]

    def run(self, *inputs: Tensor) -> list[Tensor]:
        results = _once(self.number, self.action, *(inputs[:-1] if self.has_token else inputs))
        return [*results, torch.ones((), dtype=_TOKEN.dtype, device=_TOKEN.device)]

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return [None] * len(outputs)


class Surroundings(NamedTuple):
    """What each call does outside its graph."""

    before: tuple[Action, ...] = ()  # the first exchanges, which take no tensors
    after: tuple[Callable[[Sequence[Tensor]], None], ...] = ()  # each gets the call's results
    is_exchanging: bool = False  # whether there is any exchange, in the graph or before it

    def begin(self) -> None:
        """Make the exchanges that precede the graph. The call that is traced has made them."""
        for number, action in enumerate(self.before):
            _once(number, action)


@dataclass
class Exchanges:
    """The exchanges of an outermost trace in progress."""

    before: list[Action] = field(default_factory=list)
    after: dict[Hashable, Callable[[Sequence[Tensor]], None]] = field(default_factory=dict)
    tokens: list[Value] = field(default_factory=list)  # of those in the graph

    def add_before(self, action: Action) -> None:
        """Make an exchange now, and before the graph in later calls. None may be in the graph."""
        self.before.append(action)
        with untraced():
            _once(len(self.before) - 1, action)

    def emit(
        self, trace: Trace, action: Action, inputs: Sequence[Value], results: Sequence[Type]
    ) -> Sequence[Value]:
        """Add an exchange to the graph of `trace`, and return its results."""
        number = len(self.before) + len(self.tokens)
        op = Exchange(action, number, tuple(results), bool(self.tokens))
        *outputs, token = trace.emit(op, (*inputs, *self.tokens[-1:]))
        self.tokens.append(token)
        return outputs

    def require_no_rerun(self) -> None:
        """Raise if a backward pass is expected from outside, and could run an exchange again."""
        if self.after and self.tokens:
            raise NeedsRealTensors("Communication between forward passes, with no backward(),")


_open: weakref.WeakKeyDictionary[Trace, Exchanges] = weakref.WeakKeyDictionary()


def exchanges_of(trace: Trace) -> Exchanges:
    """Return the exchanges so far of an outermost trace."""
    return _open.setdefault(trace, Exchanges())


def has_exchanges(trace: Trace) -> bool:
    """Return whether `exchanges_of` has been called for this trace."""
    return bool(_open) and trace in _open


def surroundings_of(trace: Trace) -> Surroundings:
    """Return what each call of a finished trace does outside its graph."""
    if not has_exchanges(trace):
        return Surroundings()
    found = _open.pop(trace)
    return Surroundings(tuple(found.before), tuple(found.after.values()), True)
