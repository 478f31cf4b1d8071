import math
import random
from dataclasses import replace

import pytest
import torch
from backends.native.harness import TARGETS, graph_of, is_one_kernel

import plait
from plait.backends import aten
from plait.backends.native import backend as native
from plait.ops.layout import expand
from plait.ops.order import KthValue, Median, Put, Sort, Take, Ties, TopK

pytestmark = pytest.mark.usefixtures("always_fuse")

DTYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.bool]


def awkward(shape, dtype, seed):
    """Values with many ties, with the dtype's extremes, and with NaN in about half of the rows."""
    source = torch.Generator().manual_seed(seed)
    x = torch.randint(-9, 10, shape, generator=source)
    if dtype == torch.bool:
        return x > 0
    if dtype.is_floating_point:
        limits, x = torch.finfo(dtype), 1 + x.to(dtype) * torch.finfo(dtype).eps
        extremes = [0.0, -0.0, math.inf, -math.inf, limits.min, limits.max, -limits.tiny / 4, -1.5]
        extremes += [math.nan, -math.nan]
    else:
        extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    picks = torch.randint(len(extremes), shape, generator=source)
    x = x.to(dtype).where(
        torch.rand(shape, generator=source) < 0.5, torch.tensor(extremes, dtype=dtype)[picks]
    )
    x[::2] = x[::2].nan_to_num(2, math.inf, -math.inf)
    return x


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())


def check_selections(seed, length):
    """Compare every kind of selection with a stable sort, or with PyTorch's own choice."""
    choose, dtype = random.Random(seed), DTYPES[seed % 5]
    shape, dim = choose.choice([((21, length), 1), ((21, length, 3), 1), ((21, 13, length), 2)])
    x, k, descending = awkward(shape, dtype, seed), choose.randint(1, length), seed % 2 == 0
    k = choose.choice([k, min(k, 3)])
    ops = [Sort(dim, descending)]
    if dtype != torch.bool:
        ops += [TopK(dim, k, descending), KthValue(dim, k), Median(dim), Median(dim, True)]
    graph = graph_of(lambda x: [y for op in ops for y in op.emit(x)], x)
    assert is_one_kernel(graph)
    results = native.build(graph, list(TARGETS.values())[seed % 3])(x)
    for op, values, indices in zip(ops, results[::2], results[1::2]):
        if isinstance(op, TopK):
            want = x.sort(dim=dim, descending=descending, stable=True).indices.narrow(dim, 0, k)
        elif isinstance(op, KthValue):
            want = x.sort(dim=dim, stable=True).indices.narrow(dim, k - 1, 1)
        else:
            want = op.run(x)[1]
        if isinstance(op, TopK | KthValue):
            assert torch.equal(replace(op, ties=Ties.STABLE).run(x)[1], want)
        if op == Median(dim, True):  # where all are NaN, the index is unspecified
            want = want.where(~x.isnan().all(dim, keepdim=True), indices)
        assert torch.equal(indices, want), op
        assert_identical(values, x.gather(dim, want))
        torch.testing.assert_close(values, op.run(x)[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("seed", "length"), [*enumerate([37, 3, 20, 1, 9, 7, 33])])
def test_selections_are_stable_and_put_nan_where_pytorch_does(seed, length):
    check_selections(seed, length)


@pytest.mark.parametrize(
    ("dtype", "length", "count", "target"),
    [
        (torch.float32, 21, 21, "like_avx512"),
        (torch.float64, 40, 5, "like_neon"),
        (torch.float32, 30, 2, "host"),
        (torch.float64, 5, 3, "host"),
    ],
)
def test_elements_move_by_their_indices(dtype, length, count, target):
    x = torch.randn(19, length, 2, dtype=dtype)
    indices = torch.randn_like(x).topk(count, 1).indices
    graph = graph_of(lambda x, i: [y := Take(1)(x, i), Put(1, length)(y + 1, i)], x, indices)
    assert is_one_kernel(graph)
    got = native.build(graph, TARGETS[target])(x, indices)
    torch.testing.assert_close(got, aten.build(graph)(x, indices), rtol=0, atol=0)


def test_a_shared_vector_is_sorted_inside_the_kernel():
    def program(x, shared):
        values, indices = (expand(y, x.shape) for y in Sort(0).emit(shared))
        return Take(1)(x, indices) * values

    x, shared = torch.randn(40, 20), torch.randn(20)
    graph = graph_of(program, x, shared)
    assert is_one_kernel(graph)
    (got,) = native.build(graph)(x, shared)
    assert torch.equal(got, x[:, shared.argsort()] * shared.sort().values)


def test_second_derivatives_stay_in_the_kernel():
    def loss(x):
        ranked = x.sort(descending=True).values * torch.arange(14.0)
        return ranked.sin().sum() * x.median() + x.topk(3).values.prod()

    xs, hessians = torch.randn(20, 14), plait.compile(plait.vmap(plait.hessian(loss)))
    want = [torch.autograd.functional.hessian(loss, x) for x in xs[:3]]
    torch.testing.assert_close(hessians(xs)[:3], torch.stack(want), rtol=1e-4, atol=1e-3)
    assert "ATen" not in plait.explain(hessians, xs)
