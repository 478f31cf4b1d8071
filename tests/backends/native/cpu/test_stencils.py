"""Kernels that make one pass over a grid, alone and as the step of a loop."""

import contextlib
import functools

import plain_control
import pytest
import torch
import torch.nn.functional as F
from backends.native import random_stencils
from backends.native.harness import kernels_of
from oracles import check

import plait
from plait.backends.native import backend as native
from plait.backends.native.cpu import jit, loop_driver, oversubscription, threads
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.cpu.stencils import generate_stencil
from plait.backends.native.partition.stencils import plan_stencils
from plait.backends.native.stencil_ir import Positions, Run, StencilIR
from plait.backends.native.target import Target, host


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def looped(monkeypatch):
    """Return the kernels of each loop that the loop driver has been given."""
    loops, init = [], loop_driver.LoopDriver.__init__

    def recording(self, kernels, *rest):
        loops.append([kernel.kernel_ir for kernel in kernels])
        init(self, kernels, *rest)

    monkeypatch.setattr(loop_driver.LoopDriver, "__init__", recording)
    return loops


def rolled(u):
    return sum(u.roll(shift, dim) for shift in (1, -1) for dim in range(u.ndim))


def padded(u, mode="constant"):
    wide = F.pad(u[None], (1, 1, 1, 1), mode)[0]
    return wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2]


def convolved(u):
    return F.conv2d(u[None, None], u[:3, :3][None, None], padding=1)[0, 0]


@pytest.mark.parametrize("seed", range(6))
def test_random_stencils(seed, monkeypatch):
    with using_threads(2):
        random_stencils.check(seed, monkeypatch.setattr)


@pytest.mark.parametrize("step", [-2, -1, 0, 1, 3])
def test_positions_within_a_range(step):
    at = Positions(0, (Run(2, 9, 20, step),))
    for low in range(0, 50, 3):
        runs = at.within(low, low + 5).runs
        got = {i: run.base + run.step * i for run in runs for i in range(run.start, run.stop)}
        assert got == {i: 20 + step * i for i in range(2, 9) if 0 <= 20 + step * i - low < 5}


@pytest.mark.parametrize(
    ("stencil", "shape"),
    [
        (rolled, (50_001,)),
        (rolled, (19, 45, 47)),
        (functools.partial(padded, mode="reflect"), (301, 203)),
        (convolved, (301, 203)),
    ],
)
def test_a_stencil_is_one_pass_on_all_threads(stencil, shape, built):
    u = torch.randn(shape, dtype=torch.float64)
    with using_threads(2):
        check(plait.compile(stencil, "native")(u), stencil(u))
    (graph,) = built
    *small, kernel = native.parts(graph)
    assert all(y.type.size <= 9 for part in small for y in part.graph.outputs)
    assert kernel.kernel_ir.shape == shape
    info = compiled(kernel.kernel_ir, host()).info
    assert threads.divide_work(info, kernel.batch, 2, True)[1] == 1 + all(threads.team_functions())


@pytest.mark.parametrize("groups", [1, 2])
def test_both_gradients_of_a_small_convolution(groups, built):
    def loss(u, weight):
        return F.conv2d(u, weight, padding=(1, 2), dilation=(1, 2), groups=groups).sin().sum()

    args = torch.randn(1, 2, 67, 71).double(), torch.randn(2, 2 // groups, 2, 3).double()
    got = plait.compile(plait.grad(loss, (0, 1)), "native")(*args)
    check(got, torch.autograd.grad(loss(*[x.requires_grad_() for x in args]), args))
    assert any(isinstance(x.kernel_ir, StencilIR) for graph in built for x in kernels_of(graph))


def wave(flow, speed, u, pulse, reverse=False):
    def step(state, amplitude):
        before, now = state
        after = 2 * now - before + speed * (padded(now) - 4 * now) + amplitude
        return (now, after), after[2]

    (before, now), traces = flow.scan(step, (u, u), pulse, reverse=reverse)
    return traces.square().sum() + (before * now).sum()


@pytest.mark.parametrize(("length", "reverse"), [(1, False), (4, True)])
def test_the_gradient_of_a_wave(length, reverse, looped):
    args = [torch.rand(shape, dtype=torch.float64) / 4 for shape in [(), (35, 41), (length,)]]
    given = [x.clone() for x in args]
    ours = plait.grad(functools.partial(wave, plait, reverse=reverse), (0, 1))
    got = plait.compile(ours, "native")(*given)
    check(given, args)
    value = wave(plain_control, *[x.requires_grad_() for x in args], reverse)
    check(got, torch.autograd.grad(value, args[:2]))
    passes = [[x for x in step if getattr(x, "shape", None) == (35, 41)] for step in looped]
    assert list(map(len, passes)) == [1, 1]


@pytest.mark.parametrize("reverse", [False, True])
def test_carries_that_trade_places(reverse, looped):
    def run(flow, grids, xs):
        def step(state, x):
            a, b, c, d, e, f = state
            return (rolled(a) * x + c, a, b, e, d, f * x + a), a

        return flow.scan(step, grids, xs, reverse=reverse)

    grids, xs = tuple(torch.randn(6, 33, 37, dtype=torch.float64)), torch.randn(5).double()
    got = plait.compile(functools.partial(run, plait), "native")(grids, xs)
    check(got, run(plain_control, grids, xs))
    assert looped and len({y.untyped_storage().data_ptr() for y in (*got[0], got[1])}) == 7


def test_a_loop_gives_the_same_bits_whoever_does_the_work(looped, monkeypatch):
    args = torch.tensor(0.2), torch.rand(301, 259), torch.rand(20)
    compiled, results = plait.compile(plait.grad(functools.partial(wave, plait)), "native"), []
    with using_threads(3):
        for answer in (False, False, True):
            monkeypatch.setattr(oversubscription.monitor, "is_oversubscribed", lambda a=answer: a)
            results.append(compiled(*args))
    assert looped and results[0] == results[1] == results[2]


def test_all_threads_flush_denormals_if_the_caller_does(monkeypatch):
    monkeypatch.setattr(oversubscription.monitor, "is_oversubscribed", lambda: False)
    compiled, u = (
        plait.compile(rolled, "native"),
        torch.full((1001, 999), 1e-40, dtype=torch.float32),
    )
    with using_threads(2):
        assert compiled(u).all()
        if not host().triple.startswith("x86_64") or not torch.set_flush_denormal(True):
            pytest.skip("the processor's modes are not passed on")
        try:
            flushed = compiled(u)
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.any() and compiled(u).all()


def test_a_loop_over_grids_of_changing_sizes(looped):
    def smooth(flow, u):
        return flow.scan(lambda u, x: (x * rolled(u), x), u, u[0, :3])[0]

    compiled = plait.compile(functools.partial(smooth, plait), "native")
    for shape in [(40, 41), (47, 42), (47, 42), (47, 42)]:
        u = torch.randn(shape, dtype=torch.float64)
        check(compiled(u), smooth(plain_control, u))
    assert any(getattr(x, "shape", None) == (47, 42) for step in looped for x in step)


def test_masked_and_strided_accesses_compile_for_other_processors(built):
    def stencil(u):
        return torch.where((u > 0).roll(1, 1), u.flip(1), padded(u)[0].sum()), u > 1

    plait.compile(stencil, "native")(torch.randn(65, 67))
    (graph,) = built
    for target in (
        Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32),
        Target("x86_64-unknown-linux-gnu", "haswell", "", 32, 16),
    ):
        texts = [
            generate_stencil(x.kernel_ir, target)[0]
            for x in plan_stencils(graph, target, lambda _: (1, 0))
        ]
        assert texts and all(jit.assemble(text, target) for text in texts)


def test_a_division_of_integers_beside_a_stencil():
    def residues(u, n):
        return rolled(u) % n + rolled(u).fmod(n) + rolled(u) // n

    u, n = torch.randint(-99, 99, (37, 41)), torch.randint(1, 9, (37, 41))
    compiled = plait.compile(residues)
    assert torch.equal(compiled(u, n), residues(u, n))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(u, n - 1)


@pytest.mark.parametrize("is_stencil", [False, True])
def test_the_direction_of_a_slope_where_an_image_is_flat(is_stencil, built):
    def directions(u, v):
        v = u.roll(1, 0) if is_stencil else v
        up, down = v - u, u - v
        return up.atan2(down), down.atan2(up), up.atan2(-1 - u), down.atan2(-1 - u), down.rsqrt()

    u, v = torch.randint(2, (2, 61, 67)).float()
    torch.testing.assert_close(plait.compile(directions)(u, v), directions(u, v), equal_nan=True)
    assert any(native.parts(graph)[0].kernel_ir for graph in built)
