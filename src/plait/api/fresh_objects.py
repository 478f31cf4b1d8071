"""Arguments that are new objects on every call, such as a batch with tensors in its attributes.

An object is first part of the cache key by identity. Once another of its class takes its position,
such objects are *opened*: the attributes that the function reads become leaves of the arguments,
and a NumPy array becomes a tensor. The function gets the caller's own object, whose attributes hold
tracers while it is traced. If it turns out to need the object's identity, as it does if it assigns
to the object or keeps it, that class is not opened again.
"""

import argparse
import collections
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from plait.tracing.core import trees
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import tracing
from plait.tracing.guards.authors import Author, author_of, file_of_class, is_installed, is_plaits
from plait.tracing.guards.conditions import MISSING, attempt, instance_dict, mro_of
from plait.tracing.guards.hidden_state import native_base
from plait.tracing.guards.snapshot import WatchedCall
from plait.tracing.guards.state_walk import slots_of
from plait.tracing.numbers.arrays import ArrayUse, SymbolicArray, has_tensor, real_array
from plait.tracing.numbers.calls import Refusal, expect_arrays

_MOST_LEAVES = 1000
_MOST_RECORDS = 256
_BASES = (object, types.SimpleNamespace, dict, collections.OrderedDict)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict)
# An object that holds one of these is part of the model. A parameter must be itself, and no tracer.
_STATEFUL = (nn.Module, nn.Parameter, torch.optim.Optimizer)
_ARRAY = "array"


class _Entry(NamedTuple):
    """An attribute of an object, or an item of a dict's subclass."""

    key: Any
    value: Any
    put: Callable[[Any], None]


class _Refused(Exception):
    """An object of the class `args[0]` cannot be opened."""


class ObjectHistory:
    """What the calls of one compiled function have shown of the objects among their arguments."""

    def __init__(self) -> None:
        self.first: dict[Hashable, int] = {}  # the `id` of an object, by position and class
        self.fresh: set[int] = set()  # the `id`s of classes
        self.refused: set[int] = set()
        self.shared: dict[int, Any] = {}  # objects that the function can also reach by itself
        # The attributes that the user's code reads, and those that any code does.
        self.names: tuple[set[str], set[str]] = set(), set()
        self.reflected: set[int] = set()  # the classes of which it reads every attribute

    def is_fresh(self, position: int, item: Any) -> bool:
        """Record an argument. Return whether its class has had two objects in one position."""
        if (kind := id(type(item))) not in self.fresh:
            if len(self.first) >= _MOST_RECORDS:
                self.first.clear()
            if self.first.setdefault((position, kind), id(item)) != id(item):
                self.fresh.add(kind)
        return kind in self.fresh

    def entries(self, item: Any) -> list[_Entry]:
        """Return what the function may read of an object."""
        kind: Any = type(item)
        items, attributes = _entries_of(item)
        if id(kind) in self.reflected:
            return items + attributes
        names = self.names[_has_library_code(kind)]
        return items + [x for x in attributes if x.key in names]


@functools.lru_cache(maxsize=1024)
def _is_record_class(kind: type) -> bool:
    if kind in _RECORDS or kind in _BASES:
        return kind in _RECORDS
    is_users = author_of(file_of_class(kind)) is Author.USER and not is_plaits(kind)
    return is_users and native_base(kind) in _BASES and not issubclass(kind, _STATEFUL)


@functools.lru_cache(maxsize=1024)
def _has_library_code(kind: type) -> bool:
    bases = [x for x in mro_of(kind) if x not in _BASES]
    return any(author_of(file_of_class(x)) is not Author.USER for x in bases)


def _is_candidate(item: Any) -> bool:
    kind: Any = type(item)
    if kind is np.ndarray:
        return has_tensor(item)
    is_hashable = type(kind).__hash__ is type.__hash__
    return is_hashable and trees.key_of(item) == id(item) and _is_record_class(kind)


def _entries_of(item: Any) -> tuple[list[_Entry], list[_Entry]]:
    """Return the items of `item` if it is a dict, and its attributes."""

    def entries(table: Any) -> list[_Entry]:
        pairs = (
            collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
        ).items
        return [
            _Entry(k, x, functools.partial(dict.__setitem__, table, k)) for k, x in pairs(table)
        ]

    kind: Any = type(item)
    own = instance_dict(item)
    attributes = [] if own is None or own is item else entries(own)
    for name in _slots(kind):
        if (value := attempt((slot := getattr(kind, name)).__get__, item)) is not MISSING:
            attributes.append(_Entry(name, value, functools.partial(slot.__set__, item)))
    return entries(item) if issubclass(kind, dict) else [], attributes


_slots = functools.lru_cache(maxsize=1024)(slots_of)


class Opened:
    """The leaves of one call's arguments, with the fresh objects among them opened.

    `form` is what a cache key must add to the new `leaves`. It is None if nothing is opened. With
    `is_forced`, any object that could be opened is.
    """

    def __init__(
        self, history: ObjectHistory, given: Sequence[Any], is_forced: bool = False
    ) -> None:
        self.history, self.given = history, given
        self.leaves: list[Any] = list(given)
        self.form: tuple[Hashable, ...] | None = None
        self._parts: dict[int, list[tuple[_Entry, trees.Structure, list[Any]]]] = {}
        self.objects: dict[int, Any] = {}  # those that are opened, by `id`
        self.candidates = {
            i: x for i, x in enumerate(given) if not isinstance(x, Tensor) and _is_candidate(x)
        }
        fresh = {i for i, x in self.candidates.items() if is_forced or history.is_fresh(i, x)}
        while fresh and self.form is None:
            self.leaves, self.objects, self._parts = [], {}, {}
            try:
                self.form = tuple([self._open(x, i in fresh) for i, x in enumerate(given)])
            except _Refused as refused:
                history.refused.add(id(refused.args[0]))
        if fresh and not self.objects:
            self.form = None

    def _open(self, item: Any, is_wanted: bool = True) -> Any:
        """Append the leaves for `item`, and return its form, which is None for a leaf."""
        history, kind = self.history, type(item)
        target = item() if kind is weakref.ref else item
        if id(target) in self.objects:
            return kind, list(self.objects).index(id(target))
        is_refused = id(kind) in history.refused or id(item) in history.shared
        if not is_wanted or is_refused or isinstance(item, Tensor) or not _is_candidate(item):
            self.leaves.append(item)
            return None
        self.objects[id(item)] = item
        if kind is np.ndarray:
            self.leaves.append(_tensor_of(item))
            return _ARRAY
        form, self._parts[id(item)] = [], []
        for entry in history.entries(item):
            try:
                leaves, structure = trees.flatten(entry.value)
            except RecursionError:  # a container holds itself
                raise _Refused(kind) from None
            if len(self.leaves) + len(leaves) > _MOST_LEAVES or any(
                issubclass(type(x), _STATEFUL) for x in leaves
            ):
                raise _Refused(kind)
            self._parts[id(item)].append((entry, structure, leaves))
            form.append((entry.key, structure, *map(self._open, leaves)))
        return kind, tuple(form)

    def parts_of(self, item: Any) -> list[tuple[str, Any]] | None:
        """Return the parts of an opened object, each with the Python that selects it."""
        if id(item) not in self.objects:
            return None
        if type(item) is np.ndarray:
            return [("", _tensor_of(item))]
        form = "[{!r}]" if isinstance(item, dict) else ".{}"
        return [(form.format(entry.key), entry.value) for entry, _, _ in self._parts[id(item)]]

    @property
    def roots(self) -> list[Any]:
        """What the guards must watch in place of the opened objects."""
        structures = [structure for parts in self._parts.values() for _, structure, _ in parts]
        return [*{id(type(x)): type(x) for x in self.objects.values()}.values(), *structures]

    def call(
        self,
        function: Callable[[list[Any]], Any],
        leaves: Sequence[Any],
        watched: WatchedCall | None,
    ) -> Any:
        """Return `function(given)`, while the opened objects hold these `leaves`."""
        if self.form is None:
            result = function(list(leaves))
            for _ in range(
                2 if watched and self.candidates else 0
            ):  # the names lead to more objects
                forced = Opened(self.history, self.given, is_forced=True)
                self._learn(watched, [*forced.objects.values()])
            return result
        filling = _Filling(self, iter(leaves))
        try:
            result = function([*map(filling.rebuilt, self.given, self.form)])
        finally:
            changed = filling.restore()
        result, kept = filling.without_stand_ins(result, watched)
        refused = {id(type(x)) for x in (*changed, *kept)}
        if watched is not None and _asks_for_ids(watched):
            refused.update(id(type(x)) for x in self.objects.values())
        self.history.refused |= refused
        if (self._learn(watched, [*self.objects.values()]) or refused) and tracing.trace:
            tracing.trace.findings.is_single_use = True
        filling.finish()
        return result

    def _learn(self, watched: WatchedCall | None, objects: Sequence[Any]) -> bool:
        """Record what a trace has read. Return whether that is more than the key has covered."""
        if watched is None:
            return False
        history, walk = self.history, watched.walk
        before = [len(history.entries(x)) for x in objects if type(x) is not np.ndarray]
        for names, is_users in zip(history.names, (True, False)):
            names.update(walk.attribute_names(is_users))
        history.reflected.update(id(type(x)) for x in objects if walk.reads_all_of(x))
        after = [len(history.entries(x)) for x in objects if type(x) is not np.ndarray]
        if self.form is None:
            return False
        kinds = {id(type(x)) for x in objects} - {id(np.ndarray)}
        if len(history.shared) >= _MOST_RECORDS:
            history.refused |= kinds
        else:
            history.shared.update({id(x): x for x in walk.objects() if id(type(x)) in kinds})
        return before != after or not self.objects.keys().isdisjoint(history.shared)


def _tensor_of(array: Any) -> Tensor:
    if tracing.trace is None:
        return torch.from_numpy(array)
    with untraced():
        return torch.from_numpy(array)


def _asks_for_ids(watched: WatchedCall) -> bool:
    codes = watched.codes.copy()  # it may grow meanwhile
    own = [reads for code, reads in codes.items() if not is_installed(code.co_filename)]
    return any(read.kind == "global" and read.target == "id" for reads in own for read in reads)


class _Filling:
    """The opened objects of one trace, while they hold tracers and stand-ins."""

    def __init__(self, opened: Opened, leaves: Iterator[Any]) -> None:
        self.opened, self.leaves = opened, leaves
        self.arrays: dict[int, tuple[SymbolicArray, ArrayUse, Any]] = {}  # with the first value
        # For each object: its entries once it is filled, and the filled ones with their contents.
        self._filled: list[tuple[Any, list[_Entry], list[tuple[_Entry, Any, Any]]]] = []

    def rebuilt(self, item: Any, form: Any) -> Any:
        """Return what the function gets for `item`."""
        if form is None:
            return next(self.leaves)
        if form is _ARRAY:
            tracer, use = next(self.leaves), ArrayUse(item)
            if not expect_arrays():  # no trace will be kept
                return item
            first = tracer.traced_view.storage, tracer.traced_view.storage.value
            self.arrays[id(item)] = SymbolicArray(item, tracer, use), use, first
        elif type(form[1]) is not int:
            own: list[tuple[_Entry, Any, Any]] = []
            self._filled.append((item, entries := [], own))
            for (entry, structure, leaves), part in zip(self.opened._parts[id(item)], form[1]):
                value = trees.unflatten(structure, [*map(self.rebuilt, leaves, part[2:])])
                own.append((entry, value, trees.flatten(value)))
                entry.put(value)
            entries += [x for each in _entries_of(item) for x in each]
        return self.arrays[id(item)][0] if id(item) in self.arrays else item

    def restore(self) -> list[Any]:
        """Give the objects their own values back, and return those that the function changed."""
        changed = []
        for item, entries, own in self._filled:
            now = {x.key: x.value for each in _entries_of(item) for x in each}
            is_intact = len(now) == len({x.key for x in entries})
            is_intact &= all(now.get(x.key, MISSING) is x.value for x in entries)
            for entry, value, (leaves, structure) in own:
                found = trees.flatten(value)
                if found[1] != structure or any(a is not b for a, b in zip(found[0], leaves)):
                    is_intact = False
                    entry.put(trees.unflatten(found[1], map(real_array, found[0])))
                elif now.get(entry.key, MISSING) is value:
                    entry.put(entry.value)
            changed += [] if is_intact else [item]
        self._filled = []
        return changed

    def without_stand_ins(self, result: Any, watched: WatchedCall | None) -> tuple[Any, list[Any]]:
        """Return `result` with real arrays, and the objects that the function needed as such."""
        leaves, structure = trees.flatten(result)
        scopes = [x for x in watched.walk.scopes.values() if not x.is_foreign] if watched else []
        held = [x for scope in scopes for x in scope.additions()]
        if any(type(x) is SymbolicArray for x in leaves):
            result = trees.unflatten(structure, map(real_array, leaves))
        kept = [x for x in (*leaves, *map(real_array, held)) if id(x) in self.opened.objects]
        return result, kept + [use.array for _, use, _ in self.arrays.values() if use.seen]

    def finish(self) -> None:
        """Raise if NumPy and PyTorch have both used an array, and one of them has written to it."""
        for array, use, (storage, first) in self.arrays.values():
            seen, vars(array)["_tracer"] = use.seen, None
            use.seen = b""  # a stand-in that is left passes everything on to the array
            real = use.array
            if seen and use.is_tensor and (storage.value is not first or seen != real.tobytes()):
                real[...] = np.frombuffer(seen, real.dtype).reshape(real.shape)
                raise Refusal(np.ndarray)
