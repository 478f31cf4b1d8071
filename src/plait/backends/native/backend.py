"""The entry of the native back end: partition a graph, and join its parts into one function."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from plait import _torch
from plait.backends import aten
from plait.backends.calls import has_symbols, symbols_of
from plait.backends.native.cpu.loops import with_native_loops
from plait.backends.native.devices import analyse, kernel_runner, target_for
from plait.backends.native.partition.legalization import legalize
from plait.backends.native.partition.plan import FallbackSegment, Kernel, plan
from plait.backends.native.partition.stencils import plan_with_stencils
from plait.backends.native.partition.tasks import size_of
from plait.backends.native.spectra import with_jacobi
from plait.backends.native.target import Target
from plait.backends.specialization import with_frequent_sizes
from plait.ir import Graph, Value
from plait.ir.sizes import resolved
from plait.ir.substitution import env_of, map_numbers
from plait.ops.base import Runner
from plait.transforms.analysis import devices_of
from plait.transforms.control.checkpointing import with_checkpoints
from plait.transforms.ties import with_stable_ties

# The results of the kernels of one native call. With more, a call takes far longer than its launch,
# and would hold memory that is not needed all at once.
_MOST_SEQUENCE_BYTES = 16 * 2**20
_FARTHEST = 8  # a plan serves symbolic sizes up to this many times larger or smaller than its own
# Symbolic sizes can keep work on ATen. Sizes of which there are this many calls in a window then
# get a plan of their own, if that takes at most this share of the time.
_FREQUENT_CALLS, _WORTHWHILE_SHARE = 12, 0.75
_MOST_PLANS = 5  # the last one serves all sizes that are left


def target_of(graph: Graph) -> Target:
    """Return the target for the graph's first GPU if it uses one, and otherwise for the CPU."""
    devices = (x for x in devices_of(graph) if x.type == "cuda")
    return target_for(next(devices, torch.device("cpu")))


def parts(graph: Graph, target: Target | None = None) -> list[Kernel | FallbackSegment]:
    """Return the kernels and fallback segments that `build` runs for a flat graph, in order."""
    return planned(graph, target or target_of(graph))[1]


def planned(graph: Graph, target: Target) -> tuple[Graph, list[Kernel | FallbackSegment]]:
    """Return the graph or its legalized form, whichever is estimated faster, and its parts."""
    graph = with_jacobi(with_stable_ties(map_numbers(graph, resolved)))
    graphs = filter(None, (graph, legalize(graph)))
    make_plan = plan if target.is_gpu else plan_with_stencils
    plans = [(each, make_plan(each, target, partial(analyse, target))) for each in graphs]
    return min(plans, key=lambda pair: _time(pair[1]))


def _time(parts: Sequence[Kernel | FallbackSegment]) -> float:
    return sum(part.time for part in parts)


def build(graph: Graph, target: Target | None = None) -> Runner:
    """Return a function that runs a flat graph with autograd off. Its results are contiguous.

    If the graph has symbolic sizes, the caller must have bound them. The graph is planned for their
    current values, and again if a later call's are far from those of every plan so far.
    """
    return _build(with_checkpoints(graph), target or target_of(graph), _MOST_PLANS)


def _build(original: Graph, target: Target, plans: int) -> Runner:
    """Generate Python that calls each part in turn, and drops each tensor after its last use."""
    scope: dict[str, Any] = {}
    names: dict[Value, str] = {}

    def listed(values: Sequence[Value]) -> str:
        return "".join(names.setdefault(value, f"v{len(names)}") + ", " for value in values)

    def replanned() -> Runner:
        with _torch.pristine_dispatcher():
            return _build(original, target, plans - 1)

    graph, found = planned(original, target)
    lines = [f"def run({listed(graph.inputs)}):"]
    if plans > 1 and (env := env_of(graph)):
        scope |= {"bound": env.bound, "replanned": cache(replanned)}
        lines.append(" s = bound.values")
        is_near = _is_near(graph, env.bound.values)
        lines.append(f" if not ({is_near}): return replanned()({listed(graph.inputs)})")
    groups, kept = _grouped(found, target), set(graph.outputs)
    last_use = {x: i for i, group in enumerate(groups) for part in group for x in part.graph.inputs}
    for i, group in enumerate(groups):
        inputs, made = _boundary(group)
        outputs = [y for y in made if y in kept or last_use.get(y, i) > i]
        scope[f"part{i}"] = runner_of(group, inputs, outputs, target)
        lines.append(f" [{listed(outputs)}] = part{i}({listed(inputs)})")
        if dead := [x for x in inputs if x not in kept and last_use[x] == i]:
            lines.append(f" del {listed(dead)}")
    dense = {y for part in found if isinstance(part, Kernel) for y in part.graph.outputs}
    results = [names[y] + ("," if y in dense else ".contiguous(),") for y in graph.outputs]
    lines.append(f" return ({''.join(results)})")
    exec(compile("\n".join(lines), "<plait native>", "exec"), scope)
    held_back = [x for x in found if isinstance(x, FallbackSegment) and has_symbols(x.graph)]
    if plans < _MOST_PLANS or _time(held_back) <= (1 - _WORTHWHILE_SHARE) * _time(found):
        return scope["run"]

    def if_faster(fixed: Graph) -> Runner | None:
        times = [_time(planned(each, target)[1]) for each in (fixed, original)]
        return build(fixed, target) if times[0] < _WORTHWHILE_SHARE * times[1] else None

    return with_frequent_sizes(original, scope["run"], if_faster, _FREQUENT_CALLS)


def runner_of(
    group: Sequence[Any], inputs: Sequence[Value], outputs: Sequence[Value], target: Target
) -> Runner:
    """Return a function that runs one fallback segment, or some kernels as one native call."""
    if isinstance(group[0], Kernel):
        return kernel_runner(group, inputs, outputs, target)
    segment = Graph(inputs, group[0].graph.nodes, outputs)
    if not target.is_gpu:
        segment = with_native_loops(segment, target, partial(analyse, target), planned)
    return aten.build(segment, partial(build, target=target))


def _is_near(graph: Graph, values: Sequence[int]) -> str:
    """Return a Python condition that the symbols' values `s` are near these."""
    return " and ".join(
        f"{values[i] // _FARTHEST} <= s[{i}] <= {max(values[i], 8) * _FARTHEST}"
        for i in symbols_of(graph)
    )


def _grouped(parts: Sequence[Kernel | FallbackSegment], target: Target) -> list[list[Any]]:
    """Return the parts in groups: one fallback segment, or the kernels of one native call."""
    groups: list[list[Any]] = []
    room = -1
    for part in parts:
        size = sum(size_of(y) * y.dtype.itemsize for y in part.graph.outputs)
        if not isinstance(part, Kernel) or size > room:
            groups.append([])
            room = _MOST_SEQUENCE_BYTES if isinstance(part, Kernel) and not target.is_gpu else -1
        groups[-1].append(part)
        room -= size
    return groups


def _boundary(parts: Sequence[Kernel | FallbackSegment]) -> tuple[list[Value], list[Value]]:
    """Return the values that some parts need from earlier ones, and the values that they make."""
    inputs: dict[Value, None] = {}
    made: dict[Value, None] = {}
    for part in parts:
        inputs.update({x: None for x in part.graph.inputs if x not in made})
        made.update({y: None for y in part.graph.outputs if y not in inputs})
    return list(inputs), list(made)
