"""Running a graph one part at a time, to measure each part."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from plait import backends
from plait.ir import Graph
from plait.ops.base import Runner
from plait.transforms.size_stages import binds_sizes, build_in_stages

_MOST_RUNS = 20
_ENOUGH_SECONDS = 0.01  # for all runs of one part


class Part(NamedTuple):
    """A piece of a graph, the back end that runs it, and how long that took."""

    graph: Graph
    backend: Any
    native: Any = None  # the native back end's kernel or fallback segment
    seconds: float | None = None


def measure(
    graph: Graph, choice: backends.Choice, inputs: Sequence[Tensor] | None
) -> tuple[list[Part], Sequence[Tensor] | None]:
    """Return the parts of a flat graph. Given `inputs`, time them and also return the results."""
    parts: list[Part] = []

    def run(stage: Graph, *given: Tensor) -> Any:
        stage = backends.optimize(stage)
        backend = backends.resolve(stage, choice or "aten")
        is_run = inputs is not None and isinstance(backend, str)
        if backend == "native":
            return _run_native(stage, given if is_run else None, parts)
        seconds, results = (
            _best_time(backends.build(stage, backend), given) if is_run else (None, None)
        )
        parts.append(Part(stage, backend, None, seconds))
        return results

    if inputs is not None and binds_sizes(graph):
        return parts, build_in_stages(graph, lambda stage: partial(run, stage))(*inputs)
    return parts, run(graph, *inputs or ())


def _run_native(
    graph: Graph, inputs: Sequence[Tensor] | None, parts: list[Part]
) -> Sequence[Tensor] | None:
    from plait.backends.native import backend as native

    target = native.target_of(graph)
    graph, planned = native.planned(graph, target)
    if inputs is None:
        parts += [Part(x.graph, "native", x) for x in planned]
        return None
    values = dict(zip(graph.inputs, inputs))
    for part in planned:
        run = native.runner_of([part], part.graph.inputs, part.graph.outputs, target)
        seconds, results = _best_time(run, [values[x] for x in part.graph.inputs])
        values.update(zip(part.graph.outputs, results))
        parts.append(Part(part.graph, "native", part, seconds))
    return [values[y] for y in graph.outputs]


def _best_time(run: Runner, inputs: Sequence[Tensor]) -> tuple[float, Sequence[Tensor]]:
    """Return the shortest time of a few runs after a first one, and the results."""
    results, best, begin = run(*inputs), math.inf, time.perf_counter()
    for _ in range(_MOST_RUNS):
        start = time.perf_counter()
        run(*inputs)
        best = min(best, (end := time.perf_counter()) - start)
        if end - begin > _ENOUGH_SECONDS:
            break
    return best, results
