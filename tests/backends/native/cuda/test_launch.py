"""The launcher: grids, memory, the first comparison with ATen, and a driver that fails."""

import sys
import threading
import warnings

import pytest
import stand_in_driver
import torch
from backends.native.harness import clear_launchers
from backends.native.random_threads import fenced_allocations
from oracles import loop

import plait
from plait.backends.native import disk
from plait.backends.native.cuda import compiled, grids, launch, outputs, verification
from plait.backends.native.cuda import driver as cuda_driver
from plait.ir.source import warn_once

REAL_BINDINGS = cuda_driver.bindings.__wrapped__


@pytest.fixture(autouse=True)
def nothing_remembered():
    compiled.compiled.cache_clear()
    warn_once.cache_clear()
    yield
    compiled.compiled.cache_clear()


def energy(w, x):
    return (w[0].exp() * (x @ w).tanh()).square().sum()


def gradients(w, xs):
    """Per-example results, a sum over the batch, and work on the weights alone."""
    each = plait.vmap(plait.grad(energy), (None, 0))(w, xs)
    return each, each.sum(0)


def by_autograd(w, xs):
    w = w.detach().requires_grad_()
    each = loop(lambda x: torch.autograd.grad(energy(w, x), w)[0], xs)
    return each, each.sum(0)


def arguments(batch):
    return torch.randn(3, 40), torch.randn(batch, 3)


def test_one_module_serves_every_batch_and_writes_only_its_results(driver):
    run = plait.compile(gradients, "native")
    with fenced_allocations():
        for batch in 100, 131, 97, 128, 33, 32, 31:
            args = arguments(batch)
            torch.testing.assert_close(run(*args), by_autograd(*args))
            uniform, examples, sums = driver.launches[-3:]
            assert (uniform[1:], examples[1:]) == ((1, 128), (-(-batch // 32), 32))
            assert sums[1:] == (120, 128)
    assert len(driver.modules) == 1 and not driver.contexts()


def test_sums_have_the_same_bits_for_any_grid(driver, monkeypatch):
    args = arguments(4200)  # more warps than a block of the final sums has threads
    first = plait.compile(gradients, "native")(*args)
    torch.testing.assert_close(first[1], first[0].sum(0))
    monkeypatch.setattr(grids, "_LARGEST_SPREAD_BATCH", 0)
    monkeypatch.setattr(grids, "_MOST_SCRATCH_BYTES", 2**21)
    clear_launchers()
    driver.launches.clear()
    with fenced_allocations():
        second = plait.compile(gradients, "native")(*args)
    parts = [(blocks, threads) for name, blocks, threads in driver.launches if "examples" in name]
    assert len(parts) > 2 and sum(blocks for blocks, _ in parts) == -(-4200 // 128)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_only_the_first_call_waits_and_runs_aten(driver, monkeypatch):
    def strided():
        return torch.randn(40, 3).T, torch.randn(150, 6)[:, ::2]

    run = plait.compile(gradients, "native")
    run(*strided())
    assert driver.waits == 1
    monkeypatch.delattr(launch, "difference_from_aten")
    args = strided()
    torch.testing.assert_close(run(*args), by_autograd(*args))
    assert driver.waits == 1 and len(driver.launches) == 6


def test_threads_share_a_kernel():
    run, cases, results = plait.compile(gradients, "native"), [arguments(140) for _ in range(4)], {}
    run(*cases[0])

    def work(i):
        results[i] = [run(*cases[i]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, case in enumerate(cases):
        torch.testing.assert_close(results[i], [by_autograd(*case)] * 10)


def assert_falls_back_once(driver, reason):
    run, args = plait.compile(gradients, "native"), arguments(170)
    with pytest.warns(UserWarning, match=f"(?s)gives way to ATen.*{reason}.*test_launch.py"):
        torch.testing.assert_close(run(*args), by_autograd(*args))
    launches = len(driver.launches)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(run(*args), by_autograd(*args))
    assert len(driver.launches) == launches and not driver.contexts()


def test_a_wrong_kernel_is_replaced_by_aten(driver, monkeypatch):
    monkeypatch.setattr(outputs, "sync_warp", lambda code: None)  # a race
    assert_falls_back_once(driver, "differs from ATen's")


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuLaunchKernel", "cuStreamSynchronize"])
def test_a_driver_error_falls_back_on_aten(driver, monkeypatch, call):
    failure = (stand_in_driver.Status.CUDA_ERROR_INVALID_PTX,)
    monkeypatch.setattr(driver, call, lambda *args: failure)
    assert_falls_back_once(driver, f"{call} gave CUDA_ERROR_INVALID_PTX")


def test_missing_bindings_are_named(driver, monkeypatch):
    monkeypatch.setattr(cuda_driver, "bindings", REAL_BINDINGS)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert_falls_back_once(driver, "cuda-bindings")


def test_ptx_comes_from_the_disk(driver, monkeypatch):
    monkeypatch.setattr(compiled, "disk", disk)
    args = arguments(160)
    want = plait.compile(gradients, "native")(*args)
    compiled.compiled.cache_clear()
    clear_launchers()
    monkeypatch.delattr(compiled, "to_ptx")
    monkeypatch.delattr(compiled, "generate")
    torch.testing.assert_close(plait.compile(gradients, "native")(*args), want, rtol=0, atol=0)
    assert compiled.compiled.cache_info().currsize and len(driver.launches) == 6


def test_a_comparison_allows_for_cancellation_and_for_nothing_more():
    def noise(x):
        return [x.sin().square() + x.cos().square() - 1]

    x = torch.randn(1000)
    assert not verification.difference([noise(x)[0].flip(0)], noise, [x], [True], 1e-7)
    assert "1e-09" in verification.difference([noise(x)[0] + 1e-9], noise, [x], [True], 1e-7)
    one_nan = noise(x)[0].index_fill(0, torch.tensor(5), torch.nan)
    assert "inf" in verification.difference([one_nan], noise, [x], [True], 1e-7)
    assert verification.difference([x.long() + 1], lambda x: [x.long()], [x], [True], 1e-7)
