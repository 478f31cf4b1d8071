"""Undoing what a function does to the Python state that it can reach."""

import contextlib
import copy
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn

from plait.tracing.core.generators import GeneratorStates, attempt_at_drawing
from plait.tracing.guards.authors import (
    Author,
    author_of,
    file_of_class,
    file_of_module,
    is_installed,
)
from plait.tracing.guards.conditions import ATOMS, MISSING, attempt, instance_dict, items_in_order
from plait.tracing.guards.readers import read_cell

_MOST_OBJECTS = 200_000
_MOST_ARRAY_BYTES = 2**24
# The libraries' classes whose attributes are the user's state. Others, such as a queue or a data
# loader, may be in use on another thread.
_STATEFUL = (
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    types.SimpleNamespace,
)


@contextlib.contextmanager
def rolled_back(roots: Iterable[Any]) -> Iterator[None]:
    """Restore, after the block, the random generators and what is reachable from `roots`.

    That is the user's variables, attributes, containers and small arrays, but no tensor's values.
    """
    undo: list[Callable[[], Any]] = []
    generators = [random.random.__self__]  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        undo.append(functools.partial(np.random.set_state, np.random.get_state()))
    queue, seen = deque([*roots, *generators]), dict[int, Any]()
    while queue and len(seen) < _MOST_OBJECTS:
        if type(item := queue.popleft()) not in ATOMS and id(item) not in seen:
            seen[id(item)] = item
            queue += _save(item, undo)
    with attempt_at_drawing() as states:
        try:
            yield
        finally:
            for restore in states.rewind, *undo:
                restore()


def _save(item: Any, undo: list[Callable[[], Any]]) -> list[Any]:
    """Add what restores `item` to `undo`, and return the objects that it leads to."""
    kind, found = type(item), []
    if issubclass(kind, dict | list | deque | set):
        undo.append(functools.partial(_refill, item, found := items_in_order(item)))
    elif issubclass(kind, tuple | frozenset):
        # A subclass may override iteration or `len`, as e3nn's `Irrep` does.
        found = list((tuple if issubclass(kind, tuple) else frozenset).__iter__(item))
    elif kind is types.FunctionType:
        return _save_function(item, undo)
    elif kind is types.CellType:
        if (value := attempt(read_cell, item)) is not MISSING:
            undo.append(functools.partial(setattr, item, "cell_contents", value))
        return [value]
    elif kind is types.MethodType or kind is types.BuiltinMethodType:
        return [item.__self__, getattr(item, "__func__", None)]
    elif kind is functools.partial:
        return [item.func, item.args, item.keywords]
    elif kind is types.ModuleType:
        return [] if is_installed(file_of_module(item)) else [vars(item)]
    elif issubclass(kind, type):
        return [] if is_installed(file_of_class(item)) else _save_class(item, undo)
    elif (restore := restorer_of(item)) is not None:
        undo.append(restore)
    if hasattr(kind, "__slots__") and not is_installed(file_of_class(kind)):
        slots = [x for x in vars(kind).values() if type(x) is types.MemberDescriptorType]
        values = {x: y for x in slots if (y := attempt(x.__get__, item)) is not MISSING}
        undo += [functools.partial(x.__set__, item, y) for x, y in values.items()]
        found = [*found, *values.values()]
    table = instance_dict(item)
    if issubclass(kind, _STATEFUL) or author_of(file_of_class(kind)) is Author.USER:
        return [*found, table, kind]
    return [*found, table.get("__wrapped__")] if table else found


def _save_function(function: Any, undo: list[Callable[[], Any]]) -> list[Any]:
    found = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
    if is_installed(function.__code__.co_filename):
        return [*map(functools.partial(attempt, read_cell), function.__closure__ or ())]
    scope, codes = function.__globals__, [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if type(x) is types.CodeType]
    named = {name: scope[name] for code in codes for name in code.co_names if name in scope}
    undo.append(functools.partial(scope.update, named))
    return [*found, vars(function), *named.values()]


def _save_class(kind: type, undo: list[Callable[[], Any]]) -> list[Any]:
    before = dict(vars(kind))

    def restore() -> None:
        for name, value in before.items():
            if vars(kind).get(name) is not value:
                setattr(kind, name, value)

    undo.append(restore)
    return [*before.values(), *kind.__bases__]


def restorer_of(item: Any) -> Callable[[], Any] | None:
    """Return what restores a random generator or a small array, or None for anything else."""
    kind = type(item)
    if kind is random.Random:
        return functools.partial(item.setstate, item.getstate())
    if kind is np.ndarray and item.flags.writeable and item.nbytes <= _MOST_ARRAY_BYTES:
        return functools.partial(np.copyto, item, item.copy())
    if kind is torch.Generator:
        return GeneratorStates([item]).rewind
    if "numpy.random" in sys.modules and kind is np.random.RandomState:
        return functools.partial(item.set_state, item.get_state())
    if "numpy.random" in sys.modules and kind is np.random.Generator:
        bits = item.bit_generator
        return functools.partial(setattr, bits, "state", copy.deepcopy(bits.state))
    return None


def _refill(container: Any, before: list[Any]) -> None:
    """Give a container the `items_in_order` that it had, unless it still has them."""
    now = items_in_order(container)
    if len(now) == len(before) and all(map(is_, now, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before, before[len(before) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)
