import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plait.backends.native.llvm.networks import sorting_passes


@settings(max_examples=25)
@given(st.integers(1, 140), st.integers(1, 140), st.sampled_from([2, 4, 8, 16]))
@example(128, 128, 16)
@example(65, 2, 4)
def test_a_network_orders_the_elements_that_are_kept(length, kept, wires):
    kept = min(kept, length)
    ranks = np.broadcast_to(np.arange(length)[:, None], (length, 200))
    x = np.random.default_rng(0).permuted(ranks, axis=0)
    for comparators, groups in sorting_passes(length, kept, wires):
        at = np.array(groups).T
        assert len(at) <= wires
        for i, j in comparators:
            x[at[i]], x[at[j]] = np.minimum(x[at[i]], x[at[j]]), np.maximum(x[at[i]], x[at[j]])
    assert (x[:kept] == ranks[:kept]).all()
