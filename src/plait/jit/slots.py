"""The table of a trace cache: its entries by key, and why none of them serves a call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait.ir.threads import new_lock
from plait.jit import reasons
from plait.jit.entry import CacheEntry
from plait.jit.limits import Obstacle
from plait.jit.reasons import Facts, Reason
from plait.tracing.execute.paths import KnownPaths
from plait.tracing.guards.code_watcher import Reads

_MAX_KEYS = 64
_MAX_ENTRIES_PER_KEY = 8
_MAX_WITH_VALUE_GUARDS = 4  # such an entry must run to find out whether it is valid
_MOST_COMPARED = 16  # of the latest keys, to find the one that a new key is most like


@dataclass
class Slot:
    """The entries for one key, and what its latest traces showed."""

    facts: Facts  # of the latest call that was traced
    entries: list[CacheEntry] = field(default_factory=list)
    is_new: bool = True  # whether no trace has ended yet
    is_variant: bool = False  # whether only sizes or numbers set its call apart from an earlier one
    obstacle: Obstacle | None = None  # if the latest trace was valid for one call only
    obstacles: int = 0  # how many traces in a row had one
    reads: Reads = field(default_factory=dict)  # of the latest trace, if it changed what it read
    paths: dict[CacheEntry, KnownPaths] = field(default_factory=dict)  # through each one's `vmap`s

    def keep(self, entry: CacheEntry, paths: KnownPaths) -> None:
        """Put a new entry first, and evict the last one if there are many."""
        most = _MAX_KEYS if entry.shapes else _MAX_ENTRIES_PER_KEY
        entries = [entry, *self.entries][: _MAX_WITH_VALUE_GUARDS if entry.has_guards else most]
        self.entries, self.paths = entries, {x: self.paths.get(x, paths) for x in entries}

    def promote(self, entry: CacheEntry) -> None:
        """Make `entry` the first one that later calls try."""
        self.entries = [entry, *(x for x in self.entries if x is not entry)]

    def why_missed(self, arguments: Sequence[Tensor], facts: Facts) -> Reason:
        """Return why no entry is valid for a call with this slot's key."""
        if self.obstacle is not None:
            return self.obstacle.reason()
        if not (entries := self.entries):
            return reasons.AFTER_SET_UP
        failures = [x.shapes and x.shapes.mismatch(arguments) for x in entries]
        if all(failures):
            return reasons.size_change(str(failures[0]), self.facts, facts)
        text = next(x for x, failure in zip(entries, failures) if not failure).mismatch_reason()
        if text.startswith("a number in the arguments"):  # the guards do not know its name
            return reasons.number_change(self.facts, facts)
        return reasons.state_change(text)


class SlotTable:
    """The slots of one compiled function. A key is a tuple that ends with PyTorch's modes."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, Slot] = {}
        self._lock = new_lock()
        self.get = self._slots.get

    def entries(self, keys: Sequence[Hashable]) -> list[tuple[Slot, CacheEntry]]:
        """Return the entries for these keys in order, each with its slot."""
        return [(slot, x) for slot in filter(None, map(self.get, keys)) for x in slot.entries]

    def renewed(self, key: Hashable, facts: Facts) -> Slot:
        """Return the slot for `key` as the newest one, and evict the oldest if there are many."""
        with self._lock:
            slot = self._slots[key] = self._slots.pop(key, Slot(facts))
            if len(self._slots) > _MAX_KEYS:
                del self._slots[next(iter(self._slots))]
        slot.facts = facts
        return slot

    def why_new(self, key: Any, facts: Facts) -> Reason:
        """Return what sets a key that has no slot apart from those that have one."""
        with self._lock:
            slots: list[tuple[Any, Slot]] = [*reversed(self._slots.items())]
        if not slots:
            return reasons.FIRST_CALL
        if any(other[:-1] == key[:-1] for other, _ in slots):
            return reasons.NEW_MODE
        return reasons.difference([slot.facts for _, slot in slots[:_MOST_COMPARED]], facts)
