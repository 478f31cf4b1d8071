import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.native.harness import graph_of, is_one_kernel

from plait.backends.native import backend as native
from plait.backends.native import disk
from plait.backends.native.cpu import jit, memory, oversubscription
from plait.backends.native.cpu.compiled import compiled
from plait.ops import pointwise as p
from plait.ops.layout import reduce_sum


def function(x):
    y = p.tanh(x) * x + 1
    return [y, reduce_sum(y * y, [0])]


def expected(x):
    y = x.tanh() * x + 1
    return y, (y * y).sum(0)


def build(x):
    graph = graph_of(function, x)
    assert is_one_kernel(graph)
    return native.build(graph)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat(1, 2)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "offset": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x),
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "other_shape": lambda x: x[:5],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_inputs_of_any_layout(layout):
    x = torch.randn(203, 6)
    torch.testing.assert_close(build(x)(layout(x)), expected(layout(x)))


HOLDERS = {
    "tensor": (lambda y: y, lambda kept: kept),
    "view": (lambda y: y.T.detach(), lambda kept: kept.T),
    "numpy": (lambda y: y.numpy()[::-1], lambda kept: torch.from_numpy(kept[::-1])),
    "storage": (lambda y: y.untyped_storage(), lambda kept: torch.empty(0).set_(kept).view(-1, 6)),
}


@pytest.mark.parametrize(("keep", "read"), HOLDERS.values(), ids=HOLDERS)
def test_a_result_that_is_held_is_not_overwritten(keep, read):
    x = torch.randn(memory.SMALLEST_POOLED // 8, 6)
    run = build(x)
    kept = keep(run(x)[0])
    run(x + 1)
    torch.testing.assert_close(read(kept), expected(x)[0])


def test_a_result_that_is_dropped_is_used_again():
    x = torch.randn(memory.SMALLEST_POOLED // 8 + 1, 6)
    run = build(x)
    first = run(x)[0].data_ptr()
    _occupied = torch.empty_like(x)
    assert run(x)[0].data_ptr() == first


def test_threads_share_a_kernel_and_sums_repeat_exactly():
    xs = torch.randn(4, 20_001, 6)
    run, before = build(xs[0]), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[3]) as pool:
            results = list(pool.map(run, [*xs] * 3))
    finally:
        torch.set_num_threads(before)
    for i, x in enumerate(xs):
        torch.testing.assert_close(results[i], expected(x))
        assert torch.equal(results[i][1], results[i + 4][1])


def test_threads_are_used_only_while_they_do_not_stall(monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(oversubscription, "perf_counter", lambda: clock[0])
    monitor = oversubscription.OversubscriptionMonitor()

    def calls_with_threads(stall):
        count = 0
        for _ in range(1000):
            clock[0] += 0.001
            if not monitor.is_oversubscribed():
                clock[0] += stall
                monitor.record(stall)
                count += 1
        return count

    assert calls_with_threads(1e-4) == 1000
    assert 1 <= calls_with_threads(0.004) <= 8
    assert calls_with_threads(0) >= 750
    assert calls_with_threads(0) == 1000


def test_results_are_the_same_when_the_cores_are_oversubscribed(monkeypatch):
    x, before = torch.randn(20_001, 6), torch.get_num_threads()
    run, results = build(x), []
    torch.set_num_threads(3)
    try:
        for answer in (False, True):
            monkeypatch.setattr(oversubscription.monitor, "is_oversubscribed", lambda a=answer: a)
            results.append(run(x))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[0], expected(x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.fixture
def compilations(monkeypatch):
    """Return a function that runs the kernel as a new process would, and counts LLVM's runs."""
    build(torch.randn(203, 5))  # compiles the driver, which all kernels share
    shutil.rmtree(disk.folder(), ignore_errors=True)
    texts, assemble = [], jit.assemble
    monkeypatch.setattr(jit, "assemble", lambda *args: texts.append(args) or assemble(*args))

    def count():
        compiled.cache_clear()
        x = torch.randn(203, 6)
        torch.testing.assert_close(build(x)(x), expected(x))
        return len(texts)

    return count


def test_a_kernel_is_loaded_from_a_private_entry(compilations, cache_folder):
    assert [compilations(), compilations()] == [1, 1]
    (entry,) = cache_folder.iterdir()
    assert not (entry.stat().st_mode | cache_folder.stat().st_mode) & 0o077


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "empty": lambda path: path.write_bytes(b""),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
    "writable_by_others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(damage, compilations, cache_folder):
    compilations()
    damage(next(cache_folder.iterdir()))
    assert [compilations(), compilations()] == [2, 2]


def test_a_cache_that_cannot_be_written_only_costs_time(compilations, cache_folder):
    cache_folder.write_text("a file is in the way")
    assert [compilations(), compilations()] == [1, 2]


def test_the_least_recently_used_entries_go(monkeypatch, cache_folder):
    monkeypatch.setattr(disk, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk.write(key, bytes(1000))
        os.utime(cache_folder / key, (age, age))
    assert disk.read("a") == bytes(1000)
    disk.write("d", bytes(1000))
    assert sorted(path.name for path in cache_folder.iterdir()) == ["a", "c", "d"]
