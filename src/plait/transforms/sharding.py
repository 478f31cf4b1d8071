"""A `vmap` whose batch is sharded over the ranks of a process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from plait.ir import Flags, Graph, Value, inline
from plait.ir.memo import memoised
from plait.ops.base import Backend
from plait.ops.collectives import Ranks
from plait.ops.layout import reduce_sum
from plait.transforms.analysis import pick
from plait.transforms.batching import Loop, batch_graph, emit_loop, stacked
from plait.transforms.simplify import build_flat, simplify


@memoised
def sharded_graph(
    graph: Graph,
    batched: Flags,
    size: int,
    unbatched_outputs: Flags,
    chunk: int | None,
    ranks: Ranks,
    summed: int,
) -> Graph:
    """Like `batch_graph`, but each of the `ranks` computes one shard of the batch.

    The first `summed` outputs are summed over the batch.
    """
    graph = simplify(graph)
    sums = tuple(i < summed for i, flag in enumerate(unbatched_outputs) if not flag)

    def loop(body: Graph, flags: Flags) -> Loop:
        return Sharded(body, flags, sums, size, min(chunk or size, size), ranks)

    def apply(*inputs: Value) -> list[Value]:
        return emit_loop(graph, inputs, batched, unbatched_outputs, loop)

    return build_flat(apply, stacked(graph.input_types, batched, size))


@dataclass(frozen=True)
class Sharded(Loop):
    """A `Loop` in which each rank runs one contiguous shard of the batch.

    Inputs and outputs are replicated on all ranks. Every rank therefore holds the same graph, and
    no pass can make the ranks issue different collectives.
    """

    ranks: Ranks

    def bind(self, backend: Backend) -> Callable[..., list[Tensor]]:
        ranks = self.ranks
        ends = [-(-self.size * i // ranks.count) for i in range(ranks.count + 1)]
        lengths = [stop - start for start, stop in pairwise(ends)]
        rows, length = slice(ends[ranks.own], ends[ranks.own + 1]), lengths[ranks.own]
        step = backend(self._shard_graph(length)) if length else None
        types = stacked(self.body.output_types, self._is_stacked, self.size)
        plan = "maps to " + ", ".join(f"{type.dtype}{list(type.shape)}" for type in types)

        def run(*inputs: Tensor) -> list[Tensor]:
            shard = [x[rows] if batched else x for x, batched in zip(inputs, self.batched)]
            try:
                parts = step(*shard) if step else self._empty_results()
            except Exception as error:
                ranks.announce(error)
                raise
            padded = [_padded(part, max(lengths)) for part in pick(parts, self._is_stacked)]
            description = f"{plan} over {self.size} examples"
            sums, stacks = map(iter, ranks.combine(description, pick(parts, self.summed), padded))
            return [
                next(sums) if summed else _joined(next(stacks), lengths) for summed in self.summed
            ]

        return run

    def _shard_graph(self, length: int) -> Graph:
        """Return the graph for a shard of `length` examples.

        The sums over the shard are part of the graph, so that a back end can fuse them.
        """

        def apply(*inputs: Value) -> Sequence[Value]:
            if self.chunk < length:
                return Loop(self.body, self.batched, self.summed, length, self.chunk).emit(*inputs)
            results = inline(batch_graph(self.body, self.batched, length), inputs)
            return [reduce_sum(y, [0]) if summed else y for y, summed in zip(results, self.summed)]

        return build_flat(apply, stacked(self.body.input_types, self.batched, length))

    def _empty_results(self) -> list[Tensor]:
        """Return the results of an empty shard: empty stacks, and zeros for the sums."""
        types = stacked(self.body.output_types, self._is_stacked, 0)
        return [torch.zeros(type.shape, dtype=type.dtype, device=type.device) for type in types]


def _joined(parts: Tensor, lengths: Sequence[int]) -> Tensor:
    """Return the shards along axis 0 of `parts` as one batch, without their padding."""
    return torch.cat([part[:n] for part, n in zip(parts.unbind(), lengths)])


def _padded(part: Tensor, length: int) -> Tensor:
    missing = length - len(part)
    return torch.cat([part, part.new_zeros((missing, *part.shape[1:]))]) if missing else part
