import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plait.backends.native.llvm.networks import sorting_passes


@settings(max_examples=40)
@given(st.integers(1, 140), st.integers(1, 140), st.sampled_from([2, 4, 8, 16]))
@example(128, 128, 16)
@example(65, 2, 4)
def test_a_network_orders_the_elements_that_are_kept(length, kept, wires):
    kept = min(kept, length)
    ranks = np.broadcast_to(np.arange(length)[:, None], (length, 200))
    x = np.random.default_rng(0).permuted(ranks, axis=0)
    rounds = sorting_passes(length, kept, wires)
    for comparators, groups in (each for passes in rounds for each in passes):
        at = np.array(groups).T
        assert len(at) <= wires
        for i, j in comparators:
            x[at[i]], x[at[j]] = np.minimum(x[at[i]], x[at[j]]), np.maximum(x[at[i]], x[at[j]])
    assert (x[:kept] == ranks[:kept]).all()
    copied = [wire for each in rounds[0] for group in each.groups for wire in group]
    assert sorted(copied) == list(range(length))
