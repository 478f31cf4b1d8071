"""Every generator is rewound when plait runs a function again, and is checked for draws."""

import multiprocessing
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pretend_cuda
import pytest
import torch
import torch.nn.functional as F
from counting import Counting
from oracles import check
from torch.utils.checkpoint import checkpoint

import plait
from plait.api import eager_gradients
from plait.tracing.core import generators

pytestmark = pytest.mark.filterwarnings("ignore:This needs real tensors")


class Source:
    """A generator that is not the CPU's default one, and a way to draw from it."""

    def __init__(self, device, is_own):
        self.device = device
        self.options = {"generator": torch.Generator(device)} if is_own else {}
        torch.cuda.init()
        index = torch.device(device).index
        self.generator = self.options.get("generator") or torch.cuda.default_generators[index]

    def draw(self, size=3):
        return torch.rand(size, device=self.device, **self.options)

    def ones(self, *shape):
        return torch.ones(shape, device=self.device)

    def seeded(self, call, *args):
        """Return what `call` gives from a seed, and the next numbers."""
        self.generator.manual_seed(1)
        return call(*args), self.draw()


@pytest.fixture(
    params=[
        pytest.param(("cuda:0", False), id="default"),
        pytest.param(("cuda:1", False), id="second_gpu", marks=pytest.mark.two_gpus),
        pytest.param(("cuda:0", True), id="own"),
        pytest.param(("cpu", True), id="own_on_cpu"),
    ]
)
def source(request):
    return Source(*request.param)


def needs_storage(x):
    x.data_ptr()
    return x


def with_tape(x):
    (slope,) = torch.autograd.grad(x.square().sum() / 2, x, create_graph=True)
    return slope


def test_a_second_attempt_draws_what_the_first_did(source):
    x, want = source.ones(3), source.seeded(source.draw)
    eager = plait.grad(lambda x: needs_storage(x * source.draw()).sum())
    check(source.seeded(eager, x), want)
    (_, tangent), after = source.seeded(
        plait.jvp, lambda x: source.draw() * with_tape(x), (x,), (x,)
    )
    check((tangent, after), want)
    check(source.seeded(plait.compile(lambda x: needs_storage(x * source.draw())), x), want)


def test_a_loop_over_examples(source):
    def fn(x):
        return needs_storage(x * source.draw())

    xs = source.ones(2, 3)
    rows, after = source.seeded(plait.vmap(fn, randomness="same"), xs)
    check((rows[0], after), source.seeded(source.draw))
    check(rows[0], rows[1])
    want = source.seeded(lambda: torch.stack([*map(fn, xs)]))
    check(source.seeded(plait.vmap(fn, randomness="different"), xs), want)
    with pytest.raises(RuntimeError, match="randomness"):
        plait.vmap(lambda x: needs_storage(x) * source.draw())(xs)
    with pytest.raises(RuntimeError, match="randomness"):
        plait.jacfwd(lambda x: needs_storage(x) * source.draw())(xs[0])


def test_a_guard_that_fails_and_a_number_that_changes(source):
    def fn(x, scale):
        noise = source.draw() * float(np.float64(scale))
        return x + noise if x.sum() > 0 else x - noise

    compiled = plait.compile(fn, "aten")
    for sign, scale in (1, 0.5), (1, 0.5), (-1, 0.5), (1, 0.25), (-1, 0.125):
        x = source.ones(3) * sign
        check(source.seeded(compiled, x, scale), source.seeded(fn, x, scale))


def test_a_sampler_that_needs_values_uses_the_given_generator(source):
    def fn(x):
        return needs_storage(x * torch.poisson(x.detach() * 50, **source.options)).sum()

    x = source.ones(3)
    check(source.seeded(plait.grad_and_value(fn), x)[0][1], source.seeded(fn, x)[0])


@pytest.mark.filterwarnings("ignore:.*loop")
def test_untraceable_code_gets_the_same_numbers_in_its_derivative(source):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.noise = needs_storage(x).new_ones(3) * source.draw()
            return x * ctx.noise

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * ctx.noise

    xs, call = source.ones(2, 3), plait.grad_and_value(lambda x: Noisy.apply(x).sum())
    slopes, values = plait.vmap(call, randomness="different")(xs)
    check(slopes.sum(1), values)
    assert values[0] != values[1]
    check(*plait.vmap(call, randomness="same")(xs)[1])
    with pytest.raises(RuntimeError, match="randomness"):
        plait.vmap(call)(xs)


def test_untraceable_code_that_seeds_a_new_generator_is_not_random():
    class Projected(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            own = torch.Generator("cuda").manual_seed(0)
            return needs_storage(x) * torch.rand(3, device="cuda", generator=own)

    xs = torch.randn(2, 3, device="cuda")
    check(plait.vmap(Projected.apply)(xs), torch.stack([*map(Projected.apply, xs)]))


def test_a_gradient_that_autograd_gives_up_on(source, monkeypatch):
    gradient = plait.grad(lambda x: (x * source.draw(len(x))).sum())
    for size in range(2, 7):  # autograd takes over from a function whose shapes keep changing
        gradient(source.ones(size))
    monkeypatch.setattr(eager_gradients, "_LONGEST_TAPE", 0)
    check(source.seeded(gradient, source.ones(3)), source.seeded(source.draw))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_dropout(use_reentrant):
    def fn(x):
        return checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=use_reentrant).sum()

    source = Source("cuda:0", False)
    x, call = source.ones(64), plait.grad_and_value(fn)
    for each in call, plait.compile(call, "aten"):
        (slope, value), after = source.seeded(each, x)
        check((slope, after), source.seeded(F.dropout, x, 0.5))
        check(value, slope.sum())


def test_chunks_and_loop_bodies(source):
    def step(c, _):
        return c * source.draw()[torch.randperm(3, device=c.device, **source.options)], c

    def walk(x):
        return plait.scan(step, x, x)[0].sum()

    xs, host = source.ones(4, 3), torch.get_rng_state()
    whole, chunked = (
        plait.vmap(plait.grad_and_value(walk), randomness="different", chunk_size=n) for n in (4, 2)
    )
    (slopes, values), after = source.seeded(whole, xs)
    check(slopes.sum(1), values)
    check(source.seeded(chunked, xs), ((slopes, values), after))
    assert len(set(values.tolist())) == 4 and torch.equal(host, torch.get_rng_state())


def test_a_loop_draws_on_the_current_gpu():
    def walk(x):
        return plait.scan(lambda c, y: (c + y * torch.rand((), device="cuda"), None), x[0], x)[0]

    xs, call = torch.ones(4, 3, device="cuda"), plait.grad_and_value(walk)
    slopes, values = plait.vmap(call, randomness="different")(xs)
    check(slopes.sum(1), values)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_rate_of_dropout_that_changes_is_an_input(inplace):
    def fn(x, p):
        return F.dropout(x * 2, p, inplace=inplace)

    source, counted = Source("cuda:0", False), Counting(fn)
    for p in 0.1, 0.2, 0.3, 0.4, 0.5:
        x = source.ones(64)
        check(source.seeded(counted, x, p), source.seeded(fn, x, p), tol=1e-6)
    assert counted.runs() <= 2


def test_explain_draws_nothing(source):
    compiled, x = plait.compile(lambda x: x * source.draw(), "aten"), source.ones(3)
    check(source.seeded(plait.explain, compiled, x)[1], source.seeded(source.draw)[0])


@pytest.mark.pretend_gpu
def test_no_state_is_touched_during_a_capture():
    x, call = torch.ones(3, device="cuda"), plait.grad(lambda x: (x * torch.rand_like(x)).sum())
    call(x)
    with pretend_cuda.capturing():
        first, second = call(x), call(x)
    assert not torch.equal(first, second)


def test_a_device_whose_module_shows_no_generator(monkeypatch):
    functions = {name: getattr(torch.cuda, name) for name in ("get_rng_state", "set_rng_state")}
    monkeypatch.setattr(
        torch, "get_device_module", lambda _: SimpleNamespace(**functions)
    )  # as MPS
    monkeypatch.setattr(generators, "default_generators", lambda: [])
    source = Source("cuda:0", False)
    call = plait.grad(lambda x: needs_storage(x * source.draw()).sum())
    check(source.seeded(call, source.ones(3)), source.seeded(source.draw))


def on_the_cpu():
    torch.set_num_threads(1)
    x = torch.randn(3)
    check(plait.compile(plait.grad(lambda x: (x * x + torch.rand(3)).sum()), "aten")(x), 2 * x)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_of_a_process_that_uses_cuda():
    torch.rand(1, device="cuda")
    child = multiprocessing.get_context("fork").Process(target=on_the_cpu)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_program_on_the_cpu_does_not_initialise_cuda():
    program = """
import torch, plait
def fn(x):
    x.data_ptr()
    return (x * torch.rand(2)).sum()
plait.vmap(plait.grad(fn), randomness="same")(torch.ones(3, 2))
compiled = plait.compile(lambda x: x @ x + torch.rand(2) if x.sum() > 0 else x, "aten")
compiled(torch.ones(2, 2)), compiled(-torch.ones(2, 2)), plait.explain(compiled, torch.ones(2, 2))
assert not torch.cuda.is_initialized()
"""
    first = "import pretend_cuda.plugin" if pretend_cuda.is_installed() else ""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", first + program], env=environment, check=True)
