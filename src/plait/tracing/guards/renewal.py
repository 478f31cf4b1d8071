"""Recognising state that each call replaces before it depends on it.

A layer with `weight_norm` assigns its `weight` in every forward pass. The guards see that it reads
`weight` and changes it, but a trace is as valid for the new tensor as for the old one.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait.tracing.core.aliases import shares_memory
from plait.tracing.core.tracer import Tracer
from plait.tracing.guards.code_watcher import Reads
from plait.tracing.guards.conditions import (
    ATOMS,
    Condition,
    Difference,
    contents,
    instance_dict,
    is_same,
    items_in_order,
)
from plait.tracing.guards.readers import layout_of
from plait.tracing.guards.state_walk import StateWalk, walk_of

_MOST_COMPARED = 300  # objects inside one value

Change = tuple[Condition, Difference]
Pairs = set[tuple[int, int]]  # the `id`s of old and new objects


class Renewal:
    """Follows the state of one traced call, which `walk` reached, through such replacements.

    The call read the values of the `used` tensors. It may have read the shapes of those whose `id`
    is in `inspected`.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        codes: Reads,
        used: Sequence[Any],
        inspected: set[int],
        walk: StateWalk,
    ) -> None:
        self._roots, self._codes, self._used = roots, codes, set(map(id, used))
        # Those that the call made may be aliases of its state, as `Parameter(x)` is.
        self._made = [x for x in used if id(x) not in walk.tensors and _is_plain(x)]
        self._inspected, self._copies = inspected, walk.guarded_copies()
        self._free = walk.free
        self.names: set[str] | None = None  # under which the call itself replaced something
        self._renewed: set[int] = set()  # the `id`s of the containers in the new values

    def follow(self, conditions: Sequence[Condition]) -> tuple[Change | None, StateWalk | None]:
        """Return a change that makes the trace invalid, or else a new walk if anything changed.

        The first use comes right after the call. Later ones allow changes only where it made them.
        """
        changes = [(x, y) for x in conditions for y in x.differences()]
        if self.names is None:
            self.names = {difference.name for _, difference in changes}
        if foreign := [change for change in changes if change[1].name not in self.names]:
            return foreign[0], None
        lasting, replaced = [], set[int]()
        matched: Pairs = set()
        for condition, difference in changes:
            pairs: Pairs = set()
            if self._are_alike(difference.old, difference.new, pairs):
                replaced.update(old for old, _ in pairs if old in self._copies)
                matched |= pairs
            else:
                lasting.append((condition, difference))
        # A container that was filled, and then replaced with a fresh one, may be out of reach.
        found = next((change for change in lasting if id(change[0].owner) not in replaced), None)
        if found is not None or not changes:
            return found, None
        walk = walk_of(self._roots, self._codes)
        walk.free = self._free
        walk.finish()
        if not self._free.keys() <= walk.scopes.keys():  # numbers are read from the old objects
            return changes[0], None
        copies = walk.guarded_copies()
        if found := next((change for change in lasting if id(change[0].owner) in copies), None):
            return found, None
        # Each new object takes the part of the one that it replaces.
        news = {new for _, new in matched}
        inspected = {new for old, new in matched if old in self._inspected}
        self._inspected = (self._inspected - news) | inspected
        # Other copies would keep alive what the user deletes from those containers.
        self._renewed = (self._renewed | news) & copies.keys()
        self._copies = {key: copies[key] for key in self._renewed}
        return None, walk

    def _are_alike(self, old: Any, new: Any, seen: Pairs) -> bool:
        """Return whether a call that read `old` would do the same with `new` in its place.

        That is so if they are built alike, and differ only in tensors that the call has not used.
        """
        if is_same(old, new) or (id(old), id(new)) in seen:
            return True
        kind = type(old)
        if issubclass(kind, Tensor) and issubclass(type(new), Tensor):
            seen.add((id(old), id(new)))
            is_like = is_same(layout_of(old)[1:4], layout_of(new)[1:4])
            return self._is_unused(old) and (is_like or id(old) not in self._inspected)
        if kind is not type(new) or kind in ATOMS or issubclass(kind, type):
            return False
        if kind is weakref.ref:  # as an RNN keeps to its weights
            targets = [x for x in (old(), new()) if x is not None]
            if len(targets) == 2:
                return self._are_alike(targets[0], targets[1], seen)
            return all(issubclass(type(x), Tensor) and id(x) not in self._used for x in targets)
        seen.add((id(old), id(new)))
        first = self._copies.get(id(old), old)
        parts = [[*items_in_order(x), instance_dict(x)] for x in (first, new)]
        return (
            len(seen) <= _MOST_COMPARED
            and (
                kind in (dict, defaultdict, list, tuple)
                or bool(contents(old) or instance_dict(old))
            )
            and len(parts[0]) == len(parts[1])
            and all(self._are_alike(a, b, seen) for a, b in zip(*parts))
        )

    def _is_unused(self, x: Tensor) -> bool:
        if id(x) in self._used:
            return False
        if type(x) is Tracer:  # an earlier `vmap` left it behind, without a value
            return True
        return _is_plain(x) and not any(shares_memory(x, y) for y in self._made)


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested
