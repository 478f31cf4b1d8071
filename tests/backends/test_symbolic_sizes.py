"""Every back end builds a graph with symbolic sizes once, and runs it for any sizes."""

import pytest
import torch

from plait.backends import aten
from plait.backends.native import backend as native
from plait.ir import Type
from plait.ir.sizes import ShapeEnv
from plait.ir.substitution import binder, substitute
from plait.ops import pointwise as p
from plait.ops.constants import full, positions
from plait.ops.contraction import matmul
from plait.ops.indexing import Gather, ScatterAdd
from plait.ops.layout import expand, matrix_transpose, reduce_sum, reshape
from plait.transforms.simplify import build_flat

CPU = torch.device("cpu")
SIZES = [(100, 300), (7, 2), (2, 33), (129, 1000)]


def floats(*shape):
    return Type(shape, torch.float64, CPU)


def sample(type, sizes):
    shape = substitute(type, sizes).shape
    if type.dtype == torch.int64:
        return torch.randint(-sizes[0], sizes[0], shape)
    return torch.randn(shape, dtype=type.dtype)


def mean_of_layer(n, m):
    def graph(x, w):
        y = p.tanh(matmul(x, w))
        return [y, reduce_sum(y * y, [0]) / full(floats(5), n)]

    def eager(x, w):
        y = (x @ w).tanh()
        return y, y.square().mean(0)

    return graph, eager, [floats(n, 3), floats(3, 5)]


def pairs(n, m):
    def graph(x, y):
        gaps = matrix_transpose(expand(x, (m, n))) - expand(y, (n, m))
        return [reshape(p.exp(gaps), (n * m,)), reduce_sum(p.sin(gaps), [1])]

    def eager(x, y):
        return (x[:, None] - y).exp().flatten(), (x[:, None] - y).sin().sum(1)

    return graph, eager, [floats(n), floats(m)]


def messages(n, m):
    def graph(h, senders, receivers):
        sent = p.tanh(Gather(0)(h, senders)) * Gather(0)(h, receivers)
        return [p.sin(ScatterAdd(0, h.shape)(sent, receivers))]

    def eager(h, senders, receivers):
        sent = h[senders].tanh() * h[receivers]
        return (torch.zeros_like(h).index_put((receivers,), sent, accumulate=True).sin(),)

    index = Type((m,), torch.int64, CPU)
    return graph, eager, [floats(n, 4), index, index]


def ramp(n, m):
    def graph(x):
        return [p.cos(x * p.cast(positions(x.type, 0), x.dtype) * full(x.type, 1 / n))]

    def eager(x):
        return ((x * torch.arange(len(x))[:, None] * (1 / len(x))).cos(),)

    return graph, eager, [floats(n, 2)]


@pytest.mark.parametrize("backend", [aten, native])
@pytest.mark.parametrize("program", [mean_of_layer, pairs, messages, ramp])
def test_one_runner_serves_all_sizes_and_adds_no_guard(program, backend):
    env = ShapeEnv()
    function, eager, types = program(*map(env.symbol, SIZES[0]))
    graph, bind = build_flat(function, types), binder(env, types)
    guards = list(env.guards)
    run = backend.build(graph)
    for sizes in SIZES:
        inputs = [sample(type, sizes) for type in types]
        bind(inputs)
        torch.testing.assert_close(tuple(run(*inputs)), eager(*inputs))
    assert list(env.guards) == guards
