"""Noticing that Python state which a traced function may read has changed.

After a trace, everything reachable from the function is written down: closures, globals,
attributes and containers. Each later call checks that those places hold the same objects.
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
# What PyTorch and plait compute with. These hold no setting of the user's, and much else.
_DEPENDENCY = re.compile(
    r"-packages[/\\](numpy|scipy|sympy|mpmath|networkx|llvmlite|torchgen)[/\\]"
)
# A container or array that is longer than this holds data, not settings: only its length counts.
_LONGEST_GUARDED = 4096
_MOST_PLACES = 200_000
_CONTAINERS = (dict, list, deque, OrderedDict)
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
# Code that mentions one of these can read attributes whose names it does not spell out.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "asdict", "attrgetter"})


class CodeWatcher:
    """Collects the code that runs, with its globals. What no code names cannot matter."""

    def __init__(self) -> None:
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        self._known: dict[int, types.CodeType] = {}  # hashing code is slow, and passes call a lot
        self._import: types.FrameType | None = None  # the frame of an import under way

    def __enter__(self) -> Self:
        self._previous = sys.gettrace()
        self._collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]
        # CPython calls the hook without owning it, so it must outlive its own replacement.
        self._hook = self._on_call
        sys.settrace(self._hook)
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.gettrace() is self._hook:  # else a debugger has started, and stays
            sys.settrace(self._previous)

    def _on_call(self, frame: types.FrameType, event: Any, arg: Any) -> Any:
        # A first call may import whole libraries, whose set-up says nothing of the function.
        # Nor does what the garbage collector calls.
        code = frame.f_code
        if id(code) in self._known and self._previous is None:
            return None
        if self._import is None and (code.co_name == "_find_and_load" or code in self._collectors):
            self._import = frame
            return self._on_import_event
        if self._import is None:
            self.codes[code], self._known[id(code)] = frame.f_globals, code
        if self._previous is None:
            return None
        local = self._previous(frame, event, arg)
        sys.settrace(self._hook)  # a coverage tool takes the hook back when it is called
        return local

    def _on_import_event(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._import = None
        return self._on_import_event


def _is_users(file: str) -> bool:
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not is_standard and not is_library_file(file) and not _DEPENDENCY.search(file)


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}


class Snapshot:
    """The places that `roots` and the globals of `codes` lead to, with what each holds.

    So are the `watched`: arrays, whatever their size, and the `.grad` of tensors.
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
        walk = _Walk(self, codes)
        for item in {id(item): item for item in watched}.values():
            if isinstance(item, Tensor):
                walk.note(_Attributes(item), "grad")
            else:
                walk.seen[id(item)] = item
                self._arrays.append(item)
        walk.visit_all(roots)
        self.accept_changes()

    def accept_changes(self) -> None:
        """Take what the places hold now for what they must hold. One that is gone never will."""
        with contextlib.suppress(LookupError, ValueError):
            held = self._read()
            places = list(zip(self._tables, self._keys, held))
            cells = list(zip(self._cells, held[len(places) :]))
            # Most containers are a module's unused tables of hooks, and `any` is quick on those.
            empty = [x for x in self._containers if type(x) in _CONTAINERS and not x]
            ids = set(map(id, empty))
            sized = [x for x in self._containers if id(x) not in ids]
            self._expected = places, cells, empty, sized, list(map(len, sized)), self._summarise()
            self._held = held

    def _read(self) -> list[Any]:
        held = list(map(operator.getitem, self._tables, self._keys))
        return held + [cell.cell_contents for cell in self._cells]

    def _summarise(self) -> tuple[Any, ...]:
        if not (self._arrays or self._sets or self._ordered):
            return ()
        return (
            [array.tobytes() for array in self._arrays] if self._arrays else None,
            [frozenset(items) for items in self._sets] if self._sets else None,
            [list(map(id, table)) for table in self._ordered] if self._ordered else None,
        )

    def holds(self) -> bool:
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
        """Whether a place that held one of `tensors` holds something else, or its list grew."""
        ids = set(map(id, tensors))
        sized, lengths = self._expected[3:5]
        grown = [x for x, n in zip(sized, lengths) if type(x) in (list, deque) and len(x) > n]
        if any(id(item) in ids for items in grown for item in items):
            return True
        with contextlib.suppress(LookupError, ValueError):
            return any(id(a) in ids and a is not b for a, b in zip(self._held, self._read()))
        return False

    def has_stored(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one of `tensors` has taken the place of another tensor."""
        ids = set(map(id, tensors))
        with contextlib.suppress(LookupError, ValueError):
            pairs = zip(self._held, self._read())
            return any(isinstance(a, Tensor) and id(b) in ids for a, b in pairs)
        return False

    def change(self) -> str:
        """In words, why the snapshot no longer holds."""
        with contextlib.suppress(LookupError, ValueError):
            for name, new, old in zip(self._keys + self._cell_names, self._read(), self._held):
                if not _same(new, old):
                    shown = isinstance(old, _PLAIN) and isinstance(new, _PLAIN)
                    return f"{name!r} " + (
                        f"went from {old!r} to {new!r}" if shown else "was replaced"
                    )
        return "a container, an array or an object's set of attributes changed"


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b))


class _Walk:
    """Fills a snapshot, breadth first."""

    def __init__(self, snapshot: Snapshot, codes: dict[types.CodeType, dict[str, Any]]) -> None:
        self.snapshot, self.codes = snapshot, codes
        self.queue: deque[Any] = deque()
        self.seen: dict[int, Any] = {}
        self.noted: set[tuple[int, Any]] = set()
        # A named tuple's constructor is generated, so no file name shows that it is Python's own.
        users = [
            code
            for code, scope in codes.items()
            if _is_users(code.co_filename) and "_tuple_new" not in scope
        ]
        layers = [code for code in codes if f"{os.sep}nn{os.sep}" in code.co_filename]
        self.names = {"__call__", "forward"}.union(*map(_names_in, users))
        self.is_reflective = not self.names.isdisjoint(_REFLECTION)
        self.attributes = self.names.union(*map(_names_in, codes if self.is_reflective else layers))
        self.library_names = set().union(*(code.co_names for code in codes))
        for code in users:
            self.note_named(codes[code], code.co_names)

    def visit_all(self, roots: Iterable[Any]) -> None:
        self.queue += roots
        while self.queue and len(self.noted) < _MOST_PLACES:
            item = self.queue.popleft()
            if not isinstance(item, _PLAIN) and id(item) not in self.seen:
                self.seen[id(item)] = item
                self.visit(item)

    def note(self, table: Any, key: Any) -> None:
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
            self.queue += item if len(item) <= _LONGEST_GUARDED else ()
        elif isinstance(item, dict | list | deque):
            self.visit_container(item)
        elif isinstance(item, set) and len(item) <= _LONGEST_GUARDED:
            self.snapshot._sets.append(item)
        elif isinstance(item, np.ndarray) and item.size <= _LONGEST_GUARDED:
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
        # A defaultdict would grow if a key that has gone were looked up in it.
        table = item if type(item) in (dict, list, deque) else _Plainly(item)
        if len(item) <= _LONGEST_GUARDED:
            if isinstance(item, OrderedDict) and len(item) > 1:
                self.snapshot._ordered.append(item)
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                self.note(table, key)

    def visit_function(self, function: types.FunctionType) -> None:
        self.note_named(vars(function), self.names.intersection(vars(function)))
        if function.__code__ not in self.codes:
            return
        if function.__defaults__ and _is_users(function.__code__.co_filename):
            self.note(_Attributes(function), "__defaults__")
        self.queue += function.__defaults__, function.__kwdefaults__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                self.queue.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
            self.snapshot._cells.append(cell)
            self.snapshot._cell_names.append(name)

    def visit_namespace(self, item: types.ModuleType | type) -> None:
        module = item if isinstance(item, types.ModuleType) else sys.modules.get(item.__module__)
        name = getattr(module, "__name__", "").partition(".")[0]
        if name in sys.builtin_module_names:
            return
        if _is_users(getattr(module, "__dict__", {}).get("__file__") or ""):
            self.note_named(vars(item), [name for name in vars(item) if name in self.names])
            self.queue += item.__bases__ if isinstance(item, type) else ()

    def visit_attributes(self, item: Any) -> None:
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
                    or (name in self.library_names and not isinstance(value, _PLAIN))
                ):
                    self.note(table, name)
            # An attribute that is set later may hide the class's.
            self.snapshot._containers.append(table)
        for name in _slots_of(kind):
            if name in self.names and hasattr(item, name):
                self.note(_Attributes(item), name)


@functools.lru_cache(maxsize=256)
def _slots_of(kind: Any) -> list[str]:
    members = [
        pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()
    ]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


class _Attributes:
    """An object's slots and properties, as a table."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __getitem__(self, name: str) -> Any:
        return getattr(self.item, name, None)


class _Plainly:
    """A subclass of a container, read past whatever it overrides."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.kind = next(kind for kind in (dict, list, deque) if isinstance(item, kind))

    def __getitem__(self, key: Any) -> Any:
        return (
            dict.get(self.item, key) if self.kind is dict else self.kind.__getitem__(self.item, key)
        )
