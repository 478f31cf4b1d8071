"""Recording the names that Python code reads while it runs."""

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple, Self

import torch

from plait import _torch
from plait._torch import python_state
from plait.tracing.core import trees
from plait.tracing.guards.authors import Author, author_of_code, author_of_function
from plait.tracing.guards.bytecode import (
    ALL_ATTRIBUTES,
    Access,
    Argument,
    LineReads,
    Lookup,
    NameChain,
    Subscript,
    Use,
    last_use,
    parameter_use,
    reads_by_line,
)
from plait.tracing.guards.conditions import MISSING, class_attribute, instance_dict

# The one function of plait's that reads the attributes of the user's objects without naming them.
_FLATTEN = trees._flatten.__code__
# A first call may import whole libraries, which look up source files to describe their callers, and
# the garbage collector may run any code. None of that says anything about what the function reads.
_UNRELATED = ("_find_and_load", "_find_spec", "getframeinfo", "getsourcefile", "__del__")


class Read(NamedTuple):
    """One thing that code has read.

    | `kind`                        | `target`                                                |
    |-------------------------------|---------------------------------------------------------|
    | "attribute", "global", "cell" | The name                                                |
    | "module"                      | The name of a module that it imports                    |
    | "code"                        | A code object that runs, and so reads its defaults      |
    | "object"                      | The `id` of an object, all of whose attributes it reads |
    | "anything"                    | None. It may read any attribute of any object           |
    """

    kind: str
    target: Any
    use: Use = Access.ANY
    scope: dict[str, Any] | None = None  # the globals of the code
    is_users: bool = True  # whether the code is the user's, and not a library's


Reads = dict[CodeType, list[Read]]


class CodeWatcher:
    """A context that collects, in `codes`, the code that runs in it and what its lines read.

    `listener` gets each read just before the line runs. When plait calls a library's function, its
    reads count only if `is_given(code)` says that the user has handed it to plait.

    This uses `sys.settrace`, and passes events on to a debugger or coverage tool that was there
    first.
    """

    def __init__(
        self,
        listener: Callable[[Read], None] | None = None,
        is_given: Callable[[CodeType], bool] = python_state.is_layer_code,
    ) -> None:
        self.codes: Reads = {}
        self.inspected: set[int] = set()  # the `id` of each argument that PyTorch has been given
        self.reports: set[str] = set()  # the functions of loggers and progress bars that have run
        self.is_complete = False  # whether it has run, and no debugger took over and hid lines
        self._listener, self._is_given = listener, is_given
        # The code objects that have run, by `id`. Hashing one is slow, and passes make many calls.
        self._started: dict[int, CodeType] = {}
        self._skipped: set[int] = set()  # those whose lines are not watched
        # For each code and its globals, the lines that have not run, or whose lookups may vary.
        self._pending: dict[tuple[int, int], tuple[Any, dict[int, LineReads], list[Read]]] = {}
        self._looked_up: set[tuple[str, Any, bool]] = set()
        self._noted: set[tuple[Any, ...]] = set()  # the reads of names, for each code and globals
        self._is_paused = False

    def __enter__(self) -> Self:
        self._previous = sys.gettrace()
        self._collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]
        # CPython keeps no reference to the hook while calling it, so it must survive being
        # replaced.
        self._hook: Any = self._on_call
        sys.settrace(self._hook)
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_complete = sys.gettrace() is self._hook
        if self.is_complete:
            sys.settrace(self._previous)
        del self._hook  # it is part of a cycle, which would keep the listener alive

    def _on_call(self, frame: FrameType, event: Any, arg: Any) -> Any:
        if self._previous is None:
            return None if id(frame.f_code) in self._skipped else self._start(frame, None)
        hook, local = sys.gettrace(), self._previous(frame, event, arg)
        if sys.gettrace() is not hook:  # a coverage tool reinstalls itself when it is called
            sys.settrace(hook)
        return local if id(frame.f_code) in self._skipped else self._start(frame, local)

    def _start(self, frame: FrameType, local: Any) -> Any:
        """Return the trace function for a new frame. It also calls the previous hook's `local`."""
        code, scope = frame.f_code, frame.f_globals
        pending = self._pending.get(key := (id(code), id(scope)))
        if self._is_paused or (pending is not None and not pending[1]):
            return local
        if code.co_name in _UNRELATED or code in self._collectors:
            return self._pause(frame, local)
        author = author_of_code(code, scope)
        if author is Author.LIBRARY and not self._is_for_the_user(frame):
            return local
        if id(code) not in self._started:
            self._started[id(code)] = code
            if author is not Author.IGNORED:
                self._note(self.codes.setdefault(code, []), Read("code", code, scope=scope))
            else:
                self.reports.add(code.co_qualname)
        if code is _FLATTEN:
            self._note_flattened(frame.f_locals[code.co_varnames[0]])
            return local
        if author is Author.PLAIT and code.co_name == "__torch_function__":
            self._note_inspected(frame.f_locals)
            return local
        if author is Author.PLAIT or author is Author.IGNORED:
            self._skipped.add(id(code))
            return local
        if pending is None:
            self._pending[key] = scope, dict(reads_by_line(code)), self.codes.setdefault(code, [])
        _, lines, reads = self._pending[key]
        is_users = author is Author.USER
        return self._line_hook(frame, lines, reads, is_users, local) if lines else local

    def _note_flattened(self, node: Any) -> None:
        """Note that plait reads all the attributes of `node`, if it is a container of a pytree."""
        kind = type(node)
        if issubclass(kind, torch.Tensor):
            is_opened = bool(instance_dict(node))
        else:
            is_dataclass = class_attribute(kind, "__dataclass_fields__") is not MISSING
            is_opened = (is_dataclass and not callable(node)) or kind in _torch.pytree_nodes
        if is_opened and kind not in (tuple, list, dict):
            self._note(self.codes[_FLATTEN], Read("object", id(node)))

    def _note_inspected(self, variables: dict[str, Any]) -> None:
        """Note the arguments of a call that a mode sees, which may only ask for a shape."""
        for x in (*variables.get("args", ()), *(variables.get("kwargs") or {}).values()):
            self.inspected.update(map(id, x) if type(x) is list or type(x) is tuple else [id(x)])

    def _pause(self, frame: FrameType, local: Any) -> Any:
        """Return a trace function that ignores all code until `frame` returns."""
        is_import = frame.f_code.co_name == "_find_and_load" and self._is_for_the_user(frame)
        name, self._is_paused = frame.f_locals["name"] if is_import else None, True

        def on_event(frame: FrameType, event: str, arg: Any) -> None:
            if local is not None:
                local(frame, event, arg)
            if event == "return":
                self._is_paused = False
                if name is not None:
                    self._note(self.codes.setdefault(frame.f_code, []), Read("module", name))

        return on_event

    def _line_hook(
        self,
        frame: FrameType,
        lines: dict[int, LineReads],
        reads: list[Read],
        is_users: bool,
        local: Any,
    ) -> Any:
        """Return a trace function that notes the reads of each of `lines` when it is reached."""
        lookups: list[Lookup] = []

        def on_line(frame: FrameType) -> None:
            nonlocal lookups
            # A comprehension sets its variable after its line has started, so look afterwards too.
            due, lookups = lookups, []
            if (line := lines.pop(frame.f_lineno, None)) is not None:
                again = []  # the names that are passed to a helper, which may be another next time
                for kind, name, spelled in line.names:
                    name = _absolute(name, frame.f_globals) if kind == "module" else name
                    use = _through_helper(spelled, frame if is_users else None)
                    if last_use(use) is Access.WRITE and use != spelled:
                        again.append((kind, name, spelled))
                    read = Read(kind, name, use, frame.f_globals, is_users)
                    if (key := (*read[:3], id(lines))) not in self._noted:
                        self._noted.add(key)
                        self._note(reads, read)
                if (lookups := line.lookups) or again:
                    lines[frame.f_lineno] = LineReads(again, lookups)
            for lookup in due + lookups:
                for kind, target in _resolve(lookup, frame):
                    if (kind, target, is_users) not in self._looked_up:
                        self._looked_up.add((kind, target, is_users))
                        self._note(reads, Read(kind, target, is_users=is_users))

        def on_event(frame: FrameType, event: str, arg: Any) -> None:
            nonlocal local
            if lookups or frame.f_lineno in lines:
                on_line(frame)
            if local is not None:
                local = local(frame, event, arg) or local

        on_line(frame)  # a generator resumes in the middle of a line
        return on_event

    def _note(self, reads: list[Read], read: Read) -> None:
        reads.append(read)
        if self._listener is not None:
            self._listener(read)

    def _is_for_the_user(self, frame: FrameType) -> bool:
        """Return whether library code runs on behalf of the traced function."""
        while (caller := frame.f_back) is not None:
            author = author_of_code(caller.f_code, caller.f_globals)
            if author is Author.PLAIT:
                return self._is_given(frame.f_code)
            if author is not Author.LIBRARY:
                return author is Author.USER
            frame = caller
        return False


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Run a block whose reads no `CodeWatcher` sees."""
    hook = sys.gettrace()
    try:
        sys.settrace(None)
        yield
    finally:
        sys.settrace(hook)


def _absolute(name: str, scope: dict[str, Any]) -> str:
    try:
        return importlib.util.resolve_name(name, scope.get("__package__"))
    except ImportError:  # the import statement will raise it
        return name


def _through_helper(use: Use, frame: FrameType | None) -> Use:
    """Replace an `Argument` in `use` with the callee's use if that only writes, or else `ANY`."""
    if isinstance(use, Subscript):
        return Subscript(use.key, _through_helper(use.use, frame))
    if not isinstance(use, Argument):
        return use
    if frame is None:
        return Access.ANY
    function, bound = _callee(use.callee, frame)
    if author_of_function(function) is not Author.USER:
        return Access.ANY
    inner = parameter_use(function.__code__, use.position + bound)
    return inner if last_use(inner) is Access.WRITE else Access.ANY


def _callee(chain: NameChain, frame: FrameType) -> tuple[Any, int]:
    """Return what `chain` names, and how many arguments are bound to that function."""
    code = frame.f_code
    if chain.variable in (*code.co_varnames[code.co_argcount :], *code.co_cellvars):
        return None, 0  # the line itself may assign it, as a comprehension does
    if (value := _value_of(chain, frame)) is not MISSING or not chain.attributes:
        return value, 0
    owner = _value_of(chain._replace(attributes=chain.attributes[:-1]), frame)
    is_class = issubclass(type(owner), type)
    found = class_attribute(owner if is_class else type(owner), chain.attributes[-1])
    return (found.__func__, 0) if type(found) is staticmethod else (found, int(not is_class))


_UNBOUND = object()


def _resolve(lookup: Lookup, frame: FrameType) -> list[tuple[str, Any]]:
    """Return the kinds and targets of the reads that `lookup` makes with the frame's variables."""
    parts = [_value_of(x, frame) if isinstance(x, NameChain) else x for x in lookup.name or ()]
    if any(part is _UNBOUND for part in parts):
        return []
    is_known = bool(parts) and all(type(part) is str or type(part) is int for part in parts)
    if is_known and (name := "".join(map(str, parts))) not in ALL_ATTRIBUTES:
        return [("attribute", each) for each in name.split(".")]  # `attrgetter` takes a path
    owner = MISSING if lookup.owner is None else _value_of(lookup.owner, frame)
    if owner is _UNBOUND:
        return []
    return [("anything", None) if owner is MISSING else ("object", id(owner))]


def _value_of(chain: NameChain, frame: FrameType) -> Any:
    """Evaluate `chain` without running Python code. Return `MISSING` if that is not possible."""
    name, code, variables = chain.variable, frame.f_code, frame.f_locals
    if name in variables:
        value = variables[name]
    elif name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return _UNBOUND
    else:
        value = frame.f_globals.get(name, frame.f_builtins.get(name, MISSING))
    for attribute in chain.attributes:
        value = _stored_attribute(value, attribute)
    return value


def _stored_attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if owner is MISSING or name == "__class__":
        return owner if owner is MISSING else kind
    is_class = issubclass(kind, type)
    inherited = class_attribute(owner if is_class else kind, name)
    if type(inherited) is MemberDescriptorType and not is_class:
        try:
            return inherited.__get__(owner)
        except AttributeError:
            return MISSING
    table = {} if is_class else instance_dict(owner) or {}
    if class_attribute(type(inherited), "__set__") is MISSING:
        is_layer = issubclass(kind, torch.nn.Module)
        for each in table, *(python_state.module_tables(table) if is_layer else ()):
            if name in each:
                return each[name]
    return inherited if class_attribute(type(inherited), "__get__") is MISSING else MISSING
