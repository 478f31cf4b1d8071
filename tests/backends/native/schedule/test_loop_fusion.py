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
def always_fuse_loops(monkeypatch, always_fuse, checked_expressions):
    """Fuse loops wherever it is possible, and return a list of each new kernel's trip count."""
    trip_counts, fuse_loops = [], codegen.fuse_loops

    def recorded(*args):
        program = fuse_loops(*args)
        trip_counts.append(program.trip_count)
        return program

    monkeypatch.setattr(loop_fusion, "_LEAST_SAVED_BYTES", -(2**40))
    monkeypatch.setattr(codegen, "fuse_loops", recorded)
    compiled.cache_clear()
    yield trip_counts
    compiled.cache_clear()


def test_random_graphs_agree_with_aten(always_fuse_loops):
    for seed in range(14):
        assert_matches_aten(*random_graph(seed, long=True), list(TARGETS.values())[seed % 3], 1e-8)
    assert sum(count > 1 for count in always_fuse_loops) >= 3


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

    kernel_ir = max(
        (k.kernel_ir for k in kernels_of(built.popitem()[0])),
        key=lambda kernel_ir: len(kernel_ir.instructions),
    )
    fused = codegen.generate(kernel_ir, host())[1]
    monkeypatch.setattr(loop_fusion, "_LEAST_SAVED_BYTES", 2**40)
    assert fused.worker_bytes < codegen.generate(kernel_ir, host())[1].worker_bytes / 2
