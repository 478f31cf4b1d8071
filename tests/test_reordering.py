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
    at = torch.randint(-2, 2, (BATCH, 3)) * (WIDTH // 2)  # one row under two names, and repeats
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


def test_gradients_that_are_returned_are_formed_once():
    def both(*example):
        gradient = plait.grad(LOSSES["sequence"])(*example)
        return gradient, gradient.square().sum()

    compiled = plait.compile(plait.vmap(both, (None, 0, 0)), "aten")
    gradients, norms = compiled(*arguments())
    check(norms, gradients.square().sum((1, 2)))
    assert not re.search(rf"\[{BATCH}, 3, 3\]", plait.explain(compiled, *arguments()))
