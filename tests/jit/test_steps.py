"""Whole training steps: optimizers, the writes of a cached call, and steps that raise."""

import copy
import sys

import pytest
import torch
from oracles import check
from torch import nn, optim

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DECAYING = {"weight_decay": 0.1, "maximize": True}
OPTIMIZERS = {
    "adam": (optim.Adam, {"amsgrad": True, **DECAYING}),
    "adamw_foreach": (optim.AdamW, {"foreach": True}),
    "adam_fused": (optim.Adam, {"fused": True, "amsgrad": True, **DECAYING}),
    "adamw_fused": (optim.AdamW, {"fused": True}),
    "sgd_fused": (optim.SGD, {"fused": True, "momentum": 0.5, "dampening": 0.1, **DECAYING}),
    "nesterov_fused": (optim.SGD, {"fused": True, "momentum": 0.5, "nesterov": True}),
    "adagrad_fused": (optim.Adagrad, {"fused": True, "lr_decay": 0.1, **DECAYING}),
    "rmsprop_foreach": (optim.RMSprop, {"foreach": True, "centered": True}),
    "rprop": (optim.Rprop, {}),
}


def state_of(net, optimizer):
    grads = [p.grad for p in net.parameters()]
    return copy.deepcopy((net.state_dict(), optimizer.state_dict()["state"], grads))


def compare(train, most_runs, backend="aten", tol=1e-7):
    """Check that `train(wrap)` gives the same with a compiled step as with an eager one."""
    runs = []

    def compiled(step):
        return plait.compile(lambda *args: (runs.append(0), step(*args))[1], backend)

    want = train(lambda step: step)
    torch.manual_seed(0)
    check(train(compiled), want, tol)
    assert len(runs) <= most_runs


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_with_groups_a_closure_and_clipping(kind, options):
    def train(wrap):
        net = nn.Linear(2, 3)
        optimizer = kind([{"params": net.weight}, {"params": net.bias, "lr": 0.2}], 0.1, **options)

        def closure(x):
            optimizer.zero_grad()
            (loss := net(x).square().mean()).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5, foreach=options.get("foreach"))
            nn.utils.clip_grad_value_(net.parameters(), 0.2, foreach=options.get("foreach"))
            return loss

        step = wrap(lambda x: optimizer.step(lambda: closure(x)))
        return [step(torch.randn(4, 2)) for _ in range(5)], state_of(net, optimizer)

    compare(train, 2)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_a_rate_that_is_a_tensor_and_an_equal_average(kind):
    def train(wrap):
        net, average = nn.Linear(2, 1), torch.zeros(1, 2)
        optimizer, count = kind(net.parameters(), torch.tensor(0.1)), torch.zeros(())
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @wrap
        def step(x):
            net(x).square().mean().backward()
            optimizer.step()
            torch._foreach_lerp_([average], [net.weight.detach()], 1 / count.add_(1))

        for _ in range(6):
            step(torch.randn(4, 2))
            schedule.step()
        return state_of(net, optimizer), average

    compare(train, 2)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_skips_an_overflow(fused):
    def train(wrap):
        net, scaler = nn.Linear(2, 1).float(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = optim.Adam(net.parameters(), 0.1, fused=fused)

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale(net(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        for i in range(9):
            step(torch.randn(4, 2).float() * (1e18 if i == 5 else 1))
        return state_of(net, optimizer), scaler.get_scale()

    compare(train, 4, tol=1e-4)


def test_a_run_with_statistics_and_an_average_resumes_from_a_checkpoint():
    def train(wrap):
        net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
        optimizer = optim.SGD(net.parameters(), 0.1, momentum=0.5)
        decay = optim.swa_utils.get_ema_multi_avg_fn(0.5)
        average = optim.swa_utils.AveragedModel(net, multi_avg_fn=decay)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (net(x) - x).square().mean().backward()
            optimizer.step()
            average.update_parameters(net)

        for i in range(8):
            step(torch.randn(4, 2))
            if i == 2:
                saved = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
            if i == 4:
                net.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
        return state_of(net, optimizer), average.state_dict()

    compare(train, 3, "auto")


@pytest.mark.parametrize("calls_before", [0, 1, 3])
@pytest.mark.parametrize("mistake", ["python", "index"])
@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop])
def test_a_step_that_raises_changes_nothing(kind, mistake, calls_before):
    def train(wrap, raises):
        torch.manual_seed(0)
        table = nn.Embedding(3, 2)
        optimizer = kind(table.parameters(), 0.1)

        @wrap
        def step(index, is_valid=True):
            optimizer.zero_grad()
            table(index).square().sum().backward()
            optimizer.step()
            if not is_valid:
                raise IndexError

        for i in range(calls_before + 2):
            if raises and i == calls_before:
                before = state_of(table, optimizer)
                with pytest.raises(IndexError):
                    step(torch.tensor([7])) if mistake == "index" else step(
                        torch.tensor([0]), False
                    )
                check(state_of(table, optimizer), before, 0)
            step(torch.tensor([i % 3]))
        return state_of(table, optimizer)

    check(train(plait.compile(backend="aten"), True), train(lambda step: step, False))


def test_a_step_that_falls_back_on_eager_code_is_made_once():
    def train(wrap):
        net = nn.Linear(2, 1)
        optimizer = optim.SGD(net.parameters(), 0.1, momentum=0.5)
        step = wrap(lambda x: (net(x).sum().backward(), optimizer.step(), x.data_ptr()))
        for _ in range(2):
            step(torch.randn(4, 2))
        return state_of(net, optimizer)

    with pytest.warns(UserWarning, match="eager code"):
        compare(train, 4)


def test_writes_increment_the_versions_that_eager_code_does():
    def train(wrap):
        norm, (a, b, c) = nn.BatchNorm1d(2), (torch.ones(2) for _ in range(3))
        step = wrap(lambda x, c: (norm(x).detach(), a.add_(1), b.data.add_(1), c[0].add_(1))[0])
        for _ in range(3):
            step(torch.randn(4, 2), c)
        tensors = [a, b, c, *norm.buffers()]
        before = [x._version for x in tensors]
        step(torch.randn(4, 2), c)
        return [x._version > old for x, old in zip(tensors, before)]

    compare(train, 2)


def test_parts_of_one_storage_are_aliases_only_where_they_overlap():
    def train(wrap):
        flat = torch.arange(12.0)
        first, second = flat[:4], flat[4:8]
        step = wrap(lambda x: (first.add_(1), second.mul_(2), x + 0)[2])
        starts = [8, 8, 8, 8, 2, 2, 8, 3, 8]
        return [step(flat[start : start + 4]) for start in starts], flat

    compare(train, 4)


def test_a_written_tensor_that_moves_onto_another_is_noticed():
    def train(wrap):
        a, b = torch.ones(2), torch.ones(2)
        step = wrap(lambda: (a.add_(1), b * 2)[1])
        results = [step() for _ in range(4)]
        a.data = b.data
        return results, step(), a

    compare(train, 3)


def test_the_work_of_a_call_is_linear_in_the_tensors_written():
    def python_lines(count):
        tensors = [torch.ones(2) for _ in range(count)]
        step = plait.compile(lambda xs: torch._foreach_mul_(xs, 0.5) and None, "aten")
        for _ in range(3):
            step(tensors)
        lines, previous = [], sys.gettrace()

        def note(*_):
            lines.append(0)
            return note

        fresh = [x.clone() for x in tensors]
        sys.settrace(note)
        try:
            step(fresh)
        finally:
            sys.settrace(previous)
        return len(lines)

    assert python_lines(80) < 8 * python_lines(10)
