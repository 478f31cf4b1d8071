"""Giving the sizes that keep coming back a runner of their own, beside the one for all sizes."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from plait import _torch
from plait.backends.calls import symbols_of
from plait.ir import Graph
from plait.ir.substitution import env_of, substitute
from plait.ops.base import Runner

_WINDOW = 32  # the calls that are counted together
_MOST_SIZES = 4


def with_frequent_sizes(
    graph: Graph, general: Runner, build: Callable[[Graph], Runner | None], calls: int
) -> Runner:
    """Return a function that calls `general`, or for a few frequent sizes what `build` gives.

    Sizes are frequent once they make up this many `calls` of a window. `build` takes the graph with
    those sizes, and may return None to keep `general`. Threads may race, which only repeats work.
    """
    env, symbols = env_of(graph), symbols_of(graph)
    if env is None or not symbols:
        return general
    bound, sizes_in = env.bound, operator.itemgetter(*symbols)
    runners: dict[Any, Runner] = {}
    counts: Counter[Any] = Counter()

    def choose(sizes: Any) -> Runner:
        if len(runners) >= _MOST_SIZES:
            return general
        counts[sizes] += 1
        if counts[sizes] >= calls:
            with _torch.pristine_dispatcher():
                runners[sizes] = build(substitute(graph, bound.values)) or general
        if sum(list(counts.values())) >= _WINDOW:
            counts.clear()
        return runners.get(sizes, general)

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        sizes = sizes_in(bound.values)
        return (runners.get(sizes) or choose(sizes))(*inputs)

    return run
