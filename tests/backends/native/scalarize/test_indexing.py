import pytest
import torch
from backends.native import random_indexing
from backends.native.harness import TARGETS, assert_matches_aten, graph_of, kernels_of

import plait
from plait.backends import aten
from plait.backends.native import backend as native
from plait.backends.native.cpu import threads
from plait.ir import Type, build_graph
from plait.ir.sizes import ShapeEnv

one_round = random_indexing.passing_messages(0, 1)


def message_inputs(lengths, edges, width=5):
    indices = [torch.randint(-n, n, (edges,)) for n in lengths * 2]
    return [torch.randn(*lengths, width), torch.randn(edges, width), *indices]


def scatter_count(graph):
    return sum(len(getattr(k.kernel_ir, "scattered", ())) for k in kernels_of(graph))


@pytest.fixture
def two_threads(monkeypatch):
    """Share even small batches between two threads."""
    monkeypatch.setattr(threads, "_INSTRUCTIONS_PER_THREAD", 1)
    threads.divide_work.cache_clear()
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
    threads.divide_work.cache_clear()


@pytest.mark.usefixtures("always_fuse", "two_threads")
@pytest.mark.parametrize("seed", range(18))
def test_rounds_of_messages_agree_with_aten(seed):
    random_indexing.check(seed)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_round_is_one_kernel_and_repeats_bit_for_bit(target):
    tensors = message_inputs((301,), 5003)
    graph = graph_of(one_round, *tensors)
    assert scatter_count(graph) == 1
    assert all(y.shape[0] != 5003 for k in kernels_of(graph) for y in k.graph.outputs)
    assert_matches_aten(graph, tensors, target)
    run = native.build(graph, target)
    assert all(torch.equal(run(*tensors)[0], run(*tensors)[0]) for _ in range(5))


@pytest.mark.parametrize("position", [2, 3, 4, 5])
@pytest.mark.parametrize("bad", [9, -10, 2**62, -(2**63)])
def test_a_bad_index_raises(position, bad):
    tensors = message_inputs((9, 9), 1001)
    graph = graph_of(one_round, *tensors)
    assert scatter_count(graph) == 1
    tensors[position][-1] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        native.build(graph)(*tensors)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("lengths", [[(50,), (7,), (333,)], [(9, 11), (4, 30), (20, 2)]])
def test_one_kernel_serves_tables_of_any_length(lengths):
    env = ShapeEnv()
    edges, *symbols = (env.symbol(n) for n in (1001, *lengths[0]))
    types = [Type.of(x) for x in message_inputs(lengths[0], 1001)]
    shapes = [(*symbols, 5), (edges, 5), *[(edges,)] * (2 * len(symbols))]
    graph = build_graph(lambda *xs: [one_round(*xs)], list(map(Type.with_shape, types, shapes)))
    guards, run = list(env.guards), native.build(graph)
    assert scatter_count(graph) == 1
    for count, sizes in zip((1001, 200, 4099), lengths):
        env.bound.values, tensors = [count, *sizes], message_inputs(sizes, count)
        want = aten.build(graph_of(one_round, *tensors))(*tensors)
        torch.testing.assert_close(run(*tensors), want, rtol=1e-4, atol=1e-4)
    tensors[-1][0] = sizes[-1]
    with pytest.raises(IndexError):
        run(*tensors)
    assert list(env.guards) == guards


def test_gathered_rows_are_not_stored_between_kernels(built):
    def loss(h, senders, receivers):
        messages = h[senders] * h[receivers]
        return torch.zeros_like(h).index_add(0, receivers, messages).square().sum()

    h = torch.randn(300, 16, dtype=torch.float64)
    ends = torch.randint(300, (2, 4001)).unbind()
    (want,) = torch.autograd.grad(loss(h.requires_grad_(), *ends), h)
    torch.testing.assert_close(plait.compile(plait.grad(loss))(h.detach(), *ends), want)
    (graph,) = built
    assert all(y.shape[0] != 4001 for k in kernels_of(graph) for y in k.graph.outputs)


def test_hessian_product_over_a_mesh_is_one_kernel(built):
    def energy(x, triangles):
        sides = x[triangles][:, 1:] - x[triangles][:, :1]
        return torch.linalg.cross(sides[:, 0], sides[:, 1]).square().sum(1).add(1).sqrt().sum()

    def product(x, v, triangles):
        return plait.jvp(lambda x: plait.grad(energy)(x, triangles), (x,), (v,))[1]

    x, v = torch.randn(2, 203, 3, dtype=torch.float64)
    triangles = torch.randint(203, (401, 3))
    want = torch.autograd.functional.hvp(lambda x: energy(x, triangles), x, v)[1]
    torch.testing.assert_close(plait.compile(product)(x, v, triangles), want)
    (graph,) = built
    assert len(kernels_of(graph)) == scatter_count(graph) == 1


@pytest.mark.parametrize("dim", [0, 1])
def test_an_expanded_index_moves_whole_rows(built, dim):
    def fn(h, senders, receivers):
        senders, receivers = (
            x[:, None].expand(-1, 6).transpose(0, dim) for x in (senders, receivers)
        )
        return h.scatter_add(dim, receivers, h.gather(dim, senders).sin())

    h, ends = torch.randn(99, 6).transpose(0, dim), torch.randint(99, (2, 1001))
    torch.testing.assert_close(plait.compile(fn)(h, *ends), fn(h, *ends))
    (graph,) = built
    assert not any(getattr(node.op, "batch_rank", 0) for node in graph.nodes)
    assert scatter_count(graph) == 1
