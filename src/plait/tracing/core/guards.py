"""Guards on Python state: detecting that something which a traced function may read has changed.

`CodeWatcher` records which code runs during a trace. `Snapshot` then walks what is reachable from
the function (closures, globals, attributes and containers), using the names in that code to skip
what it cannot read. Each later call checks that the same places still hold the same objects.
"""

import contextlib
import functools
import gc
import operator
import os
import re
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from plait.ir.source import is_library_file

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The libraries that PyTorch and plait depend on. They hold much state, and none of the user's.
_DEPENDENCY = re.compile(
    r"-packages[/\\](numpy|scipy|sympy|mpmath|networkx|llvmlite|torchgen)[/\\]"
)
# A container or array that is longer than this holds data, not settings. Its items are not guarded,
# though a list's or a dict's length is.
_MAX_GUARDED_LENGTH = 4096
_MAX_PLACES = 200_000
_CONTAINERS = (dict, list, deque, OrderedDict)
# Immutable values. They are compared by `repr`, and have nothing inside them to guard.
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
# Code that uses one of these names can read attributes whose names do not appear in it.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "asdict", "attrgetter"})


class CodeWatcher:
    """A context that collects the code objects that run in it, each with its globals.

    It uses `sys.settrace`, and passes events on to a debugger or coverage tool that was there
    first.
    """

    def __init__(self) -> None:
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        # The same code objects by `id`. Hashing one is slow, and graph passes make many calls.
        self._known: dict[int, types.CodeType] = {}
        self._ignored: types.FrameType | None = None  # the import or collection under way

    def __enter__(self) -> Self:
        self._previous = sys.gettrace()
        self._collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]
        # CPython keeps no reference to the hook while calling it, so it must survive being
        # replaced.
        self._hook = self._on_call
        sys.settrace(self._hook)
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.gettrace() is self._hook:  # otherwise a debugger has started, and keeps the hook
            sys.settrace(self._previous)

    def _on_call(self, frame: types.FrameType, event: Any, arg: Any) -> Any:
        # Ignore imports, since a first call may load whole libraries, and the garbage collector's
        # callbacks. Neither says anything about what the function reads.
        code = frame.f_code
        if id(code) in self._known and self._previous is None:
            return None
        if self._ignored is None and (code.co_name == "_find_and_load" or code in self._collectors):
            self._ignored = frame
            return self._on_ignored_event
        if self._ignored is None:
            self.codes[code], self._known[id(code)] = frame.f_globals, code
        if self._previous is None:
            return None
        local = self._previous(frame, event, arg)
        sys.settrace(self._hook)  # a coverage tool reinstalls itself when it is called
        return local

    def _on_ignored_event(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._ignored = None
        return self._on_ignored_event


def _is_user_file(file: str) -> bool:
    """Return whether `file` is outside Python, PyTorch, plait and the libraries that they use."""
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not is_standard and not is_library_file(file) and not _DEPENDENCY.search(file)


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}


class Snapshot:
    """The places that are reachable from `roots` and the globals of `codes`, with their contents.

    A place is an item of a container, an attribute, a global or a closure cell. `watched` adds
    arrays, which are guarded whatever their size, and tensors, of which `.grad` is guarded.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        codes: dict[types.CodeType, dict[str, Any]],
        watched: Sequence[np.ndarray | Tensor] = (),
    ) -> None:
        self._roots = roots
        self._tables: list[Any] = []
        self._keys: list[Any] = []
        self._cells: list[types.CellType] = []
        self._cell_names: list[str] = []
        self._containers: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._sets: list[set[Any]] = []
        self._ordered: list[OrderedDict[Any, Any]] = []
        walk = _SnapshotBuilder(self, codes)
        for item in {id(item): item for item in watched}.values():
            if isinstance(item, Tensor):
                walk.note(_AttributeTable(item), "grad")
            else:
                walk.seen[id(item)] = item
                self._arrays.append(item)
        walk.visit_all(roots)
        self.accept_changes()

    def accept_changes(self) -> None:
        """Make the current contents the expected ones.

        If a place has been deleted this does nothing, and the snapshot keeps failing.
        """
        with contextlib.suppress(LookupError, ValueError):
            held = self._read()
            places = list(zip(self._tables, self._keys, held))
            cells = list(zip(self._cells, held[len(places) :]))
            # Most containers are a module's empty tables of hooks, and `any` checks those quickly.
            empty = [x for x in self._containers if type(x) in _CONTAINERS and not x]
            ids = set(map(id, empty))
            sized = [x for x in self._containers if id(x) not in ids]
            self._expected = places, cells, empty, sized, list(map(len, sized)), self._summarise()
            self._held = held

    def _read(self) -> list[Any]:
        held = list(map(operator.getitem, self._tables, self._keys))
        return held + [cell.cell_contents for cell in self._cells]

    def _summarise(self) -> tuple[Any, ...]:
        """Return the contents of the arrays and sets, and the order of the ordered dicts."""
        if not (self._arrays or self._sets or self._ordered):
            return ()
        return (
            [array.tobytes() for array in self._arrays] if self._arrays else None,
            [frozenset(items) for items in self._sets] if self._sets else None,
            [list(map(id, table)) for table in self._ordered] if self._ordered else None,
        )

    def holds(self) -> bool:
        """Return whether every place still has its expected contents."""
        places, cells, empty, sized, lengths, summary = self._expected
        try:
            for table, key, held in places:
                if table[key] is not held and not _same(table[key], held):
                    return False
            for cell, held in cells:
                if cell.cell_contents is not held and not _same(cell.cell_contents, held):
                    return False
        except (LookupError, ValueError):
            return False
        if any(empty) or (sized and list(map(len, sized)) != lengths):
            return False
        return self._summarise() == summary

    def has_replaced(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether one of `tensors` was replaced in its place, or is in a list that grew."""
        ids = set(map(id, tensors))
        sized, lengths = self._expected[3:5]
        grown = [x for x, n in zip(sized, lengths) if type(x) in (list, deque) and len(x) > n]
        if any(id(item) in ids for items in grown for item in items):
            return True
        with contextlib.suppress(LookupError, ValueError):
            return any(id(a) in ids and a is not b for a, b in zip(self._held, self._read()))
        return False

    def has_stored(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether one of `tensors` has replaced another tensor."""
        ids = set(map(id, tensors))
        with contextlib.suppress(LookupError, ValueError):
            pairs = zip(self._held, self._read())
            return any(isinstance(a, Tensor) and id(b) in ids for a, b in pairs)
        return False

    def change(self) -> str:
        """Return, for `explain`, why the snapshot no longer holds."""
        with contextlib.suppress(LookupError, ValueError):
            for name, new, old in zip(self._keys + self._cell_names, self._read(), self._held):
                if not _same(new, old):
                    shown = isinstance(old, _ATOMS) and isinstance(new, _ATOMS)
                    return f"{name!r} " + (
                        f"went from {old!r} to {new!r}" if shown else "was replaced"
                    )
        return "a container, an array or an object's set of attributes changed"


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _ATOMS) and repr(a) == repr(b))


class _SnapshotBuilder:
    """The breadth-first walk that finds the places of a snapshot."""

    def __init__(self, snapshot: Snapshot, codes: dict[types.CodeType, dict[str, Any]]) -> None:
        self.snapshot, self.codes = snapshot, codes
        self.queue: deque[Any] = deque()
        self.seen: dict[int, Any] = {}
        self.noted: set[tuple[int, Any]] = set()
        # A named tuple's constructor is generated, so its file name does not show that it is
        # Python's.
        users = [
            code
            for code, scope in codes.items()
            if _is_user_file(code.co_filename) and "_tuple_new" not in scope
        ]
        layers = [code for code in codes if f"{os.sep}nn{os.sep}" in code.co_filename]
        # `names` are those in the user's code. `attributes` adds those in `torch.nn`'s layers.
        self.names = {"__call__", "forward"}.union(*map(_names_in, users))
        self.is_reflective = not self.names.isdisjoint(_REFLECTION)
        self.attributes = self.names.union(*map(_names_in, codes if self.is_reflective else layers))
        self.library_names = set().union(*(code.co_names for code in codes))
        for code in users:
            self.note_named(codes[code], code.co_names)

    def visit_all(self, roots: Iterable[Any]) -> None:
        self.queue += roots
        while self.queue and len(self.noted) < _MAX_PLACES:
            item = self.queue.popleft()
            if not isinstance(item, _ATOMS) and id(item) not in self.seen:
                self.seen[id(item)] = item
                self.visit(item)

    def note(self, table: Any, key: Any) -> None:
        """Guard the place `table[key]`, and queue its contents."""
        if (id(table), key) not in self.noted:
            self.noted.add((id(table), key))
            self.snapshot._tables.append(table)
            self.snapshot._keys.append(key)
            self.queue.append(table[key])

    def note_named(self, table: Any, names: Iterable[str]) -> None:
        for name in names:
            if name in table:
                self.note(table, name)

    def visit(self, item: Any) -> None:
        if isinstance(item, Tensor):
            return self.note_named(vars(item), self.names.intersection(vars(item)))
        if isinstance(item, tuple | frozenset):
            self.queue += item if len(item) <= _MAX_GUARDED_LENGTH else ()
        elif isinstance(item, dict | list | deque):
            self.visit_container(item)
        elif isinstance(item, set) and len(item) <= _MAX_GUARDED_LENGTH:
            self.snapshot._sets.append(item)
        elif isinstance(item, np.ndarray) and item.size <= _MAX_GUARDED_LENGTH:
            self.snapshot._arrays.append(item)
        elif isinstance(item, types.FunctionType):
            self.visit_function(item)
        elif isinstance(item, types.MethodType):
            self.queue += item.__self__, item.__func__
        elif isinstance(item, functools.partial):
            self.queue += item.func, item.args, item.keywords
        elif isinstance(item, staticmethod | classmethod):
            self.queue.append(item.__func__)
        elif isinstance(item, property):
            self.queue.append(item.fget)
        elif isinstance(item, types.ModuleType | type):
            return self.visit_namespace(item)
        if not isinstance(item, types.FunctionType | types.MethodType):
            self.visit_attributes(item)

    def visit_container(self, item: Any) -> None:
        self.snapshot._containers.append(item)
        # Looking up a deleted key in a defaultdict would add it again.
        table = item if type(item) in (dict, list, deque) else _BaseItems(item)
        if len(item) <= _MAX_GUARDED_LENGTH:
            if isinstance(item, OrderedDict) and len(item) > 1:
                self.snapshot._ordered.append(item)
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                self.note(table, key)

    def visit_function(self, function: types.FunctionType) -> None:
        self.note_named(vars(function), self.names.intersection(vars(function)))
        if function.__code__ not in self.codes:
            return
        if function.__defaults__ and _is_user_file(function.__code__.co_filename):
            self.note(_AttributeTable(function), "__defaults__")
        self.queue += function.__defaults__, function.__kwdefaults__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                self.queue.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
            self.snapshot._cells.append(cell)
            self.snapshot._cell_names.append(name)

    def visit_namespace(self, item: types.ModuleType | type) -> None:
        """Guard the attributes of a user's module or class that the user's code names."""
        module = item if isinstance(item, types.ModuleType) else sys.modules.get(item.__module__)
        name = getattr(module, "__name__", "").partition(".")[0]
        if name in sys.builtin_module_names:
            return
        if _is_user_file(getattr(module, "__dict__", {}).get("__file__") or ""):
            self.note_named(vars(item), [name for name in vars(item) if name in self.names])
            self.queue += item.__bases__ if isinstance(item, type) else ()

    def visit_attributes(self, item: Any) -> None:
        """Guard an instance's attributes. Of plait's own objects, follow only `__wrapped__`."""
        kind: Any = type(item)
        if kind.__module__.startswith("plait.") and not isinstance(item, nn.Module):
            self.queue.append(getattr(item, "__wrapped__", None))
            return
        self.queue.append(kind)
        table = getattr(item, "__dict__", None) if kind.__dictoffset__ else None
        if isinstance(table, dict):
            for name, value in list(table.items()):
                is_state = isinstance(value, Tensor | nn.Module)
                if (
                    is_state
                    or name in self.attributes
                    or self.is_reflective
                    or (name in self.library_names and not isinstance(value, _ATOMS))
                ):
                    self.note(table, name)
            # Guard the number of attributes too, since a new one may shadow one of the class.
            self.snapshot._containers.append(table)
        for name in _slots_of(kind):
            if name in self.names and hasattr(item, name):
                self.note(_AttributeTable(item), name)


@functools.lru_cache(maxsize=256)
def _slots_of(kind: Any) -> list[str]:
    members = [
        pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()
    ]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


class _AttributeTable:
    """Makes an object's attributes, including slots and properties, readable as `table[name]`."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __getitem__(self, name: str) -> Any:
        return getattr(self.item, name, None)


class _BaseItems:
    """Reads the items of a subclass of `dict`, `list` or `deque`, bypassing its overrides."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.kind = next(kind for kind in (dict, list, deque) if isinstance(item, kind))

    def __getitem__(self, key: Any) -> Any:
        return (
            dict.get(self.item, key) if self.kind is dict else self.kind.__getitem__(self.item, key)
        )
