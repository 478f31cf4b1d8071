import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten, graph_of, kernels_of

from plait.backends import aten
from plait.backends.native import backend as native
from plait.ops import pointwise as p
from plait.ops.indexing import Gather, ScatterAdd


def two_rounds(table, features, senders, receivers):
    """Both rounds read a filter that costs too much to compute twice."""
    weights = p.cast(p.sin(p.exp(p.tanh(p.sin(features)))), table.dtype)
    for _ in range(2):
        table = ScatterAdd(0, table.shape)(Gather(0)(table, senders) * weights, receivers)
    return table


def inputs(edges, width, dtype):
    table, features = torch.randn(40, width, dtype=dtype), torch.randn(edges, width)
    return [table, features, *torch.randint(40, (2, edges))]


@pytest.mark.parametrize(
    ("target", "edges", "width", "dtype"),
    [
        (TARGETS["host"], 1087, 5, torch.float32),
        (TARGETS["like_avx512"], 1088, 19, torch.float64),
        (TARGETS["like_neon"], 1089, 16, torch.float32),
    ],
)
def test_a_value_stays_in_lane_order_between_kernels(target, edges, width, dtype):
    tensors = inputs(edges, width, dtype)
    graph = graph_of(two_rounds, *tensors)
    first, second = (k for k in kernels_of(graph, target) if k.batch == edges)
    assert first.kernel_ir.blocked and second.kernel_ir.blocked
    assert_matches_aten(graph, tensors, target, 2e-4)

    # After a bailout ATen runs a kernel's graph, so that must have the kernel's layouts.
    known = dict(zip(graph.inputs, tensors))
    for kernel in first, second:
        operands, own = [known[x] for x in kernel.graph.inputs], kernel.graph
        results = native.runner_of([kernel], own.inputs, own.outputs, target)(*operands)
        torch.testing.assert_close(results, aten.build(own)(*operands), rtol=1e-3, atol=1e-3)
        known.update(zip(own.outputs, results))


def test_a_result_stays_in_rows():
    def with_features(table, features, *ends):
        doubled = p.sin(p.exp(features + features))
        return [two_rounds(table, doubled, *ends), doubled]

    tensors = inputs(1087, 5, torch.float32)
    assert_matches_aten(graph_of(with_features, *tensors), tensors)
