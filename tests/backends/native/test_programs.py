"""Whole programs, through `plait.compile`, against loops with autograd."""

import itertools

import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten, is_one_kernel, kernels_of
from torch.autograd import functional

import plait
from plait.backends.native.cpu import jit
from plait.backends.native.cpu.codegen import generate
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.target import Target, host


def layers(*widths):
    return [
        x
        for m, n in itertools.pairwise(widths)
        for x in (torch.randn(m, n) / m**0.5, torch.randn(n))
    ]


def mlp(params, x):
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        x = torch.tanh(x @ w + b)
    return x @ params[-2] + params[-1]


def autograd(fn, params, *args):
    params = [x.detach().requires_grad_() for x in params]
    return torch.autograd.grad(fn(params, *args), params, materialize_grads=True)


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows)]


def squared_error(params, x):
    return (mlp(params, x) - x[0]).square().sum()


def per_example_gradients(batch):
    params, xs = layers(17, 35, 14, 3), torch.randn(batch, 17)
    want = stacked(autograd(squared_error, params, x) for x in xs)
    return plait.vmap(plait.grad(squared_error), (None, 0)), (params, xs), want


def gradient_of_a_mean(batch):
    def loss(params, xs):
        return plait.vmap(squared_error, (None, 0))(params, xs).mean()

    params, xs = layers(5, 21, 33, 2), torch.randn(batch, 5)
    want = [g.mean(0) for g in stacked(autograd(squared_error, params, x) for x in xs)]
    return plait.grad(loss), (params, xs), want


def clipped_gradients(batch):
    def clip(gradients):
        norm = torch.cat([g.flatten() for g in gradients]).square().sum().sqrt()
        return [g / norm.clamp(min=1) for g in gradients]

    def step(params, xs):
        clipped = plait.vmap(lambda x: clip(plait.grad(squared_error)(params, x)))(xs)
        return [g.sum(0) for g in clipped]

    params, xs = layers(300, 130, 4), torch.randn(batch, 300)
    want = [g.sum(0) for g in stacked(clip(autograd(squared_error, params, x)) for x in xs)]
    return step, (params, xs), want


def own_weights(batch):
    models, x = [layers(3, 14, 15, 1) for _ in range(batch)], torch.randn(13, 3)

    def loss(params, x):
        return mlp(params, x).square().sum()

    want = stacked(autograd(loss, params, x) for params in models)
    return plait.vmap(plait.grad(loss), (0, None)), (stacked(models), x), want


def kinetic_gradients(batch):
    def log_psi(params, x):
        return torch.linalg.slogdet(mlp(params, x[:, None] - x.mean()) + 4 * torch.eye(3))[1]

    def kinetic(hessian):
        return lambda params, x: hessian(lambda x: log_psi(params, x), x).trace()

    params, xs = layers(1, 16, 3), torch.randn(batch, 3)
    looped = kinetic(lambda f, x: functional.hessian(f, x, create_graph=True))
    mapped = plait.vmap(plait.grad(kinetic(lambda f, x: plait.hessian(f)(x))), (None, 0))
    return mapped, (params, xs), stacked(autograd(looped, params, x) for x in xs)


def pair_hessians(batch):
    def energy(x):
        return (((x[:, None] - x).square().sum(-1) + 1) ** -3).sum()

    xs = torch.randn(batch, 4, 2)
    want = [torch.stack([functional.hessian(energy, x) for x in xs])]
    return lambda xs: [plait.vmap(plait.hessian(energy))(xs)], (xs,), want


PROGRAMS = [
    per_example_gradients,
    gradient_of_a_mean,
    clipped_gradients,
    own_weights,
    kinetic_gradients,
    pair_hessians,
]


def run_and_record(program, batch, built):
    fn, args, want = program(batch)
    torch.testing.assert_close(list(plait.compile(fn, "native")(*args)), want)
    return built.popitem()


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_is_one_kernel_for_every_batch_and_width(program, built):
    graph, inputs = run_and_record(program, 37, built)
    assert is_one_kernel(graph)
    other, _ = run_and_record(program, 50, built)
    assert [k.kernel_ir for k in kernels_of(graph)] == [k.kernel_ir for k in kernels_of(other)]
    for name in ("like_avx512", "like_neon"):
        assert_matches_aten(graph, inputs, TARGETS[name])


@pytest.mark.parametrize("batch", [1, 2, 8, 9])
def test_small_batches(batch, built):
    run_and_record(gradient_of_a_mean, batch, built)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_sum_of_outer_products_over_uneven_slices(threads, built):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        run_and_record(clipped_gradients, 200 + threads, built)
    finally:
        torch.set_num_threads(before)


def test_an_empty_batch():
    fn = plait.compile(plait.vmap(plait.grad(lambda x: (x.sin() * x).sum())), "native")
    assert fn(torch.empty(0, 3)).shape == (0, 3)


def test_clipping_never_holds_a_per_example_gradient(built):
    graph, _ = run_and_record(clipped_gradients, 41, built)
    (kernel,) = kernels_of(graph)
    info = compiled(kernel.kernel_ir, host()).info
    assert info.worker_bytes / info.width < 300 * 130 * 8 / 4


CROSS_TARGETS = {
    "neon": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32), 183),
    "avx512": (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32), 62),
}


@pytest.mark.parametrize(("target", "machine"), CROSS_TARGETS.values(), ids=CROSS_TARGETS)
def test_cross_compiles(target, machine, built):
    graph, _ = run_and_record(kinetic_gradients, 20 + machine % 2, built)
    (kernel,) = kernels_of(graph, target)
    text, info = generate(kernel.kernel_ir, target)
    code = jit.assemble(text, target)
    assert info.width % (target.vector_bytes // 8) == 0
    assert code[:4] == b"\x7fELF" and code[18] == machine


def test_fixed_indices_fold_into_the_kernel(built):
    def areas(x):
        i, j = torch.triu_indices(4, 4, 1)
        return torch.linalg.cross(x[i], x[j]).square().sum()

    xs = torch.randn(40, 4, 3)
    want = torch.stack([functional.jacobian(areas, x) for x in xs])
    torch.testing.assert_close(plait.compile(plait.vmap(plait.grad(areas)), "native")(xs), want)
    assert is_one_kernel(built.popitem()[0])
