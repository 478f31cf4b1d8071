import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten, kernels_of
from backends.native.random_graphs import random_graph
from torch.autograd import functional

import plait
from plait.backends.native.cpu import codegen
from plait.backends.native.cpu.compiled import compiled
from plait.backends.native.schedule import loop_fusion
from plait.backends.native.target import host


@pytest.fixture
def always_sweep(monkeypatch, always_fuse):
    """Sweep wherever it is possible. Lists the turns of each kernel that is made."""
    turns = []

    def in_phases(*args):
        phases = loop_fusion.in_phases(*args)
        turns.append(phases.turns)
        return phases

    monkeypatch.setattr(loop_fusion, "_LEAST_SAVED_BYTES", -(2**40))
    monkeypatch.setattr(codegen, "in_phases", in_phases)
    compiled.cache_clear()
    yield turns
    compiled.cache_clear()


def test_random_graphs_agree_with_aten(always_sweep):
    for seed in range(14):
        assert_matches_aten(*random_graph(seed, long=True), list(TARGETS.values())[seed % 3], 1e-8)
    assert sum(turns > 1 for turns in always_sweep) >= 3


def test_tangents_pass_through_a_deep_network_one_at_a_time(built, monkeypatch):
    weights = [torch.randn(n, 48) / n**0.5 for n in (3, 48, 48, 48)]

    def network(x):
        for weight in weights:
            x = torch.tanh((x + x.mean(0)) @ weight)
        return x.square().sum()

    xs = torch.randn(9, 17, 3)
    got = plait.compile(plait.vmap(plait.laplacian(network)), "native")(xs)
    want = functional.hessian(network, xs[8], vectorize=True).reshape(51, 51).trace()
    torch.testing.assert_close(got[8], want)

    form = max((k.form for k in kernels_of(built.popitem()[0])), key=lambda form: len(form.steps))
    swept = codegen.generate(form, host())[1]
    monkeypatch.setattr(loop_fusion, "_LEAST_SAVED_BYTES", 2**40)
    assert swept.worker_bytes < codegen.generate(form, host())[1].worker_bytes / 2
