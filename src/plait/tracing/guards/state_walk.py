"""Finding the Python state that a function reads, by following references from what it names.

The walk advances while the function runs. Code can reach an object only by names, and the walk is
told of each name before its line runs. So the walk copies each object before the code can change
it, and the conditions that it makes describe the state as it was before the call.
"""

import abc
import contextvars
import dataclasses
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from plait._torch import python_state
from plait.tracing.core.lengths import symbolic_len
from plait.tracing.core.tracer import Tracer
from plait.tracing.guards import hidden_state, readers
from plait.tracing.guards.authors import (
    Author,
    author_of,
    author_of_code,
    author_of_function,
    file_of_class,
    file_of_module,
    is_installed,
    is_plaits,
)
from plait.tracing.guards.bytecode import (
    WRITING_METHODS,
    Access,
    Member,
    Subscript,
    Use,
    format_fields,
    receiver_uses,
)
from plait.tracing.guards.code_watcher import Read, Reads
from plait.tracing.guards.conditions import (
    ATOMS,
    MISSING,
    NUMBERS,
    Condition,
    SameEntries,
    SameInstance,
    SameItems,
    SameMemory,
    SameObject,
    SameValue,
    TypeSet,
    array_type,
    attempt,
    class_dict,
    contents,
    instance_dict,
    items_in_order,
    memory_of,
    mro_of,
)
from plait.tracing.guards.namespaces import (
    BUILT_IN_CONTAINERS,
    DICTS,
    Holder,
    Match,
    Namespace,
    Route,
    Visibility,
    is_only_written,
    members_read,
)
from plait.tracing.guards.places import Contact, Listener, Scope, StatePlace
from plait.tracing.guards.rollback import restorer_of

# A container that is longer than this holds data. The walk visits only so many objects inside all
# such containers together, and warns of the rest.
_LONG = 256
_MOST_DATA_OBJECTS = 50_000
_MOST_BYTES = 2**28  # of an array, which is copied in order to be compared
# Beyond these sizes, checking one container or array takes about a millisecond.
_SLOW_LENGTH, _SLOW_BYTES = 50_000, 2**23

_MOST_PLACES = 64  # of a container's items that are reported one by one
_MOST_TENSOR_PLACES = 2048  # the same for tensors, such as an average for each parameter
_ASSIGNABLE = TypeSet({*DICTS, list, deque})
_REPORTED = TypeSet({*NUMBERS, Tensor, tuple, types.BuiltinFunctionType, types.FunctionType})
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# The C types whose references never change.
_FROZEN: tuple[type, ...] = (
    *(tuple, frozenset, slice, property, staticmethod, classmethod),
    *(types.MappingProxyType, types.MethodWrapperType, type({}.keys()), type({}.values())),
    type({}.items()),
)
# The C types that hold nothing but attributes, or nothing that leads to the user's state.
_PLAIN_BASES = TypeSet({
    *(object, types.SimpleNamespace, types.CodeType, types.FrameType),
    *(types.TracebackType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
})  # fmt: skip
# The modules of PyTorch's that compute in Python with the values of tensors.
_READS_NUMBERS = ("torch.optim.", "torch.nn.modules.batchnorm")
_CACHED_FUNCTION = type(functools.cache(len))
# The attributes that Python, NumPy, PyTorch or plait read, though no watched code names them.
_IMPLICIT = {
    *(
        name
        for kind in (int, float, list, dict, set, property, operator)
        for name, value in vars(kind).items()
        if name.startswith("__") and callable(value)
    ),
    "__getattr__", "__setattr__", "__str__", "__missing__", "__enter__", "__exit__", "__next__",
    "__complex__", "__bytes__", "__fspath__", "__rmatmul__", "__instancecheck__",
    "__subclasscheck__", "__array__", "__array_interface__", "__array_ufunc__",
    "__torch_function__", "__torch_dispatch__",
    "forward", "backward", "jvp", "vjp", "vmap", "setup_context", "generate_vmap_rule",
} - {"__loader__"}  # fmt: skip
_FUNCTION_MEMBERS = (
    "__name__", "__qualname__", "__doc__", "__code__", "__defaults__", "__kwdefaults__",
    "__closure__", "__globals__",
)  # fmt: skip


class StateWalk:
    """Makes the conditions on what is reachable from `roots` and globals by the reads so far."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.conditions: list[Condition] = []
        self.scopes: dict[int, Scope] = {}  # by the `id` of the owner
        self.read: set[StatePlace] = set()  # apart from the items of long containers
        self.generators: list[Callable[[], Any]] = []  # each restores one, as it was when reached
        self.updated: set[Any] = set()  # the names and keys in statements like `x.count += 1`
        # The keys of the places that need no condition, by the `id` of the owner.
        self.free: dict[int, set[Any]] = {}
        self._keys: dict[Condition, Any] = {}  # of the conditions on single places
        self._events: list[tuple[Any, ...]] = []  # a method of `Listener`, and its arguments
        self._listener: Listener | None = None
        self._told = 0  # how many of the events the listener has had
        # Those that only tell whether the call has used a random generator, or filled a cache.
        self.during_call: list[Condition] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # the real ones, with their names
        self.unguarded: dict[str, None] = {}  # descriptions of what no condition covers
        self.slow: dict[str, None] = {}  # the names of what takes long to check
        self._queue: deque[tuple[Any, Use, Route]] = deque()
        self._seen: dict[tuple[int, Any], Any] = {}  # holds the objects, so that ids stay valid
        self._copies: dict[int, tuple[Any, Any]] = {}  # each container, and its first contents
        self._attributes, self._cells = Namespace(), Namespace()
        self._tables: dict[int, Namespace] = {}  # of globals, and dicts read by constant keys
        self._holders: dict[int, list[Holder]] = {}  # of each object's attributes, by its `id`
        self._whole: set[int] = set()  # the objects whose every attribute is read
        self._reads_anything = False
        self._codes: dict[int, tuple[types.CodeType, Any]] = {}  # those that ran, with globals
        self._functions: dict[int, list[tuple[Any, Route]]] = {}  # by the `id` of their code
        self._modules: dict[str, bool] = {}  # the imported names, with whether they are guarded
        self._sources: list[tuple[Route, str, tuple[str, ...]]] = []
        self._settings: list[Any] = []
        self._classes: list[type] = []  # the user's own
        self._data_objects = 0
        self._use_attributes(_IMPLICIT, is_users=False)
        self._queue += [(x, Access.ANY, Route("the function")) for x in (*roots, Tensor)]
        self._advance()

    def add(self, read: Read) -> None:
        """Extend the walk to what `read` can reach."""
        kind, target, use, scope, is_users = read
        if use is Access.WRITE:
            self.updated.add(target)
        if kind == "attribute":
            self._use(self._attributes, target, use, is_users)
        elif kind == "cell":
            self._use(self._cells, target, use, is_users)
        elif kind == "global":
            assert scope is not None
            self._read_global(scope, target, use, is_users)
        elif kind == "module" and is_users:
            self._import(target)
        elif kind == "code" and id(target) not in self._codes:
            self._codes[id(target)] = target, scope
            if scope is not None and author_of_code(target, scope) is Author.USER:
                self._events.append(("run", target, self._container_scope(scope, "a global")))
            elif scope is not None and str(scope.get("__name__")).startswith(_READS_NUMBERS):
                table = self._container_scope(scope, "a global", is_foreign=True)
                self._events.append(("run", target, table))
            if hidden_state.starts_a_task(target):
                self.unguarded["state on another thread"] = None
            for function, route in self._functions.get(id(target), ()):
                self._open_function(function, route)
        elif kind == "object":
            self._whole.add(target)
            for holder in self._holders.get(target, ()):
                self._read_all(holder)
        elif kind == "anything":
            self._read_anything()
        self._advance()

    def listen(self, listener: Listener | None) -> None:
        """Tell `listener` of the places that the walk has found, and will find."""
        self._listener, self._told = listener, 0
        self._advance()

    def attribute_names(self, is_users: bool) -> list[str]:
        """Return the attributes that the user's code reads, or if not `is_users` that any does."""
        uses = self._attributes.uses.items()
        return [name for name, each in uses if any(flag or not is_users for _, flag in each)]

    def reads_all_of(self, item: Any) -> bool:
        """Return whether code may read any attribute of `item`, as `vars` does."""
        return self._reads_anything or id(item) in self._whole

    def objects(self) -> list[Any]:
        """Return the objects that the walk has reached."""
        return list(self._seen.values())

    def codes(self) -> list[types.CodeType]:
        """Return the code objects that have run."""
        return [code for code, _ in self._codes.values()]

    def finish(self) -> None:
        """Add the conditions that need all the reads to be known."""
        self._open_unreached_functions()
        for space in self._attributes, self._cells, *self._tables.values():
            self.conditions += space.conditions()
        if self.free:
            self.conditions = [x for x in self.conditions if self._is_left_after_freeing(x)]
        for name in [name for name, is_guarded in self._modules.items() if not is_guarded]:
            self.conditions.append(SameObject(name, name, sys.modules.get(name), sys.modules.get))
        for getter in self._settings:  # tracing changes some of them while it lasts
            self._guard_now(getter.__name__, getter, operator.call)
        attributes = self._attributes.uses
        for kind in self._classes if "__subclasses__" in attributes else ():
            self._guard_now(kind.__name__, kind, readers.subclasses_of)
        for flag in python_state.TENSOR_FLAGS:
            if any(is_users for _, is_users in attributes.get(flag, ())):
                for name, tensor in self.tensors.values():
                    self._guard_now(f"{name}.{flag}", tensor, operator.attrgetter(flag))
        spaces = self._attributes, self._cells, *self._tables.values()
        for route, what, methods in self._sources:
            is_named = route.name == "the function" or any(route.name in x.uses for x in spaces)
            if is_named and (not methods or not attributes.keys().isdisjoint(methods)):
                self.unguarded[f"`{what}`" if " " not in what else f"`{route.name}`, {what}"] = None

    def _is_left_after_freeing(self, condition: Condition) -> bool:
        """Take the `free` places out of a condition, and return whether it has others."""
        free, expected = self.free.get(id(condition.owner), ()), condition.expected
        if free and isinstance(condition, SameEntries):
            condition.expected = {key: x for key, x in expected.items() if key not in free}
        elif free and isinstance(condition, SameItems) and isinstance(condition.owner, dict):
            count = len(expected) // 2
            condition.free = [count + i for i, key in enumerate(expected[:count]) if key in free]
        elif free and isinstance(condition, SameItems):
            condition.free = sorted(free)
        return self._keys.get(condition, MISSING) not in free

    def has_reached(self, code: types.CodeType) -> bool:
        """Return whether the walk has reached a function with this code."""
        return id(code) in self._functions

    def guarded_copies(self) -> dict[int, Any]:
        """Return the first contents of each dict or list that has a condition, by its `id`."""
        kinds = dict, defaultdict, list
        owners = {id(x.owner) for x in self.conditions if type(x.owner) in kinds}
        return {key: self._copies[key][1] for key in owners & self._copies.keys()}

    def holders(self) -> list[Any]:
        """Return the dicts, containers and cells that the code can have stored something in."""
        spaces = self._attributes, self._cells, *self._tables.values()
        owners = [x.owner for space in spaces for x in space.holders if not x.is_installed]
        return [*owners, *(item for item, _ in self._copies.values())]

    # Names

    def _use(self, space: Namespace, name: Any, use: Use, is_users: bool) -> None:
        self._read(space.add_use(name, use, is_users))

    def _read(self, matches: list[Match]) -> None:
        """Guard and follow the values that the code reads, among these."""
        for holder, name, use, is_users in matches:
            value = holder.before[name]
            if not holder.visibility.counts(name, value, use, is_users):
                is_private = holder.visibility.is_library and not is_users
                if not is_private and is_only_written(value, use):
                    is_seen = holder.visibility.names is None or name in holder.visibility.names
                    place = StatePlace(holder.scope, name) if holder.scope and is_seen else None
                    self._copy_written(value, use, place)
                continue
            if name not in holder.read and holder.readers is not None:
                self._guard_place(SameObject(name, holder.owner, value, holder.readers[name]), name)
            if name not in holder.read and holder.scope is not None:
                self._touch(StatePlace(holder.scope, name), value)
            holder.read[name] = value
            route = Route(name, holder.route.data) if type(name) is str else holder.route
            self._follow([value], route, Access.ANY if use is Access.RELOAD else use)
            if name == "__match_args__" and type(value) is tuple:
                self._use_attributes(value)
            elif type(value) is str and "{" in value:
                self._use_attributes(format_fields(value))

    def _guard_place(self, condition: Condition, key: Any) -> None:
        self.conditions.append(condition)
        self._keys[condition] = key

    def _touch(self, place: StatePlace, value: Any, contact: Contact = Contact.READ) -> None:
        if contact is Contact.READ:
            self.read.add(place)
        if type(value) in _REPORTED:
            self._events.append(("touch", place, value, contact))

    def _add_scope(self, scope: Scope) -> Scope:
        known = self.scopes.setdefault(id(scope.owner), scope)
        known.is_foreign |= scope.is_foreign
        if known is scope:
            self._events.append(("reach", scope))
        return known

    def _container_scope(self, item: Any, name: str, is_foreign: bool = False) -> Scope:
        is_foreign |= type(item) not in _ASSIGNABLE
        return self._add_scope(Scope(item, name, self._copy(item), is_foreign=is_foreign))

    def _with_scope(self, holder: Holder, is_foreign: bool, kind: type | None = None) -> Holder:
        scope = Scope(holder.owner, holder.route.name, holder.before, holder.readers, kind)
        scope.is_foreign = is_foreign
        holder.scope = self._add_scope(scope)
        holder.scope.is_read = True
        return holder

    def _use_attributes(self, names: Iterable[Any], is_users: bool = True) -> None:
        for name in names:
            if type(name) is str:
                self._use(self._attributes, name, Access.ANY, is_users)

    def _read_all(self, holder: Holder) -> None:
        self._read([(holder, name, Access.ANY, False) for name in holder.before])
        if holder.readers is None and holder.visibility.names is None and not holder.is_installed:
            keys = tuple(holder.before)
            self.conditions.append(
                SameValue(holder.route.name, holder.owner, keys, readers.keys_of)
            )

    def _read_anything(self) -> None:
        if not self._reads_anything:
            self._reads_anything = True
            for holder in self._attributes.holders[:]:
                if not holder.is_installed:
                    self._read_all(holder)

    def _table(self, table: Any, route: Route, is_library: bool = False) -> Namespace:
        """Return the namespace whose names are the keys of this one dict."""
        if id(table) not in self._tables:
            space = self._tables[id(table)] = Namespace()
            holder = Holder(self._copy(table), route, table, None, Visibility(is_library))
            space.add_holder(self._with_scope(holder, is_library))
        return self._tables[id(table)]

    def _read_global(self, scope: dict[str, Any], name: str, use: Use, is_users: bool) -> None:
        if scope.get(name) is symbolic_len:  # it is there only while the function is traced
            return
        space = self._table(scope, Route("a global"), is_library=not is_users)
        self._use(space, name, use, is_users)
        if name not in space.holders[0].before:
            found = scope.get("__builtins__", sys.modules["builtins"])
            table = found if issubclass(type(found), dict) else vars(found)
            self._use(self._table(table, Route("a builtin")), name, use, is_users)
            if name == "globals":
                self._read_all(space.holders[0])
            elif name == "__import__" and is_users:
                self._queue.append((sys.modules, Access.ANY, Route("sys.modules")))

    def _import(self, name: str) -> None:
        while name:
            module = sys.modules.get(name)
            if not self._modules.get(name):
                self._modules[name] = module is not None
                if module is not None:
                    self.conditions.append(SameObject(name, name, module, sys.modules.get))
                    self._queue.append((module, Access.ANY, Route(name)))
            name = name.rpartition(".")[0]

    # Objects

    def _advance(self) -> None:
        queue, seen = self._queue, self._seen
        while queue:
            item, use, route = queue.popleft()
            if type(item) in ATOMS or (id(item), use) in seen:
                continue
            seen[id(item), use] = item
            if use is Access.ANY:
                self._visit(item, route)
            elif not self._visit_part(item, use, route):
                queue.append((item, Access.ANY, route))
        # The listener changes the state, so it waits until the conditions have been made.
        while self._listener is not None and self._told < len(self._events):
            method, *arguments = self._events[self._told]
            self._told += 1
            getattr(self._listener, method)(*arguments)

    def _follow(self, items: Any, route: Route, use: Use = Access.ANY) -> None:
        if len(items) > _LONG:
            if ATOMS.has_all(items):
                return
            route = route._replace(data=route.data or route.name)
        found = [x for x in items if type(x) not in ATOMS and x is not MISSING]
        if route.data is not None and found:
            if self._data_objects + len(found) > _MOST_DATA_OBJECTS:
                self.unguarded[f"the objects in `{route.data}`, which are too many"] = None
                return
            self._data_objects += len(found)
        self._queue += [(x, use, route) for x in found]

    def _guard_now(self, name: str, owner: Any, read: Any, kind: Any = SameValue) -> Any:
        """Guard the present value of `read(owner)`, and return it."""
        self.conditions.append(kind(name, owner, value := attempt(read, owner), read))
        return value

    def _copy(self, item: Any) -> Any:
        """Return the contents that a container had when it was first reached."""
        if id(item) not in self._copies:
            self._copies[id(item)] = item, contents(item)
        return self._copies[id(item)][1]

    def _copy_written(self, item: Any, use: Use, place: StatePlace | None = None) -> None:
        """Copy what the code is about to write to, in case a later line reads it."""
        if place is not None and use is Access.WRITE:
            self._touch(place, item, Contact.UPDATE)
        if type(item) not in BUILT_IN_CONTAINERS:
            return
        name, is_foreign = (place.name, place.scope.is_foreign) if place else ("a list", False)
        scope = self._container_scope(item, name, is_foreign)
        if place is not None and place not in scope.parents:
            scope.parents.append(place)
        if not isinstance(use, Subscript):
            return
        if use.use is Access.WRITE:
            self.updated.add(use.key)
            scope.is_updated |= use.key is ...
        before = scope.before
        is_any = use.key is ... and len(before) <= _LONG
        for key, each in before.items() if type(before) is dict else enumerate(before):
            is_named = (
                is_any or key == use.key or (type(key) is int and key - len(before) == use.key)
            )
            if (is_named or type(each) not in ATOMS) and is_only_written(each, use.use):
                self._copy_written(each, use.use, StatePlace(scope, key) if is_named else None)

    def _visit_part(self, item: Any, use: Use, route: Route) -> bool:
        """Guard only the part of a built-in container or array that `use` reads, if possible."""
        kind = type(item)
        if item is sys.modules:
            is_named = isinstance(use, Subscript) and type(use.key) is str
            return is_named and not self._import(use.key)  # type: ignore[func-returns-value, union-attr]
        if is_only_written(item, use):
            self._copy_written(item, use)
        elif use is Access.SIZE and kind is np.ndarray:
            self._guard_now(route.name, item, array_type)
        elif isinstance(use, Member):
            return self._visit_members(item, [use], route)
        elif kind not in BUILT_IN_CONTAINERS:
            return False
        elif use is Access.SIZE:
            before = self._copies.get(id(item), (item, item))[1]
            self.conditions.append(SameValue(route.name, item, len(before), len))
            self._container_scope(item, route.name).is_read = True
        elif not isinstance(use, Subscript) or use.key is ... or kind is set:
            return False
        elif kind in DICTS:
            self._use(self._table(item, route), use.key, use.use, is_users=True)
            if kind is defaultdict:
                self._follow([item.default_factory], route)
        elif type(use.key) is int:
            value = attempt(read := operator.itemgetter(use.key), self._copy(item))
            self._guard_place(SameObject(route.name, item, value, read), use.key)
            (scope := self._container_scope(item, route.name)).is_read = True
            if use.key >= 0:
                self._touch(StatePlace(scope, use.key), value)
            self._follow([value], route, use.use)
        else:
            return False
        return True

    def _visit_members(self, item: Any, uses: Iterable[Use], route: Route) -> bool:
        """Guard only the attributes of a plain object that these uses can read, if possible."""
        kind = type(item)
        is_plain = hidden_state.native_base(kind) in (object, types.SimpleNamespace)
        if not is_plain or is_plaits(kind) or issubclass(kind, nn.Module):
            return False
        if (names := members_read(kind, uses)) is not None:
            self._visit_attributes(item, route, names)
        return names is not None

    def _visit(self, item: Any, route: Route) -> None:
        """Guard an object that the code may use in any way."""
        kind = type(item)
        if item is sys.modules:
            for name, module in list(sys.modules.items()):
                if not is_installed(file_of_module(module)):
                    self._import(name)
        elif kind is dict or kind is list or kind is tuple or kind is OrderedDict:
            self._visit_container(item, route)
            if kind is OrderedDict and vars(item):
                self._visit_attributes(item, route)
        elif kind is types.FunctionType:
            self._visit_function(item, route)
        elif kind is types.MethodType:
            self._visit_method(item, route)
        elif kind is staticmethod or kind is classmethod:
            self._follow([item.__func__], route)
        elif kind is types.BuiltinFunctionType:
            self._visit_builtin(item, route)
        elif issubclass(kind, type):
            self._visit_class(item, route)
        elif issubclass(kind, Tensor):
            if isinstance(item, Tracer):
                self._follow([kind], route)
            else:
                self.tensors[id(item)] = route.name, item
                self._visit_attributes(item, route)
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            self._visit_weak(item, route)
        elif is_plaits(kind) and not issubclass(kind, nn.Module):
            # The rest of such an object is plait's own state, which changes on every call.
            own = instance_dict(item) or {}
            given = [own.get(name) for name in ("__wrapped__", "recipe", "value")]
            self._follow([*given, *filter(author_of_function, own.values())], route)
        elif kind is not dataclasses.Field:  # these are many, and do not change
            self._visit_attributes(item, route)
            if (base := hidden_state.native_base(kind)) not in _PLAIN_BASES:
                self._visit_native(item, base, route)

    def _visit_container(self, item: Any, route: Route) -> None:
        is_new, before = id(item) not in self._copies, self._copy(item)
        if type(item) in _ASSIGNABLE:
            (scope := self._container_scope(item, route.name)).is_read = True
            if route.data is None and len(before) <= _MOST_TENSOR_PLACES:
                is_dict, is_short = type(before) is dict, len(before) <= _MOST_PLACES
                for key, value in before.items() if is_dict else enumerate(before):
                    # A list of ints is a shape or an index.
                    if type(value) is Tensor or (is_short and (is_dict or type(value) is not int)):
                        self._touch(StatePlace(scope, key), value)
        if type(before) is dict:
            # An `OrderedDict` keeps an order of its own, which the copy does not have.
            is_intact = is_new or all(map(operator.is_, [*before, *before.values()], _pairs(item)))
            is_intact &= len(before) == dict.__len__(item)
            before = items_in_order(item) if is_intact else [*before, *before.values()]
        if not issubclass(type(item), _FROZEN):
            self.conditions.append(SameItems(route.name, item, before))
            if len(before) > _SLOW_LENGTH and type(item) is not dict:
                self.slow[route.name] = None
        self._follow(before, route)

    def _visit_native(self, item: Any, base: type, route: Route) -> None:
        """Guard the state of an object that is not in its attributes."""
        kind, name = type(item), route.name
        if issubclass(kind, _CONTAINERS):
            self._visit_container(item, route)
            if issubclass(kind, defaultdict):
                read = vars(defaultdict)["default_factory"].__get__
                self._follow([self._guard_now(name, item, read, SameObject)], route)
        elif issubclass(kind, np.ndarray) or hidden_state.has_buffer(item):
            self._visit_array(item, route)
        elif (script := python_state.script_module_of(item)) is not None:
            self._follow(self._guard_now(name, script, python_state.script_reader(script)), route)
        elif base is contextvars.ContextVar:
            self._follow([self._guard_now(name, item, base.get, SameObject)], route)
        elif base is _CACHED_FUNCTION:
            self._visit_cached_function(item, route)
        elif base is operator.attrgetter or base is operator.methodcaller:
            self._use_attributes(_flattened(contents(item)))
            self._follow(contents(item), route)
        elif read := hidden_state.generator_state(item):
            self.during_call.append(
                SameValue(f"{name} (a random generator)", item, read(item), read)
            )
            self.generators += filter(None, [restorer_of(item)])
        elif not issubclass(kind, types.ModuleType | threading.local):
            if source := hidden_state.outside_source(item):
                self._sources.append((route, *source))
            if not hidden_state.is_opaque_iterator(item) and (before := contents(item)):
                if not issubclass(kind, _FROZEN):
                    self.conditions.append(SameItems(name, item, before))
                # The globals of a function that is compiled to C are read by no watched code.
                scope = getattr(item, "__globals__", None) if "cython" in kind.__name__ else None
                self._follow([x for x in before if x is not scope], route)

    def _visit_cached_function(self, item: Any, route: Route) -> None:
        """Guard the entries of a `functools` cache. Other callers may add more."""
        self._follow([function := vars(item).get("__wrapped__")], route)
        if author_of_function(function) is Author.USER:
            parts = [x for x in contents(item) if type(x).__name__ != "_lru_list_elem"]
            table = [x for x in parts if type(x) is dict][-1]  # the results come before it
            entries = self._copy(table)
            self.during_call.append(SameValue(route.name, table, len(entries), len))
            self.conditions.append(SameEntries(route.name, table, entries))
            results = [x for x in entries.values() if type(x).__name__ != "_lru_list_elem"]
            self._follow([*results, *(x for x in parts if x is not table)], route)

    def _visit_array(self, item: Any, route: Route) -> None:
        is_array = issubclass(type(item), np.ndarray)
        plain = np.ndarray.view(item, np.ndarray) if is_array else None
        size = memoryview(item).nbytes if plain is None else plain.nbytes
        if size > _MOST_BYTES:
            self.unguarded[f"`{route.name}`, an array of {size:,} bytes"] = None
            return
        if size > _SLOW_BYTES:
            self.slow[route.name] = None
        self.conditions.append(SameMemory(route.name, item, memory_of(item), memory_of))
        if plain is not None and plain.dtype.hasobject:  # its bytes are their addresses
            self._seen[id(item), "objects"] = objects = plain.ravel().tolist()
            self.conditions.append(SameValue(route.name, item, tuple(objects), readers.objects_of))
            self._follow(objects, route)

    def _visit_weak(self, item: Any, route: Route) -> None:
        """Guard the target of a weak reference, if possible without keeping it alive."""
        target = hidden_state.weak_target(item)
        if target is None and not issubclass(type(item), weakref.ref):
            self._sources.append((route, "a weak proxy", ()))
            return
        reference = item if issubclass(type(item), weakref.ref) else weakref.ref(target)
        self._guard_now(route.name, reference, readers.weak_identity)
        is_plain = hidden_state.native_base(type(target)) in _PLAIN_BASES
        if not is_plain or is_plaits(type(target)):
            self._follow([target], route)
        elif (id(target), "weak") not in self._seen:
            self._seen[id(target), "weak"] = target
            self._visit_attributes(target, route, is_held=False)
        if type(item) is weakref.WeakMethod:
            self._follow([item()], route)

    def _visit_builtin(self, function: Any, route: Route) -> None:
        owner = function.__self__
        is_record = (
            class_dict(type(owner)).get("__module__") == "pybind11_builtins"
        )  # of a function in C++
        if owner is not None and not is_record and not issubclass(type(owner), types.ModuleType):
            is_writing = function.__name__ in WRITING_METHODS
            self._queue.append((owner, Access.WRITE if is_writing else Access.ANY, route))
        if source := hidden_state.outside_source(function):
            self._sources.append((route, *source))
        elif getter := python_state.setting_getter(function):
            self._settings.append(getter)
        elif hidden_state.reads_any_attribute(function, route.name):
            self._read_anything()

    def _visit_method(self, method: Any, route: Route) -> None:
        self._follow([function := method.__func__], route)
        is_known = author_of_function(function) is not None
        for use in receiver_uses(function.__code__) if is_known else [Access.ANY]:
            self._follow([method.__self__], route, use)

    def _visit_function(self, function: Any, route: Route) -> None:
        self._functions.setdefault(id(function.__code__), []).append((function, route))
        is_users = author_of_function(function) is Author.USER
        is_own = is_users and not is_installed(function.__code__.co_filename)
        if is_own or (is_users and vars(function)):
            self._add_attributes(function, Holder({**vars(function)}, route, vars(function)))
        if is_own:
            self._add_members(function, route, _FUNCTION_MEMBERS)
        if id(function.__code__) in self._codes:
            self._open_function(function, route)

    def _open_function(self, function: Any, route: Route) -> None:
        """Guard the closure and the defaults of a function whose code runs."""
        code, author = function.__code__, author_of_function(function)
        cells = zip(code.co_freevars, function.__closure__ or ())
        self._follow([function.__defaults__, function.__kwdefaults__], route)
        if author is Author.PLAIT:  # its lines are not watched
            return self._follow([attempt(readers.read_cell, cell) for _, cell in cells], route)
        if author is Author.USER:
            self._guard_now(function.__name__, function, readers.definition_of)
        for name, cell in cells:
            if (id(cell), "cell") not in self._seen:
                self._seen[id(cell), "cell"] = cell
                holder = Holder(
                    {name: attempt(readers.read_cell, cell)}, route, cell, {name: readers.read_cell}
                )
                self._read(
                    self._cells.add_holder(self._with_scope(holder, author is not Author.USER))
                )

    def _open_unreached_functions(self) -> None:
        """Guard the user's functions that only C code or a library's registry refers to."""
        codes = [x for x, scope in self._codes.values() if author_of_code(x, scope) is Author.USER]
        made = {id(x) for code in codes for x in code.co_consts}
        lost = [x for x in codes if id(x) not in self._functions and id(x) not in made]
        # Searching the heap is slow. `__class__`, which `super()` uses, is no reason to.
        if lost := [x for x in lost if set(x.co_freevars) - {"__class__"}]:
            found = [x for x in gc.get_referrers(*lost) if type(x) is types.FunctionType]
            self._follow(found, Route("a function"))
            self._advance()

    def _visit_class(self, kind: Any, route: Route) -> None:
        if source := hidden_state.outside_source(kind):
            self._sources.append((route, *source))
        is_internal = is_plaits(kind) and not issubclass(kind, nn.Module)
        if hidden_state.is_immutable(kind) or is_internal:
            return
        [table] = gc.get_referents(class_dict(kind))
        file = file_of_class(kind)
        route = Route(kind.__name__)
        self._add_attributes(kind, _holder_in(file, table, route, {**table}, is_class=True))
        if not is_installed(file):
            self._classes.append(kind)
            self._guard_now(route.name, kind, mro_of, SameObject)
            self._add_members(kind, route, ("__name__", "__qualname__"))
            if issubclass(type(kind), abc.ABCMeta):  # another class may be registered with it
                self._guard_now(route.name, abc.get_cache_token, operator.call)
        self._follow(mro_of(kind)[1:], route)
        if author_of(file) is Author.USER:
            self._follow([type(kind)], route)

    def _visit_attributes(
        self, item: Any, route: Route, names: set[str] | None = None, is_held: bool = True
    ) -> None:
        """Guard an object's class, and its attributes: those of these `names`, or else any."""
        kind = type(item)
        if id(item) in self._holders:
            for holder in self._holders[id(item)]:
                if (known := holder.visibility.names) is not None:
                    holder.visibility.names = None if names is None else known | names
                    self._read(self._attributes.matches(holder))
                    self._read_if_reflected(item, holder)
            return
        self._queue.append((kind, Access.ANY, Route(route.name)))
        if issubclass(kind, threading.local):
            return self._visit_thread_local(item, route)
        table = instance_dict(item)
        # A tensor's class is part of its metadata.
        if is_held and not issubclass(kind, Tensor) and not hidden_state.is_immutable(kind):
            self.conditions.append(SameInstance(route.name, item, (kind, table)))
        if issubclass(kind, nn.Module):
            self._use_attributes(python_state.implicit_attributes(kind), is_users=False)
            if is_plaits(kind):  # its methods are not watched
                self._whole.add(id(item))
        if table is not None and issubclass(kind, types.ModuleType):
            holder = _holder_in(file_of_module(item), table, route, self._copy(table))
            self._add_attributes(item, holder)
        elif table is not None:
            is_reporter = author_of(file_of_class(kind)) is Author.IGNORED  # such as a logger
            holder = Holder(
                self._copy(table), route, table, None, Visibility(names=names), is_reporter
            )
            self._add_attributes(item, holder)
        if slots := slots_of(kind):
            self._add_members(item, route, slots, names)

    def _visit_thread_local(self, item: Any, route: Route) -> None:
        """Guard the attributes that the calling thread sees, whichever thread that is."""
        table = readers.thread_dict(item)
        each: dict[str, Any] = {
            name: functools.partial(readers.thread_attribute, name) for name in table
        }
        self._add_attributes(item, Holder({**table}, route, item, each))
        read = functools.partial(readers.thread_names, self._attributes.uses, frozenset(table))
        self._guard_now(route.name, item, read)

    def _add_members(
        self, item: Any, route: Route, names: Iterable[str], visible: set[str] | None = None
    ) -> None:
        """Add attributes that are stored outside the object's dict, as slots are."""
        members = {
            name: vars(base)[name].__get__
            for base in reversed(mro_of(type(item)))
            for name in names
            if type(class_dict(base).get(name)) in _DESCRIPTORS
        }
        before = {name: attempt(read, item) for name, read in members.items()}
        self._add_attributes(item, Holder(before, route, item, members, Visibility(names=visible)))

    def _add_attributes(self, item: Any, holder: Holder) -> None:
        self._holders.setdefault(id(item), []).append(holder)
        is_class = issubclass(type(item), type)
        if holder.readers is None:
            is_foreign = holder.is_installed or (not is_class and _has_invariants(type(item)))
            self._with_scope(holder, is_foreign, item if is_class else None)
        elif not is_class and slots_of(type(item)):
            self._with_scope(holder, _has_invariants(type(item)))
        if holder.scope is not None:
            holder.scope.has_attributes = True
        self._read(self._attributes.add_holder(holder))
        self._read_if_reflected(item, holder)

    def _read_if_reflected(self, item: Any, holder: Holder) -> None:
        if id(item) in self._whole or (self._reads_anything and not holder.is_installed):
            self._read_all(holder)


def _has_invariants(kind: type) -> bool:
    """Return whether `kind` is a class of the standard library that manages its attributes."""
    module = str(class_dict(kind).get("__module__", "builtins")).partition(".")[0]
    return module in sys.stdlib_module_names and module not in ("builtins", "types", "argparse")


def walk_of(roots: Iterable[Any], codes: Reads) -> StateWalk:
    """Return a walk that has followed all the reads of `codes`."""
    walk = StateWalk(roots)
    for read in (read for reads in codes.values() for read in reads):
        walk.add(read)
    return walk


_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def _holder_in(
    file: str, table: dict[str, Any], route: Route, before: dict[str, Any], is_class: bool = False
) -> Holder:
    """Return the holder for a module or class that `file` defines."""
    is_library = author_of(file) is not Author.USER
    visibility = Visibility(is_library, is_class)
    return Holder(before, route, table, None, visibility, is_installed(file))


def slots_of(kind: type) -> list[str]:
    """Return the names of the slots of a class and of its bases."""
    tables = [table for table in map(class_dict, mro_of(kind)) if "__slots__" in table]
    return [x for table in tables for x in table if type(table[x]) is types.MemberDescriptorType]


def _flattened(items: Iterable[Any]) -> list[Any]:
    return [y for x in items for y in (_flattened(x) if type(x) is tuple else [x])]


def _pairs(table: dict[Any, Any]) -> list[Any]:
    return [*dict.keys(table), *dict.values(table)]
