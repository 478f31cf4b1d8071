"""Time the overhead of a compiled call, and several ways to compile one training step.

    python benchmarks/calls.py [tiny | training]

The variants are interleaved, and each reported time is the minimum of many rounds.
"""

import argparse
import functools
import itertools
import time

import torch
from torch import nn

import plait
from plait import grad, hessian, vmap


def network(*widths):
    layers = [x for a, b in itertools.pairwise(widths) for x in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def tiny():
    net, frozen, xs = network(3, 8, 8, 1), network(3, 8, 8, 1), torch.randn(8, 3)
    frozen.requires_grad_(False)
    layers = [(torch.randn(a, b), torch.randn(b)) for a, b in itertools.pairwise([3, 8, 8, 1])]

    def by_hand(layers, x):
        for w, b in layers:
            x = torch.tanh(x @ w + b)
        return x.sum()

    scores = vmap(grad(lambda params, x: plait.functional_call(net, params, x).sum()), (None, 0))
    calls = {
        "one tensor": (vmap(grad(lambda x: (x.sin() * x).sum())), xs),
        "a tree of six weights": (vmap(grad(by_hand), (None, 0)), layers, xs),
        "a frozen module": (vmap(grad(lambda x: frozen(x).sum())), xs),
        "functional_call": (scores, dict(frozen.named_parameters()), xs),
        "a module that requires grad": (vmap(grad(lambda x: net(x).sum())), xs),
        "functional_call, requiring grad": (scores, dict(net.named_parameters()), xs),
    }
    jobs = {name: functools.partial(plait.compile(f), *args) for name, (f, *args) in calls.items()}
    return jobs | {"the module's eager forward pass": functools.partial(net, xs)}


def training():
    net, points = network(2, 64, 64, 64, 1), torch.randn(4096, 2)

    def source(x):
        return x[..., 0].sin() * x[..., 1].sin()

    def residual(field, x):
        return hessian(field)(x).trace() + source(x)

    def field(x):
        return net(x)[0]

    def functional_loss(params, points):
        each = functools.partial(residual, lambda x: plait.functional_call(net, params, x)[0])
        return vmap(each)(points).square().mean()

    def step(loss):
        return lambda: (net.zero_grad(), loss().backward())

    each = vmap(functools.partial(residual, field))
    params = {name: param.detach() for name, param in net.named_parameters()}
    loss, residuals = plait.compile(lambda xs: each(xs).square().mean()), plait.compile(each)
    laplacians, hessians = (plait.compile(vmap(f(field))) for f in (plait.laplacian, hessian))
    return {
        "grad(loss)": functools.partial(plait.compile(grad(functional_loss)), params, points),
        "the loss": step(lambda: loss(points)),
        "the residuals": step(lambda: residuals(points).square().mean()),
        "the Laplacians": step(lambda: (laplacians(points) + source(points)).square().mean()),
        "whole Hessians": step(
            lambda: (torch.einsum("nii->n", hessians(points)) + source(points)).square().mean()
        ),
    }


def race(jobs, repeats, seconds):
    for job in jobs.values():
        job()
    best, end = dict.fromkeys(jobs, float("inf")), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, job in jobs.items():
            job()
            start = time.perf_counter()
            for _ in range(repeats):
                job()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
    return best


def main():
    parts = {"tiny": (tiny, 10), "training": (training, 1)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for jobs, repeats in [parts[chosen]] if chosen else parts.values():
        for name, seconds in race(jobs(), repeats, seconds=3).items():
            print(f"{name:34}{1e6 * seconds:9.1f} µs")


if __name__ == "__main__":
    main()
