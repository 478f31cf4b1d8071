"""Random scans under random transforms, and their comparison with a Python loop under autograd.

`python -m backends.native.random_loops FIRST LAST`, run in `tests`, checks a range of seeds.
"""

import random
import sys
from unittest import mock

import plain_control
import torch
from backends.native.harness import TARGETS

import plait
from plait.backends.native import backend as native
from plait.backends.native.partition import cost, loop_forms

# Each maps the state `(h, g, t)`, a slice and the weights to a new `h`. No example changes `t`.
UPDATES = {
    "dense": lambda h, g, t, x, w: (h @ w[0] + w[1]).tanh(),
    "transposed": lambda h, g, t, x, w: (w[0] @ g).sin() * h,
    "joined": lambda h, g, t, x, w: (torch.cat([h, x]) @ w[2]).sigmoid() - g / 2,
    "flipped": lambda h, g, t, x, w: h.flip(0) * x[0].cos(),
    "rolled": lambda h, g, t, x, w: h.roll(1) / 2 + g * w[1].sigmoid(),
    "swapped": lambda h, g, t, x, w: g,
    "reset": lambda h, g, t, x, w: w[1].sin(),
    "timed": lambda h, g, t, x, w: h * t.cos() + t * w[1] / 8,
    "normalised": lambda h, g, t, x, w: h / (1 + h @ h).sqrt() + x.mean(),
    "picked": lambda h, g, t, x, w: h.cos() * w[0][(x[0] > 0).long() * (len(h) - 1)],
    "masked": lambda h, g, t, x, w: torch.where(x[-1] > 0, h, -g),
}
RESULTS = [lambda h, x: h, lambda h, x: h[0] * x, lambda h, x: -2 * h.sum(), lambda h, x: x]


def random_loss(rng):
    """Return a function of `(flow, weights, xs)`, where `flow` has a `scan` and a `while_loop`."""
    updates = [UPDATES[name] for name in rng.choices(list(UPDATES), k=rng.randint(1, 3))]
    result, reverse, inner = rng.choice(RESULTS), rng.random() < 0.4, rng.randrange(6)
    follows, rate = rng.randrange(3), rng.choice([lambda w: 0.3, lambda w: w[1][0].cos()])

    def loss(flow, w, xs):
        def step(state, x):
            h, g, t = state
            for update in updates:
                h = update(h, g, t, x, w)
            if inner == 0:
                _, ys = flow.scan(lambda a, b: ((a * b).sin() + g, a), h, x)
                h = ys.mean(0)
            elif inner == 1:
                h = flow.scan(lambda a, b: ((a + b * h).tanh(), b), w[1], x, reverse=True)[0]
            return (h, [g, state[0], g * 0.5 + h][follows], t + rate(w)), result(h, x)

        first = w[1] * xs[0, 0], w[1].cos(), xs.new_zeros(())
        (h, g, t), ys = flow.scan(step, first, xs, reverse=reverse)
        return (h * g).sum() * t + ys.sin().mean()

    return loss


def _gradients(y, xs, create_graph=False):
    return torch.autograd.grad(y, xs, materialize_grads=True, create_graph=create_graph)


def _in_a_loop(each, w, xs):
    found = [
        each([x.clone().requires_grad_() for x in w], row.clone().requires_grad_()) for row in xs
    ]
    return [torch.stack(column).detach() for column in zip(*found)]


def _forms(loss):
    """Return pairs of a function of `(weights, batch)`, and its value by autograd."""

    def ours(w, x):
        return loss(plait, w, x)

    def plain(w, x):
        return loss(plain_control, w, x)

    def first(w, x):
        return _gradients(plain(w, x), [*w, x])

    def second(w, x):
        slopes = _gradients(plain(w, x) + x.square().sum(), [x], create_graph=True)
        return _gradients(slopes[0].square().sum(), w)

    def penalty(w, x):
        return (plait.grad(ours, 1)(w, x) + 2 * x).square().sum()

    def mapped(fn):
        return plait.vmap(fn, (None, 0))

    def flat(pair):
        return [*pair[0], pair[1]]

    return [
        (
            mapped(lambda w, x: [ours(w, x)]),
            lambda w, xs: _in_a_loop(lambda *a: [plain(*a)], w, xs),
        ),
        (
            mapped(lambda w, x: flat(plait.grad(ours, (0, 1))(w, x))),
            lambda w, xs: _in_a_loop(first, w, xs),
        ),
        (
            plait.grad(lambda w, xs: mapped(ours)(w, xs).mean()),
            lambda w, xs: [x.mean(0) for x in _in_a_loop(first, w, xs)[:-1]],
        ),
        (
            mapped(lambda w, x: [plait.jacfwd(lambda b: ours([w[0], b, w[2]], x))(w[1])]),
            lambda w, xs: _in_a_loop(first, w, xs)[1:2],
        ),
        (mapped(plait.grad(penalty)), lambda w, xs: _in_a_loop(second, w, xs)),
    ]


def check_random_loop(seed, target=None):
    """Compare a random case with autograd. Return whether all its scans were inside kernels."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width, columns = rng.choice([1, 3, 13, 18]), rng.choice([1, 2, 14])
    batch, length = rng.choice([1, 5, 19]), rng.choice([1, 3, 14])
    dtype, tolerance = (torch.float32, 2e-3) if seed % 2 else (torch.float64, 1e-8)
    shapes = (width, width), (width,), (width + columns, width)
    w = [torch.randn(shape, dtype=dtype) / width**0.5 for shape in shapes]
    xs = torch.randn(batch, length, columns, dtype=dtype)
    ours, by_autograd = _forms(random_loss(rng))[seed % 5]
    target = target or list(TARGETS.values())[seed % 3]
    room = 1 if seed % 7 == 6 else 2**17  # with none, scans are done in pieces
    with (
        mock.patch.object(native, "target_of", lambda graph: target),
        mock.patch.multiple(loop_forms, _FEWEST_STEPS=3, _MOST_EXAMPLE_BYTES=room),
        mock.patch.object(cost, "ATEN_CALL", 1e9),
        mock.patch.object(native, "with_native_loops", wraps=native.with_native_loops) as on_aten,
    ):
        run = plait.compile(ours, "native")
        if batch > 1 and seed % 4 == 3:  # the second size makes the batch symbolic
            run(w, torch.cat([xs, xs[:2]]))
        got = run(w, xs)
    for actual, expected in zip(got, by_autograd(w, xs), strict=True):
        scale = max(1, float(expected.abs().max()))
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)
    segments = [call.args[0] for call in on_aten.call_args_list]
    return not any(node.op.subgraphs for segment in segments for node in segment.nodes)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, "in kernels" if check_random_loop(seed) else "step by step", flush=True)
