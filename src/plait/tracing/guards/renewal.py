"""Recognising state that each call replaces before it depends on it.

A layer with `weight_norm` assigns its `weight` in every forward pass. The guards see that it reads
`weight` and changes it, but a trace is as valid for the new tensor as for the old one.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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

    `used` are the `id`s of the tensors whose values the call read.
    """

    def __init__(self, roots: Sequence[Any], codes: Reads, used: set[int], walk: StateWalk) -> None:
        self._roots, self._codes, self._used = roots, codes, used
        self._copies, self._assigned = walk.guarded_copies(), walk.assigned_first()
        self._names: set[str] | None = None  # under which the call itself replaced something
        self._renewed: set[int] = set()  # the `id`s of the containers in the new values

    def follow(self, conditions: Sequence[Condition]) -> tuple[Change | None, StateWalk | None]:
        """Return a change that makes the trace invalid, or else a new walk if anything changed.

        The first use comes right after the call. Later ones allow changes only where it made them.
        """
        changes = [(x, y) for x in conditions for y in x.differences()]
        if self._names is None:
            self._names = {difference.name for _, difference in changes}
        if foreign := [change for change in changes if change[1].name not in self._names]:
            return foreign[0], None
        lasting, replaced = [], set[int]()
        for condition, difference in changes:
            pairs: Pairs = set()
            is_unread = (id(condition.owner), difference.name) in self._assigned
            if self._are_alike(difference.old, difference.new, pairs, is_unread):
                replaced.update(old for old, _ in pairs if old in self._copies)
                self._renewed.update(new for _, new in pairs)
            else:
                lasting.append((condition, difference))
        # A container that was filled, and then replaced with a fresh one, may be out of reach.
        found = next((change for change in lasting if id(change[0].owner) not in replaced), None)
        if found is not None or not changes:
            return found, None
        walk = walk_of(self._roots, self._codes)
        walk.finish()
        copies = walk.guarded_copies()
        if found := next((change for change in lasting if id(change[0].owner) in copies), None):
            return found, None
        # Other copies would keep alive what the user deletes from those containers.
        self._renewed &= copies.keys()
        self._copies = {key: copies[key] for key in self._renewed}
        return None, walk

    def _are_alike(self, old: Any, new: Any, seen: Pairs, is_unread: bool) -> bool:
        """Return whether a call that read `old` would do the same with `new` in its place.

        That is so if they are built alike, and differ only in tensors that the call has not used.
        If it assigned the value before it read it (`is_unread`), they may have any shape.
        """
        if is_same(old, new) or (id(old), id(new)) in seen:
            return True
        kind = type(old)
        if issubclass(kind, Tensor) and issubclass(type(new), Tensor):
            # A tracer that an earlier `vmap` left behind has no value, so it cannot have been used.
            is_plain = kind in (Tensor, torch.nn.Parameter, Tracer) and old.layout is torch.strided
            is_unused = is_plain and id(old) not in self._used
            return is_unused and (is_unread or is_same(layout_of(old)[1:4], layout_of(new)[1:4]))
        if kind is not type(new) or kind in ATOMS or issubclass(kind, type):
            return False
        if kind is weakref.ref:  # as an RNN keeps to its weights
            targets = [x for x in (old(), new()) if x is not None]
            if len(targets) == 2:
                return self._are_alike(targets[0], targets[1], seen, is_unread)
            return all(issubclass(type(x), Tensor) and id(x) not in self._used for x in targets)
        seen.add((id(old), id(new)))
        first = self._copies.get(id(old), old)
        parts = [[*items_in_order(x), instance_dict(x)] for x in (first, new)]
        return (
            len(seen) <= _MOST_COMPARED
            and (kind in (dict, list, tuple) or bool(contents(old) or instance_dict(old)))
            and len(parts[0]) == len(parts[1])
            and all(self._are_alike(a, b, seen, is_unread) for a, b in zip(*parts))
        )
