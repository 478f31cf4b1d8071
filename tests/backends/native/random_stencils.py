"""Random stencils, as PyTorch functions. `python -m backends.native.random_stencils N` tries N."""

import random
import sys

import torch
import torch.nn.functional as F
from backends.native.harness import TARGETS

import plait
from plait.backends.native import backend as native
from plait.backends.native.partition import stencils
from plait.backends.native.partition.loops import LoopTask
from plait.backends.native.stencil_ir import StencilIR

SHAPES = [(301,), (9001,), (17, 37), (33, 16), (19, 64), (3, 18, 21), (17, 5, 19), (18, 17, 3)]


def roll(rng, x, y, dim):
    return x.roll(rng.choice([-2, -1, 1, 3]), dim) - y


def padded(rng, x, y, dim):
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    width = x.shape[-1]
    wide = F.pad(x.reshape(1, -1, width), (2, 1), mode).reshape(*x.shape[:-1], width + 3)
    return wide[..., :width] + 0.5 * wide[..., 3:]


def joined(rng, x, y, dim):
    n = x.shape[dim]
    cut = rng.choice([1, 2, n // 2, n - 1])
    return torch.cat([y.narrow(dim, n - cut, cut).cos(), x.narrow(dim, 0, n - cut)], dim)


def interior(rng, x, y, dim):
    n, result = x.shape[dim], x.clone()
    result.narrow(dim, 1, n - 2).add_(y.narrow(dim, 2, n - 2) * x.narrow(dim, 0, n - 2))
    return result


def boundary(rng, x, y, dim):
    result = x * 0.5
    result.select(dim, -1).copy_(rng.choice([result, y.sin()]).select(dim, rng.randrange(3)))
    return result


def convolved(rng, x, y, dim):
    size = [rng.choice([1, 3, 3]) for _ in range(x.ndim)]
    weight = y.flatten()[: torch.Size(size).numel()].reshape(1, 1, *size) / 4
    conv = [F.conv1d, F.conv2d, F.conv3d][x.ndim - 1]
    return conv(x[None, None], weight, padding=[n // 2 for n in size])[0, 0]


def strided(rng, x, y, dim):
    return x + y.narrow(dim, 1, x.shape[dim] - 1)[..., ::2].mean()


def ramp(rng, x, y, dim):
    positions = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - dim - 1))
    return torch.where(positions.roll(1, 0) < 7, x, y * positions / len(positions))


STEPS = [
    *[roll, padded, joined, interior, boundary] * 2,
    convolved,
    strided,
    ramp,
    lambda rng, x, y, dim: x.flip(dim) + y,
    lambda rng, x, y, dim: (x * y).tanh(),
    lambda rng, x, y, dim: x * y.mean(dim, keepdim=True),
    lambda rng, x, y, dim: x - (x * y).mean(),
    lambda rng, x, y, dim: x * (y - 9).amax() / (x + 9).amin(),
    lambda rng, x, y, dim: F.avg_pool2d(x.view(1, -1, x.shape[-1]), (1, 3), 1, (0, 1)).view_as(x),
    lambda rng, x, y, dim: x.flatten().roll(1).view_as(x) + y,
    lambda rng, x, y, dim: x + y.cumsum(dim) / y.shape[dim],
    lambda rng, x, y, dim: torch.where((x > 0).roll(1, dim), y, x / (1 + y * y)),
    lambda rng, x, y, dim: (torch.stack([x, y.roll(1, dim), x * y]) ** 2).mean(0),
]


def random_stencil(seed):
    """Return a function of two grids that returns two, and its arguments."""
    rng = random.Random(seed)
    shape, dtype = rng.choice(SHAPES), rng.choice([torch.float32, torch.float64])
    generator = torch.Generator().manual_seed(seed)

    def step(x, y):
        rng = random.Random(seed)
        values = [y, x.roll(1, shape.index(max(shape))) + x]
        for _ in range(rng.randint(1, 5)):
            operands = values[-1], rng.choice(values)
            values.append(rng.choice(STEPS)(rng, *operands, rng.randrange(x.ndim)))
        return values[-1], rng.choice([x, *values])

    return step, [torch.randn(shape, dtype=dtype, generator=generator) / 2 for _ in range(2)]


def check(seed, patch):
    """Compare a stencil or a scan of it, and its gradient, with eager code.

    `patch` is like `setattr`. It is used to make the back end prefer stencil kernels.
    """
    step, grids = random_stencil(seed)
    target, build, found = [*TARGETS.values()][seed % 3], native.build, []

    def always_stencils(*args):
        parts = stencils.plan_stencils(*args) or stencils.plan(*args)
        found.extend(x for x in parts if isinstance(getattr(x, "kernel_ir", None), StencilIR))
        return parts

    def loss(x, y, is_eager=False):
        if seed % 4:
            x, y = step(x, y)
        elif is_eager:
            x, y = step(*step(x, y))
        else:
            (x, y), _ = plait.scan(lambda grids, _: (step(*grids), ()), (x, y), torch.arange(2))
        return (x.sin() * y).sum(), (x, y)

    patch(LoopTask, "allows", lambda *_: False)
    patch(native, "plan_with_stencils", always_stencils)
    patch(native, "build", lambda graph, target=target: build(graph, target))
    got = plait.compile(plait.grad(loss, (0, 1), has_aux=True), "native")(*grids)
    patch(native, "build", build)
    leaves = [x.clone().requires_grad_() for x in grids]
    value, results = loss(*leaves, is_eager=True)
    want = torch.autograd.grad(value, leaves, materialize_grads=True), results
    tolerance = 1e-4 if value.dtype == torch.float32 else 1e-11
    for actual, expected in zip(sum(got, ()), sum(want, ()), strict=True):
        scale = max(1, float(expected.detach().abs().max()))
        torch.testing.assert_close(
            actual, expected.detach(), rtol=tolerance, atol=tolerance * scale
        )
    assert found


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, flush=True)
        check(seed, setattr)
