"""`explain` starts with a summary, times the parts, and changes nothing."""

import copy
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracles import check
from torch import nn

import plait

TIME = r"[\d.]+ (us|ms|s)"


def test_the_summary_comes_first_and_the_graph_last():
    @plait.compile
    def energy(batch, kind):
        return (batch["x"].sin() * batch["x"]).exp().sum(1) * len(kind)

    for size, kind in (1000, "a"), (1001, "a"), (1002, "a"), (1003, "bb"):
        energy({"x": torch.ones(size, 3)}, kind)
    summary, call, graph = plait.explain(energy, {"x": torch.ones(1500, 3)}, "a").split("\n\n")
    assert summary.startswith("`energy` was traced 3 times in 4 calls.")
    assert 'the shape of `batch["x"]` went from (1000, 3) to (1001, 3)' in summary
    assert "`kind` went from 'a' to 'bb'" in summary
    assert 'Symbolic sizes: `batch["x"]` [s0, 3]' in summary
    assert re.search(rf"Native kernel: .* It takes {TIME}\.", call)
    assert graph.startswith("The graph:\ngraph(") and "sin(" in graph


@pytest.mark.filterwarnings("ignore:.*a random generator")
@pytest.mark.parametrize("calls", [0, 3])
def test_explaining_a_step_takes_no_step(calls, capsys):
    def train(explains):
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(0)
        net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        log, count = SimpleNamespace(losses=[]), 0

        @plait.compile(backend="aten")
        def step(x):
            nonlocal count
            optimizer.zero_grad()
            loss = net(x).square().mean() * (random.random() + np.random.rand())
            loss.backward()
            optimizer.step()
            schedule.step()
            log.losses.append(loss.detach())
            plait.debug.print("step")
            count += 1

        def state():
            grads = [torch.zeros(()) if p.grad is None else p.grad for p in net.parameters()]
            numbers = torch.tensor([count, schedule.last_epoch, *schedule.get_last_lr()])
            return net.state_dict(), optimizer.state_dict()["state"], grads, log.losses, numbers

        for _ in range(calls):
            step(torch.randn(8, 3))
        if explains:
            before = copy.deepcopy(state())
            assert re.search(f"It takes {TIME}", plait.explain(step, torch.ones(8, 3).cumsum(0)))
            torch.testing.assert_close(state(), before)
        step(torch.randn(8, 3))
        assert capsys.readouterr().out == "step\n" * (calls + 1)
        return state()

    torch.testing.assert_close(train(True), train(False))


def test_a_size_that_a_mask_decides_is_timed_in_stages():
    positive = plait.compile(lambda x: x[x > 0].exp().sum(), "aten", dynamic=True)
    for _ in range(3):
        check(positive(x := torch.randn(50)), x[x > 0].exp().sum())
    assert len(re.findall(f"It takes {TIME}", plait.explain(positive, torch.randn(50)))) == 2


def test_a_call_that_would_raise_is_described_without_times():
    text = plait.explain(lambda x, i: x[i], torch.ones(3), torch.tensor([7, 8]))
    assert "could not be timed" in text and "The graph:" in text


def test_the_summary_names_the_symbolic_numbers():
    config = SimpleNamespace(beta=1.0)
    fn = plait.compile(lambda x, scale, count: x * scale * config.beta + count, "aten")
    for i in range(4):
        config.beta += 1
        fn(torch.ones(3), i / 3, i + 5)
    line = re.search("Symbolic numbers: .*", plait.explain(fn, torch.ones(3), 0.7, 20))[0]
    assert sorted(re.findall("`(.*?)`", line)) == ["beta", "count", "scale"]


def test_a_function_that_needs_real_tensors_is_not_run_on_them():
    count, lazy = torch.zeros(()), nn.LazyLinear(2)
    text = plait.explain(lambda x: x * count.add_(1) + x.data_ptr(), torch.ones(3))
    assert "runs as eager code" in text and "data_ptr" in text and count == 0
    assert "runs as eager code" in plait.explain(lazy, torch.ones(4, 3))
    assert lazy(torch.ones(4, 5)).shape == (4, 2)
