"""Matrix-chain reordering keeps values, lowers the work, and leaves delicate forms alone."""

import pytest
import torch
from oracles import check, derivative

import plait
from plait.backends import aten
from plait.ops.contraction import Contract
from plait.tracing.capture import capture
from plait.transforms.chains import reorder_chains
from plait.transforms.simplify import drop_markers, simplify

N, FEW = 150, 5
SHAPES = {"x": (90, N), "w": (N, N), "p": (90, FEW), "v": (FEW, N), "e": (9, N, 7)}

CHEAPER = {
    "mean of a layer": lambda x, w, p, v, e: (x + (x @ w + v[0])).mean(0),
    "thin chain": lambda x, w, p, v, e: x @ w @ v.T,
    "transposed and scaled": lambda x, w, p, v, e: v @ (-(x @ w) / p[:, :1]).T,
    "sum of thin products": lambda x, w, p, v, e: (p @ v - 3 * p.sin() @ v.cos() + v[0]) @ w,
    "outer product": lambda x, w, p, v, e: (p[:, :1] * v[0]) @ w,
    "scores": lambda x, w, p, v, e: (x.repeat(4, 1) @ w) @ (v @ w.T).T,
    "diagonal": lambda x, w, p, v, e: (e.diag_embed() * p[0, 0]).movedim(1, -1) @ w,
    "adapted weights": lambda x, w, p, v, e: (
        (w - x[:, :, None] * x.sin()[:, None] / 10) @ x.cos()[..., None]
    ),
}
KEPT = {
    "differences": lambda x, w, p, v, e: (x[:, None] - x[:20]) @ w,
    "shared product": lambda x, w, p, v, e: ((x @ w).sum(0), (x @ w).sin()),
}


def graph_and_arguments(fn):
    args = [torch.randn(shape) for shape in SHAPES.values()]

    def listed(*args):
        result = fn(*args)
        return list(result) if isinstance(result, tuple) else [result], None

    traced = capture(listed, args)
    return drop_markers(simplify(traced.graph)), traced.operands, args


def flops(graph):
    return sum(n.op.flops(*n.input_types) for n in graph.nodes if isinstance(n.op, Contract))


@pytest.mark.parametrize("fn", CHEAPER.values(), ids=CHEAPER)
def test_a_chain_is_reordered(fn):
    graph, operands, args = graph_and_arguments(fn)
    reordered = reorder_chains(graph)
    assert reordered is not graph and flops(reordered) <= 1.1 * flops(graph)
    (got,) = aten.build(reordered)(*map(torch.as_tensor, operands))
    check(got, fn(*args))


@pytest.mark.parametrize("fn", KEPT.values(), ids=KEPT)
def test_a_chain_is_kept(fn):
    graph = graph_and_arguments(fn)[0]
    assert reorder_chains(graph) is graph


def test_the_laplacian_of_attention_multiplies_its_weights_first():
    embed, q, k, v = torch.randn(3, 48), *torch.randn(3, 48, 48) / 20

    def attend(x):
        h = (x @ embed).tanh()
        return (((h @ q) @ (h @ k).T).softmax(-1) @ (h @ v)).sin().sum()

    x, laplacian = torch.randn(6, 3), plait.compile(plait.laplacian(attend), "aten")
    check(laplacian(x), derivative(derivative(attend))(x).reshape(18, 18).trace())
    assert "[48, 48] = Contract" in plait.explain(laplacian, x)
