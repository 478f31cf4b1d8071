"""Noticing that what a `backward` reads has changed since it was traced.

Autograd runs a `backward` after the whole forward pass, but plait traces it right after its own
`forward`. If the function goes on to change a flag or a tensor that the `backward` reads, it must
run as eager code. A change after the transform has returned can only be reported.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import FunctionCtx

from plait.ir import Source, Value, user_source, warn_once
from plait.ir.source import is_library_file
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Storage
from plait.tracing.interop.rules import Rule

_ABSENT = object()
_PLAIN = (bool, int, float, complex, str, type(None))
_LIBRARIES = ("torch", "numpy", "math", "plait")
# How many attributes, items and calls away from a `backward` its state is looked for.
_DEPTH = 4


class _Variable(NamedTuple):
    """A closure's variable, a dict's item or an object's attribute, with the value that it had."""

    holder: Any
    key: Any
    value: Any
    reader: type  # the Function whose `backward` may read it
    source: Source | None  # the line that called that Function
    is_own: bool = False  # whether the `backward` changes it itself

    def current(self) -> Any:
        return _look_up(self.holder, self.key)

    def has_changed(self) -> bool:
        new = self.current()
        return new is not self.value and not (type(new) in _PLAIN and repr(new) == repr(self.value))


@dataclass
class RuleState:
    """What the `backward` rules in a trace have read."""

    variables: dict[tuple[int, Any], _Variable] = field(default_factory=dict)
    # The memory of each tensor that a rule read though it was not saved, and its value then.
    tensors: list[tuple[Storage, Value, type]] = field(default_factory=list)
    rules: list[tuple[Rule, type, Source | None]] = field(default_factory=list)
    has_control_flow: bool = False

    def warn_if_changed(self) -> None:
        """Warn of each variable that has changed. Autograd calls this before a backward pass."""
        for variable in self.variables.values():
            if not variable.is_own and variable.has_changed():
                what = repr(variable.key) if isinstance(variable.key, str) else "a variable"
                problem = (
                    f"The backward of {variable.reader.__name__} may read {what}, which has "
                    f"changed since the transform ran. It uses the old value, {variable.value!r}."
                )
                warn_once(problem, "Set it before calling the transform.", variable.source)


def _state_of(trace: Trace) -> RuleState:
    if trace.findings.rule_state is None:
        trace.findings.rule_state = RuleState()
    return trace.findings.rule_state


class Reads:
    """The variables that the `backward` of a Function may read. Make it before tracing that."""

    def __init__(self, trace: Trace, function: type, backward: Any, ctx: Any) -> None:
        self.trace, self.function, self.state = trace, function, _state_of(trace)
        self.source = user_source()
        self._names: set[str] = set()
        self._found: dict[tuple[int, Any], _Variable] = {}
        self._visit(backward, _DEPTH)
        self._visit(ctx, _DEPTH)
        known = self.state.variables
        _require_unchanged([known[key] for key in self._found if key in known])

    def _visit(self, item: Any, depth: int) -> None:
        if not depth or isinstance(item, (Tensor, *_PLAIN)):
            return
        for holder, key in list(self._places_in(item)):
            if (id(holder), key) not in self._found:
                value = _look_up(holder, key)
                self._found[id(holder), key] = _Variable(
                    holder, key, value, self.function, self.source
                )
                if value is not _ABSENT:
                    self._visit(value, depth - 1)

    def _places_in(self, item: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the holder and the key of each variable in `item` that the code may name."""
        if isinstance(item, FunctionType | staticmethod):
            function = inspect.unwrap(item)
            if isinstance(function, FunctionType) and not _is_library(function):
                names = set(_names_in(function.__code__))
                self._names |= names
                yield from ((cell, None) for cell in function.__closure__ or ())
                yield from ((function.__globals__, x) for x in names & function.__globals__.keys())
        elif type(item) is list and len(item) == 1:  # a box, as in `scale[0]`
            yield item, 0
        elif type(item) is dict or (type(item).__dictoffset__ and not _is_library(item)):
            yield from ((item, name) for name in self._names)

    def record(self, rule: Rule, unsaved: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Remember the variables as the traced `rule` left them, and the tensors that it read."""
        known = self.state.variables
        for key, variable in self._found.items():
            earlier = known.get(key, variable)
            # A rule may keep counts and notes for itself. Those for another rule come too late.
            if earlier.reader is self.function or type(variable.current()) is int:
                known[key] = earlier._replace(
                    value=variable.current(), is_own=variable.has_changed()
                )
        for node in {y.grad_fn for y in results if y.grad_fn}:  # in eager code, that is `ctx`
            for name in self._names:
                known[id(node), name] = _Variable(
                    node, name, _look_up(node, name), self.function, self.source
                )
        storages = [self.trace.view_of(x).storage for x in unsaved]
        self.state.tensors += [(storage, storage.value, self.function) for storage in storages]
        self.state.rules.append((rule, self.function, self.source))


def _is_library(item: Any) -> bool:
    if isinstance(item, FunctionType):
        return is_library_file(item.__code__.co_filename)
    return isinstance(item, ModuleType) and item.__name__.partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _look_up(holder: Any, key: Any) -> Any:
    """Return a variable's value without running any of the user's code."""
    if type(holder) is CellType:
        return holder.cell_contents if holder != CellType() else _ABSENT
    if type(holder) is dict:
        return holder.get(key, _ABSENT)
    if type(holder) is list:
        return holder[key] if key < len(holder) else _ABSENT
    try:
        own = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        own = {}
    return own[key] if key in own else vars(type(holder)).get(key, _ABSENT)


def _require_unchanged(variables: Sequence[_Variable]) -> None:
    for variable in variables:
        if variable.has_changed():
            raise _stale(variable.reader)


def _stale(function: type) -> NeedsRealTensors:
    return NeedsRealTensors(f"A change to what the backward of {function.__name__} reads")


def check_rules(trace: Trace) -> None:
    """Raise `NeedsRealTensors` if a rule in `trace` is out of date. Call it before differentiating.

    It also warns of a rule that a branch or a loop would give a wrong gradient.
    """
    if (state := trace.findings.rule_state) is None:
        return
    _require_unchanged(list(state.variables.values()))
    for storage, value, function in state.tensors:
        if storage.value is not value:
            raise _stale(function)
    for rule, function, source in state.rules if state.has_control_flow else ():
        if rule.adds_constant():
            problem = (
                f"The backward of {function.__name__} may add a term that does not depend on its "
                "cotangents. With plait's branches and loops, it can count for an unused result."
            )
            warn_once(problem, "Add that term to the loss instead.", source)


def finish_rules(trace: Trace, results: Sequence[Tensor]) -> None:
    """Check the rules of a trace that has returned `results`, and hand them to its parent.

    An outermost trace keeps what `warn_if_changed` needs.
    """
    if trace.options.control_flow is not None:
        _state_of(trace).has_control_flow = True
    if (state := trace.findings.rule_state) is None:
        return
    if trace.options.order > 0 or any(y.requires_grad for y in results):
        check_rules(trace)
    # A `ctx` or a variable that holds tracers would keep them alive after their trace.
    lasting = {key: x for key, x in state.variables.items() if _is_lasting(x)}
    trace.findings.rule_state = RuleState(lasting) if lasting and trace.parent is None else None
    orders = [level.options.order > 0 for level in trace.lineage()]
    if trace.parent is not None and (not orders[0] or any(orders[1:])):
        outer = _state_of(trace.parent)
        outer.variables = lasting | outer.variables
        outer.rules += state.rules
        outer.has_control_flow |= state.has_control_flow


def _is_lasting(variable: _Variable) -> bool:
    return isinstance(variable.value, _PLAIN) and not isinstance(variable.holder, FunctionCtx)
