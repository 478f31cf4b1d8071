"""Finding what a traced function has changed in Python state, and what a replay can build."""

import dataclasses
import dis
import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from plait.tracing.core import trees
from plait.tracing.guards.authors import Author, author_of, is_installed
from plait.tracing.guards.conditions import (
    ATOMS,
    MISSING,
    TypeSet,
    instance_dict,
    is_same,
    tensors_near,
)
from plait.tracing.guards.places import Scope, StatePlace
from plait.tracing.guards.readers import layout_of

_SEQUENCES = TypeSet([list, tuple, torch.Size])
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_MOST_LEAVES = 1000
_REARRANGING = frozenset({"clear", "insert", "appendleft", "extendleft"})


def moved_tensors(assigned: dict[StatePlace, Any], scopes: list[Scope]) -> list[Tensor]:
    """Return the real tensors that were in the `assigned` places, and have been put elsewhere."""
    if not (old := tensors_near([*assigned.values()])):
        return []
    new = [place.get() for place in assigned] + [x for scope in scopes for x in scope.additions()]
    moved = [x for key, x in tensors_near(new).items() if key in old]
    return [x for x in moved if type(x) is Tensor and x.layout is torch.strided]


def is_plain_tree(value: Any, accepts: Callable[[Any], bool], known: Container[int] = ()) -> bool:
    """Return whether `value` is a small tree of atoms and of leaves that `accepts`.

    The `id`s of its containers must not be `known`.
    """
    pending, count = [value], 0
    while pending:
        kind, count = type(x := pending.pop()), count + 1
        if id(x) not in known and (parts := _parts_of(x)) is not None:
            pending += parts
        elif kind not in ATOMS and not accepts(x):
            return False
        if count + len(pending) > _MOST_LEAVES:
            return False
    return True


def _parts_of(x: Any) -> list[Any] | None:
    """Return what a container holds, if it can be built again from that alone. Else None."""
    kind, attributes = type(x), instance_dict(x) or {}
    if kind is dict or (kind is OrderedDict and not attributes):
        return [*x, *x.values()]
    is_named = issubclass(kind, tuple) and hasattr(kind, "_fields") and not attributes
    if kind in _SEQUENCES or is_named:
        return list(x)
    is_record = attributes and dataclasses.is_dataclass(kind) and not callable(x)
    if is_record and attributes.keys() == {field.name for field in dataclasses.fields(kind)}:
        return [*attributes.values()]
    return None


def form_of(with_types: bool, value: Any) -> Any:
    """Return what a function can learn of `value`, if it reads no tensor's elements."""
    leaves, structure = trees.flatten(value)
    end = 4 if with_types else 1
    return structure, *[layout_of(x)[:end] if type(x) is Tensor else x for x in leaves]


def assigned_items(before: Any, now: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the key and the old value of each item that has been assigned."""
    if type(before) is dict:
        if len(before) != len(now) or not all(map(operator.is_, before.values(), now.values())):
            pairs: Iterable[Any] = [(key, before.get(key, MISSING), x) for key, x in now.items()]
            yield from ((key, old) for key, old, new in pairs if _differs(old, new))
    elif len(before) == len(now) and not all(map(operator.is_, before, now)):
        yield from ((i, old) for i, (old, new) in enumerate(zip(before, now)) if _differs(old, new))


def _differs(old: Any, new: Any) -> bool:
    return old is not new and (type(new) not in ATOMS or not is_same(old, new))


def appended_items(scope: Scope, before: list[Any], now: list[Any]) -> list[Any]:
    """Return what has been appended to a list or a deque, if that is all that has changed."""
    is_full = type(scope.owner) is deque and len(now) == scope.owner.maxlen
    for dropped in range(len(before) + 1 if is_full else 1):
        kept = len(before) - dropped
        if kept <= len(now) and all(map(operator.is_, before[dropped:], now)):
            return now[kept:]
    return []


@functools.lru_cache(maxsize=1024)
def assigned_names(code: CodeType) -> frozenset[str]:
    """Return the attributes and outer variables that `code` assigns, unless it builds an object."""
    if is_installed(code.co_filename) or code.co_name in ("__init__", "__post_init__"):
        return frozenset()
    stores = [x for x in dis.get_instructions(code) if x.opname in _STORES]
    return frozenset(x.argval for x in stores) - frozenset(code.co_cellvars)


@functools.lru_cache(maxsize=1024)
def may_rearrange(code: CodeType) -> bool:
    """Return whether the user's `code` may clear a list, or add to it other than at its end."""
    if author_of(code.co_filename) is not Author.USER or is_installed(code.co_filename):
        return False
    deletes = dis.opmap["DELETE_SUBSCR"] in code.co_code[::2]
    return deletes or not _REARRANGING.isdisjoint(code.co_names)
