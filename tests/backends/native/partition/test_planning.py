import random

import pytest
import torch
from backends.native.harness import assert_matches_aten, graph_of, is_one_kernel, kernels_of

import plait
from plait.backends import aten
from plait.backends.native import backend
from plait.backends.native import backend as native
from plait.backends.native.target import host
from plait.ops import checks, indexing
from plait.ops import pointwise as p
from plait.ops.contraction import matmul
from plait.ops.layout import broadcast_in_dim, broadcast_new_dims, reduce_sum
from plait.ops.reductions import Extremum


def centred(x):
    return p.tanh(x - broadcast_new_dims(reduce_sum(x * x, [0]), x.shape, [0])) * x + 1


def pairwise(x):
    shape = (*x.shape, *x.shape)
    differences = broadcast_in_dim(x, shape, [0]) - broadcast_in_dim(x, shape, [1])
    return reduce_sum(p.exp(-(differences * differences)), [1])


def around_aten(x):
    y = p.exp(x) * x + 1
    return p.sin(y - broadcast_new_dims(Extremum((0, 1), True)(y), x.shape, [0, 1])) * y


CASES = {
    "a_sum_over_the_batch_feeds_the_examples": (centred, (300, 5)),
    "the_batch_meets_itself": (pairwise, (200,)),
    "a_maximum_over_the_batch": (around_aten, (300, 3)),
}


@pytest.mark.parametrize(("fn", "shape"), CASES.values(), ids=CASES)
def test_graphs_that_mix_examples(fn, shape):
    x = torch.randn(shape)
    graph = graph_of(fn, x)
    assert kernels_of(graph)
    assert_matches_aten(graph, [x])


def test_a_kernel_that_reads_a_value_twice_can_hand_over_to_aten():
    x = torch.randn(200)
    graph = graph_of(lambda x: [pairwise(x), *checks.Guard().emit(p.lt(x, 0))], x)
    assert_matches_aten(graph, [x])  # guards are off here, so ATen does not raise


def test_a_pointwise_chain_runs_along_all_its_axes():
    x = torch.randn(30, 7, 11)
    (kernel,) = kernels_of(graph_of(lambda x: p.tanh(x * x + 1) * x, x))
    assert kernel.batch == x.numel()


def test_a_long_sum_is_accurate():
    x = torch.full((3_000_000,), 0.1, dtype=torch.float32)
    graph = graph_of(lambda x: reduce_sum(x * x + x), x)
    assert is_one_kernel(graph)
    assert native.build(graph)(x)[0].item() == pytest.approx(330_000, rel=2e-5)


@pytest.mark.usefixtures("always_fuse")
def test_a_long_sum_of_outer_products():
    def accumulated(u, v):
        shape = (*u.shape, v.shape[1])
        matrix = broadcast_in_dim(u, shape, [0, 1]) * broadcast_in_dim(v, shape, [0, 2])
        for _ in range(240):
            u = u * 0.99
            matrix = matrix + broadcast_in_dim(u, shape, [0, 1]) * broadcast_in_dim(
                v, shape, [0, 2]
            )
        return [matrix, reduce_sum(matrix, [0])]

    u, v = torch.randn(37, 13), torch.randn(37, 14)
    assert_matches_aten(graph_of(accumulated, u, v), [u, v])


def test_a_large_product_is_left_to_blas():
    x, w = torch.empty(4, 3000), torch.empty(3000, 3000)
    (part,) = native.parts(graph_of(matmul, x, w))
    assert [name for name, _, _ in part.reasons] == ["Contract"]


def test_a_fallback_segment_says_why_it_is_not_a_kernel():
    x = torch.randn(50, 3, dtype=torch.complex128)
    graph = graph_of(lambda x: p.exp(x) * x, x)
    (part,) = native.parts(graph)
    assert {reason for _, reason, _ in part.reasons} == {
        "kernels do not compute in torch.complex128"
    }
    assert_matches_aten(graph, [x])


@pytest.mark.usefixtures("always_fuse")
@pytest.mark.parametrize("bad", [20, -21, 2**40])
def test_an_index_out_of_range_raises(bad):
    table, index = torch.randn(9, 20), torch.zeros(9, dtype=torch.int64)
    graph = graph_of(lambda table, index: indexing.Gather(1)(table * 2, index), table, index)
    assert is_one_kernel(graph)
    index[8] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        native.build(graph)(table, index)


@pytest.mark.usefixtures("always_fuse")
def test_a_guard_fails_before_what_it_protects():
    def guarded(table, index):
        checks.Guard().emit(p.lt(index, 20))
        return indexing.Gather(1)(table * 2, index)

    table, index = torch.randn(9, 20), torch.full((9,), 20)
    with checks.guarding(), pytest.raises(checks.GuardMiss):
        native.build(graph_of(guarded, table, index))(table, index)


def test_a_refused_kernel_leaves_a_complete_plan(monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True).float()
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    xs = torch.randn(8, 64, 128).float()

    def loss(weights, x):
        return plait.functional_call(layer, weights, x[None]).sin().sum()

    monkeypatch.setattr(backend, "analyse", lambda target, kernel_ir: "it is refused")
    gradients = plait.vmap(plait.grad(loss), (None, 0))
    torch.testing.assert_close(plait.compile(gradients)(weights, xs), gradients(weights, xs))


def test_little_work_beside_a_large_convolution_is_not_compiled():
    def fn(x, kernel, scale):
        return torch.conv2d(x, kernel), (scale.exp() * scale + 1).tanh()

    small, scale = torch.empty(1, 1, 3, 3), torch.empty(100)
    assert "Native kernel" in plait.explain(fn, small, small, scale)
    text = plait.explain(fn, torch.empty(8, 128, 32, 32), torch.empty(128, 128, 3, 3), scale)
    assert "Native kernel" not in text


def test_a_running_sum_of_batch_sums_keeps_the_small_ones():
    x = torch.full((2000, 3), 0.1, dtype=torch.float32)
    x[:, 0] = torch.tensor([1e4, -1e4]).repeat(1000)
    got = plait.compile(lambda x: (x * x.abs()).sum(0).cumsum(0))(x)
    torch.testing.assert_close(got, got.new_tensor([0, 20, 40]), rtol=1e-4, atol=1e-4)


def test_a_plan_defines_each_value_before_its_use_whichever_kernels_are_refused(monkeypatch):
    words, places = torch.nn.Embedding(50, 16), torch.nn.Embedding(20, 16)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    positions, choices, graphs = torch.arange(12), random.Random(0), []

    def loss(weights, x):
        return plait.functional_call(layer, weights, (words(x) + places(positions))[None]).std()

    monkeypatch.setattr(backend, "analyse", lambda *_: choices.choice(["refused", (1, 1)]))
    monkeypatch.setattr(backend, "build", lambda graph: graphs.append(graph) or aten.build(graph))
    with torch.no_grad():
        plait.compile(plait.vmap(plait.grad(loss), (None, 0)))(weights, torch.randint(50, (16, 12)))
    for _ in range(6):
        graph, parts = backend.planned(graphs[0], host())
        known = set(graph.inputs)
        for part in parts:
            assert known.issuperset(part.graph.inputs)
            known.update(part.graph.outputs)
        assert known.issuperset(graph.outputs)
