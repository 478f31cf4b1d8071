"""Tracing a function for one example and running it for all: once, or once for each path."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from plait.ir import Source, located, user_source, warn_once
from plait.tracing.capture import Traced, capture, clone_written, varying_outputs
from plait.tracing.core.functionalization import shares_memory
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Batch, Sharding, tracing
from plait.tracing.execute.concretization import common_size, padded
from plait.tracing.execute.program import Program
from plait.tracing.interop.eager_fallback import run_in_loop, should_run_eagerly
from plait.transforms.laplacian.traces import mapped_graph
from plait.transforms.sharding import sharded_graph


class Results(Protocol):
    """What the function returns beside its tensors."""

    @property
    def unbatched(self) -> list[bool]:
        """For each tensor, whether it is passed on as it is, with no mapped axis."""

    def agrees_with(self, other: Self) -> bool: ...


R = TypeVar("R", bound=Results)


@undone_if_interrupted
def map_examples(
    body: Callable[..., tuple[Sequence[Tensor], R]],
    batches: Sequence[Tensor],
    randomness: str,
    chunk: int | None,
    sharding: Sharding | None = None,
) -> tuple[Sequence[Tensor], R]:
    """`body` on each row of the `batches`, with its tensors stacked along axis 0.

    If the `sharding` reduces, that axis may hold partial sums instead, in any order.
    """
    size = batches[0].shape[0]
    todo: Tensor | None = None  # the examples that no trace has spoken for; at first, all
    groups: list[tuple[Tensor, Sequence[Tensor]]] = []
    accesses: list[_Accesses] = []
    outcomes: dict[Any, list[Any]] = {}
    while todo is None or len(todo):
        count = size if todo is None else len(todo)
        batch = Batch(
            count, randomness, full_size=size, indices=todo, outcomes=outcomes, chunk=chunk
        )
        batch.sharding = sharding
        rows = batches if todo is None else [_take(x, todo) for x in batches]
        try:
            traced = capture(body, rows, batch=batch)
            tensors = _run(traced, batch)
        except Exception as error:
            if not size or not should_run_eagerly(error):
                raise
            return _in_a_loop(body, batches, randomness)
        if todo is None and batch.active is None:
            return tensors, traced.static
        with untraced():
            todo = torch.arange(size) if todo is None else todo
            done = todo if batch.active is None else _take(todo, batch.active)
            rest = todo[:0] if batch.active is None else _without(todo, batch.active)
        if rows is not batches:
            for position in filter(lambda i: i < len(rows), traced.written):
                batches[position][todo] = rows[position]
        if not groups:
            results = traced.static
        else:
            _check_alike(results, groups[0][1], traced.static, tensors)
        todo = _with_stale_examples(rest, groups, accesses, traced, done)
        groups.append((done, tensors))
        accesses.append(_Accesses.of(traced))
    if sharding and sharding.reduce:
        return _joined(groups, results.unbatched), results
    return _in_original_order(groups, results.unbatched), results


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.to(x.device))


def _without(x: Tensor, rows: Tensor) -> Tensor:
    return _take(
        x, torch.ones(len(x), dtype=torch.bool).index_fill_(0, rows, False).nonzero()[:, 0]
    )


class _Accesses(NamedTuple):
    """What a group of examples did to the tensors outside."""

    unbatched: list[Tensor]  # those that it read or wrote, and that all examples share
    has_written: bool

    @staticmethod
    def of(traced: Traced) -> "_Accesses":
        unbatched = [x for x, is_batched in zip(traced.operands, traced.batched) if not is_batched]
        return _Accesses(unbatched, bool(traced.written))


def _with_stale_examples(
    todo: Tensor, groups: list[Any], earlier: list[_Accesses], traced: Traced, writer: Tensor
) -> Tensor:
    """Take back the examples that ran ahead of a write that they would see in a loop."""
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
            todo, done = torch.cat([todo, done[kept:]]).sort().values, done[:kept]
        groups[at] = (
            done,
            [y if flag else y[:kept] for y, flag in zip(tensors, traced.static.unbatched)],
        )
    return todo


def _in_a_loop(body: Any, batches: Sequence[Tensor], randomness: str) -> tuple[list[Tensor], Any]:
    groups = []
    for i, (tensors, results) in enumerate(run_in_loop(body, batches, randomness)):
        rows = [
            y if is_unbatched else y[None] for y, is_unbatched in zip(tensors, results.unbatched)
        ]
        groups.append((torch.tensor([i]), rows))
        if i == 0:
            first = results
        _check_alike(first, groups[0][1], results, rows)
    return _in_original_order(groups, first.unbatched), first


def _run(traced: Traced, batch: Batch) -> Sequence[Tensor]:
    """Run the trace for the examples that it holds for."""
    batched = traced.input_flags(traced.batched)
    is_outer = [not traced.batched[i] for i in traced.written]
    unbatched = (*traced.static.unbatched, *is_outer, *[True] * len(traced.escaped))
    varying = varying_outputs(traced.graph, batched) if any(unbatched) else unbatched
    clashes = [a and b for a, b in zip(unbatched, varying)]
    if any(clashes[: traced.num_results]):
        problem = "vmap: the function can not return a BatchedTensor when out_dim is None"
        advice = "Give that result an integer out_dim."
        raise ValueError(located(f"{problem}, and a result differs between examples.", advice))
    # Where Python decided by an example's value, the example may have chosen to write.
    if any(clashes) or (batch.has_concretized and any(is_outer)):
        _one_at_a_time(batch)

    operands = list(clone_written(traced.operands, traced.written))
    size = batch.size if batch.active is None else len(batch.active)
    if batch.active is not None:
        operands = [_take(x, batch.active) if m else x for x, m in zip(operands, traced.batched)]
    is_unstacked = tuple(a and not b for a, b in zip(unbatched, clashes))
    summed, count = 0, size
    if batch.is_split and batch.sharding is None and tracing.trace is None:
        size = common_size(count)
        operands = [padded(x, 0, size) if m else x for x, m in zip(operands, traced.batched)]
    if batch.sharding and batch.sharding.ranks and size:
        summed = traced.num_results if batch.sharding.reduce else 0
        ranks = batch.sharding.ranks
        graph = sharded_graph(traced.graph, batched, size, is_unstacked, batch.chunk, ranks, summed)
    else:
        graph = mapped_graph(traced.graph, batched, size, is_unstacked, batch.chunk)
    outputs = Program(graph, traced.floats, traced.backend)(*operands)
    if size > count:
        outputs = [y if flag else y[:count] for y, flag in zip(outputs, is_unstacked)]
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
    """Each example must see what the one before it wrote to a tensor that they share."""
    _warn_of_shared_write(user_source())
    with untraced():
        batch.active = (torch.arange(batch.size) if batch.active is None else batch.active)[:1]
    if tracing.trace is not None:
        tracing.trace.mark_single_use()


def _warn_of_shared_write(source: Source | None) -> None:
    problem = "vmap: each example writes its own value to one outer tensor, so they run in a loop."
    advice = "Return the value instead, and combine the results outside."
    warn_once(problem, advice, source)


def _check_alike(first: R, firsts: Sequence[Tensor], other: R, others: Sequence[Tensor]) -> None:
    if not first.agrees_with(other):
        problem = (
            "vmap: the function must only return Tensors, or what is the same for all examples."
        )
        raise ValueError(located(problem, "Return the part that differs as a tensor."))
    for a, b, is_unbatched in zip(firsts, others, first.unbatched):
        if not is_unbatched and a.shape[1:] != b.shape[1:]:
            raise RuntimeError(
                located(
                    f"vmap: dynamic shape. One example returns shape {tuple(a.shape[1:])} and "
                    f"another {tuple(b.shape[1:])}, so they cannot be stacked.",
                    "Reduce the result inside the function, or keep its size with torch.where.",
                )
            )
        if is_unbatched and not torch.equal(a, b):
            raise ValueError(
                located("vmap: a result differs between examples when out_dim is None.")
            )


def _in_original_order(groups: list[tuple[Tensor, Any]], unbatched: list[bool]) -> list[Tensor]:
    with untraced():
        done = torch.cat([done for done, _ in groups])
        order = torch.empty_like(done).scatter_(0, done, torch.arange(len(done)))
    return [
        y if flag else _take(y, order) for y, flag in zip(_joined(groups, unbatched), unbatched)
    ]


def _joined(groups: list[tuple[Tensor, Any]], unbatched: list[bool]) -> list[Tensor]:
    columns = zip(*[tensors for _, tensors in groups])
    return [parts[0] if flag else torch.cat(parts) for parts, flag in zip(columns, unbatched)]
