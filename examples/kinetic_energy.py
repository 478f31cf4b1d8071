"""Per-walker parameter gradients of the kinetic energy of a small wavefunction.

A walker is one sample of the positions of all particles. The gradient is a third derivative
through a determinant, for each of 4096 walkers. The same code runs under `torch.func` and under
plait, and both are checked against a float64 loop with autograd.
"""

import copy
import statistics
import time

import torch
from torch import nn

import plait

PARTICLES, HIDDEN, WALKERS, CHECKED = 2, 64, 4096, 32


class Wavefunction(nn.Module):
    """log|ψ| for fermions on a line. Exchanging two particles swaps two rows of the determinant."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(2, HIDDEN)
        self.orbitals = nn.Linear(HIDDEN, PARTICLES)

    def forward(self, x):
        centre = x.mean(0, keepdim=True).expand_as(x)
        matrix = self.orbitals(self.hidden(torch.cat([x, centre], 1)).tanh())
        return torch.linalg.slogdet(matrix)[1]


def kinetic_energy(fx, net):
    """Return a function that computes `-(∇²ψ) / 2ψ` for one walker, with the library `fx`."""

    def kinetic(params, x):
        def slope_twice(x):
            slope = fx.jacrev(lambda x: fx.functional_call(net, params, (x,)))(x)
            return slope, slope

        second, slope = fx.jacrev(slope_twice, has_aux=True)(x)
        return -0.5 * (second.reshape(PARTICLES, PARTICLES).trace() + slope.square().sum())

    return kinetic


def by_autograd(net, walkers):
    """Return the reference gradients, computed by autograd one walker at a time in float64."""
    net, rows = copy.deepcopy(net).double(), []
    for x in walkers.double():
        (slope,) = torch.autograd.grad(net(x.requires_grad_()), x, create_graph=True)
        curvature = sum(
            torch.autograd.grad(slope[i, 0], x, create_graph=True)[0][i, 0] for i in range(len(x))
        )
        energy = -0.5 * (curvature + slope.square().sum())
        rows.append(torch.autograd.grad(energy, list(net.parameters())))
    return [torch.stack(column) for column in zip(*rows)]


def measure(fn, *args):
    """Return the result, the seconds of the first call, and the median seconds of later calls."""
    times, start = [], time.perf_counter()
    while len(times) < 6 or time.perf_counter() - start < times[0] + 1:
        before = time.perf_counter()
        result = fn(*args)
        times.append(time.perf_counter() - before)
    return result, times[0], statistics.median(times[1:])


def main():
    torch.manual_seed(0)
    net = Wavefunction()
    params = {name: param.detach() for name, param in net.named_parameters()}
    walkers = torch.linspace(-1, 1, PARTICLES)[:, None] + 0.2 * torch.randn(WALKERS, PARTICLES, 1)
    want = by_autograd(net, walkers[:CHECKED])

    fuse, each = plait.memory_efficient_fusion, (None, 0)
    theirs = torch.func.grad(kinetic_energy(torch.func, net))
    ours = plait.grad(kinetic_energy(plait, net))
    contenders = {
        "torch.func  vmap(grad(f))": torch.func.vmap(theirs, each),
        "plait       vmap(grad(f))": plait.vmap(ours, each),
        "plait       fusion(vmap(grad(f)))": fuse(plait.vmap(ours, each)),
        "plait       vmap(fusion(grad(f)))": plait.vmap(fuse(ours), each),
    }

    print(f"{WALKERS} walkers, {PARTICLES} particles, {HIDDEN} hidden units, float32")
    print(f"Errors are relative, against a float64 autograd loop over {CHECKED} walkers.\n")
    print(f"{'':34}{'first call':>12}{'time':>12}{'speed-up':>10}{'error':>10}")
    baseline = None
    for name, fn in contenders.items():
        grads, first, seconds = measure(fn, params, walkers)
        baseline = baseline or seconds
        error = max(
            (got[:CHECKED] - true).abs().max() / true.abs().max()
            for got, true in zip(grads.values(), want)
        )
        timing = f"{first:10.2f} s{1e3 * seconds:9.2f} ms{baseline / seconds:9.1f}x"
        print(f"{name:34}{timing}{error:10.1e}")
        if not error < 1e-3:
            raise SystemExit(f"{name} gave a wrong answer")


if __name__ == "__main__":
    main()
