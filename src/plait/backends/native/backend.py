"""The entry of the native back end: partition a graph, and join its parts into one function."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from plait.backends import aten
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.cpu.launch import launcher
from plait.backends.native.cpu.loops import with_native_loops
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.partition import cost
from plait.backends.native.partition.legalization import legalize
from plait.backends.native.partition.plan import FallbackSegment, Kernel, plan
from plait.backends.native.scalarize.expr import TooLarge
from plait.backends.native.target import Target, host
from plait.ir import Graph, Value
from plait.ops.base import Runner

_MOST_WORKER_BYTES = 64 * 2**20


def parts(graph: Graph, target: Target | None = None) -> list[Kernel | FallbackSegment]:
    """Return the kernels and fallback segments that `build` runs for a flat graph, in order."""
    return _planned(graph, target or host())[1]


def _planned(graph: Graph, target: Target) -> tuple[Graph, list[Kernel | FallbackSegment]]:
    """Return the graph or its legalized form, whichever is estimated faster, and its parts."""
    graphs = filter(None, (graph, legalize(graph)))
    plans = [(each, plan(each, target, partial(_analyse, target))) for each in graphs]
    return min(plans, key=lambda pair: sum(part.time for part in pair[1]))


def _analyse(target: Target, kernel_ir: KernelIR) -> tuple[float, float] | str:
    """Return a kernel's instructions per example and per call, or why it cannot be used."""
    try:
        info = compiled(kernel_ir, target).info
    except TooLarge:
        return "its kernel would take too long to compile"
    if info.worker_bytes > _MOST_WORKER_BYTES:
        return "one example's values are too large for a kernel's scratch"
    return (
        info.block_instructions + cost.spilling(info.worker_bytes)
    ) / info.width, info.uniform_instructions


def build(graph: Graph, target: Target | None = None) -> Runner:
    """Return a function that runs a flat graph with autograd off. Its results are contiguous.

    The function is generated Python that calls each part in turn, and drops each intermediate
    tensor after its last use.
    """
    target = target or host()
    nested = partial(build, target=target)
    scope: dict[str, Any] = {}
    names: dict[Value, str] = {}

    def listed(values: Sequence[Value]) -> str:
        return "".join(names.setdefault(value, f"v{len(names)}") + ", " for value in values)

    graph, found = _planned(graph, target)
    last_use = {x: i for i, part in enumerate(found) for x in part.graph.inputs}
    lines = [f"def run({listed(graph.inputs)}):"]
    for i, part in enumerate(found):
        if isinstance(part, Kernel):
            scope[f"part{i}"] = launcher(part, compiled(part.kernel_ir, target))
        else:
            segment = with_native_loops(part.graph, target, partial(_analyse, target))
            scope[f"part{i}"] = aten.build(segment, nested)
        lines.append(f" [{listed(part.graph.outputs)}] = part{i}({listed(part.graph.inputs)})")
        if dead := [x for x in set(part.graph.inputs) - set(graph.outputs) if last_use[x] == i]:
            lines.append(f" del {listed(dead)}")
    dense = {y for part in found if isinstance(part, Kernel) for y in part.graph.outputs}
    results = [names[y] + ("," if y in dense else ".contiguous(),") for y in graph.outputs]
    lines.append(f" return ({''.join(results)})")
    exec(compile("\n".join(lines), "<plait native>", "exec"), scope)
    return scope["run"]
