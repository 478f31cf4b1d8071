"""Random rounds of gather, compute and scatter.

A long sweep: `python -m backends.native.random_indexing FIRST LAST`, from `tests`.
"""

import math
import random
import sys

import torch
from backends.native.harness import TARGETS, assert_matches_aten, graph_of

from plait.ops import pointwise as p
from plait.ops.indexing import Gather, ScatterAdd

_ROWS = [(), (1,), (2,), (3,), (4,), (5,), (7,), (2, 3), (13,), (16,), (35,), (3, 15), (141,)]
_DTYPES = [torch.float32, torch.float64, torch.float32, torch.int64, torch.float64, torch.int32]


def passing_messages(batch_rank, rounds):
    """A function of a table, a weight for each picked element, and two sets of indices."""

    def fn(table, weights, *indices):
        sources, targets = indices[: len(indices) // 2], indices[len(indices) // 2 :]
        for _ in range(rounds):
            rows = Gather(batch_rank)(table, *sources) * weights
            messages = p.tanh(rows) if table.dtype.is_floating_point else rows + weights
            table = table + ScatterAdd(batch_rank, table.shape)(messages, *targets)
        return table

    return fn


def random_case(seed, device="cpu"):
    """Return a graph and its inputs, whose indices are unsorted, repeated and partly negative."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype, row = _DTYPES[seed // 3 % len(_DTYPES)], _ROWS[seed % len(_ROWS)]
    batch = rng.choice([(), (), (), (2,), (19,)])
    indexed = rng.choice([(1,), (6,), (37,), (37,), (4, 15), (3, 2, 5)])
    picks = rng.choice([(), (), (3,), (2, 2), (14,)])
    picks = rng.choice([(rng.randint(33, 150), *picks)] * 3 + [(*picks, rng.randint(33, 150))])
    table, weights = (
        (2 * torch.randn(shape, generator=generator)).to(dtype)
        for shape in (batch + indexed + row, batch + picks + row)
    )
    if dtype.is_floating_point:
        weights /= math.prod(picks)
    indices = [torch.randint(-n, n, batch + picks, generator=generator) for n in indexed * 2]
    tensors = [x.to(device) for x in (table, weights, *indices)]
    return graph_of(passing_messages(len(batch), rng.choice([1, 1, 2])), *tensors), tensors


def check(seed):
    graph, tensors = random_case(seed)
    assert_matches_aten(graph, tensors, list(TARGETS.values())[seed % len(TARGETS)])


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        check(seed)
