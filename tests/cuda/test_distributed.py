"""Process groups of one rank, with its tensors on a GPU."""

import pytest
import torch
import torch.distributed as dist
from oracles import check, loop, weight_grads
from torch import nn

import plait
from plait import _torch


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


@pytest.mark.two_gpus
def test_messages_go_to_the_gpu_that_the_rank_uses(process_group, monkeypatch):
    monkeypatch.setattr(
        dist.distributed_c10d, "_get_object_coll_device", lambda _: "cuda"
    )  # NCCL's
    own = torch.device("cuda:1")
    assert _torch.message_device(None, [torch.ones(1), torch.ones(1, device=own)]) == own
    assert _torch.message_device(None) == own  # as when a rank reports its error
