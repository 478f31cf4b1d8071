import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten
from backends.native.random_graphs import random_graph
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.backends import aten
from plait.backends.native import backend as native
from plait.ir.sizes import ShapeEnv
from plait.transforms.batching import batch_graph


@pytest.mark.usefixtures("always_fuse")
@pytest.mark.parametrize("seed", range(48))
def test_kernels_agree_with_aten(seed):
    dtype, tolerance = (torch.float32, 3e-3) if seed % 2 else (torch.float64, 1e-8)
    graph, tensors = random_graph(seed, dtype)
    assert_matches_aten(graph, tensors, list(TARGETS.values())[seed % 3], tolerance)


@settings(max_examples=15)
@given(st.integers(1000, 10**6))
def test_whatever_the_cost_model_chooses_agrees_with_aten(seed):
    assert_matches_aten(*random_graph(seed), tolerance=1e-8)


@pytest.mark.usefixtures("always_fuse")
@pytest.mark.parametrize("seed", range(100, 108))
def test_a_symbolic_batch_agrees_with_a_loop_on_aten(seed):
    graph, (first, *shared) = random_graph(seed)
    env, each = ShapeEnv(), aten.build(graph)
    mapped = batch_graph(graph, (True, *[False] * len(shared)), env.symbol(21))
    guards = list(env.guards)
    run = native.build(mapped)
    for size in 21, 5:
        rows = torch.stack([first * (1 - i / 100) for i in range(size)])
        env.bound.values = [size]
        want = [torch.stack(ys) for ys in zip(*[each(row, *shared) for row in rows])]
        torch.testing.assert_close(run(rows, *shared), want, rtol=1e-7, atol=1e-7, equal_nan=True)
    assert list(env.guards) == guards
