"""Autograd runs a GPU's backward pass on a thread of its own, which has none of plait's state."""

import pytest
import torch
import torch.distributed as dist
from oracles import check, derivative, loop, weight_grads
from torch import nn

import plait


def slope(x):
    with torch.inference_mode(False):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]


def accumulated(x):
    with torch.inference_mode(False):
        x = x.detach().requires_grad_()
        x.sin().sum().backward()
        return x.grad


@pytest.mark.parametrize("fn", [slope, accumulated])
def test_a_backward_pass_in_a_trace_stays_on_its_thread(fn):
    xs = torch.randn(4, 3, device="cuda")
    check(plait.vmap(fn)(xs), xs.cos())
    check(plait.compile(fn, "aten")(xs), xs.cos())
    assert torch.autograd.is_multithreading_enabled()


def test_a_backward_pass_knows_the_sizes_of_its_own_call():
    def fn(x):
        return (x[x > 0].sin().sum() * len(x) + x.repeat(2)[1:].cumsum(0).sum()).square()

    compiled = plait.compile(fn, "aten")
    xs = [torch.randn(n, device="cuda", requires_grad=True) for n in (8, 11, 14, 9, 20)]
    losses = [compiled(x) for x in xs]
    for x, got in zip(xs, torch.autograd.grad(sum(losses), xs, create_graph=True)):
        check(got, derivative(fn)(x))
        check(torch.autograd.grad(got.sum(), x, retain_graph=True)[0], derivative(fn, 2)(x).sum(0))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.real_gpu
def test_distributed_data_parallel_with_device_ids(process_group):
    net = nn.Linear(3, 1).cuda()
    wrapper, xs = nn.parallel.DistributedDataParallel(net, device_ids=[0]), torch.randn(4, 3)
    want = weight_grads(loop(net, xs.cuda()).square().sum(), net)
    for call in plait.vmap(wrapper), plait.compile(plait.vmap(wrapper), "aten"):
        net.zero_grad()
        call(xs).square().sum().backward()
        check([p.grad for p in net.parameters()], list(want))
