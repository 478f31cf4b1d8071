import pytest
from backends.native.harness import assert_matches_aten
from backends.native.random_graphs import random_graph
from backends.native.random_threads import check_seed
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_driver.ptxas import assemble


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sweep
def test_kernels_agree_with_aten_and_assemble(driver, seed):
    check_seed(seed)
    assert driver.launches
    for ptx in driver.modules:
        assemble(ptx, "sm_90")


@settings(max_examples=10)
@given(st.integers(1000, 10**6))
def test_whatever_the_cost_model_chooses_agrees_with_aten(seed):
    assert_matches_aten(*random_graph(seed), tolerance=1e-8)
