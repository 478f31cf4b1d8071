"""The paths that the examples of a `vmap` take through Python's branches, under `compile`.

A path is the sequence of batched values that Python read. A compiled function remembers the paths
of earlier calls. When a new one makes it trace again, it also traces those that no example of this
call takes, by giving Python the same values again. One graph then covers them all.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.ir import Source, Type, user_source
from plait.tracing.core.trace import Trace, Traceable, tracing

# A `vmap` with more paths than this is traced on every call.
MOST_PATHS = 32
_LARGEST_DECISION = 256  # in elements


class Decision(NamedTuple):
    """A batched value that Python read, and the line that read it."""

    source: Source | None
    type: Type
    elements: tuple[Any, ...]

    @staticmethod
    def of(source: Source | None, value: Tensor) -> Decision | None:
        """Return the decision for a real tensor, or None if it is unlikely to recur."""
        if value.numel() > _LARGEST_DECISION or value.is_complex():
            return None
        elements = tuple(value.flatten().tolist())
        is_discrete = all(float(x).is_integer() for x in elements)
        return Decision(source, Type.of(value), elements) if is_discrete else None

    def tensor(self) -> Tensor:
        shape, dtype, device = self.type
        return torch.tensor(self.elements, dtype=dtype, device=device).view(shape)


Path = tuple[Decision, ...]


class KnownPaths:
    """The paths that calls with one key and one Python state have taken, for each `vmap`."""

    def __init__(self) -> None:
        self.by_site: dict[Hashable, dict[Path, None]] = {}

    def reads_at(self, source: Source | None) -> bool:
        """Return whether this line makes a decision on one of the paths."""
        paths = [path for known in [*self.by_site.values()] for path in [*known]]
        return any(decision.source == source for path in paths for decision in path)

    def used_by(self, body: Traceable) -> Traceable:
        """Return `body`, such that its `vmap`s trace these paths too, and add their own."""

        def with_paths(*tracers: Tensor) -> Any:
            if tracing.trace is not None:  # else this is the eager fallback
                tracing.trace.findings.route = PathState(self)
            return body(*tracers)

        return with_paths


class LeftPath(Exception):
    """Python did not read the values that it read when the path was first taken."""


@dataclass
class PathState:
    """The progress along its path of one trace of a `vmap`, or of the compiled function itself."""

    known: KnownPaths
    site: tuple[Any, ...] = ()  # identifies the `vmap` among those of the compiled function
    # The paths that an example of this call has taken, each with its site. All routes share it.
    taken: set[tuple[Hashable, Path]] = field(default_factory=set)
    replayed: Path | None = None  # the path to follow, in a trace for no example
    decisions: list[Decision | None] = field(default_factory=list)
    splits: list[Source | None] = field(default_factory=list)  # the lines that narrowed the batch
    vmaps: int = 0  # how many have started directly inside it

    @property
    def path(self) -> Path | None:
        """The decisions so far, or None if one of them cannot be kept."""
        path = tuple(x for x in self.decisions if x is not None)
        return path if len(path) == len(self.decisions) else None

    def restarted(self, replayed: Path | None = None) -> PathState:
        """Return the route for another trace of the same `vmap`."""
        return PathState(self.known, self.site, self.taken, replayed)

    def next_decision(self) -> Decision | None:
        """Return the next decision of the `replayed` path, if there is one."""
        return next(iter((self.replayed or ())[len(self.decisions) :]), None)


def enclosing_routes(trace: Trace) -> list[PathState]:
    """Return the routes of the `vmap`s around and including `trace`, innermost first."""
    batches = [level.options.batch for level in trace.lineage()]
    return [batch.route for batch in batches if batch and batch.route]


def route_for_vmap(trace: Trace) -> PathState | None:
    """Return the route of a `vmap` that starts in `trace`, or None if its graph is never reused."""
    *_, outermost = trace.lineage()
    if not outermost.options.is_reused:
        return None
    if outermost.findings.route is None:
        outermost.findings.route = PathState(KnownPaths())
    outer = (*enclosing_routes(trace), outermost.findings.route)[0]
    outer.vmaps += 1
    here = tuple(outer.decisions), outer.vmaps, user_source()
    return PathState(outer.known, (*outer.site, here), outer.taken)
