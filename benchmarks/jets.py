"""Time `jet` beside JAX, torch-jet and nested autograd, and check every answer.

    python benchmarks/jets.py training   # the parameter gradient of a loss on a fifth derivative
    python benchmarks/jets.py orders     # exits with 1 if order 8 costs over 5 times order 4

The network has one input, two hidden layers of 32 tanh units and one output, and there are 4096
points. Each contender runs in its own process. A time is wall time on all cores: the least of the
medians of three rounds. torch-jet is `jet-for-pytorch` on PyPI, which needs Python 3.12. It is left
out if it is not installed.
"""

import argparse
import importlib.util
import itertools
import math
import statistics
import sys
import time

import numpy as np
from compare import jax_library, torch_library
from physics import isolated

POINTS, WIDTHS, ORDER = 4096, [1, 32, 32, 1], 5
ROUNDS, SECONDS = 3, 0.3
DTYPES = {"float32": 1e-3, "float64": 1e-9}  # with the error allowed, relative to the largest entry
# Whether a jet is taken of the network on all points, or is mapped over them.
FORMS = ["whole batch", "vmap"]
MOST_GROWTH = 5


def network(xp, parameters, x):
    for weight, bias in parameters[:-1]:
        x = xp.tanh(x @ weight + bias)
    return x @ parameters[-1][0]


def arguments(xp, dtype):
    """Return the parameters and the points. They are the same for every library."""
    generator = np.random.default_rng(0)

    def draw(scale, *shape):
        return xp.asarray((scale * generator.standard_normal(shape)).astype(dtype))

    layers = itertools.pairwise(WIDTHS)
    return [(draw(a**-0.5, a, b), draw(0.3, b)) for a, b in layers], draw(1, POINTS, WIDTHS[0])


def line(xp, x, order):
    """Return the series of the straight line through `x`."""
    return [xp.ones_like(x), *[xp.zeros_like(x)] * (order - 1)]


def by_nested_jvp(jax, fn, x, order):
    if not order:
        return fn(x)
    return jax.jvp(lambda x: by_nested_jvp(jax, fn, x, order - 1), (x,), (0 * x + 1,))[1]


def by_nested_autograd(torch, fn, x, order):
    x = x.detach().requires_grad_()
    y = fn(x)
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


def by_torch_jet(torch, parameters, x, order):
    """Like `highest_derivative`. torch-jet traces once, and its graph keeps these parameters."""
    import jet

    traced = jet.jet(lambda x: network(torch, parameters, x), (x,))
    return lambda _, x: traced((x, *line(torch, x, order)))[order]


def library(contender, dtype):
    """Return the transforms, the arrays' module, and what makes a function ready to be timed."""
    if contender.startswith("JAX"):
        return jax_library("JAX", dtype)
    return torch_library(contender if contender.startswith("plait") else "plait")


def highest_derivative(contender, form, fx, xp, order):
    """Return the function from the parameters and the points to the derivatives of this order."""

    def derivative(parameters, x):
        def fn(x):
            return network(xp, parameters, x)

        if contender == "JAX, nested jvp":
            import jax

            return by_nested_jvp(jax, fn, x, order)
        if contender == "nested autograd":
            return by_nested_autograd(xp, fn, x, order)
        if contender == "JAX, jet":
            from jax.experimental.jet import jet
        else:
            jet = fx.jet
        return jet(fn, (x,), (line(xp, x, order),))[1][-1]

    return fx.vmap(derivative, (None, 0)) if form == "vmap" else derivative


def median_milliseconds(fn, *args):
    times = []
    while len(times) < 5 or sum(times) < SECONDS:
        start = time.perf_counter()
        fn(*args)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def measure_training(contender, form, dtype):
    """Return the gradient, and the milliseconds of a call."""
    fx, xp, finish = library(contender, dtype)
    parameters, x = arguments(xp, dtype)
    is_eager = contender in ("torch-jet", "nested autograd")
    leaves = [leaf.requires_grad_() if is_eager else leaf for layer in parameters for leaf in layer]
    if contender == "torch-jet":
        derivative = by_torch_jet(xp, parameters, x, ORDER)
    else:
        derivative = highest_derivative(contender, form, fx, xp, ORDER)

    def loss(parameters, x):
        return (derivative(parameters, x) ** 2).mean()

    def by_autograd(parameters, x):
        return [xp.autograd.grad(loss(parameters, x), leaves, materialize_grads=True)]

    gradient = by_autograd if is_eager else finish(fx.grad(loss))
    result = gradient(parameters, x)
    parts = [leaf.detach() if is_eager else leaf for layer in result for leaf in layer]
    flat = np.concatenate([np.asarray(part).ravel() for part in parts])
    return flat, median_milliseconds(gradient, parameters, x)


def require_close(got, want, dtype):
    np.testing.assert_allclose(got, want, 0, DTYPES[dtype] * np.abs(want).max())


def training():
    rows = [*itertools.product(["plait.compile", "JAX, jet", "JAX, nested jvp", "plait"], FORMS)]
    rows += [("torch-jet", FORMS[0])] * bool(importlib.util.find_spec("jet"))
    rows += [("nested autograd", FORMS[0])]
    want, _ = isolated(measure_training, *rows[-1], "float64")
    best = dict.fromkeys(itertools.product(rows, DTYPES), math.inf)
    for _, (row, dtype) in itertools.product(range(ROUNDS), list(best)):
        got, milliseconds = isolated(measure_training, *row, dtype)
        require_close(got, want, dtype)
        best[row, dtype] = min(best[row, dtype], milliseconds)
    print(f"{'':30}" + "".join(f"{dtype:>12}" for dtype in DTYPES))
    for row in rows:
        print(f"{row[0]:17}{row[1]:13}" + "".join(f"{best[row, d]:9.2f} ms" for d in DTYPES))
    return True


def measure_orders(contender):
    """Return the derivatives of orders 4 and 8 in float64, and the milliseconds for each."""
    fx, xp, finish = library(contender, "float64")
    args = arguments(xp, "float64")
    fns = [finish(highest_derivative(contender, FORMS[0], fx, xp, order)) for order in (4, 8)]
    answers = [fn(*args) for fn in fns]
    answers = [np.asarray(y.detach() if hasattr(y, "detach") else y) for y in answers]
    rounds = [[median_milliseconds(fn, *args) for fn in fns] for _ in range(ROUNDS)]
    return answers, np.min(rounds, 0)


def orders():
    is_quadratic, wanted = True, None
    print(f"{'':17}{'order 4':>12}{'order 8':>12}{'ratio':>8}")
    for contender in ["JAX, jet", "plait.compile", "plait"]:
        answers, (low, high) = isolated(measure_orders, contender)
        wanted = wanted or answers
        for got, want in zip(answers, wanted):
            require_close(got, want, "float64")
        print(f"{contender:17}{low:9.2f} ms{high:9.2f} ms{high / low:8.1f}")
        is_quadratic &= not contender.startswith("plait") or high <= MOST_GROWTH * low
    return is_quadratic


def main():
    parts = {"training": training, "orders": orders}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    sys.exit(not parts[parser.parse_args().part]())


if __name__ == "__main__":
    main()
