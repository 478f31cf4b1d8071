"""A seeded sample of the random programs in `tests/random_programs.py`."""

import pytest
import random_programs as rp
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")

programs = st.lists(
    st.tuples(st.sampled_from(list(rp.STEPS)), st.integers(0, 9)), min_size=1, max_size=6
)
shapes = st.tuples(st.integers(1, 3), st.sampled_from(rp.WIDTHS))
backends = st.sampled_from(rp.BACKENDS)
nests = st.lists(st.sampled_from(list(rp.TRANSFORMS)), max_size=3)


@settings(max_examples=40)
@given(programs, nests, shapes, st.sampled_from(rp.SIZES), st.integers(0, 3), backends)
def test_mapped_nest_matches_a_loop(program, nest, shape, size, compiled_at, backend):
    rp.check_mapped_nest(program, nest, shape, size, compiled_at, backend)


@settings(max_examples=20)
@given(programs, nests.filter(lambda nest: len(nest) < 3), shapes, backends)
def test_weight_gradient_of_a_batch_mean_matches_a_loop(program, nest, shape, backend):
    rp.check_weight_gradient(program, nest, shape, backend)
