"""One of two gloo processes. Each case trains twice, compiled and not, and compares the runs."""

import contextlib
import datetime
import json
import sys
import traceback
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import plait

CASES = {}
STEPS = 8


def case(most_runs=3, warning=None):
    """Register `train(wrap, rank)`, whose wrapped step may run its Python `most_runs` times.

    It must give no warning, or else one that contains `warning`. An empty string allows any.
    """

    def register(train):
        def compare(rank):
            runs = []

            def compiled(step):
                return plait.compile(lambda *args: (runs.append(0), step(*args))[1], "aten")

            torch.manual_seed(rank)
            want = train(lambda step: step, rank)
            torch.manual_seed(rank)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                got = train(compiled, rank)
            assert_close(got, want)
            texts = [str(x.message) for x in caught]
            assert not texts if warning is None else warning in "".join(texts), texts
            assert len(runs) <= most_runs, len(runs)

        CASES[train.__name__] = compare

    return register


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(3, 1) for _ in range(3))

    def forward(self, x, heads=(0, 1, 2)):
        y = self.body(x)
        return sum(self.heads[i](y) for i in heads).square().mean()


def set_up(**options):
    model = DistributedDataParallel(Network(), **options)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def state_of(model):
    return model.state_dict(), [p.grad for p in model.parameters()]


def usual_step(model, optimizer):
    def step(x, *heads):
        optimizer.zero_grad()
        loss = model(x, *heads)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return step


def usual_run(wrap, model, optimizer):
    step = wrap(usual_step(model, optimizer))
    return [step(torch.randn(4, 2)) for _ in range(STEPS)], state_of(model)


@case(most_runs=5)
def ranks_trace_at_different_calls(wrap, rank):
    model, optimizer = set_up()
    step = wrap(usual_step(model, optimizer))
    sizes = [4, 4, 4, 4, 4, 4, 4, 9] if rank else [3, 3, 3, 5, 6, 7, 3, 2]
    return [step(torch.randn(n, 2)) for n in sizes], state_of(model)


@case()
def only_one_rank_compiles(wrap, rank):
    return usual_run(wrap if rank else lambda step: step, *set_up(gradient_as_bucket_view=True))


@case()
def communication_hook(wrap, rank):
    model, optimizer = set_up(bucket_cap_mb=1e-5)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return usual_run(wrap, model, optimizer)


@case()
def accumulation_inside_the_step(wrap, rank):
    # In older PyTorch, a second pass's broadcast invalidates the buffers that the first saved.
    names = DistributedDataParallel._sync_buffers.__code__.co_names
    options = {} if "_unsafe_preserve_version_counter" in names else {"broadcast_buffers": False}
    model, optimizer = set_up(find_unused_parameters=True, **options)

    @wrap
    def step(xs):
        with model.no_sync():
            model(xs[0], [0]).backward()
        (model(xs[1], [1]) + model(xs[2], [1])).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(STEPS):
        step(torch.randn(3, 4, 2))
    return state_of(model)


@case(most_runs=6)
def accumulation_around_the_step(wrap, rank):
    model, optimizer = set_up()
    step = wrap(lambda x: model(x).backward())
    for i in range(12):
        with contextlib.nullcontext() if i % 3 == 2 else model.no_sync():
            step(torch.randn(4, 2))
        if i % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return state_of(model)


@case(most_runs=STEPS, warning="")
def ranks_use_different_parameters(wrap, rank):
    model, optimizer = set_up(find_unused_parameters=True)
    step = wrap(usual_step(model, optimizer))
    losses = [step(torch.randn(4, 2), [i // 3 if rank else 0]) for i in range(STEPS)]
    return losses, state_of(model)


@case(most_runs=30, warning="")
def a_guard_fails_on_one_rank_after_the_exchange(wrap, rank):
    model, optimizer = set_up()

    @wrap
    def step(x, count):
        optimizer.zero_grad()
        model(x).backward()
        if model.module.heads[0].bias.grad.isfinite():
            optimizer.step()
        return [1] * int(count)

    counts = [torch.tensor(max(i, 3) * rank) for i in range(20)]
    return [step(torch.randn(4, 2), count) for count in counts], state_of(model)


@case(most_runs=5)
def backward_outside_and_evaluation(wrap, rank):
    model, optimizer = set_up()
    forward, losses = wrap(model), []
    for i in range(STEPS):
        model.train(i < 6)
        optimizer.zero_grad()
        losses.append(forward(torch.randn(4, 2)))
        losses[-1].backward()
        optimizer.step()
    return losses, state_of(model)


@case()
def forces_and_a_hook(wrap, rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 3), nn.Tanh()))
    model.module[0].weight.register_hook(lambda grad: 2 * grad)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @wrap
    def step(x):
        optimizer.zero_grad(set_to_none=False)
        x = x.detach().requires_grad_()
        (forces,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        forces.square().mean().backward()
        optimizer.step()

    for _ in range(STEPS):
        step(torch.randn(4, 2))
    model(torch.ones(2)).sum().backward()
    return state_of(model)


@case(most_runs=5)
def adam_and_a_reduced_metric(wrap, rank):
    model = DistributedDataParallel(Network())
    inner = usual_step(model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-4))

    @wrap
    def step(x):
        loss = inner(x).detach()
        dist.all_reduce(loss)
        return loss.item()

    sizes = [4, 4, 4, 4, 4, 5, 6] if rank else [3] * 7
    return [step(torch.randn(n, 2)) for n in sizes], state_of(model)


@case(most_runs=2 * STEPS, warning="static_graph")
def static_graph_runs_eagerly(wrap, rank):
    return usual_run(wrap, *set_up(static_graph=True))


@case(most_runs=2 * STEPS, warning="")
def one_rank_falls_back_after_the_broadcast(wrap, rank):
    model, _ = set_up()

    @wrap
    def step(x):
        loss = model(x)
        if rank:
            x.data_ptr()
        loss.backward()

    for _ in range(4):
        step(torch.randn(4, 2))
    return state_of(model)


def main(rank, store, *selected):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=int(rank))
    for name in selected or CASES:
        try:
            CASES[name](int(rank))
            outcome = None
        except Exception:
            outcome = traceback.format_exc()
        print(json.dumps([name, outcome]), flush=True)
    dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
