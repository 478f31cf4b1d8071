"""The numbers of one call of a compiled function, from its cache key to the end of its trace."""

import dis
import functools
import gc
import re
import types
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from plait._torch import python_state, subclasses
from plait.ir.sizes import fixed, resolved, unwrap
from plait.ir.threads import Local
from plait.tracing.aten.integers import IntegerRead
from plait.tracing.aten.linalg_errors import may_be_caught
from plait.tracing.core import trees
from plait.tracing.core.generators import attempt_at_drawing
from plait.tracing.core.modes import overrides
from plait.tracing.core.shapes import RAISED_FOR_REAL_SIZES
from plait.tracing.core.symints import SYMBOLIC_TYPES, for_python
from plait.tracing.core.trace import Trace, Traceable, tracing
from plait.tracing.execute.concretization import evaluate
from plait.tracing.guards.bytecode import is_only_called
from plait.tracing.guards.code_watcher import unwatched
from plait.tracing.guards.conditions import MISSING, NUMBERS, Difference, instance_dict
from plait.tracing.guards.places import Contact, Scope, StatePlace
from plait.tracing.guards.snapshot import Snapshot, WatchedCall, watching
from plait.tracing.interop.rule_state import RuleState
from plait.tracing.numbers import outer_tensors, schedulers
from plait.tracing.numbers.arrays import FromNumpy
from plait.tracing.numbers.expressions import Expression, Recorder, late_ancestors
from plait.tracing.numbers.history import NumberHistory, NumberRole
from plait.tracing.numbers.replay import (
    NumberArgument,
    NumberReplay,
    ReplayedSkeleton,
    late_expressions,
)
from plait.tracing.numbers.stand_ins import (
    BUILTINS,
    MATH,
    Builtin,
    MathFunction,
    is_called_by_library,
    stand_in,
)
from plait.tracing.numbers.state import State

_COUNTED = (torch.int64, torch.int32)


class _Active(Local):
    """The attempt at a trace that this thread is making."""

    attempt: "_Attempt | None" = None


_active = _Active()


def is_recording() -> bool:
    """Return whether the code that runs now is part of a trace that may have stand-ins."""
    return (attempt := _active.attempt) is not None and attempt.recorder.is_tracing()


def expect_arrays() -> bool:
    """Prepare the trace in progress for stand-ins for NumPy arrays. Return whether that worked."""
    if (attempt := _active.attempt) is None or attempt.recorder.trace is not tracing.trace:
        return False
    attempt.has_arrays = True
    attempt.substitute_functions()
    return True


def replace_outer_tensors(real: dict[Hashable, Any], tracers: dict[Hashable, Any]) -> None:
    """Make the trace in progress use these tracers for the outer tensors that are arguments."""
    if real and (attempt := _active.attempt) and attempt.recorder.trace is tracing.trace:
        attempt.hidden = {key: (value, tracers[key]) for key, value in real.items()}
        attempt.watched.walk.listen(attempt)  # it may have reached them already


class Refusal(Exception):
    """The call must start again without the stand-ins for the class `args[0]`, or without any.

    For example, the function has raised what C code does if it is given one.
    """


setattr(Refusal, RAISED_FOR_REAL_SIZES, True)


def _may_be_refusal(trace: Trace, error: Exception) -> bool:
    if isinstance(error, Refusal) or re.search("Symbolic(Float|Int|Array)", str(error)):
        return True
    if python_state.is_argument_error(error):
        return True
    return isinstance(error, TypeError) and not (trace.shapes and trace.shapes.may_explain(error))


def carrier_of(size: int) -> Tensor:
    """Return a tensor with no elements, whose first axis has this size."""
    return torch.empty(size, 0, dtype=torch.bool, device="cpu")


class NumberCall:
    """One call. `leaves` are those of its arguments, and `form` is their structure."""

    def __init__(self, history: NumberHistory, form: Hashable, leaves: Sequence[Any]) -> None:
        self.history = history
        self.positions = [i for i, leaf in enumerate(leaves) if type(leaf) in NUMBERS]
        self.numbers = history.call.arguments = [leaves[i] for i in self.positions]
        self.form = form, tuple(self.positions)
        roles = history.roles(self.form, self.numbers) if self.numbers else ()
        if tracing.trace is not None:  # only an outermost trace has symbols of its own
            roles = tuple(
                [NumberRole.STAND_IN if role is NumberRole.SIZE else role for role in roles]
            )
        self.roles = dict(zip(self.positions, roles))  # by position among the leaves
        self.carriers = [carrier_of(leaves[i]) for i in self.with_role(NumberRole.SIZE)]
        self.first_result: trees.Skeleton | None = None  # if this call has run the Python
        self.watched: WatchedCall | None = None  # while its Python runs, if that is watched
        self._given: dict[int, Any] = {}
        self._undo: list[Callable[[], Any]] = []  # for the latest run of the Python
        self._generators: list[Callable[[], Any]] = []  # each restores one that the run reached

    def with_role(self, *roles: NumberRole) -> list[int]:
        """Return the positions of the leaves that have one of these roles."""
        return [i for i, role in self.roles.items() if role in roles]

    def keys(self, leaves: Sequence[Any]) -> list[Any]:
        """Return a cache key for each leaf."""
        keys = [*map(trees.key_of, leaves)]
        for i in self.with_role(NumberRole.SIZE, NumberRole.STAND_IN):
            keys[i] = type(leaves[i]), self.roles[i]
        return keys

    def given(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the leaves that the function gets, inside a body that `recorded` has wrapped."""
        return [self._given.get(i, leaf) for i, leaf in enumerate(leaves)]

    def recorded(self, body: Traceable, roots: Sequence[Any]) -> Traceable:
        """Return a body that also takes the `carriers`, and gives `body` the symbolic numbers."""

        def recorded_body(*tracers: Tensor) -> tuple[Sequence[Tensor], trees.Skeleton]:
            trace, watched = tracing.trace, watching.call
            self.rewind()  # plait may have to run the Python again, as the eager fallback does
            own = len(tracers) - len(self.carriers)
            is_watched = watched is not None and watched.roots is roots
            self.watched = watched = watched if is_watched else None
            self._generators = watched.walk.generators if watched else []
            if trace and watched and self.history.is_enabled and not is_recording():
                attempt = _Attempt(trace, self.history, watched)
                try:
                    with attempt_at_drawing() as states:
                        return self._record(attempt, body, tracers[:own], tracers[own:])
                except (TypeError, RuntimeError, Refusal) as error:
                    if not attempt.has_stand_ins or not _may_be_refusal(trace, error):
                        raise
                    states.rewind()
                    self.rewind()
                    if isinstance(error, Refusal):
                        raise
                    raise Refusal(int if attempt.may_blame_ints(error) else None) from None
            results, self.first_result = body(*tracers[:own])
            if trace is not None and trace.parent is None:
                leaves = self.first_result.leaves
                leaves[:] = [fixed(unwrap(x)) if type(x) in SYMBOLIC_TYPES else x for x in leaves]
            if (
                trace is not None
                and is_watched
                and self.with_role(NumberRole.SIZE, NumberRole.STAND_IN)
            ):
                trace.findings.is_single_use = True  # its key leaves out numbers that it has read
            return results, self.first_result

        return recorded_body

    def rewind(self, with_generators: bool = True) -> None:
        """Undo what the latest run of the Python did to its state, as the call has not ended."""
        undo, self._undo = self._undo, []
        with unwatched():
            for restore in reversed(undo + self._generators if with_generators else undo):
                restore()

    def _record(
        self, attempt: "_Attempt", body: Traceable, tracers: Any, carriers: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], trees.Skeleton]:
        order = {position: i for i, position in enumerate(self.positions)}
        inputs = {
            i: attempt.recorder.input(self.numbers[order[i]], NumberArgument(order[i]))
            for i in self.with_role(NumberRole.STAND_IN, NumberRole.ON_TRIAL)
        }
        sizes = {i: x.shape[0] for i, x in zip(self.with_role(NumberRole.SIZE), carriers)}
        self._given = {i: stand_in(x) for i, x in inputs.items()} | sizes
        outer, _active.attempt = _active.attempt, attempt
        try:
            attempt.start()
            results, self.first_result = body(*tracers)
            self._given = {}
            with unwatched():
                extra, skeleton = attempt.finish(results, self.first_result)
            self._undo = attempt.state.undo
        except BaseException:
            with unwatched():
                attempt.abandon()
            raise
        finally:
            _active.attempt, self._given = outer, {}
            attempt.recorder.close()
        pinned = {order[i]: x.is_pinned for i, x in inputs.items()}
        pinned |= {order[i]: type(resolved(unwrap(n))) is int for i, n in sizes.items()}
        self.history.note_trace(self.form, self.numbers, [*self.roles.values()], pinned)
        return [*results, *extra], skeleton


class _Attempt:
    """One run of the function with stand-ins. It listens to the guards' walk."""

    def __init__(self, trace: Trace, history: NumberHistory, watched: WatchedCall) -> None:
        self.history, self.watched, self.recorder = history, watched, Recorder(trace)
        self.state = State(self.recorder, history, watched)
        self.may_have_sizes = trace.shapes is not None and trace.shapes.may_have_symbols
        self.deferrals = schedulers.Deferrals(self.state)
        self.replay: NumberReplay | None = None
        self.has_arrays = self._expects_items = False
        self.reads: dict[Expression, IntegerRead] = {}  # for the stand-ins that `item` has made
        self._rule_state: RuleState | None = None
        self.hidden: dict[Hashable, tuple[Any, Any]] = {}  # each outer tensor, and its tracer
        self._tensors: dict[StatePlace, Any] = {}  # the outer tensors that the code may read
        self._needs_builtin: set[StatePlace] = set()  # the globals that must not be hidden
        self._waiting: dict[StatePlace, Any] = {}  # substitutes that only stand-ins need

    @property
    def has_stand_ins(self) -> bool:
        return self.has_arrays or bool(self.recorder.stand_ins)

    def may_blame_ints(self, error: Exception) -> bool:
        """Return whether another attempt, with real ints, might not raise `error`."""
        return (
            self.history.follows_ints
            and self.recorder.has_ints
            and "float" not in str(error).lower()
        )

    def start(self) -> None:
        self.watched.walk.listen(self)

    def reach(self, scope: Scope) -> None:
        self.state.reach(scope)
        self.substitute_functions()

    def touch(self, place: StatePlace, value: Any, contact: Contact) -> None:
        if type(value) is types.BuiltinFunctionType and value in MATH:
            self._waiting[place] = MathFunction(value)
        elif outer_tensors.is_data(value):
            self.touch_tensor(place, value)
        elif value is FromNumpy.original:
            self._waiting[place] = FromNumpy()
        elif schedulers.is_step(place, value):
            if self.history.defers_schedulers and place.get() is value:
                self.state.hold(place, schedulers.DeferredStep(value, self.deferrals))
        else:
            self.state.touch(place, value, contact)
        self.substitute_functions()

    def touch_tensor(self, place: StatePlace, value: Any) -> None:
        given, tracers = self.hidden.get(outer_tensors.key_of(place), (None, None))
        if given is value:
            self.state.replace(place, value, tracers)
        if not place.scope.is_foreign:
            self._tensors[place] = value

    def run(self, code: types.CodeType, scope: Scope) -> None:
        self.state.run(code)
        # `math.exp(loss.item())` looks up the function before there is a stand-in.
        self._expects_items |= "item" in code.co_names or "float" in code.co_names
        if _tests_types(code):
            self._waiting[StatePlace(scope, "type")] = Builtin(type)
        for name in BUILTINS.keys() & code.co_names:
            place = StatePlace(scope, name)
            if not is_only_called(code, name):  # as in `dtype=float`
                self._needs_builtin.add(place)
                self.state.drop(place)
            elif name == "int" and not self.may_have_sizes:
                continue
            elif place not in self._needs_builtin and place.get() is MISSING:
                self.state.hold(place, BUILTINS[name])
        self.substitute_functions()

    def substitute_functions(self) -> None:
        while self._waiting and (self._expects_items or self.may_have_sizes or self.has_stand_ins):
            place, substitute = self._waiting.popitem()
            if place.get() is substitute.original:
                self.state.hold(place, substitute)

    def finish(
        self, results: Sequence[Tensor], plain: trees.Skeleton
    ) -> tuple[list[Tensor], trees.Skeleton]:
        """Give `plain` and the state real values. Return extra results, and the skeleton."""
        self.watched.walk.listen(None)
        assert self.recorder.trace is not None
        for y in results:
            self.recorder.trace.view_of(y)  # it may be an outer tensor that has been replaced
        self.state.finish()
        self._rule_state = self.recorder.trace.findings.rule_state
        stored, self.state.tensors = self.state.tensors, {}
        self.watched.repeated = repeated = set(stored)
        self.history.outer_tensors.note(self.recorder.trace, self._tensors, repeated)
        self.hidden = {}
        positions = [i for i, leaf in enumerate(plain.leaves) if self.state.is_symbolic(leaf)]
        numbers, effects = (
            [self.state.leaf_of(plain.leaves[i]) for i in positions],
            self.state.effects,
        )
        for i, x in zip(positions, numbers):
            plain.leaves[i] = x.recorder.peek(x)
        self.deferrals.finish()
        for x in self.reads.keys() & late_ancestors(self.recorder.guarded_ints, lambda _: False):
            self.reads[x].note(self.recorder.peek(x))
        self.reads = {}
        for survivor in self.recorder.survivors():
            self.recorder.peek(survivor._expression)
        # The graph's results, by the `id` of a tracer or of a late input.
        outputs = [(id(y), y) for y in results]
        late = late_expressions(effects, numbers)
        outputs += [(id(x), x.source) for x in late if x.function is None]
        outputs += [
            (key, stored[key]) for key in stored if not any(stored[key] is y for y in results)
        ]
        order = {key: i for i, (key, _) in enumerate(outputs)}
        self.watched.numbers = self
        self.replay = NumberReplay(self.recorder, effects, numbers, order)
        if not numbers and not effects:
            return [], plain
        extra = [y for _, y in outputs[len(results) :]]
        return extra, ReplayedSkeleton(plain, positions, self.replay)

    def abandon(self) -> None:
        self.watched.walk.listen(None)
        self.recorder.is_abandoned, self.hidden = True, {}
        self.state.abandon()
        for survivor in self.recorder.survivors():
            self.recorder.peek(survivor._expression)
        self.recorder.forget()

    def conclude(self, snapshot: Snapshot, renewed: set[str], used: set[int]) -> Difference | None:
        """Add the guards on numbers to `snapshot`. Return a change that no replay can repeat.

        The snapshot is taken again whenever a place with one of the `renewed` names is assigned.
        `used` has the `id`s of the tensors that the graph captures.
        """
        assert self.replay is not None
        change, has_effects = self.state.change, bool(self.state.effects)
        for found in used & self.state.unused.keys():  # as one is that becomes a `.grad`
            change = Difference(self.state.unused[found], MISSING, MISSING)
        if renewed & self.state.guarded_stores and self.history.has_traces:
            self.history.stores_tensors = False
            change = change or Difference("a stored tensor", MISSING, MISSING)
        if self._rule_state is not None and self.recorder.stand_ins:
            # It watches each `ctx` for changes, which no code can make once the trace has ended.
            variables = self._rule_state.variables
            for key in [key for key, x in variables.items() if isinstance(x.holder, FunctionCtx)]:
                del variables[key]
        if self.recorder.survivors():
            gc.collect()
        for x in _without_survivors(self.recorder):
            if x.is_late and not x.is_pinned:
                self.history.follows_items = False
                change = Difference("a number from item()", MISSING, MISSING)
            x.is_pinned = True
        self.replay.build(self.history.call)
        if self.recorder.early or has_effects:
            snapshot.numbers = self.replay
        self.history.add(snapshot, self.state.free)
        self.recorder.forget()
        return change


def _without_survivors(recorder: Recorder) -> list[Expression]:
    """Return the expressions of the stand-ins that are left, and replace those if possible."""
    survivors: dict[int, Any] = {id(x): x for x in recorder.survivors()}
    for holder in gc.get_referrers(*survivors.values()) if survivors else ():
        kind = type(holder)
        if kind is types.CellType:
            holder.cell_contents = holder.cell_contents.original
        elif holder is not survivors and not issubclass(kind, type):
            items: Any = (
                holder if issubclass(kind, dict | list | deque) else instance_dict(holder) or {}
            )
            pairs: Any = items.items() if isinstance(items, dict) else enumerate(items)
            for key, x in list(pairs):
                if id(x) in survivors:
                    items[key] = x.original
    return [x._expression for x in survivors.values()]


@functools.lru_cache(maxsize=1024)
def _tests_types(code: types.CodeType) -> bool:
    """Return whether `code` may ask if `type(x) is float`."""
    names = code.co_names
    is_named = "type" in names and ("float" in names or "int" in names)
    return is_named and dis.opmap["IS_OP"] in code.co_code[::2]


@overrides(Tensor.item)
def _item(trace: Trace, func: Any, x: Tensor) -> Any:
    """Return a stand-in for the number, if the trace is reused."""
    attempt = _active.attempt
    if (
        attempt is None
        or not attempt.history.follows_items
        or not _has_one_value(attempt, trace, x)
    ):
        return for_python(func(x))
    if not x.dtype.is_floating_point and not attempt.history.follows_ints:
        return for_python(func(x))
    if (size := (read := IntegerRead(trace, x)).as_size()) is not None:
        return for_python(size)
    expression = attempt.recorder.item(x, float if x.dtype.is_floating_point else int)
    attempt.reads[expression] = read
    if not is_called_by_library() and may_be_caught(trace):
        # The code may catch an error in computing it. A graph with guards is traced again on one.
        attempt.recorder.peek(expression)
        for level in trace.lineage():
            level.findings.has_guards = True
    made = stand_in(expression)
    attempt.substitute_functions()
    return made


def _has_one_value(attempt: _Attempt, trace: Trace, x: Tensor) -> bool:
    """Return whether `x` is a real number that is the same for the whole call."""
    if not subclasses.is_plain_class(type(x)) or x.layout is not torch.strided or x.is_meta:
        return False
    if not (x.dtype.is_floating_point or x.dtype in _COUNTED) or x.numel() != 1:
        return False
    *inner, outermost = trace.lineage()
    if outermost is not attempt.recorder.trace:
        return False
    # A branch, a loop's body or a derivative rule cannot hand a value to the trace around it.
    if not all(x.options.control_flow is None and x.bindings.num_arguments for x in inner):
        return False
    return all(x.options.batch is None for x in inner) or not evaluate(trace, x).levels
