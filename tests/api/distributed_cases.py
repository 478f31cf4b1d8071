"""What each of two ranks runs for `test_distributed.py`: `python distributed_cases.py RANK STORE`.

A case asserts on every rank. Its expected value is what one process computes in a loop.
"""

import copy
import datetime
import json
import sys
import traceback
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import plait
from plait.distributed import vmap

CASES = {}
AS_IT_IS = {"eager": lambda f: f, "compiled": plait.compile}


def case(**tables):
    """Register a function once for each row of each table."""

    def register(function, name=None, tables=tables):
        name = name or function.__name__
        if not tables:
            CASES[name] = function
            return
        (key, rows), *rest = tables.items()
        for label, row in rows.items() if isinstance(rows, dict) else zip(rows, rows):
            register(partial(function, **{key: row}), f"{name}-{label}", dict(rest))

    return register


def model(w, x):
    return torch.tanh(w @ x).square()


def looped(w, xs):
    return torch.stack([model(w, x) for x in xs]) if len(xs) else (xs @ w.T)


REDUCTIONS = {None: lambda y: y, "sum": lambda y: y.sum(0), "mean": lambda y: y.mean(0)}


@case(size=[0, 1, 4, 5], reduce=[None, "sum"], chunk=[None, 2])
def results_and_gradients(size, reduce, chunk):
    w, xs = torch.randn(2, 3, requires_grad=True), torch.randn(size, 3, requires_grad=True)
    got = vmap(lambda x: model(w, x), reduce=reduce, chunk_size=chunk)(xs)
    want = REDUCTIONS[reduce](looped(w, xs))
    seed = torch.randn_like(want)
    assert_close(got, want)
    assert_close(torch.autograd.grad(got, (w, xs), seed), torch.autograd.grad(want, (w, xs), seed))


@case(outer={"rev": plait.jacrev, "fwd": plait.jacfwd}, reduce=[None, "mean"], finish=AS_IT_IS)
def second_derivatives(outer, reduce, finish):
    w, xs = torch.randn(2, 3), torch.randn(3, 3)
    second = finish(
        outer(plait.grad(lambda w: vmap(model, (None, 0), reduce=reduce)(w, xs).prod()))
    )
    for _ in range(2):
        assert_close(second(w), hessian(lambda w: REDUCTIONS[reduce](looped(w, xs)).prod(), w))
        w = w + 0.1


@case(finish=AS_IT_IS)
def per_example_gradients_and_laplacians(finish):
    w, xs = torch.randn(2, 3), torch.randn(5, 3)

    def f(w, x):
        return model(w, x).sum()

    got = finish(vmap(plait.grad(f), (None, 0)))(w, xs)
    assert_close(got, torch.stack([jacobian(partial(f, x=x), w) for x in xs]))
    got = vmap(finish(plait.laplacian(partial(f, w))))(xs)
    assert_close(got, torch.stack([hessian(partial(f, w), x).trace() for x in xs]))


@case()
def trees_axes_and_dtypes():
    w, xs = torch.randn(2), torch.randn(3, 5, dtype=torch.complex128)

    def f(x):
        return {"conj": x.conj(), "flag": x.real > 0, "unbatched": 2 * w, "empty": x[:0]}

    dims = {"conj": 1, "flag": 0, "unbatched": None, "empty": 0}
    want = {"conj": xs.conj(), "flag": xs.real.T > 0, "unbatched": 2 * w, "empty": xs.T[:, :0]}
    assert_close(vmap(f, 1, dims)(xs), want)
    sums = {name: y if dims[name] is None else y.sum(dims[name]) for name, y in want.items()}
    assert_close(vmap(f, 1, dims, reduce="sum")(xs), sums)


@case()
def each_rank_computes_only_its_share():
    rows = torch.arange(5.0)[:, None]
    marked = vmap(lambda x: x + dist.get_rank() * 100)(rows)
    assert marked.flatten().tolist() == [0, 1, 2, 103, 104]


@case()
def inside_a_plain_vmap():
    ws, xs = torch.randn(4, 2, 3), torch.randn(3, 3)
    got = plait.vmap(lambda w: vmap(partial(model, w))(xs))(ws)
    assert_close(got, torch.stack([looped(w, xs) for w in ws]))


@case(reduce=[None, "mean"])
def python_branches(reduce):
    def f(x):
        return x.sin() if x.sum() > 0 else x * x

    xs = torch.randn(7, 2)
    assert_close(vmap(f, reduce=reduce)(xs), REDUCTIONS[reduce](torch.stack([f(x) for x in xs])))


@case()
def random_numbers_are_those_of_one_process():
    def f(x):
        return x + torch.randn(2)

    state = torch.get_rng_state()
    got = vmap(f, randomness="different")(torch.zeros(5, 2))
    torch.set_rng_state(state)
    assert_close(got, plait.vmap(f, randomness="different")(torch.zeros(5, 2)))
    assert len(got.unique()) == 10


@case()
def a_group_of_ones_own():
    pair, alone = dist.new_group([0, 1]), dist.new_group([0])
    xs = torch.randn(3)
    assert_close(vmap(torch.sin, group=pair)(xs), xs.sin())
    if dist.get_rank() == 0:
        assert_close(vmap(torch.sin, group=alone)(xs), xs.sin())
    else:
        with pytest.raises(ValueError, match="not a member"):
            vmap(torch.sin, group=alone)(xs)


# Collectives. Each row has the call, and what it gives rank `r` in terms of all ranks' values.


def written(call, shape=None):
    def collective(x):
        target = x.clone() if shape is None else x.new_zeros(shape)
        call(target, x)
        return target

    return collective


def listed(x):
    parts = [torch.zeros_like(x), torch.zeros_like(x)]
    dist.all_gather(parts, x, async_op=True).wait()
    return torch.cat(parts)


def into_a_blank(x):
    target = torch.zeros(2) if dist.get_rank() else x.clone()
    dist.broadcast(target, 0)
    return target


def scattered(x):
    target = torch.zeros(2)
    dist.scatter(target, [x, 2 * x] if dist.get_rank() else None, 1)
    return target


def world():
    return dist.group.WORLD


COLLECTIVES = {
    "all_reduce": (written(lambda y, x: dist.all_reduce(y)), lambda xs, r: xs.sum(0)),
    "max": (written(lambda y, x: dist.all_reduce(y, dist.ReduceOp.MAX)), lambda xs, r: xs.amax(0)),
    "reduce": (written(lambda y, x: dist.reduce(y, 1)), lambda xs, r: xs.sum(0) if r else xs[0]),
    "broadcast": (written(lambda y, x: dist.broadcast(y, 1)), lambda xs, r: xs[1]),
    "into_a_blank": (into_a_blank, lambda xs, r: xs[0]),
    "scatter": (scattered, lambda xs, r: xs[1] * (r + 1)),
    "all_gather": (listed, lambda xs, r: xs.flatten()),
    "into_tensor": (written(dist.all_gather_into_tensor, 4), lambda xs, r: xs.flatten()),
    "reduce_scatter": (written(dist.reduce_scatter_tensor, 1), lambda xs, r: xs.sum(0)[r : r + 1]),
    "all_to_all": (written(dist.all_to_all_single), lambda xs, r: xs[:, r]),
    "nn_all_reduce": (lambda x: differentiable.all_reduce(x), lambda xs, r: xs.sum(0)),
    "nn_broadcast": (lambda x: differentiable.broadcast(x.clone(), 0), lambda xs, r: xs[0]),
    "nn_all_gather": (
        lambda x: torch.cat(differentiable.all_gather(x)),
        lambda xs, r: xs.flatten(),
    ),
    "functional": (lambda x: functional.all_reduce(x, "avg", world()), lambda xs, r: xs.mean(0)),
    "functional_gather": (
        lambda x: functional.all_gather_tensor(x, 0, world()),
        lambda xs, r: xs.flatten(),
    ),
}


@case(pair=COLLECTIVES, finish=AS_IT_IS)
def collective(pair, finish):
    call, meaning = pair
    rank, batches = dist.get_rank(), torch.randn(3, 2, 2)  # examples, ranks, elements

    def loss(x):
        return (call(x.sin()) * x[0]).square().sum()

    def loss_of(r, xs):
        return (meaning(xs.sin(), r) * xs[r, 0]).square().sum()

    gradients, losses = finish(plait.vmap(plait.grad_and_value(loss)))(batches[:, rank])
    assert_close(losses, torch.stack([loss_of(rank, xs) for xs in batches]))
    want = [jacobian(lambda xs: loss_of(0, xs) + loss_of(1, xs), xs)[rank] for xs in batches]
    assert_close(gradients, torch.stack(want))


@case()
def forward_mode_and_backward_through_a_collective():
    rank, xs, vs = dist.get_rank(), torch.randn(2, 3), torch.randn(2, 3)
    summed = COLLECTIVES["all_reduce"][0]
    _, tangent = plait.jvp(lambda x: summed(x.sin()), (xs[rank],), (vs[rank],))
    assert_close(tangent, (xs.cos() * vs).sum(0))
    x = xs[rank].requires_grad_()
    plait.vmap(lambda x: summed(x.sin()))(x).backward(vs[rank])
    assert_close(x.grad, x.cos() * vs.sum(0))
    # Reverse mode adds up the ranks' outputs, even where forward mode would be cheaper.
    slopes = plait.jacrev(lambda x: summed(x * (rank + 1)).expand(9))(torch.ones(1))
    assert_close(slopes, torch.full((9, 1), 2.0 * (rank + 1)))


@case()
def a_guard_that_would_miss_on_one_rank():
    @plait.compile
    def f(x):
        dist.barrier()
        return COLLECTIVES["all_reduce"][0](x) * (2 if x > 0 else 3)

    for xs in [1.0, 2.0], [1.0, 4.0], [5.0, -1.0], [6.0, 7.0]:
        x = xs[dist.get_rank()]
        assert f(torch.tensor(x)) == sum(xs) * (2 if x > 0 else 3)


# DistributedDataParallel


class Network(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        self.spare = nn.Linear(1, 1) if has_spare else None
        self.register_buffer("scale", torch.tensor(1.5))

    def forward(self, x):
        return self.layers(x).sum() * self.scale


def penalty(network):
    return plait.vmap(plait.grad(network))


WRAPPINGS = {
    "outside": lambda ddp, net: penalty(ddp(net)),
    "compiled_module": lambda ddp, net: penalty(ddp(plait.compile(net))),
    "compiled_outside": lambda ddp, net: plait.compile(penalty(ddp(net))),
    "inside": lambda ddp, net: ddp(plait.compile(Penalty(net))),
}


class Penalty(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, xs):
        return penalty(self.network)(xs)


@case(wrap=WRAPPINGS, has_spare=[False, True])
def data_parallel_training(wrap, has_spare):
    network = Network(has_spare)
    network.layers[2].bias = None  # the input's gradient does not depend on it
    alone = copy.deepcopy(network)
    slopes = wrap(partial(DistributedDataParallel, find_unused_parameters=has_spare), network)
    for _ in range(4):
        batches = torch.randn(2, 3, 2)
        slopes(batches[dist.get_rank()]).square().mean().backward()
        rows = [jacobian(alone, x, create_graph=True) for x in batches.flatten(0, 1)]
        torch.stack(rows).square().mean().backward()
        with torch.no_grad():
            for got, want in zip(network.layers.parameters(), alone.layers.parameters()):
                assert_close(got.grad, want.grad)
                for parameter in got, want:
                    parameter -= 0.1 * parameter.grad
                    parameter.grad = None


@case()
def per_example_gradients_of_a_wrapped_module():
    wrapper, xs = DistributedDataParallel(Network(False)), torch.randn(2, 3, 2)[dist.get_rank()]
    values = {name: p.detach() for name, p in wrapper.named_parameters()}
    gradient = plait.grad(lambda values, x: plait.functional_call(wrapper, values, x))
    got = plait.vmap(gradient, (None, 0))(values, xs)
    rows = [torch.autograd.grad(wrapper.module(x), list(wrapper.parameters())) for x in xs]
    assert_close(list(got.values()), [torch.stack(column) for column in zip(*rows)])


@case(wrap=AS_IT_IS)
def a_wrapper_with_device_ids(wrap):
    net, xs = nn.Linear(2, 1), torch.randn(2, 3, 2)
    wrapper = DistributedDataParallel(net)
    # A module on a GPU gets these from its constructor.
    wrapper.device_ids, wrapper.use_side_stream_for_tensor_copies = [0], False
    want = torch.autograd.grad(net(xs).square().sum() / 2, list(net.parameters()))
    wrap(plait.vmap(wrapper))(xs[dist.get_rank()]).square().sum().backward()
    assert_close([p.grad for p in net.parameters()], list(want))


# Failures. Other cases run after each one, which shows that the ranks are synchronized again.


def fails_in_python(x, index):
    if dist.get_rank() == 1:
        raise IndexError("only here")
    return x * x


@case(
    f={"tracing": fails_in_python, "running": lambda x, index: x[index]},
    outer={"plain": lambda f: f, "grad": plait.grad, "compiled": plait.compile},
)
def an_exception_on_one_rank(f, outer):
    indices = torch.tensor([0, 1, 0, 7])
    kind, text = (IndexError, "") if dist.get_rank() else (RuntimeError, "Rank 1 raised IndexError")
    with pytest.raises(kind, match=text or None):
        outer(lambda xs: vmap(f)(xs, indices).square().sum())(torch.ones(4, 2))


def reads_on_one_rank(x):
    dist.all_reduce(x)
    return x + (dist.get_rank() and x.sum().item())


def splits_on_one_rank(x):
    y = x.clone() if x > 0 else -x
    dist.all_reduce(y)
    return y


MISTAKES = {
    "sizes": (lambda r: vmap(torch.sin)(torch.ones(3 + r)), "out of step"),
    "read": (
        lambda r: plait.vjp(lambda x: reads_on_one_rank(2 * x), torch.ones(2)),
        "Python reads",
    ),
    "split": (lambda r: plait.vmap(splits_on_one_rank)(torch.tensor([1.0, 1 - 2 * r])), "split"),
    "nested": (lambda r: vmap(vmap(torch.sin))(torch.ones(2, 2)), "cannot stand inside"),
    "collective": (lambda r: vmap(listed)(torch.ones(2, 2)), "cannot stand inside"),
    "send": (lambda r: plait.vmap(lambda x: dist.send(x, 1 - r))(torch.ones(2)), "not supported"),
}


@case(mistake=MISTAKES)
def a_mistake_is_an_error_on_every_rank(mistake):
    call, text = mistake
    with pytest.raises(RuntimeError, match=text):
        call(dist.get_rank())
    assert_close(vmap(torch.sin, reduce="sum")(torch.ones(3)), 3 * torch.ones(()).sin())


def main(rank, store, *selected):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=int(rank))
    for name, function in CASES.items():
        if selected and not name.startswith(selected):
            continue
        torch.manual_seed(0)
        try:
            function()
            outcome = None
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        print(json.dumps([name, outcome]), flush=True)
    if rank == "1":
        raise SystemExit("Rank 1 leaves without a word, and rank 0 must not wait for it.")
    vmap(torch.sin)(torch.ones(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
