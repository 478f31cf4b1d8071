import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten
from backends.native.random_graphs import random_graph
from hypothesis import given, settings
from hypothesis import strategies as st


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
