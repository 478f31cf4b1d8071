"""Time the solvers beside JAX and Optimistix, measure their memory, and check every answer.

    python benchmarks/solvers.py newton       # gradients through 10,000 small Newton solves
    python benchmarks/solvers.py equilibrium  # the weight gradient of a deep equilibrium layer
    python benchmarks/solvers.py memory       # as fixed_point's steps and CG's parameters grow

Each contender runs in its own process. A time is the least of three rounds' medians of wall time,
and memory is the growth of the peak resident set. `memory` exits with 1 if that grows with the
steps, or faster than the parameters.
"""

import argparse
import contextlib
import io
import itertools
import math
import sys

import numpy as np
from compare import jax_library, peak_megabytes, torch_library
from jets import median_milliseconds
from physics import isolated

ROUNDS = 3
DTYPES = {"float32": 1e-4, "float64": 1e-9}  # with the error allowed, relative to the largest entry


def library(contender, dtype):
    """Return the transforms, the arrays' module, and what makes a function ready to be timed."""
    return torch_library(contender) if contender.startswith("plait") else jax_library("JAX", dtype)


def drawn(xp, dtype, *specs):
    """Return a normal array for each `(scale, *shape)`. They are the same for every library."""
    draw = np.random.default_rng(0).standard_normal
    return [xp.asarray((scale * draw(shape)).astype(dtype)) for scale, *shape in specs]


def print_times(measure, contenders, want):
    """Print each contender's time in each dtype. `measure` returns an answer and milliseconds."""
    best = dict.fromkeys(itertools.product(contenders, DTYPES), math.inf)
    for _, (contender, dtype) in itertools.product(range(ROUNDS), list(best)):
        got, milliseconds = isolated(measure, contender, dtype)
        np.testing.assert_allclose(got, want, 0, DTYPES[dtype] * np.abs(want).max())
        best[contender, dtype] = min(best[contender, dtype], milliseconds)
    print(f"{'':32}" + "".join(f"{dtype:>13}" for dtype in DTYPES))
    for contender in contenders:
        print(f"{contender:32}" + "".join(f"{best[contender, d]:10.3f} ms" for d in DTYPES))


# Newton's method

SOLVES = (0.1, 3, 3), (1, 10_000, 3)


def by_cramer(xp, matrix, b):
    cofactors = xp.cross(xp.roll(matrix, -1, 0), xp.roll(matrix, -2, 0))
    return (cofactors * b[:, None]).sum(0) / (matrix[0] * cofactors[0]).sum()


def by_custom_root(fn, x0, solve, tol):
    """Solve by plain Newton steps, with no line search and no check of the answer."""
    import jax

    def newton(fn, x0):
        def step(state):
            x = state[0] - solve(jax.jacfwd(fn)(state[0]), state[1])
            return x, fn(x)

        return jax.lax.while_loop(lambda state: abs(state[1]).max() > tol, step, (x0, fn(x0)))[0]

    return jax.lax.custom_root(fn, x0, newton, lambda g, y: solve(jax.jacfwd(g)(y), y))


def root_finder(contender, fx, xp, dtype):
    tol = 1e-5 if dtype == "float32" else 1e-11
    if contender == "JAX, custom_root":
        return lambda fn, x0: by_custom_root(fn, x0, xp.linalg.solve, tol)
    if contender == "JAX, custom_root, Cramer's rule":
        return lambda fn, x0: by_custom_root(fn, x0, lambda a, b: by_cramer(xp, a, b), tol)
    if contender == "Optimistix":
        import optimistix

        method = optimistix.Newton(tol, tol)
        return lambda fn, x0: optimistix.root_find(lambda x, _: fn(x), method, x0).value
    return fx.root


def measure_newton(contender, dtype):
    fx, xp, finish = library(contender, dtype)
    root = root_finder(contender, fx, xp, dtype)

    def loss(b, a):
        return (root(lambda x: x + x**3 / 4 + xp.sin(a @ x) - b, xp.zeros_like(b)) ** 2).sum()

    a, bs = drawn(xp, dtype, *SOLVES)
    gradients = finish(fx.vmap(fx.grad(loss), (0, None)))
    return np.asarray(gradients(bs, a)), median_milliseconds(gradients, bs, a)


def newton():
    a, b = drawn(np, "float64", *SOLVES)
    x = np.zeros_like(b)
    for _ in range(20):
        jacobians = np.eye(3) * (1 + 0.75 * x**2)[..., None] + np.cos(x @ a.T)[..., None] * a
        x -= np.linalg.solve(jacobians, (x + x**3 / 4 + np.sin(x @ a.T) - b)[..., None])[..., 0]
    want = np.linalg.solve(jacobians.transpose(0, 2, 1), 2 * x[..., None])[..., 0]
    peers = ["JAX, custom_root", "JAX, custom_root, Cramer's rule", "Optimistix"]
    print_times(measure_newton, ["plait.compile", "plait", *peers], want)
    return True


# A deep equilibrium layer

LAYER = (0.06, 128, 128), (1, 256, 128)


def measure_equilibrium(contender, dtype):
    fx, xp, finish = library(contender, dtype)

    def solve(fn, z):
        if contender == "unrolled":
            return fx.scan(lambda z, _: (fn(z), None), z, None, length=200)[0]
        if contender != "Optimistix":
            return fx.fixed_point(fn, z)
        import lineax
        import optimistix

        tol = 2e-6 if dtype == "float32" else 1e-12
        adjoint = optimistix.ImplicitAdjoint(lineax.GMRES(tol, tol))
        method = optimistix.FixedPointIteration(tol, tol)
        return optimistix.fixed_point(lambda z, _: fn(z), method, z, adjoint=adjoint).value

    def loss(weight, xs):
        layer = fx.vmap(lambda x: solve(lambda z: xp.tanh(weight @ z + x), xp.zeros_like(x)))
        return (layer(xs) ** 2).mean()

    args, gradient = drawn(xp, dtype, *LAYER), finish(fx.grad(loss))
    return np.asarray(gradient(*args)), median_milliseconds(gradient, *args)


def equilibrium():
    want, _ = isolated(measure_equilibrium, "unrolled", "float64")
    print_times(measure_equilibrium, ["plait.compile", "plait", "Optimistix"], want)
    return True


# Memory


def growth(fn, *args):
    """Return the result of a first call, and the megabytes that it added to the peak."""
    before = peak_megabytes()
    return fn(*args), peak_megabytes() - before


def measure_steps(slowest):
    """Return the steps and the megabytes of a gradient through a map with this slowest rate."""
    fx, torch, _ = torch_library("plait")

    def loss(b, rates):
        def step(x):
            fx.debug.print("step {}", x[0])
            return (rates * x + b).flip(0)

        return fx.fixed_point(step, b).sum()

    rates = slowest * torch.linspace(0, 3.14, 200_000, dtype=torch.float64).sin()
    with contextlib.redirect_stdout(io.StringIO()):
        fx.grad(loss)(torch.ones_like(rates[:100]), rates[:100])  # loads code, which is not counted
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        gradient, megabytes = growth(fx.grad(loss), torch.ones_like(rates), rates)
    torch.testing.assert_close(gradient, (1 + rates.flip(0)) / (1 - rates * rates.flip(0)))
    return printed.getvalue().count("step"), megabytes


def measure_natural_gradient(contender, width):
    """Return the parameters, megabytes and milliseconds of a natural gradient of a network."""
    fx, xp, finish = library(contender, "float32")
    specs = (0.1, 99, width), (width**-0.5, width), (1, 64, 99)
    *parameters, xs = drawn(xp, "float32", *specs)

    def with_fisher(fn):
        def call(parameters, *args):
            def network(parameters):
                return xp.tanh(xs @ parameters[0]) @ parameters[1] / 8

            def fisher(v):
                _, change = fx.jvp(network, (parameters,), (v,))
                (image,) = fx.vjp(network, parameters)[1](change)
                return [y + 1e-2 * x for x, y in zip(v, image)]

            return fn(fisher, *args)

        return finish(call)

    def solve(fisher, b):
        if contender == "JAX, cg":
            import jax

            return jax.scipy.sparse.linalg.cg(fisher, b, tol=1e-5)[0]
        return fx.linear_solve(fisher, b, method="cg", tol=1e-5)

    if contender == "JAX, cg":
        import jax

        fx.jvp, fx.vjp = jax.jvp, jax.vjp
    want = [xp.cos(x * 100) for x in parameters]
    b = with_fisher(lambda fisher, v: fisher(v))(parameters, want)
    natural = with_fisher(solve)
    got, megabytes = growth(natural, parameters, b)
    for pair in zip(got, want):
        np.testing.assert_allclose(*map(np.asarray, pair), 0, 1e-2)
    return 100 * width, megabytes, median_milliseconds(natural, parameters, b)


def memory():
    rows = [isolated(measure_steps, slowest) for slowest in (0.3, 0.9, 0.99)]
    for steps, megabytes in rows:
        print(f"a gradient through {steps:5} steps of fixed_point {megabytes:6.0f} MB")
    is_bounded = rows[-1][1] < 1.5 * rows[0][1]
    for contender in "plait.compile", "plait", "JAX, cg":
        rows = [isolated(measure_natural_gradient, contender, width) for width in (1000, 10_000)]
        for size, megabytes, milliseconds in rows:
            print(f"{contender:14}{size:10,} parameters {megabytes:6.0f} MB {milliseconds:8.1f} ms")
        is_bounded &= contender == "JAX, cg" or rows[1][1] < 12 * rows[0][1]
    return is_bounded


def main():
    parts = {"newton": newton, "equilibrium": equilibrium, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    sys.exit(not parts[parser.parse_args().part]())


if __name__ == "__main__":
    main()
