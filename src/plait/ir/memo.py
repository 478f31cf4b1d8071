"""Remembering the results of passes, in bounded memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from plait.ir.graph import Graph

Pass = TypeVar("Pass", bound=Callable[..., Any])

# A node takes about 500 bytes, and 256 graphs of a large model for each pass would take gigabytes.
_MOST_NODES = 1_000_000
# One program leaves about ten graphs, and a few programs must fit however long they are.
_LEAST_GRAPHS = 32


class _Caches:
    """All the passes' caches. They are emptied together, since their graphs are shared."""

    def __init__(self) -> None:
        self.members: list[Any] = []
        self.nodes = self.largest = 0

    def make_room(self, nodes: int) -> None:
        self.nodes, self.largest = self.nodes + nodes, max(self.largest, nodes)
        if self.nodes > max(_MOST_NODES, _LEAST_GRAPHS * self.largest):
            self.nodes = self.largest = nodes
            for cache in self.members:
                cache.cache_clear()


_caches = _Caches()


def memoised(graph_pass: Pass) -> Pass:
    """Remember a pass's most recent results, by the structure of its graph."""

    @functools.lru_cache(maxsize=256)
    @functools.wraps(graph_pass, updated=())
    def remembered(*args: Any, **kwargs: Any) -> Any:
        result = graph_pass(*args, **kwargs)
        _caches.make_room(max(len(x.nodes) if type(x) is Graph else 0 for x in (args[0], result)))
        return result

    _caches.members.append(remembered)
    return remembered  # type: ignore[return-value]
