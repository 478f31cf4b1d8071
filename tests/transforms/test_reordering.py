"""Norms and weighted sums of per-example gradients, without the gradients."""

import re

import pytest
import torch
from oracles import check, derivative, loop

import plait

BATCH, WIDTH = 32, 96

LOSSES = {
    "dense": lambda w, x, at: (w @ x[0]).sin().sum(),
    "transposed": lambda w, x, at: (x[0] @ w).sin().sum(),
    "sequence": lambda w, x, at: (x @ w.T).tanh().prod(0).sum(),
    "tied": lambda w, x, at: ((x[0] @ w).tanh() @ w.T).sin().sum(),
    "embedding": lambda w, x, at: (w[at] * x).sin().sum(),
}
CLIPS = {
    "scaled": lambda g: g * (1 + g.square().sum()).rsqrt(),
    "divided": lambda g: g / g.flatten().norm().clamp(min=1),
}


def arguments():
    # Indices repeat, and a negative and a positive index can name the same row.
    at = torch.randint(-2, 2, (BATCH, 3)) * (WIDTH // 2)
    return torch.randn(WIDTH, WIDTH) / 10, torch.randn(BATCH, 3, WIDTH), at


@pytest.mark.parametrize("backend", ["aten", "native"])
@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_clipped_sums_never_form_the_gradients(loss, clip, backend):
    def step(*args):
        return plait.vmap(lambda *example: clip(plait.grad(loss)(*example)), (None, 0, 0))(
            *args
        ).sum(0)

    w, xs, ats = arguments()
    want = loop(lambda x, at: clip(derivative(lambda w: loss(w, x, at))(w)), xs, ats).sum(0)
    compiled = plait.compile(step, backend)
    check(compiled(w, xs, ats), want)
    assert f"[{BATCH}, {WIDTH}, {WIDTH}]" not in plait.explain(compiled, w, xs, ats)


@pytest.mark.parametrize("shape", [(24,), (24, 2), (90, 14)])
def test_a_small_difference_of_products_keeps_its_digits(shape):
    def misfit(u, v, near):
        u, v, near = (x.view(shape[0], -1) for x in (u, v, near))
        return (u @ v.T - near @ v.T).square().sum()

    u, v, noise = torch.randn(3, 2 * BATCH, *shape)
    for near in (u + noise, u + 1e-8 * noise):
        got = plait.compile(plait.vmap(misfit))(u, v, near)
        torch.testing.assert_close(got, loop(misfit, u, v, near), rtol=1e-6, atol=0)


def test_gradients_that_are_returned_are_formed_once():
    def both(*example):
        gradient = plait.grad(LOSSES["sequence"])(*example)
        return gradient, gradient.square().sum()

    compiled = plait.compile(plait.vmap(both, (None, 0, 0)), "aten")
    gradients, norms = compiled(*arguments())
    check(norms, gradients.square().sum((1, 2)))
    assert not re.search(rf"\[{BATCH}, 3, 3\]", plait.explain(compiled, *arguments()))


NORMS = {
    "norm": lambda g: g.norm(),
    "dot": lambda g: (g.flatten() @ g.flatten()).sqrt(),
    "rows": lambda g: g.norm(dim=1).sum(),
    "mean": lambda g: (g / 3).square().mean().sqrt(),
}
DIFFERENCES = {
    "twins": lambda w, x: (w @ x[0]).sin().sum() - (w @ x[1]).sin().sum(),
    "sequence": lambda w, x: (x @ w.T).sin().sum(1).diff().sum(),
}


@pytest.mark.parametrize(("backend", "width"), [("aten", WIDTH), ("native", WIDTH), ("native", 24)])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("loss", DIFFERENCES.values(), ids=DIFFERENCES)
def test_norms_of_gradients_that_cancel_are_not_nan(loss, norm, backend, width):
    w = torch.randn(width, width) / 10
    pairs = torch.randn(2 * BATCH, 1, width) + 1e-11 * torch.randn(2 * BATCH, 2, width)
    norms = plait.compile(plait.vmap(lambda x: norm(plait.grad(loss)(w, x))), backend)
    want = loop(lambda x: norm(derivative(lambda w: loss(w, x))(w)), pairs)
    torch.testing.assert_close(norms(pairs), want, rtol=0, atol=1e-4)


def flat(gradients):
    return torch.cat([g.flatten(1) for g in gradients], 1)


GRAMS = {
    "flattened": lambda g, h: g.flatten(1) @ h.flatten(1).T,
    "einsum": lambda g, h: torch.einsum("aij,bij->ab", g, h),
    "crossed": lambda g, h: torch.einsum("aij,bji->ab", g, h),
    "concatenated": lambda g, h: (
        flat([g, torch.ones(len(g), 5)]) @ flat([h, torch.ones(len(h), 5)]).T
    ),
}


@pytest.mark.parametrize("gram", GRAMS.values(), ids=GRAMS)
@pytest.mark.parametrize("name", ["dense", "transposed", "sequence", "tied"])
def test_gram_matrices_come_from_the_factors(name, gram):
    def kernel(w, xs, others):
        each = plait.vmap(plait.grad(LOSSES[name]), (None, 0, None))
        return gram(each(w, xs, None), each(w, others, None))

    def gradient(x):
        return derivative(lambda w: LOSSES[name](w, x, None))(w)

    w, xs, _ = arguments()
    others = torch.randn(BATCH + 1, 3, WIDTH)
    want = gram(loop(gradient, xs), loop(gradient, others))
    compiled = plait.compile(kernel)
    check(compiled(w, xs, others), want)
    assert f"[{BATCH}, {WIDTH}, {WIDTH}]" not in plait.explain(compiled, w, xs, others)


def test_a_factor_may_be_a_large_product_itself():
    """The activations of a first layer with few inputs are such a product."""

    def gram(xs, first, w):
        each = plait.vmap(plait.grad(lambda w, x: (x @ first @ w).sin().sum()), (None, 0))(w, xs)
        return each.flatten(1) @ each.flatten(1).T

    xs, first, w = torch.randn(512, 2), torch.randn(2, 128), torch.randn(128, 8) / 10
    each = loop(lambda x: derivative(lambda w: (x @ first @ w).sin().sum())(w).flatten(), xs)
    compiled = plait.compile(gram, "aten")
    check(compiled(xs, first, w), each @ each.T)
    assert "[512, 128, 8]" not in plait.explain(compiled, xs, first, w)


VIEWS = {
    "flattened": lambda g: g.flatten(1),
    "transposed": lambda g: g.mT,
    "unit axes": lambda g: g[:, None, :, None],
    "split": lambda g: g.unflatten(1, (2, -1)),
    "batch last": lambda g: g.movedim(0, -1),
    "batch merged": lambda g: g.flatten(0, 1),
}
REDUCTIONS = {
    "sum": lambda g, h: g.sum(0),
    "weighted": lambda g, h: torch.tensordot(torch.arange(len(g), dtype=g.dtype), g, 1),
    "norms": lambda g, h: g.square().flatten(1).sum(1),
    "dots": lambda g, h: (g * h).sum(tuple(range(1, g.ndim))),
    "scaled gram": lambda g, h: (g / 3).flatten(1) @ (h + g).flatten(1).T,
}


@pytest.mark.parametrize("reduce", REDUCTIONS.values(), ids=REDUCTIONS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_reductions_of_any_view_keep_their_values(view, reduce):
    def reduced(u, v):
        return reduce(view(u.mT @ v), view(v[:, 0, :, None] * u[:, 1, None]))

    u, v = torch.randn(2, BATCH, 2, WIDTH)
    check(plait.compile(reduced, "aten")(u, v), reduced(u, v))
