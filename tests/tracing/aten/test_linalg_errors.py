"""A factorisation raises while it is traced only if a `try` inside the transforms can catch it."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import plait
from plait.tracing.core.trace import tracing

pytestmark = pytest.mark.filterwarnings("ignore:.*Python reads a value")

# The second is not positive definite.
SCALES = torch.tensor([4.0, -1.0, 9.0], dtype=torch.float64)


def root(scale):
    return torch.linalg.cholesky(scale.view(1, 1)).sum()


def or_zero(f):
    def catching(x):
        try:
            return f(x)
        except torch.linalg.LinAlgError:
            return x.sum() * 0

    return catching


@pytest.mark.parametrize(
    ("f", "want"),
    [
        (or_zero(root), [2.0, 0.0, 3.0]),
        (plait.grad(or_zero(root)), [1 / 4, 0.0, 1 / 6]),
        (or_zero(plait.grad(root)), [1 / 4, 0.0, 1 / 6]),
        (or_zero(plait.grad(plait.grad(root))), [-1 / 32, 0.0, -1 / 108]),
    ],
    ids=["alone", "innermost", "between", "two_levels_out"],
)
def test_a_try_inside_the_outermost_transform_catches_for_each_example(f, want):
    assert_close(plait.vmap(f)(SCALES), torch.tensor(want))


@pytest.mark.parametrize("inner", [root, plait.grad(root)], ids=["alone", "nested"])
def test_a_try_outside_the_outermost_transform_does_not_split_the_batch(inner):
    runs = []
    mapped = plait.vmap(lambda x: runs.append(x) or inner(x))
    assert or_zero(mapped)(SCALES) == 0
    assert len(runs) == 1
    assert "Python reads values" not in or_zero(lambda x: plait.explain(mapped, x))(SCALES.abs())


@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_does_not_keep_its_frame(fails):
    traces = []

    def f(x):
        traces.append(tracing.trace)
        assert tracing.trace.frame is not None
        return root(x) + (x.view(2) if fails else 0)

    x = SCALES.abs()
    held = weakref.ref(x)
    gc.disable()
    try:
        try:
            plait.vmap(f)(x)
        except RuntimeError:
            assert fails
        del x
        assert [trace.frame for trace in traces] == [None]
        assert held() is None
    finally:
        gc.enable()
