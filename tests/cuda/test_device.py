"""What the other tests assume of CUDA, in eager code. On a GPU, this checks the pretend device."""

import copy
import ctypes
import threading

import pretend_cuda
import pytest
import torch
from oracles import check
from torch import nn

WAITING = {
    "item": lambda x: x[0].item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(3).cuda(),
    "mask": lambda x: x[x > 0],
    "cpu_index": lambda x: x[torch.tensor([0, 1])],
}
REFUSED = {
    "cpu_vector": lambda x: x + torch.ones(3),
    "cuda_scalar": lambda x: x[0] + torch.ones(3),
    "cat": lambda x: torch.cat([x, torch.ones(3)]),
    "gather": lambda x: x.gather(0, torch.tensor([0])),
    "cpu_generator": lambda x: x.normal_(generator=torch.Generator()),
    "integer_product": lambda x: x.long()[None] @ x.long()[:, None],
}


@pytest.mark.parametrize("fn", WAITING.values(), ids=WAITING)
def test_what_waits_for_the_device(fn, no_synchronisation):
    x = torch.ones(3, device="cuda")
    with no_synchronisation():
        assert (x.sin() * torch.tensor(2.0)).sum().is_cuda
        with pytest.raises(RuntimeError, match="synchronizing"):
            fn(x)


@pytest.mark.parametrize("fn", REFUSED.values(), ids=REFUSED)
def test_what_the_device_refuses(fn):
    with pytest.raises(RuntimeError, match=r"device|not implemented"):
        fn(torch.ones(3, device="cuda"))


@pytest.mark.two_gpus
def test_two_devices():
    with torch.cuda.device(1):
        x = torch.ones(3, device="cuda")
    assert x.sin().device == torch.device("cuda:1")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3, device="cuda")


def test_the_device_has_its_own_generator():
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(9, device="cuda") for _ in range(2))
    assert torch.equal(host, torch.get_rng_state()) and not torch.equal(first, second)
    own = torch.Generator("cuda").set_state(state)
    assert torch.equal(first, torch.rand(9, device="cuda", generator=own))


def test_backward_runs_on_another_thread():
    x, threads = torch.ones(3, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert threads != [threading.get_ident()] and x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("layer", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells_agree_with_the_cpu(layer):
    def gradients(cell, x):
        state = cell(x, cell(x))
        loss = sum(part.sin().sum() for part in state)
        return [g.cpu() for g in (loss, *torch.autograd.grad(loss, list(cell.parameters())))]

    cell, x = layer(3, 4), torch.randn(2, 3)
    check(gradients(copy.deepcopy(cell).cuda(), x.cuda()), gradients(cell, x))


@pytest.mark.device_side_assert
@pytest.mark.parametrize("fn", [lambda x: x[x.long() + 2], lambda x: torch._assert_async(x[0] < 0)])
def test_a_kernel_that_fails_is_a_device_side_assert(fn):
    with pytest.raises(RuntimeError, match="device-side assert"):
        fn(torch.ones(3, device="cuda"))


@pytest.mark.pretend_gpu
def test_the_pretend_device_counts_and_has_the_hosts_memory():
    before = pretend_cuda.counts()
    x = torch.ones(3).cuda().exp()
    ctypes.c_double.from_address(x.data_ptr()).value = 5
    assert x[0].item() == 5
    assert [new - old for new, old in zip(pretend_cuda.counts(), before)] == [1, 1, 0, 2]
