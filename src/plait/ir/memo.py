"""Memoising graph passes, with a bound on the memory of all their caches together."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from plait.ir.graph import Graph
from plait.ir.sizes import fixed, is_symbolic
from plait.ir.substitution import map_numbers, symbolic_numbers

_log = logging.getLogger(__name__)

Pass = TypeVar("Pass", bound=Callable[..., Any])

# The limit on cached nodes. A node takes about 500 bytes, so with a limit on entries alone, the
# graphs of a large model could take gigabytes.
_MOST_NODES = 1_000_000
# The limit grows to fit this many of the largest graph. One program caches about ten graphs, and a
# few programs must fit however long they are.
_LEAST_GRAPHS = 32


class _Caches:
    """The caches of all passes. They hold the same graphs, so they are cleared together."""

    def __init__(self) -> None:
        self.members: list[Any] = []
        self.nodes = self.largest = 0

    def add_nodes(self, nodes: int) -> None:
        """Count the nodes of a new entry, and clear every cache if the total is over the limit."""
        self.nodes, self.largest = self.nodes + nodes, max(self.largest, nodes)
        if self.nodes > max(_MOST_NODES, _LEAST_GRAPHS * self.largest):
            self.nodes = self.largest = nodes
            for cache in self.members:
                cache.cache_clear()


_caches = _Caches()


def memoised(graph_pass: Pass) -> Pass:
    """Decorate a pass with an LRU cache. Its first argument is a graph, and all are hashable."""

    @functools.lru_cache(maxsize=256)
    @functools.wraps(graph_pass, updated=())
    def cached_pass(*args: Any, **kwargs: Any) -> Any:
        try:
            result = graph_pass(*args, **kwargs)
        except (AssertionError, TypeError, ValueError):
            # A pass may need plain ints, as for NumPy. Any other error will be raised again.
            if not any(map(is_symbolic, symbolic_numbers(args))):
                raise
            _log.debug("%s fixes its graph's sizes", graph_pass, exc_info=True)
            result = graph_pass(*map_numbers(args, fixed), **kwargs)
        _caches.add_nodes(max(len(x.nodes) if type(x) is Graph else 0 for x in (args[0], result)))
        return result

    _caches.members.append(cached_pass)
    return cached_pass  # type: ignore[return-value]
