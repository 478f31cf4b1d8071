"""Keeping the traces of a split batch across the calls of a compiled function.

The function is traced once for each path that an example takes, and for each that an earlier call
took. These traces are joined into one, which is valid however the examples divide among the paths.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait.ir import Graph, Type, Value, inline
from plait.ir.sizes import hint
from plait.tracing.bodies import materialize_escaped
from plait.tracing.capture import Traced
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Batch, Trace
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.concretization import warn_of_split
from plait.tracing.execute.paths import MOST_PATHS, LeftPath, Path, PathState, enclosing_routes
from plait.transforms.control.joining import CannotJoin, TracedPath, joined_graph
from plait.transforms.gradient_paths import gradient_paths, members
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.simplify import build_flat, simplify

# A trace, and the examples that it is valid for.
Group = tuple[Traced, Batch]
# Traces the function for the examples at these positions, or for all if given None.
TraceGroup = Callable[[Tensor | None, PathState | None], Group]


def remaining(todo: Tensor | None, batch: Batch) -> Tensor | None:
    """Return the examples in `todo` for which the trace of `batch` is not valid, if any."""
    if batch.active is None:
        return None
    with untraced():
        todo = torch.arange(hint(batch.size)) if todo is None else todo
        rest = todo[torch.isin(todo, batch.active, assume_unique=True, invert=True)]
    return rest if len(rest) else None


class PathTracer:
    """Traces one `vmap` inside the trace `outer`, which may be reused."""

    def __init__(
        self, outer: Trace, route: PathState, trace_group: TraceGroup, arguments: int
    ) -> None:
        self.outer, self.route = outer, route
        self.trace_group, self.arguments = trace_group, arguments
        self.known = route.known.by_site.get(route.site, {})

    def groups(self) -> list[Group]:
        """Return one trace for the whole batch, or else those of its first groups. None has run."""
        is_replayed = any(route.replayed is not None for route in enclosing_routes(self.outer))
        if is_replayed and self.known:
            return [self._joined({})]
        groups = [self.trace_group(None, self.route)]
        if not (self.route.decisions or self.route.splits):
            return groups
        with contextlib.suppress(CannotJoin):
            return [self._traced_to_the_end(groups)]
        # An enclosing `vmap` that has split expects this trace to serve all of its groups.
        batches = [groups[0][1], *(level.options.batch for level in self.outer.lineage())]
        if any(batch and batch.is_split for batch in batches):
            self.outer.mark_single_use()
        for source in self.route.splits:
            warn_of_split(source)
        return groups

    def _traced_to_the_end(self, groups: list[Group]) -> Group:
        """Append the traces of the other examples to `groups`, and return them all as one."""
        found: dict[Path, Group] = {}
        todo = None
        while True:
            traced, batch = groups[-1]
            if (path := batch.route.path) is None or not _can_wait(traced):
                raise CannotJoin
            self._remember(path)
            if len(self.known) == 1 and batch.active is None:
                return traced, batch
            self._settle(traced)
            # An inner `vmap` meets its paths group by group, so the last trace has all of them.
            found[path] = traced, batch
            if (todo := remaining(todo, batch)) is None:
                return self._joined(found)
            groups.append(self.trace_group(todo, self.route.restarted()))

    def _remember(self, path: Path) -> None:
        self.known = self.route.known.by_site.setdefault(self.route.site, self.known)
        if len(self.known) <= MOST_PATHS:
            self.known[path] = None
        if len(self.known) > MOST_PATHS:
            raise CannotJoin
        self.route.taken.add((self.route.site, path))

    def _settle(self, traced: Traced) -> None:
        """Give values to the tensors that a trace stored, which the next one may read."""
        materialize_escaped(traced, self.arguments)
        kept = traced.output_flags([True] * (traced.num_results + len(traced.written)))
        traced.graph, traced.escaped = with_outputs(traced.graph, kept), []

    def _replayed(self, path: Path) -> Group:
        """Trace a path for no example."""
        with untraced():
            nobody = torch.arange(0)
        try:
            traced, batch = self.trace_group(nobody, self.route.restarted(path))
            if batch.route.path != path or not _can_wait(traced):
                raise LeftPath
        except Exception as error:
            # The path depends on something that has changed since, so the next call starts afresh.
            self.route.known.by_site.clear()
            self.outer.mark_single_use()
            raise CannotJoin from error
        self._settle(traced)
        return traced, batch

    def _joined(self, found: dict[Path, Group]) -> Group:
        """Return one trace of the paths that were `found`, and of the other known ones."""
        groups = {path: found.get(path) or self._replayed(path) for path in [*self.known]}
        traces = {path: traced for path, (traced, _) in groups.items()}
        taken = [path for path in traces if (self.route.site, path) in self.route.taken]
        taken = taken or [*traces]
        links = {path: _links(traced) for path, traced in traces.items()}
        # Autograd must not reach a tensor through a path that no example takes: its gradient would
        # be zero or NaN, and not None.
        reached = set().union(*[links[path] for path in taken])
        first = traces[taken[0]]
        paths = [x for x in traces if links[x] <= reached and _are_alike(first, traces[x])]
        if not set(taken) <= set(paths):
            raise CannotJoin
        batch = replace(groups[paths[0]][1], active=None)
        if len(paths) == 1:
            return first, batch
        needed = {tuple(i for i, x in enumerate(paths) if link in links[x]) for link in reached}
        joined = _Joined([traces[path] for path in paths])
        graph = joined_graph(
            tuple(
                TracedPath(joined.graph_of(i), tuple(x.elements for x in path))
                for i, path in enumerate(paths)
            ),
            len(self.route.site),
            tuple(sorted(group for group in needed if len(group) < len(paths))),
            next((path[0].source for path in paths if path), None),
        )
        return joined.traced(graph), batch


def _can_wait(traced: Traced) -> bool:
    """Return whether a trace may be joined. No other group then depends on its having run."""
    writes_outside = not all(traced.batched[i] for i in traced.written)
    return not (traced.is_single_use or writes_outside or any(traced.static.unbatched))


def _are_alike(a: Traced, b: Traced) -> bool:
    types = [x.graph.output_types[: x.num_results] for x in (a, b)]
    return types[0] == types[1] and a.static.agrees_with(b.static)


def _links(traced: Traced) -> set[tuple[int, int]]:
    """Return each pair of a result's position and the `id` of an operand that autograd links."""
    start = len(traced.floats)
    tracked = {start + i: id(x) for i, x in enumerate(traced.operands) if _may_get_none(x)}
    paths = gradient_paths(traced.graph)[: traced.num_results] if tracked else ()
    return {(i, tracked[j]) for i, mask in enumerate(paths) for j in members(mask) if j in tracked}


def _may_get_none(x: Tensor) -> bool:
    """Return whether `x` has a gradient, for which None and zero differ. For `grad` they do not."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return False
    if not isinstance(x, Tracer) or x.traced_view.path:
        return True
    trace = x.traced_view.storage.trace
    arguments = trace.bindings.operands[: trace.bindings.num_arguments]
    return trace.options.order <= 0 or all(x.traced_view is not a.view for a in arguments)


class _Joined:
    """The inputs and outputs of several traces together: all their floats, operands and writes."""

    def __init__(self, traces: Sequence[Traced]) -> None:
        self.traces = traces
        self.floats = tuple(number for traced in traces for number in traced.floats)
        self.operands: dict[Any, tuple[Tensor, bool, Type]] = {}
        self.places = []  # for each trace, the position of each of its operands
        for traced in traces:
            types = traced.graph.input_types[len(traced.floats) :]
            own = list(zip(traced.operands, traced.batched, types))
            # The same tensor may be given for several arguments, and be captured as well.
            count = next((i for i, flag in enumerate(traced.batched) if not flag), len(own))
            keys = [(id(x), flag, i if i < count else None) for i, (x, flag, _) in enumerate(own)]
            self.operands.update(zip(keys, own))
            positions = {key: i for i, key in enumerate(self.operands)}
            self.places.append([positions[key] for key in keys])
        self.written: dict[int, bool] = {}
        for traced, places in zip(traces, self.places):
            for i, is_recorded in traced.written.items():
                self.written[places[i]] = is_recorded or self.written.get(places[i], False)

    def graph_of(self, number: int) -> Graph:
        """Return the flat graph of one of the traces, with the common inputs and outputs."""
        traced, places = self.traces[number], self.places[number]
        start = sum(len(other.floats) for other in self.traces[:number])

        def apply(*inputs: Value) -> list[Value]:
            floats, operands = inputs[start:][: len(traced.floats)], inputs[len(self.floats) :]
            outputs = inline(simplify(traced.graph), [*floats, *(operands[i] for i in places)])
            new = dict(zip([places[i] for i in traced.written], outputs[traced.num_results :]))
            return outputs[: traced.num_results] + [new.get(i, operands[i]) for i in self.written]

        types = [t for x in self.traces for t in x.graph.input_types[: len(x.floats)]]
        return build_flat(apply, types + [type for _, _, type in self.operands.values()])

    def traced(self, graph: Graph) -> Traced:
        """Return the trace that has this `graph` of the common inputs and outputs."""
        saved = {
            place
            for traced, places in zip(self.traces, self.places)
            for i, place in enumerate(places)
            if i not in traced.history.unsaved
        }
        first, unsaved = self.traces[0], frozenset(range(len(self.operands))) - saved
        return replace(
            first,
            graph=graph,
            floats=self.floats,
            operands=[x for x, _, _ in self.operands.values()],
            batched=tuple(flag for _, flag, _ in self.operands.values()),
            written=self.written,
            history=first.history._replace(unsaved=unsaved),
        )
