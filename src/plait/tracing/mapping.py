"""Tracing a function for one example of a `vmap`, and running the graph for all examples.

Usually one trace is valid for the whole batch. If Python reads a value that differs between
examples, it is valid only for a group of them. The function is then traced again for the rest,
until none are left, and the groups' results are put back in order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from plait.ir import Source, located, user_source, warn_once
from plait.ir.sizes import hint, unwrap
from plait.tracing.aten.sparse import as_row
from plait.tracing.capture import Traced, capture, clone_written, varying_outputs
from plait.tracing.core.aliases import shares_memory
from plait.tracing.core.generators import GeneratorStates, attempt_at_drawing
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Batch, Sharding, tracing
from plait.tracing.execute.batch_sizes import any_size_graph
from plait.tracing.execute.paths import PathState, route_for_vmap
from plait.tracing.interop.eager_fallback import run_in_loop, should_run_eagerly
from plait.tracing.splitting import Group, PathTracer, remaining
from plait.transforms.laplacian.hessian_traces import deferred_batch_graph
from plait.transforms.sharding import sharded_graph


class Results(Protocol):
    """The static result of a mapped function: everything that it returns apart from tensors."""

    @property
    def unbatched(self) -> list[bool]:
        """For each tensor, whether it is returned as it is, with no batch axis."""

    def agrees_with(self, other: Self) -> bool:
        """Return whether two groups of examples returned the same, apart from tensors."""


R = TypeVar("R", bound=Results)


@undone_if_interrupted
def map_examples(
    body: Callable[..., tuple[Sequence[Tensor], R]],
    batches: Sequence[Tensor],
    randomness: str,
    chunk: int | None,
    sharding: Sharding | None = None,
) -> tuple[Sequence[Tensor], R]:
    """Apply `body` to each row of `batches`. Return its tensors, stacked, and its static result.

    If `sharding` reduces, axis 0 may hold partial sums instead of the examples, in any order.
    """
    if randomness == "error" or tracing.trace is not None:
        return _map_groups(body, batches, randomness, chunk, sharding, GeneratorStates())
    with attempt_at_drawing() as states:
        return _map_groups(body, batches, randomness, chunk, sharding, states)


def _map_groups(
    body: Callable[..., tuple[Sequence[Tensor], R]],
    batches: Sequence[Tensor],
    randomness: str,
    chunk: int | None,
    sharding: Sharding | None,
    states: GeneratorStates,
) -> tuple[Sequence[Tensor], R]:
    """Do the work of `map_examples`. An eager loop starts from the generators' `states`."""
    size = unwrap(batches[0].shape[0])
    outcomes: dict[Any, list[Any]] = {}

    def trace_group(examples: Tensor | None, route: PathState | None) -> Group:
        batch = Batch(size, randomness, examples, outcomes=outcomes, chunk=chunk)
        batch.sharding, batch.route = sharding, route
        return capture(body, batches, batch=batch), batch

    ahead: list[Group] = []  # traces that have yet to run
    is_plain = not (sharding and sharding.ranks)
    if (outer := tracing.trace) and is_plain and (route := route_for_vmap(outer)) and size:
        ahead = PathTracer(outer, route, trace_group, len(batches)).groups()
    todo: Tensor | None = None  # the examples that are left; None at first, for all
    groups: list[tuple[Tensor, Sequence[Tensor]]] = []
    accesses: list[_Accesses] = []
    statics: list[R] = []
    while todo is not None or not groups:
        try:
            traced, batch = ahead.pop(0) if ahead else trace_group(todo, None)
            tensors = _run(traced, batch)
        except Exception as error:
            if not size or not should_run_eagerly(error):
                raise
            states.rewind()
            return _map_eagerly(body, batches, randomness)
        if batch.active is None:
            return tensors, traced.static
        statics.append(traced.static)
        if groups:
            _check_alike(statics[0], groups[0][1], traced.static, tensors)
        todo = _requeue_stale(remaining(todo, batch), groups, accesses, traced, batch.active)
        groups.append((batch.active, tensors))
        accesses.append(_Accesses.of(traced))
    if sharding and sharding.reduce and not all(map(statics[0].agrees_with, statics)):
        raise DifferingResults
    results = _agreed(statics, groups)
    if sharding and sharding.reduce:
        return _concatenated(groups, results.unbatched), results
    return _in_original_order(groups, results.unbatched), results


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.to(x.device))


class _Accesses(NamedTuple):
    """What one group of examples did to tensors from outside."""

    unbatched: list[Tensor]  # the unbatched ones that it read or wrote
    has_written: bool

    @staticmethod
    def of(traced: Traced) -> "_Accesses":
        unbatched = [x for x, is_batched in zip(traced.operands, traced.batched) if not is_batched]
        return _Accesses(unbatched, bool(traced.written))


def _requeue_stale(
    todo: Tensor | None, groups: list[Any], earlier: list[_Accesses], traced: Traced, writer: Tensor
) -> Tensor | None:
    """Queue finished examples again if an earlier example has since written to what they read.

    In a loop they would have seen that write. `traced` is the latest trace, and `writer` holds its
    examples. This removes the stale examples from `groups`, and returns `todo` with them added.
    """
    written = [traced.operands[i] for i in traced.written if not traced.batched[i]]
    for at, (accesses, (done, tensors)) in enumerate(zip(earlier, groups) if written else ()):
        with untraced():
            kept = len(done) if len(done) == 1 else int((done < writer[0]).sum())
            if kept == len(done) or not any(
                shares_memory(a, b) for a in written for b in accesses.unbatched
            ):
                continue
            if accesses.has_written:
                problem = "vmap: one example writes to a tensor that later ones have already read."
                raise RuntimeError(located(problem, "Return the value instead, or use a loop."))
            todo = done[kept:] if todo is None else torch.cat([todo, done[kept:]]).sort().values
            done = done[:kept]
        groups[at] = (
            done,
            [y if flag else y[:kept] for y, flag in zip(tensors, traced.static.unbatched)],
        )
    return todo


def _map_eagerly(body: Any, batches: Sequence[Tensor], randomness: str) -> tuple[list[Tensor], Any]:
    """Run `body` eagerly on each row, and stack the results as `map_examples` does."""
    groups, statics = [], []
    for i, (tensors, results) in enumerate(run_in_loop(body, batches, randomness)):
        rows = [
            y if is_unbatched else as_row(y) for y, is_unbatched in zip(tensors, results.unbatched)
        ]
        groups.append((torch.tensor([i], device="cpu"), rows))
        statics.append(results)
        _check_alike(statics[0], groups[0][1], results, rows)
    first = _agreed(statics, groups)
    return _in_original_order(groups, first.unbatched), first


def _run(traced: Traced, batch: Batch) -> Sequence[Tensor]:
    """Run the trace for the examples that it is valid for, and apply its side effects."""
    batched = traced.input_flags(traced.batched)
    is_outer = [not traced.batched[i] for i in traced.written]
    unbatched = (*traced.static.unbatched, *is_outer, *[True] * len(traced.escaped))
    varying = varying_outputs(traced.graph, batched) if any(unbatched) else unbatched
    # The outputs that should be the same for all examples, and are not.
    clashes = [a and b for a, b in zip(unbatched, varying)]
    if any(clashes[: traced.num_results]):
        problem = "vmap: the function can not return a BatchedTensor when out_dim is None"
        advice = "Give that result an integer out_dim."
        raise ValueError(located(f"{problem}, and a result differs between examples.", advice))
    # If Python branched on an example's value, only some examples may write to an outer tensor.
    if any(clashes) or (batch.has_concretized and any(is_outer)):
        _one_at_a_time(batch)

    operands = list(clone_written(traced.operands, traced.written))
    size = batch.size if batch.active is None else len(batch.active)
    if batch.active is not None:
        operands = [_take(x, batch.active) if m else x for x, m in zip(operands, traced.batched)]
    is_unstacked = tuple(a and not b for a, b in zip(unbatched, clashes))
    ranks, graph, summed = batch.sharding and batch.sharding.ranks, None, 0
    is_outermost = tracing.trace is None and type(size) is int
    if is_outermost and not (ranks or batch.chunk) and isinstance(traced.backend, str | None):
        graph = any_size_graph(traced.graph, batched, size, is_unstacked)
    if batch.sharding and ranks and size:
        summed = traced.num_results if batch.sharding.reduce else 0
        graph = sharded_graph(traced.graph, batched, size, is_unstacked, batch.chunk, ranks, summed)
    elif graph is None:
        graph = deferred_batch_graph(traced.graph, batched, size, is_unstacked, batch.chunk)
    outputs = traced.program(graph)(*operands)
    if summed:
        outputs = [y[None] if i < summed and not unbatched[i] else y for i, y in enumerate(outputs)]

    if not size and batch.active is not None:
        return outputs[: traced.num_results]  # no example wrote anything
    effects = [y[0] if clash else y for y, clash in zip(outputs, clashes)][traced.num_results :]
    if batch.active is not None:
        for at, i in enumerate(traced.written):
            if traced.batched[i]:
                effects[at] = traced.operands[i].index_put((batch.active,), effects[at])
    traced.apply_effects(effects)
    return outputs[: traced.num_results]


def _one_at_a_time(batch: Batch) -> None:
    """Narrow the batch to its first example, so that the next one sees what it wrote."""
    _warn_of_shared_write(user_source())
    with untraced():
        batch.active = (torch.arange(hint(batch.size)) if batch.active is None else batch.active)[
            :1
        ]
    if tracing.trace is not None:
        tracing.trace.mark_single_use()


def _warn_of_shared_write(source: Source | None) -> None:
    problem = "vmap: each example writes its own value to one outer tensor, so they run in a loop."
    advice = "Return the value instead, and combine the results outside."
    warn_once(problem, advice, source)


class DifferingResults(ValueError):
    """The examples' results differ in more than the values of their tensors.

    `examples` has each example's tensors and static result, in order, for a caller that can still
    stack them.
    """

    def __init__(self, examples: Sequence[tuple[list[Tensor], Any]] = ()) -> None:
        problem = "the function must only return Tensors, or what is the same for all examples."
        advice = "Return the part that differs as a tensor."
        super().__init__(located(f"vmap: {problem}", advice))
        self.examples = examples


def _agreed(statics: list[R], groups: list[tuple[Tensor, Any]]) -> R:
    """Return the static result that all groups have, or raise `DifferingResults`."""
    if all(statics[0].agrees_with(other) for other in statics[1:]):
        return statics[0]
    examples = {}
    for static, (done, tensors) in zip(statics, groups):
        with untraced():
            positions = done.tolist()
        for row, position in enumerate(positions):
            own = [y if flag else y[row] for y, flag in zip(tensors, static.unbatched)]
            examples[position] = own, static
    raise DifferingResults([examples[position] for position in sorted(examples)])


def _check_alike(first: R, firsts: Sequence[Tensor], other: R, others: Sequence[Tensor]) -> None:
    """Raise unless the results of two groups of examples can be stacked."""
    if not first.agrees_with(other):
        return  # `_agreed` deals with that
    for a, b, is_unbatched in zip(firsts, others, first.unbatched):
        if not is_unbatched and a.shape[1:] != b.shape[1:]:
            raise RuntimeError(
                located(
                    f"vmap: dynamic shape. One example returns shape {tuple(a.shape[1:])} and "
                    f"another {tuple(b.shape[1:])}, so they cannot be stacked.",
                    "Reduce the result inside the function, or keep its size with torch.where.",
                )
            )
        if is_unbatched and not torch.equal(a.to_dense(), b.to_dense()):
            raise ValueError(
                located("vmap: a result differs between examples when out_dim is None.")
            )


def _in_original_order(groups: list[tuple[Tensor, Any]], unbatched: list[bool]) -> list[Tensor]:
    """Concatenate the groups' results, and sort the rows by example."""
    with untraced():
        done = torch.cat([done for done, _ in groups])
        order = torch.empty_like(done).scatter_(0, done, torch.arange(len(done)))
    return [
        y if flag else _take(y, order)
        for y, flag in zip(_concatenated(groups, unbatched), unbatched)
    ]


def _concatenated(groups: list[tuple[Tensor, Any]], unbatched: list[bool]) -> list[Tensor]:
    columns = zip(*[tensors for _, tensors in groups])
    return [parts[0] if flag else torch.cat(parts) for parts, flag in zip(columns, unbatched)]
