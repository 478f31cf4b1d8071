"""Stand-ins in Python state, and finding what the traced function does to that state.

The guards' walk reports each place just before a line uses it. If it holds a number that changes,
a stand-in takes that number's place until the function returns. What the function has assigned or
appended by then becomes a list of effects, for later calls to repeat.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from plait.tracing.core import trees
from plait.tracing.core.aliases import shares_memory
from plait.tracing.core.symints import SYMBOLIC_TYPES
from plait.tracing.core.tracer import Storage, Tracer
from plait.tracing.guards.conditions import (
    ATOMS,
    INTEGERS,
    MISSING,
    NUMBERS,
    Difference,
    TypeSet,
)
from plait.tracing.guards.places import Contact, Scope, StatePlace
from plait.tracing.guards.snapshot import WatchedCall
from plait.tracing.numbers import changes
from plait.tracing.numbers.expressions import Expression, Recorder, StandIn, expression_of
from plait.tracing.numbers.history import NumberHistory
from plait.tracing.numbers.outer_tensors import is_data
from plait.tracing.numbers.replay import Effect, StoredTensor, Template
from plait.tracing.numbers.stand_ins import stand_in

_SIZES = TypeSet(SYMBOLIC_TYPES)
_LONGEST_TUPLE = 8


class _Held(NamedTuple):
    """A place's real value, and what it holds instead while the function runs."""

    real: Any
    substitute: Any


def is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, or a short tuple with floats such as Adam's `betas`."""
    if type(value) is not tuple:
        return type(value) in NUMBERS
    return len(value) <= _LONGEST_TUPLE and NUMBERS.has_all(value) and not INTEGERS.has_all(value)


class State:
    """The Python state of one trace."""

    def __init__(self, recorder: Recorder, history: NumberHistory, call: WatchedCall) -> None:
        self.recorder, self.history, self.walk = recorder, history, call.walk
        self.effects: list[Effect] = []
        self.tensors: dict[int, Tensor] = {}  # the tracers that the effects store, by `id`
        self.unused: dict[int, str] = {}  # by `id`, the names of tensors that need no guard
        self._stores: list[
            tuple[Any, Tensor]
        ] = []  # each old value, with a tracer that replaces it
        self.guarded_stores: set[str] = set()  # the names of those places that may have conditions
        self._inspected, self._outer_storages = call.inspected, set[Storage]()
        self._assigned: set[str] = set()  # the names that the user's code has statements to assign
        self.change: Difference | None = None  # one that later calls could not repeat
        self.undo: list[Callable[[], Any]] = []  # for a function that raises
        self._held: dict[StatePlace, _Held] = {}
        self.free: set[StatePlace] = set()  # the places whose numbers are inputs
        self._constants: set[StatePlace] = set()  # those that may have been read with no stand-in
        self._flags: set[StatePlace] = set()  # those with other atoms, that the code may assign
        self._replaced: set[Scope] = set()
        self._settled: dict[Scope, Any] = {}  # the contents at the latest `settle`

    def reach(self, scope: Scope) -> None:
        """Prepare a scope that the walk has just reached, so that each assignment will show."""
        self._expect_stores(scope, self.history.stored.get(id(scope.owner), ()))
        self._expect_stores(scope, self._assigned if type(scope.before) is dict else ())

    def run(self, code: CodeType) -> None:
        """Prepare for the assignments in `code`, which starts to run."""
        if names := changes.assigned_names(code) - self._assigned:
            self._assigned |= names
            for scope in [x for x in self.walk.scopes.values() if type(x.before) is dict]:
                self._expect_stores(scope, names)

    def _expect_stores(self, scope: Scope, keys: Iterable[Any]) -> None:
        """Assigning the value that is there leaves no mark, unless that has a stand-in."""
        present = [key for key in keys if type(scope.before) is not dict or key in scope.before]
        for place in () if scope.is_foreign else [StatePlace(scope, key) for key in present]:
            if not is_numeric(value := place.get()):
                if type(value) in ATOMS:
                    self._flags.add(place)
            elif place not in self._constants:
                self._make_input(place, value)

    def touch(self, place: StatePlace, value: Any, contact: Contact) -> None:
        """Give a place a stand-in if it needs one. It held `value` when the call began."""
        if not is_numeric(value) or place.scope.is_foreign or place in self._held:
            return
        if contact is Contact.READ and not self.history.is_changing(place, value):
            self._constants.add(place)
        elif place not in self._constants:
            self._make_input(place, value)

    def _make_input(self, place: StatePlace, value: Any) -> None:
        if place in self._held or place.get() is not value:
            return
        whole = self.recorder.input(value, place)
        if type(value) is tuple:
            self.recorder.pin(self.recorder.apply(len, [whole]))
            parts = [self.recorder.apply(operator.getitem, [whole, i]) for i in range(len(value))]
            self.hold(place, tuple(map(stand_in, parts)))
        else:
            self.hold(place, stand_in(whole))
        self.free.add(place)

    def replace(self, place: StatePlace, value: Any, substitute: Any) -> None:
        """Give a place the substitute for `value`, which each call reads from there."""
        if place not in self._held and place.get() is value:
            self.hold(place, substitute)
            self.free.add(place)

    def hold(self, place: StatePlace, substitute: Any) -> None:
        """Put `substitute` in a place, until `release`."""
        self._held[place] = _Held(place.get(), substitute)
        place.put(substitute)

    def drop(self, place: StatePlace) -> None:
        """Remove a substitute that has no real value."""
        if place in self._held and self._held[place].real is MISSING:
            del self._held[place]
            del place.scope.owner[place.key]

    def release(self) -> dict[StatePlace, _Held]:
        """Give the places their real values back, and return those that still held a substitute."""
        held, self._held = self._held, {}
        intact = {place: x for place, x in held.items() if place.get() is x.substitute}
        for place, (real, _) in intact.items():
            if real is MISSING:
                del place.scope.owner[place.key]
            else:
                place.put(real)
        return intact

    def settle(self) -> dict[StatePlace, Any]:
        """Record the changes so far as effects, and leave only real values in the state.

        Returns the substitutes that the state held, for `resume`.
        """
        held, real = dict(self._held), {}
        if (trace := self.recorder.trace) is not None:
            outer = [x for x in trace.bindings.operands if trace.captures(x.tensor)]
            self._outer_storages = {x.view.storage for x in outer}
        substitutes = {place: x.substitute for place, x in self.release().items()}
        assigned = {place: x.real for place, x in held.items() if place not in substitutes}
        scopes = [x for x in self.walk.scopes.values() if not x.is_foreign]
        tails = {}
        for scope in scopes:
            before, now = self._settled.get(scope, scope.before), scope.contents()
            if type(before) is list and (tail := changes.appended_items(scope, before, now)):
                tails[scope] = tail
            for key, old in changes.assigned_items(before, now):
                assigned.setdefault(StatePlace(scope, key), old)
        # A container that has been replaced is out of the next call's reach.
        replaced = set(map(id, assigned.values()))
        self._replaced |= {x for x in scopes if x.is_read and id(x.owner) in replaced}
        for scope in [x for x in tails if x not in self._replaced]:
            self._append(scope, tails[scope], assigned)
        if trace is not None and not self.recorder.is_abandoned:
            for x in changes.moved_tensors(assigned, scopes):
                trace.view_of(x)  # the call depends on it, although no operator may have read it
        for place, old in assigned.items():
            if (new := self._store(place, old, held)) is not MISSING:
                substitutes[place], real[place] = place.get(), new
        for place, new in real.items():
            place.put(new)
        return substitutes

    def resume(self, substitutes: dict[StatePlace, Any]) -> None:
        """Go on after `settle`, with the state as it is now, and with these substitutes."""
        self._settled = {x: x.contents() for x in self.walk.scopes.values() if not x.is_foreign}
        for place, substitute in substitutes.items():
            self.hold(place, substitute)

    def _store(self, place: StatePlace, old: Any, held: dict[StatePlace, _Held]) -> Any:
        """Record an assignment and return its real value, or `MISSING` if it has no replay."""
        self._flags.discard(place)
        new, is_input = place.get(), place in self.free
        # A library keeps differentiable attributes for its own use, as `weight_norm` does.
        is_users = place.key in self._assigned or not place.scope.has_attributes

        def accepts(x: Any) -> bool:
            is_new = place.scope not in self._replaced and self._is_new(x)
            return is_new and (is_users or not x.requires_grad)

        found = self.template(new, accepts) if type(place.key) in ATOMS else None
        is_symbolic = found is not None and found.is_symbolic
        is_reset = type(old) in (list, dict) and place not in self.walk.read  # `self.log = []`
        is_plain = type(new) in ATOMS or is_reset or (is_input and type(new) is tuple)
        if found is None or not (is_symbolic or is_plain):
            if is_input and is_data(old):  # the next call would read the new tensor
                self.change = Difference(place.name, old, new)
            self.free.discard(place)
            return MISSING
        is_updated = place.key in self.walk.updated or place.scope.is_updated
        if not is_input and is_updated and type(old) not in (Tensor, list, dict):
            if not is_symbolic and type(new) not in NUMBERS:
                return MISSING
            # The new value may depend on an old one that had no stand-in.
            self.change = Difference(place.name, old, MISSING)
        # A cache that the function filled before it raised must stay, with what else it set.
        is_cache = self.recorder.is_abandoned and found.has_tensors and type(old) is not Tensor
        if is_input or (is_symbolic and not is_cache):
            self.undo.append(functools.partial(_restore, place, old))
        if old is not MISSING and not found.has_tensors and not is_reset:
            self.history.note_store(place)
        if not is_input and place in self.walk.read:
            self._free_if_alike(place, old, found)
        if is_symbolic and type(new) is list and type(old) is list and len(new) == len(old):
            self._free_if_unread(place, old, held)
        if type(new) is Tracer and found.has_tensors:
            self._stores.append((held[place].substitute if place in held else old, new))
        if found.has_tensors and place not in self.free:
            self.guarded_stores |= {place.name, place.scope.name}
        self.effects.append(Effect(place.writer(), place.scope, found))
        return self.value_of(found)

    def _free_if_alike(self, place: StatePlace, old: Any, new: Template) -> None:
        """Let the function replace a flag or unused tensors in a place that it reads.

        A guard takes the place of the condition there, which the assignment would break.
        """
        leaves = trees.flatten(old)[0] if changes.is_plain_tree(old, self._is_unused) else [MISSING]
        tensors = [x for x in leaves if type(x) is Tensor]
        if any(x is MISSING or type(x) in NUMBERS for x in leaves):
            return
        # The first trace may be setting up, which is not worth compiling.
        if new.has_tensors if tensors else self.history.has_traces:
            is_inspected = not self._inspected.isdisjoint(map(id, tensors))
            form = functools.partial(changes.form_of, is_inspected)
            self.recorder.apply(form, [self.recorder.input(old, place)])
            self.unused |= dict.fromkeys(map(id, tensors), place.name)
            self.free.add(place)

    def _is_unused(self, x: Any) -> bool:
        """Return whether `x` is a tensor whose values the trace has not read."""
        trace = self.recorder.trace
        if trace is None or type(x) is not Tensor or trace.captures(x):
            return False
        operands = [y.tensor for y in trace.bindings.operands[trace.bindings.num_arguments :]]
        return not any(id(y) not in self.walk.tensors and shares_memory(x, y) for y in operands)

    def _free_if_unread(
        self, place: StatePlace, old: list[Any], held: dict[StatePlace, _Held]
    ) -> None:
        """Let a list of numbers be replaced, as a scheduler's is, if only the new one is read."""
        if (scope := self.walk.scopes.get(id(old))) is None or not scope.is_read:
            return
        self.history.changing.add(scope.name)  # a stand-in can tell whether it is read
        items = [
            held.get(StatePlace(scope, i), _Held(None, None)).substitute for i in range(len(old))
        ]
        if all(isinstance(x, StandIn) and not x._expression.is_used for x in items):
            self.recorder.pin(self.recorder.apply(len, [self.recorder.input(old, place)]))
            self.free.add(place)

    def _append(self, scope: Scope, tail: list[Any], assigned: dict[StatePlace, Any]) -> None:
        if all(x is None or (type(x) is int and x in (0, 1)) for x in tail):
            return  # that is how users count traces
        if any(map(changes.may_rearrange, self.walk.codes())) or any(
            x.scope is scope for x in assigned
        ):
            return
        if (found := self.template(tail, self._is_new)) is None:
            return
        owner = scope.owner
        for _ in tail:
            owner.pop()
        self.undo.append(functools.partial(_truncate, owner, len(tail)))
        self.effects.append(Effect(type(owner).extend, scope, found))
        owner.extend(self.value_of(found))

    def template(
        self, value: Any, accepts: Callable[[Any], bool] = lambda x: False
    ) -> Template | None:
        """Return `value` as a template, or None.

        It must consist of atoms, stand-ins and tracers that `accepts`, in new plain containers.
        """
        if not changes.is_plain_tree(
            value, lambda x: self.is_symbolic(x) or accepts(x), self.walk.scopes
        ):
            return None
        leaves, structure = trees.flatten(value)
        return Template(structure, [*map(self.leaf_of, leaves)])

    def _is_new(self, x: Any) -> bool:
        """Return whether `x` is a tracer that a result of the graph can take the place of."""
        trace = self.recorder.trace
        if (
            type(x) is not Tracer
            or trace is None
            or trace.parent
            or not self.history.stores_tensors
        ):
            return False
        storage, is_plain = x.traced_view.storage, not (isinstance(x, Parameter) or vars(x))
        # A view of an outer tensor would follow that tensor's later updates.
        return is_plain and storage.trace is trace and storage not in self._outer_storages

    def is_symbolic(self, x: Any) -> bool:
        """Return whether `x` is a stand-in, or a size that only this trace has a symbol for."""
        trace = self.recorder.trace
        is_outermost = trace is not None and trace.parent is None
        return issubclass(type(x), StandIn) or (is_outermost and type(x) in _SIZES)

    def leaf_of(self, x: Any) -> Any:
        """Return the expression of a symbolic number, or anything else as it is."""
        if type(x) is Tracer:
            self.tensors[id(x)] = x
            return StoredTensor(id(x))
        if not self.is_symbolic(x):
            return x
        return expression_of(x) if isinstance(x, StandIn) else self.recorder.size(x)

    def value_of(self, template: Template) -> Any:
        """Return the tree that `template` gives in this call."""
        leaves = [x.recorder.peek(x) if type(x) is Expression else x for x in template.leaves]
        leaves = [self.tensors[x.identity] if type(x) is StoredTensor else x for x in leaves]
        return trees.unflatten(template.structure, leaves)

    def finish(self) -> None:
        """Settle the state for good, and tell the walk which places need no condition."""
        self.settle()
        self._check_views()
        for place in self._flags:  # the function may have assigned the value that was there
            self.recorder.pin(self.recorder.input(place.get(), place))
        for scope, key in self.free:
            self.walk.free.setdefault(id(scope.owner), set()).add(key)

    def _check_views(self) -> None:
        """Stored tensors get memory of their own, which shows if the next call writes to one."""
        trace, stores, self._stores = self.recorder.trace, self._stores, []
        assert trace is not None
        sharing = Counter(trace.view_of(x).storage for x in self.tensors.values())
        for old, new in stores:
            is_operand = type(old) is Tracer or (type(old) is Tensor and trace.captures(old))
            if is_operand and sharing[trace.view_of(new).storage] > 1:
                storage = trace.view_of(old).storage
                if any(x.is_written and x.view.storage is storage for x in trace.bindings.operands):
                    trace.findings.untraceable_reason = (
                        "Updating and replacing two views of a tensor"
                    )

    def abandon(self) -> None:
        """Undo the changes to numbers, as the function has raised or will be run again."""
        self.settle()
        self._stores = []
        while self.undo:
            self.undo.pop()()


def _restore(place: StatePlace, old: Any) -> None:
    if old is not MISSING:
        place.put(old)
    elif place.scope.readers is None and place.scope.kind is None:
        place.scope.owner.pop(place.key, None)


def _truncate(items: Any, count: int) -> None:
    for _ in range(count):
        items.pop()
