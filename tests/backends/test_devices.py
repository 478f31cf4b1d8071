"""No rule assumes the CPU: every transform on `meta` tensors, and on a GPU where there is one."""

import pytest
import torch
from oracles import check, derivative, loop, weight_grads
from torch import nn

import plait
from plait.backends import inductor
from plait.ir import Type, build_graph
from plait.ops import linalg, pointwise

GPU = "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def energy(x):
    y = torch.cat([x[x.argmax(0)[0]][None], x[1:].softmax(0) * 0.5]).triu() + x.cumsum(0)
    y[0, 1] = x.amax()
    return torch.linalg.slogdet(y @ x)[1] + y.relu().norm()


def field(x):
    return (x.roll(1, 0) * x).tanh() + x.flip(1)


def halved(x):
    return plait.while_loop(lambda y: y.norm() > 1, lambda y: (y / 2,), (x,))[0].sum()


def branching(x):
    return plait.cond(x.sum() > 0, energy, torch.sum, (x,))


LAYER = nn.Linear(3, 3, device="meta")


def with_weight(x):
    state = {"weight": x, "bias": x[0]}
    return plait.functional_call(LAYER, state, x).tanh().sum()


def written(x):
    return x.clone().mul_(2).view(-1)


TRANSFORMS = {
    "vmap": plait.vmap(torch.sin, chunk_size=2),
    "chunk_vmap": plait.chunk_vmap(torch.sin),
    "grad": plait.grad(energy),
    "grad_and_value": plait.grad_and_value(energy),
    "jacrev": plait.jacrev(energy, chunk_size=2),
    "jacfwd": plait.jacfwd(energy),
    "hessian": plait.hessian(energy),
    "jvp": lambda x: plait.jvp(energy, (x,), (x,)),
    "vjp": lambda x: plait.vjp(energy, x)[1](x.sum()),
    "linearize": lambda x: plait.linearize(energy, x)[1](x),
    "hvp": lambda x: plait.hvp(energy, (x,), (x,)),
    "laplacian": plait.laplacian(energy),
    "value_grad_laplacian": plait.value_grad_laplacian(energy),
    "hessdiag": plait.hessdiag(energy),
    "jacdiag": plait.jacdiag(field),
    "divergence": plait.divergence(field),
    "sparse_jacobian": lambda x: plait.sparse_jacobian(field)(x).values(),
    "sparse_hessian": lambda x: plait.sparse_hessian(lambda x: field(x).sum())(x).values(),
    "scan": plait.grad(lambda x: plait.scan(lambda c, y: (c * y, c), x[0], x)[1].sum()),
    "functional_call": plait.grad(with_weight),
    "functionalize": plait.functionalize(written),
    "rearrange": lambda x: plait.rearrange(x, "a b -> (b a)"),
    "compile": plait.compile(plait.grad(energy)),
}
# These read values, which `meta` tensors do not have.
CONTROL = {
    "cond": plait.grad(branching),
    "switch": lambda x: plait.switch(x[0].argmax(), [torch.sin, torch.cos, field], (x,)),
    "while_loop": plait.grad(halved),
}
ALL = TRANSFORMS | CONTROL


def leaves(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("fn", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_on_meta_tensors(fn):
    xs = torch.randn(4, 3, 3)
    for call, x in (fn, xs[0]), (plait.vmap(fn), xs):
        got = [(y.device.type, y.shape, y.dtype) for y in leaves(call(x.to("meta")))]
        assert got == [("meta", y.shape, y.dtype) for y in leaves(plait.compile(call, "aten")(x))]


@pytest.mark.parametrize("fn", CONTROL.values(), ids=CONTROL)
def test_control_flow_makes_nothing_on_the_default_device(fn):
    xs = torch.randn(6, 3, 3)
    want = loop(fn, xs)
    with torch.device("meta"):
        got = plait.vmap(fn)(xs)
    check(got, want)


@needs_gpu
@pytest.mark.parametrize("backend", [None, "aten", "inductor"])
@pytest.mark.parametrize("fn", ALL.values(), ids=ALL)
def test_a_transform_on_a_gpu_agrees_with_the_cpu(fn, backend):
    batched = plait.compile(plait.vmap(fn), backend) if backend else plait.vmap(fn)
    for xs in torch.randn(3, 4, 3, 3):
        got = leaves(batched(xs.to(GPU)))
        assert all(y.device.type == GPU for y in got)
        check([y.cpu() for y in got], leaves(plait.vmap(fn)(xs)), tol=1e-6)


@needs_gpu
def test_training_on_a_gpu():
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)).to(GPU)
    slopes = plait.compile(plait.vmap(plait.jacrev(net)))
    for xs in torch.randn(3, 8, 2, device=GPU):
        got, want = slopes(xs).square().mean(), loop(derivative(net), xs).square().mean()
        check(weight_grads(got, net), weight_grads(want, net))
        with torch.no_grad():
            net[0].weight *= 0.9


@needs_gpu
def test_replayed_launches_see_new_inputs_and_keep_old_results(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    compiled, xs = plait.compile(field), torch.randn(4, 5, 3, device=GPU)
    check(loop(compiled, xs), loop(field, xs))
    assert len(replays) == 4


@needs_gpu
def test_a_changing_float_is_not_frozen_by_a_replay():
    compiled, x = plait.compile(lambda x, scale: x.sin() * scale), torch.randn(7, device=GPU)
    for scale in 0.5, 0.4, 0.3, 0.2:
        check(compiled(x, scale), x.sin() * scale)


@needs_gpu
def test_compiled_code_runs_on_another_stream_and_in_the_users_own_recording():
    compiled, x = plait.compile(field), torch.randn(6, 3, device=GPU)
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check(compiled(x), field(x))
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        y = compiled(x)
    x.mul_(2)
    recording.replay()
    check(y, field(x))


def on(device, *shape):
    return Type(shape, torch.float32, torch.device(device))


RECORDED = {
    "small": (pointwise.exp, [on("cuda:0", 9)], True),
    "large": (pointwise.exp, [on("cuda:0", 1 << 20)], False),
    "cpu": (pointwise.exp, [on("cpu", 9)], False),
    "changing_float": (lambda x, _: pointwise.exp(x), [on("cuda:0", 9), on("cpu")], False),
    "two_gpus": (lambda x, _: pointwise.exp(x), [on("cuda:0", 9), on("cuda:1", 9)], False),
    "factorisation": (linalg.inverse, [on("cuda:0", 3, 3)], False),
}


@pytest.mark.parametrize(("fn", "types", "is_recorded"), RECORDED.values(), ids=RECORDED)
def test_which_launches_are_recorded(fn, types, is_recorded):
    assert inductor._is_launch_bound(build_graph(lambda *xs: [fn(*xs)], types)) == is_recorded
