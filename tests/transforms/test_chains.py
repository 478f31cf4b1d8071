"""Matrix-chain reordering keeps values, lowers the work, and leaves delicate forms alone."""

import math
import random

import pytest
import torch
from oracles import check, derivative

import plait
from plait.backends import aten
from plait.ops.contraction import Contract
from plait.tracing.capture import capture
from plait.transforms import chains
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
    "long sum of residuals": lambda x, w, p, v, e: (x.repeat(9, 1) @ w - x.repeat(9, 1)).sum(0),
    "square of residuals": lambda x, w, p, v, e: (r := p @ v - x) @ (r * p[:, :1]).T,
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


def random_tensor(rng, labels, depth):
    """Return a function of a list of weights that gives a tensor with these axes."""
    lengths = {"a": 2, "b": 1, "c": 9, "d": 9, "e": 17}
    shape, kind = [lengths[k] for k in labels], rng.choice("lccccaasbde") if depth else "l"
    some = "".join(rng.sample(labels, rng.randint(0, len(labels))))

    def inner(labels):
        return random_tensor(rng, labels, depth - 1)

    def spread(x, own):
        order = "".join(k for k in labels if k in own)
        return torch.einsum(f"{own}->{order}", x).reshape(
            [lengths[k] ** (k in own) for k in labels]
        )

    unused = [k for k in lengths if k not in labels]
    summed = "".join(rng.sample(unused, min(len(unused), rng.randint(0, 2))))
    if kind == "c":
        right = summed + "".join(k for k in labels if k not in some or rng.random() < 0.2)
        a, b = inner(some + summed), inner(right)
        return lambda w: torch.einsum(f"{some}{summed},{right}->{labels}", a(w), b(w))
    if kind == "s" and summed:
        a = inner(summed + labels)
        return lambda w: a(w).sum(list(range(len(summed))))
    if kind in "abd":
        a, b = inner(labels), inner(some if kind != "a" or rng.random() < 0.3 else (some := labels))
        op = {
            "a": rng.choice([torch.add, torch.sub]),
            "b": torch.mul,
            "d": lambda x, y: -x / y.cosh(),
        }[kind]
        return lambda w: op(a(w), spread(b(w).tanh() if kind == "d" else b(w), some))
    if kind == "e" and {"c", "d"} <= {*labels}:
        rest = labels.replace("c", "").replace("d", "")
        a = inner(rest + "c")
        return lambda w: torch.einsum(f"{rest}cd->{labels}", a(w).diag_embed())
    start = rng.randrange(3)
    return lambda w: w[start : start + math.prod(shape)].reshape(shape)


@pytest.mark.parametrize("seed", range(2))
def test_random_chains_keep_their_values(seed, monkeypatch):
    for name in ("_NODE", "_LEAST_WORK", "_LEAST_GAIN"):
        monkeypatch.setattr(chains, name, 0)
    rng, weights, changed = random.Random(seed), torch.randn(3000), 0
    for _ in range(6):
        fn = random_tensor(rng, "".join(rng.sample("abcde", rng.randint(1, 3))), 4)
        graph = drop_markers(simplify(capture(lambda w, fn=fn: ([fn(w)], None), [weights]).graph))
        reordered = reorder_chains(graph, (rng.random() < 0.5,))
        changed += reordered is not graph
        check(aten.build(reordered)(weights)[0], fn(weights))
    assert changed


def test_the_laplacian_of_attention_multiplies_its_weights_first():
    embed, q, k, v = torch.randn(3, 48), *torch.randn(3, 48, 48) / 20

    def attend(x):
        h = (x @ embed).tanh()
        return (((h @ q) @ (h @ k).T).softmax(-1) @ (h @ v)).sin().sum()

    x, laplacian = torch.randn(6, 3), plait.compile(plait.laplacian(attend), "aten")
    check(laplacian(x), derivative(derivative(attend))(x).reshape(18, 18).trace())
    assert "[48, 48] = Contract" in plait.explain(laplacian, x)
