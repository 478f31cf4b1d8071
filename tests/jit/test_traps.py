"""A function that keeps being traced warns once, says why, and then runs uncompiled."""

import collections
import dataclasses
import gc
import itertools
import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
from oracles import check
from torch import nn
from torch.distributions import Normal

import plait
from plait.jit import budget

X = torch.arange(3.0).double()


@pytest.fixture
def caught():
    plait.ir.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield found


@pytest.fixture
def traces(caplog):
    caplog.set_level(logging.INFO, "plait")
    return lambda: [x for x in caplog.messages if x.startswith("Traced")]


def compiled(fn, **options):
    return plait.compile(fn, "aten", **options)


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    name: str


Pair = collections.namedtuple("Pair", "x name")


class Labelled(nn.Module):
    def forward(self, x, *extra, tag=""):
        return x * len(tag) + len(extra)


STATE = SimpleNamespace(mode="")


def with_state(i):
    STATE.mode = "a" * i
    return (X,)


# A function, its arguments for each call, and what the warning must say.
TRAPS = {
    "string": (lambda x, label: x + len(label), lambda i: (X, "a" * i), "`label` went from"),
    "integer": (lambda x, n: x * sum(range(n)), lambda i: (X, i + 1), "`n` went from"),
    "float": (lambda x, rate: x * len(str(rate)), lambda i: (X, i / 7), "`rate` went from"),
    "in_a_named_tuple": (lambda p: p.x * len(p.name), lambda i: (Pair(X, "a" * i),), "`p.name`"),
    "lambda": (lambda x, f: f(x), lambda i: (X, lambda y: y + i), "`f` is another function"),
    "in_a_dict": (
        lambda batch: batch["x"] * len(batch["ids"][0]),
        lambda i: ({"x": X, "ids": ["a" * i]},),
        '`batch["ids"][0]`',
    ),
    "in_a_dataclass": (lambda r: r.x * len(r.name), lambda i: (Record(X, "a" * i),), "`r.name`"),
    "in_an_object": (
        lambda b: b.x * len(b.name),
        lambda i: (SimpleNamespace(x=X, name="a" * i),),
        "`b.name`",
    ),
    "seed": (lambda x: x + torch.rand(3, generator=torch.manual_seed(0)), lambda i: (X,), "seed"),
    "list": (lambda xs: sum(xs), lambda i: ([X] * (i + 1),), "`xs` went from ["),
    "with_a_float": (
        lambda x, rate, label: x * rate + len(label),
        lambda i: (torch.ones(i + 2), 0.9**i, "a" * i),
        "because `label`",
    ),
    "fixed_size": (lambda rows: sum(rows.unbind()), lambda i: (torch.ones(i + 2),), "of `rows`"),
    "state": (lambda x: x * len(STATE.mode), with_state, "'mode' went from"),
    "value": (lambda n: X[: int(n) % 3] * int(n), lambda i: (torch.tensor(i),), "reads a value"),
    "hidden_results": (lambda x: Normal(x + 1, 1.0, False), lambda i: (X + i,), "Normal"),
    "eviction": (lambda x, key: x + len(key), lambda i: (X, "a" * (i % 70)), "`key`"),
    "logged_value": (lambda x: (f"{x[0]:.1f}", x)[1], lambda i: (X + i,), "debug.print"),
}


@pytest.mark.parametrize(("fn", "arguments", "phrase"), TRAPS.values(), ids=TRAPS)
def test_a_trap_warns_once_and_stops_tracing(fn, arguments, phrase, caught, traces):
    fast = compiled(fn)
    for i in range(150):
        got, want = fast(*(given := arguments(i))), fn(*given)
        check(getattr(got, "loc", got), getattr(want, "loc", want))
    (warning,) = caught
    assert phrase in str(warning.message) and warning.filename == __file__
    assert len(traces()) <= 14


def test_a_module_s_arguments_have_the_names_of_its_forward(caught):
    fast = compiled(plait.vmap(Labelled()))
    for i in range(30):
        check(fast(X, tag="a" * i), X * i)
    (warning,) = caught
    assert "`Labelled`" in str(warning.message) and "`tag`" in str(warning.message)


def test_a_transform_of_a_compiled_function_warns_once(caught, traces):
    fast = plait.vmap(compiled(lambda x, label: x + len(label)), (0, None))
    for i in range(40):
        check(fast(X, "a" * i), X + i)
    assert len(caught) == 1 and len(traces()) < 30


def test_an_uncompiled_map_with_changing_sizes_stops_compiling(caught, caplog):
    caplog.set_level(logging.INFO, "plait")
    fast = compiled(torch.sin)
    for size in range(2, 40):
        check(plait.vmap(lambda x: 2 * fast(x))(xs := torch.randn(size)), 2 * xs.sin())
    assert len(caught) <= 1 and sum(x.startswith("Compiled") for x in caplog.messages) <= 10


def test_traces_that_hit_stay_in_use_and_calls_that_settle_are_traced(caught):
    kinds = []

    def fn(x, label):
        kinds.append(type(x))
        return x + len(label)

    fast = compiled(fn)
    for i in range(30):
        fast(X, "a" * i)
    kinds.clear()
    fast(X, "")
    fast(X, "new")
    assert kinds == [torch.Tensor]
    for _ in range(20):
        fast(X, "last")
    kinds.clear()
    check(fast(X, "last"), X + 4)
    assert not kinds and len(caught) == 1


def test_state_that_settles_is_traced_again(caught, monkeypatch):
    monkeypatch.setattr(budget, "_IDLE_FACTOR", 0)
    fast = compiled(lambda x: x * len(STATE.mode))
    for i in [*range(30), *[30] * 60]:
        check(fast(*with_state(i)), X * i)
    before = fast.traces.monitor.tally.uncompiled
    fast(X)
    assert 0 < before == fast.traces.monitor.tally.uncompiled


def test_a_warm_up_and_rare_traces_do_not_warn(caught):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.RAdam(net.parameters())

    @compiled
    def step(x, update):
        net(x).square().mean().backward()
        if update:
            optimizer.step()
            optimizer.zero_grad()

    for training, size, update in [*itertools.product([True, False], [8, 5], [False, True])] * 3:
        net.train(training)
        step(torch.randn(size, 3), update)
    by_phase = compiled(lambda x, phase: x + len(phase))
    for i in range(720):
        by_phase(X, "a" * (i // 60))
    assert not caught


def test_lbfgs_with_a_line_search_is_right_and_warns_once(caught, traces):
    def fit(wrap):
        point = nn.Parameter(torch.tensor([-1.2, 1.0]))
        optimizer = torch.optim.LBFGS([point], max_iter=2, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2
            loss.backward()
            return loss

        step = wrap(lambda: optimizer.step(closure).detach())
        return [step() for _ in range(12)], point.detach()

    check(fit(compiled), fit(lambda step: step))
    assert ["LBFGS" in str(x.message) for x in caught] == [True] and len(traces()) <= 7


def test_compiling_in_a_loop_warns_once_and_stops(caught, traces):
    def step(k):
        return compiled(lambda x: x * k)(X)

    for i in range(60):
        check(step(i + 0.5), X * (i + 0.5))
    (warning,) = caught
    assert "outside the loop" in str(warning.message) and len(traces()) <= 14


def test_a_loop_may_compile_functions_that_it_keeps_or_that_differ(caught, traces):
    layers = [compiled(nn.Linear(3, 3)) for _ in range(12)]
    for layer in layers:
        layer(X)
    for op in [torch.sin, torch.cos, torch.exp] * 5:
        check(compiled(lambda x, op=op: op(x))(X), op(X))
    assert not caught and len(traces()) == 27


def test_printing_a_tensor_points_to_debug_print(caught, capsys):
    plait.vmap(lambda x: print(x) or x)(X)
    assert not caught
    fast = compiled(lambda x: print(x) or x)
    for _ in range(3):
        fast(X)
    (warning,) = caught
    assert "debug.print" in str(warning.message)


def test_logging_a_number_points_to_debug_print(caught, caplog, request):
    gc.freeze()  # each trace collects garbage, which is slow among other tests' objects
    request.addfinalizer(gc.unfreeze)
    fast = compiled(lambda x: logging.getLogger("user").warning("%.1f", x.sum().item()))
    for i in range(20):
        fast(X + i)
    (warning,) = caught
    assert "debug.print" in str(warning.message) and warning.filename == __file__
    logged = [record.message for record in caplog.records if record.name == "user"]
    assert logged == [f"{3 + 3 * i:.1f}" for i in range(20)]


def test_a_progress_bar_inside_warns(caught):
    bar = pytest.importorskip("tqdm").tqdm(disable=True)
    compiled(lambda x: bar.update() or x)(X)
    (warning,) = caught
    assert "tqdm.update" in str(warning.message)


def test_the_log_has_each_trace_and_compilation(caplog):
    caplog.set_level(logging.INFO, "plait")

    @plait.compile
    def wave(x, kind):
        return x.sin() * 1.234 + len(kind)

    for kind in "a", "a", "bb":
        wave(X, kind)
    first, build, second, _ = caplog.messages
    assert first.startswith("Traced `wave` in") and first.endswith("it is the first call.")
    assert build.startswith("Compiled") and "wave(X, kind)" in build
    assert second.endswith("because `kind` went from 'a' to 'bb'.")


def test_the_profiler_has_each_call_and_trace():
    @compiled
    def wave(x):
        return x.sin()

    with torch.profiler.profile() as profile:
        for _ in range(3):
            wave(X)
    names = [event.name for event in profile.events()]
    assert (names.count("plait: wave"), names.count("plait: trace wave")) == (3, 1)


def test_a_step_whose_sizes_and_numbers_change_sets_up_only_once(traces):
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)

    @compiled
    def step(x, scale):
        optimizer.zero_grad()
        (scale * (x @ weight).square().mean()).backward()
        optimizer.step()

    for i in range(6):
        step(torch.randn(5 + i, 3), 0.9**i)
    assert len(traces()) == 2
