"""Workloads that gather, factorise, sort or loop. They are written as those of `workloads.py` are.

Sizes are odd, and edges are in no order. An argument is a `Random`, an `Indices` or a NumPy array.
"""

import math
from dataclasses import dataclass

import numpy as np
from workloads import Random, affine, layer, layers, network


@dataclass
class Indices:
    """Describes an array of integers, drawn uniformly from `range(bound)`."""

    shape: tuple[int, ...]
    bound: int


class TorchSpelling:
    """The operations that PyTorch and JAX spell differently, as PyTorch has them."""

    def __init__(self, torch):
        self.sigmoid, self.expm = torch.sigmoid, torch.linalg.matrix_exp
        self.softmax = lambda x: x.softmax(-1)
        self.largest = lambda x, k: x.topk(k).values
        self.sort = lambda x: x.sort().values
        self.integer = lambda x: x.long()
        self.add_rows = lambda total, index, rows: total.index_add(0, index, rows)


class JaxSpelling:
    def __init__(self):
        import jax.scipy.linalg

        self.sigmoid, self.expm = jax.nn.sigmoid, jax.scipy.linalg.expm
        self.softmax = jax.nn.softmax
        self.largest = lambda x, k: jax.lax.top_k(x, k)[0]
        self.sort = jax.numpy.sort
        self.integer = lambda x: x.astype(int)
        self.add_rows = lambda total, index, rows: total.at[index].add(rows)


def spelling(xp):
    return TorchSpelling(xp) if xp.__name__ == "torch" else JaxSpelling()


def message_passing(fx, xp, batch=9001, width=24):
    """The parameter gradient of two rounds of an equivariant graph network, on `batch` edges."""
    ops, nodes = spelling(xp), batch // 13

    def loss(rounds, features, places, sources, targets):
        for each in rounds:
            offsets = places[targets] - places[sources]
            closeness = 1 / (1 + xp.square(offsets).sum(1))
            ends = xp.concatenate([features[targets], features[sources], closeness[:, None]], 1)
            messages = xp.tanh(network(xp, each["edge"], ends))
            places = ops.add_rows(places, targets, offsets * affine(each["push"], messages) / 13)
            inbox = ops.add_rows(xp.zeros_like(features), targets, messages)
            features = features + xp.tanh(affine(each["node"], inbox / 13))
        return xp.square(features).mean() + xp.square(places).mean()

    weights = {
        "edge": layers(2 * width + 1, width, width),
        "node": layer(width, width),
        "push": layer(width, 1),
    }
    ends = Indices((batch,), nodes)
    return fx.grad(loss), ([weights] * 2, Random((nodes, width)), Random((nodes, 3)), ends, ends)


def mesh_hessian_products(fx, xp, batch=40000):
    """The Hessian of a membrane's elastic energy times a vector, on about `batch` triangles."""

    def stored(corners):
        sides = corners[1:] - corners[:1]
        strain = sides @ sides.T - xp.eye(2, dtype=sides.dtype)
        return xp.square(strain).sum() + xp.log(1 + xp.square(strain[0, 0] + strain[1, 1]))

    def product(rest, shift, direction, triangles):
        slope = fx.grad(lambda at: fx.vmap(stored)((rest + at)[triangles]).sum())
        return fx.grad(lambda at: (slope(at) * direction).sum())(shift)

    side = math.isqrt(batch // 2) + 1
    grid = np.arange(side * side).reshape(side, side)
    lower = np.stack([grid[:-1, :-1], grid[1:, :-1], grid[:-1, 1:]], -1)
    upper = np.stack([grid[1:, 1:], grid[:-1, 1:], grid[1:, :-1]], -1)
    triangles = np.random.default_rng(0).permutation(np.stack([lower, upper]).reshape(-1, 3))
    rest = np.stack([grid // side, grid % side, 0 * grid], -1).reshape(-1, 3).astype(float)
    return product, (rest, Random(rest.shape, 0.2), Random(rest.shape), triangles)


def spline_tables(fx, xp, batch=10007, inputs=5, knots=37):
    """The parameter gradient of a network whose first layer looks up cubic splines."""
    ops = spelling(xp)

    def error(params, x, y):
        place = (knots - 4) * ops.sigmoid(x)
        t = (place - xp.floor(place))[:, None]
        first = ops.integer(place) + knots * xp.arange(inputs)
        weights = (1 - t) ** 3, 4 + t * t * (3 * t - 6), 1 + 3 * t * (1 + t - t * t), t**3
        curves = sum(w * params["table"][first + k] for k, w in enumerate(weights)) / 6
        return xp.square(affine(params["head"], xp.tanh(curves.sum(0))) - y).sum()

    def loss(params, xs, ys):
        return fx.vmap(error, (None, 0, 0))(params, xs, ys).mean()

    params = {"head": layer(7, 3), "table": Random((inputs * knots, 7), 0.4)}
    return fx.grad(loss), (params, Random((batch, inputs)), Random((batch, 3)))


def procrustes_fits(fx, xp, batch=5003):
    """Gradients of the misfit after the best orthonormal map, which is from a 5 x 3 SVD."""

    def misfit(points, goal):
        u, _, vh = xp.linalg.svd(points.T @ goal, full_matrices=False)
        return xp.sqrt(1 + xp.square(points @ (u @ vh) - goal).sum(1)).sum()

    return fx.vmap(fx.grad(misfit)), (Random((batch, 13, 5)), Random((batch, 13, 3)))


def vibration_modes(fx, xp, batch=3001, masses=7):
    """Gradients of a spring chain's free energy and of its lowest mode's extent, by `eigh`."""

    def objective(log_stiffness):
        identity = xp.eye(masses + 1, dtype=log_stiffness.dtype)
        stretches = identity[:, :-1] - identity[:, 1:]
        squares, modes = xp.linalg.eigh(stretches.T @ (xp.exp(log_stiffness)[:, None] * stretches))
        return xp.log(xp.sinh(xp.sqrt(squares))).sum() + (modes[:, 0] ** 4).sum()

    return fx.vmap(fx.grad(objective)), (Random((batch, masses + 1), 0.2),)


def least_squares_fits(fx, xp, batch=6007, samples=11):
    """Gradients of the residual of a linear fit by its four frequencies, through `qr`."""

    def residual(detuning, signal):
        times = (0.5 + xp.arange(samples, dtype=signal.dtype)) * (math.pi / samples)
        frequencies = 1 + 2 * xp.arange(4, dtype=signal.dtype) + detuning
        basis, _ = xp.linalg.qr(xp.cos(times[:, None] * frequencies))
        return xp.square(signal - basis @ (signal @ basis)).sum()

    return fx.vmap(fx.grad(residual)), (Random((batch, 4), 0.15), Random((batch, samples)))


def qutrit_gates(fx, xp, batch=503):
    """Gradients of the overlap of a three-level gate with the identity, by complex `matrix_exp`."""
    ops = spelling(xp)

    def overlap(real, imaginary, controls):
        terms, gate = real + 1j * imaginary, None
        for amplitudes in controls:
            half = (amplitudes[:, None, None] * terms).sum(0)
            step = ops.expm(1j * (half + half.T.conj()))
            gate = step if gate is None else step @ gate
        trace = gate.diagonal().sum()
        return xp.square(trace.real) + xp.square(trace.imag)

    terms = Random((2, 3, 3), 0.3)
    return fx.vmap(fx.grad(overlap, 2), (None, None, 0)), (terms, terms, Random((batch, 3, 2)))


def ranked_losses(fx, xp, batch=5003, items=45):
    """The parameter gradient of a loss on each list's sorted scores and its five best."""
    ops = spelling(xp)

    def loss(params, features):
        scores = xp.tanh(affine(params, features)).sum(1)
        quantiles = 4 * xp.arange(items, dtype=scores.dtype) / items - 2
        return xp.square(ops.sort(scores) - quantiles).mean() + ops.largest(scores, 5).mean()

    def total(params, lists):
        return fx.vmap(loss, (None, 0))(params, lists).mean()

    return fx.grad(total), (layer(3, 2), Random((batch, items, 3)))


def lstm_gradients(fx, xp, batch=301, steps=17, width=19):
    """Per-sequence parameter gradients of an LSTM, which is a `scan` under `vmap`."""
    ops = spelling(xp)

    def loss(params, sequence):
        def step(state, x):
            hidden, cell = state
            gates = (affine(params["input"], x) + hidden @ params["state"]).reshape(4, width)
            keep, write, read = ops.sigmoid(gates[:3])
            cell = keep * cell + write * xp.tanh(gates[3])
            hidden = read * xp.tanh(cell)
            return (hidden, cell), xp.square(hidden[:5] - x).sum()

        start = xp.zeros(width, dtype=sequence.dtype)
        return fx.scan(step, (start, start), sequence)[1].mean()

    params = {"input": layer(5, 4 * width), "state": Random((width, 4 * width), width**-0.5)}
    return fx.vmap(fx.grad(loss), (None, 0)), (params, Random((batch, steps, 5)))


def reaction_diffusion(fx, xp, batch=157, columns=123, steps=24):
    """The gradient of a FitzHugh-Nagumo pattern by its diffusivity, on a grid of `batch` rows."""

    def flow(u, diffusivity, axis):
        flux = diffusivity * (xp.roll(u, -1, axis) - u)
        return flux - xp.roll(flux, 1, axis)

    def activity(log_diffusivity, start, currents):
        diffusivity = xp.exp(log_diffusivity)

        def step(state, current):
            u, v = state
            rate = flow(u, diffusivity, 0) + flow(u, diffusivity, 1) + u - u * u * u - v + current
            return (u + 0.1 * rate, v + 0.02 * (u - v)), xp.square(u[0]).sum()

        (u, _), edge = fx.scan(step, (start, xp.zeros_like(start)), currents)
        return xp.square(u).sum() + edge.mean()

    field = Random((batch, columns), 0.2)
    return fx.grad(activity), (field, field, Random((steps,), 0.1))


def attention_gradients(fx, xp, batch=127, tokens=23, heads=3, width=48):
    """Per-sequence parameter gradients of a layer of multi-head attention."""
    ops = spelling(xp)

    def loss(params, x):
        queries, keys, values = (
            xp.swapaxes((x @ params[name]).reshape(tokens, heads, -1), 0, 1) for name in "qkv"
        )
        weights = ops.softmax(queries @ xp.swapaxes(keys, 1, 2) * (heads / width) ** 0.5)
        mixed = xp.swapaxes(weights @ values, 0, 1).reshape(tokens, width)
        return xp.square((x + mixed @ params["o"])[:-1] - x[1:]).mean()

    params = {name: Random((width, width), width**-0.5) for name in "koqv"}
    return fx.vmap(fx.grad(loss), (None, 0)), (params, Random((batch, tokens, width)))


def ensemble_step(fx, xp, batch=211, points=29):
    """Two gradient steps for each of `batch` networks, which have their own weights and data."""

    def loss(params, x, y):
        return xp.square(network(xp, params, x) - y).mean()

    def train(params, x, y):
        for _ in range(2):
            slopes = fx.grad(loss)(params, x, y)
            params = [{k: p[k] - 0.1 * s[k] for k in p} for p, s in zip(params, slopes)]
        return params

    params = [
        {name: Random((batch, *one.shape), one.scale) for name, one in each.items()}
        for each in layers(7, 45, 45, 3)
    ]
    return fx.vmap(train), (params, Random((batch, points, 7)), Random((batch, points, 3)))


JOBS = {
    "message passing": message_passing,
    "mesh Hessian products": mesh_hessian_products,
    "spline tables": spline_tables,
    "Procrustes fits": procrustes_fits,
    "vibration modes": vibration_modes,
    "least-squares fits": least_squares_fits,
    "qutrit gates": qutrit_gates,
    "ranked losses": ranked_losses,
    "LSTM gradients": lstm_gradients,
    "reaction-diffusion": reaction_diffusion,
    "attention gradients": attention_gradients,
    "ensemble step": ensemble_step,
}
