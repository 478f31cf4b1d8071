"""Every transform on CUDA tensors."""

import pytest
import torch
from every_transform import ALL, field, leaves
from oracles import check, derivative, loop, weight_grads
from torch import nn

import plait


@pytest.mark.parametrize(
    "backend", [None, "aten", pytest.param("inductor", marks=pytest.mark.real_gpu)]
)
@pytest.mark.parametrize("fn", ALL.values(), ids=ALL)
def test_a_transform_on_a_gpu_agrees_with_the_cpu(fn, backend):
    batched = plait.compile(plait.vmap(fn), backend) if backend else plait.vmap(fn)
    for xs in torch.randn(3, 4, 3, 3):
        got = leaves(batched(xs.to("cuda")))
        assert all(y.device.type == "cuda" for y in got)
        check([y.cpu() for y in got], leaves(plait.vmap(fn)(xs)), tol=1e-6)


def test_training_on_a_gpu():
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)).to("cuda")
    slopes = plait.compile(plait.vmap(plait.jacrev(net)))
    for xs in torch.randn(3, 8, 2, device="cuda"):
        got, want = slopes(xs).square().mean(), loop(derivative(net), xs).square().mean()
        check(weight_grads(got, net), weight_grads(want, net))
        with torch.no_grad():
            net[0].weight *= 0.9


@pytest.mark.real_gpu
def test_replayed_launches_see_new_inputs_and_keep_old_results(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    compiled, xs = plait.compile(field), torch.randn(4, 5, 3, device="cuda")
    check(loop(compiled, xs), loop(field, xs))
    assert len(replays) == 4


def test_a_changing_float_is_not_frozen_by_a_replay():
    compiled, x = plait.compile(lambda x, scale: x.sin() * scale), torch.randn(7, device="cuda")
    for scale in 0.5, 0.4, 0.3, 0.2:
        check(compiled(x, scale), x.sin() * scale)


@pytest.mark.real_gpu
def test_compiled_code_runs_on_another_stream_and_in_the_users_own_recording():
    compiled, x = plait.compile(field), torch.randn(6, 3, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check(compiled(x), field(x))
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        y = compiled(x)
    x.mul_(2)
    recording.replay()
    check(y, field(x))
