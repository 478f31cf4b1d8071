"""The workloads that `compare.py` times. Each is written once, for PyTorch and for JAX.

A workload takes `fx`, a library of transforms, and `xp`, its array module. It returns the function
to time and a description of its arguments, as a pytree of `Random`. A walker is one sample of the
positions of all particles.
"""

import itertools
from dataclasses import dataclass
from functools import partial


@dataclass
class Random:
    """Describes an array of normally distributed numbers, with standard deviation `scale`."""

    shape: tuple[int, ...]
    scale: float = 1.0


def layer(fan_in, fan_out):
    return {"weight": Random((fan_in, fan_out), fan_in**-0.5), "bias": Random((fan_out,), 0.1)}


def layers(*widths):
    return [layer(*pair) for pair in itertools.pairwise(widths)]


def affine(params, x):
    return x @ params["weight"] + params["bias"]


def network(xp, params, x):
    *hidden, last = params
    for each in hidden:
        x = xp.tanh(affine(each, x))
    return affine(last, x)


def log_determinant(xp, orbitals):
    # The shift keeps the matrix far from singular, so that float32 answers can be compared.
    return xp.linalg.slogdet(orbitals + 4 * xp.eye(len(orbitals), dtype=orbitals.dtype))[1]


def with_mean(xp, rows):
    return xp.concatenate([rows, xp.broadcast_to(rows.mean(0), rows.shape)], 1)


def log_amplitude(xp, params, walker):
    return log_determinant(xp, network(xp, params, with_mean(xp, walker)))


def kinetic_gradients(fx, xp, particles, batch=4096, width=64):
    """Each walker's parameter gradient of the kinetic energy: a third derivative."""

    def energy(params, walker):
        slope = fx.jacrev(lambda at: log_amplitude(xp, params, at))
        curvature, drift = fx.jacrev(lambda at: 2 * (slope(at),), has_aux=True)(walker)
        return -(xp.trace(curvature.reshape(particles, particles)) + (drift**2).sum()) / 2

    shapes = layers(2, width, particles), Random((batch, particles, 1))
    return fx.vmap(fx.grad(energy), (None, 0)), shapes


def scores(fx, xp, batch=4096):
    """Each walker's parameter gradient of log|ψ|."""
    score = fx.grad(partial(log_amplitude, xp))
    return fx.vmap(score, (None, 0)), (layers(2, 32, 4), Random((batch, 4, 1)))


def poisson_step(fx, xp, batch=4096, width=64):
    """The parameter gradient of a physics-informed network's loss."""

    def residual(params, point):
        curvature = fx.hessian(lambda at: network(xp, params, at).sum())(point)
        return xp.trace(curvature) + xp.sin(point).prod()

    def loss(params, points):
        return xp.square(fx.vmap(residual, (None, 0))(params, points)).mean()

    return fx.grad(loss), (layers(2, width, width, width, 1), Random((batch, 2)))


def cluster_hessians(fx, xp, batch=2048):
    """Hessians of a softened Lennard-Jones energy of five atoms."""

    def energy(atoms):
        attraction = (1 + xp.square(atoms[None] - atoms[:, None]).sum(2)) ** -3
        return (attraction * attraction - attraction).sum()

    return fx.vmap(fx.hessian(energy)), (Random((batch, 5, 3)),)


def lorenz_jacobians(fx, xp, batch=8192):
    """Jacobians of 30 Euler steps of the Lorenz system with respect to the initial state."""

    def velocity(x, y, z):
        return xp.stack([10 * (y - x), 28 * x - x * z - y, x * y - z * 8 / 3])

    def trajectory(state):
        for _ in range(30):
            state = state + velocity(*state) / 200
        return state

    return fx.vmap(fx.jacfwd(trajectory)), (Random((batch, 3)),)


def private_step(fx, xp, batch=128):
    """The sum of clipped per-example gradients."""

    def clipped(params, x, y):
        slopes = fx.grad(lambda params: xp.square(network(xp, params, x) - y).sum())(params)
        leaves = [each[name] for each in slopes for name in ("bias", "weight")]
        norm = xp.sqrt(sum(xp.square(leaf).sum() for leaf in leaves) + 1)
        return [leaf / norm for leaf in leaves]

    def step(*args):
        return [rows.sum(0) for rows in fx.vmap(clipped, (None, 0, 0))(*args)]

    return step, (layers(784, 256, 256, 10), Random((batch, 784)), Random((batch, 10)))


def wide_jacobians(fx, xp, batch=128):
    """Input Jacobians of a network wide enough that matrix products dominate."""
    jacobian = fx.jacrev(partial(network, xp), 1)
    return fx.vmap(jacobian, (None, 0)), (layers(256, 1024, 1024, 10), Random((batch, 256)))


def stencil_diagonals(fx, xp, points=500, batch=16):
    """The diagonal of the Jacobian of two five-point convolutions."""

    def neighbours(u):
        margin = xp.zeros_like(u[:2])
        padded = xp.concatenate([margin, u, margin])
        return xp.stack([padded[shift : shift + points] for shift in range(5)], 1)

    def field(inner, outer, u):
        return (neighbours(xp.tanh(neighbours(u) @ inner)) * outer).sum((1, 2))

    def diagonal(inner, outer, u):
        return fx.jacdiag(lambda at: field(inner, outer, at))(u)

    shapes = Random((5, 4), 0.5), Random((5, 4), 0.5), Random((batch, points))
    return fx.vmap(diagonal, (None, None, 0)), shapes


def ferminet_laplacians(fx, xp, electrons=8, batch=256):
    """The Laplacian of a wavefunction with a one-electron and a pair stream."""

    def with_length(vectors):
        return xp.concatenate([vectors, xp.sqrt(xp.square(vectors).sum(-1) + 1)[..., None]], -1)

    def log_psi(params, walker):
        singles, pairs = with_length(walker), with_length(walker[:, None] - walker[None])
        for single, pair in zip(params["singles"], params["pairs"]):
            features = xp.concatenate([with_mean(xp, singles), pairs.mean(1)], 1)
            singles, pairs = xp.tanh(affine(single, features)), xp.tanh(affine(pair, pairs))
        return log_determinant(xp, affine(params["orbitals"], singles))

    def laplacian(params, walker):
        return fx.laplacian(lambda at: log_psi(params, at))(walker)

    shapes = {
        "orbitals": layer(64, electrons),
        "pairs": layers(4, 16, 16, 16),
        "singles": [layer(fan_in, 64) for fan_in in (12, 144, 144)],
    }
    return fx.vmap(laplacian, (None, 0)), (shapes, Random((batch, electrons, 3)))


def complex_curvatures(fx, xp, batch=2048):
    """The Laplacian of log|ψ|, for four particles in complex orbitals."""

    def log_psi(params, walker):
        features = network(xp, params, walker)
        return log_determinant(xp, features[:, :4] * xp.exp(1j * features[:, 4:]))

    def laplacian(params, walker):
        return fx.laplacian(lambda at: log_psi(params, at))(walker)

    return fx.vmap(laplacian, (None, 0)), (layers(2, 32, 8), Random((batch, 4, 2)))


def tangent_kernel(fx, xp, batch=256):
    """The Gram matrix of per-example gradients."""

    def kernel(params, points):
        slopes = fx.vmap(fx.grad(lambda *args: network(xp, *args).sum()), (None, 0))(params, points)
        leaves = [each[name].reshape(batch, -1) for each in slopes for name in ("bias", "weight")]
        rows = xp.concatenate(leaves, 1)
        return rows @ rows.T

    return kernel, (layers(20, 128, 128, 1), Random((batch, 20)))


JOBS = {
    "kinetic gradients, 2 particles": partial(kinetic_gradients, particles=2),
    "kinetic gradients, 6 particles": partial(kinetic_gradients, particles=6),
    "scores": scores,
    "Poisson step": poisson_step,
    "cluster Hessians": cluster_hessians,
    "Lorenz Jacobians": lorenz_jacobians,
    "private step": private_step,
    "wide Jacobians": wide_jacobians,
    "stencil diagonals": stencil_diagonals,
    "FermiNet Laplacians": ferminet_laplacians,
    "complex curvatures": complex_curvatures,
    "tangent kernel": tangent_kernel,
}
