import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import plait


def best(x):
    return x.topk(5, sorted=False)


def test_compiled_code_breaks_ties_stably_even_on_aten():
    # The length changes, so the second call has no kernel.
    compiled = plait.compile(best)
    for length in 40, 41:
        x = torch.randint(3, (50, length)).double().requires_grad_()
        values, indices = compiled(x)
        assert torch.equal(indices, x.argsort(dim=1, descending=True, stable=True)[:, :5])
        (gradient,) = torch.autograd.grad(values, x, weights := torch.rand(50, 5))
        assert torch.equal(gradient, torch.zeros_like(x).scatter(1, indices, weights))


def test_a_pass_under_a_dispatch_mode_breaks_ties_stably():
    compiled, x = plait.compile(best), torch.randint(3, (50, 40)).double().requires_grad_()
    values, indices = compiled(x)
    with FlopCounterMode(display=False):
        assert torch.equal(compiled(x).indices, indices)
        (gradient,) = torch.autograd.grad(values, x, weights := torch.rand(50, 5).double())
    assert torch.equal(gradient, torch.zeros_like(x).scatter(1, indices, weights))
    recorded = make_fx(lambda x: compiled(x).indices)(torch.randn(50, 40).double())
    assert torch.equal(recorded(x), indices)


def test_a_compiled_sort_is_stable_even_on_aten():
    compiled = plait.compile(lambda x: x.argsort())
    for length in 40, 41:
        x = torch.randint(3, (50, length))
        assert torch.equal(compiled(x), x.argsort(stable=True))


def test_indices_that_python_reads_are_those_of_the_result():
    def reading(x):
        indices = best(x).indices
        return indices, torch.tensor(indices[0].tolist())

    x = torch.zeros(200, 40)
    indices, first = plait.compile(reading)(x)
    assert torch.equal(indices, best(x).indices) and torch.equal(first, indices[0])


def test_uncompiled_code_breaks_ties_as_pytorch_does():
    x = torch.randint(3, (50, 40)).float()
    assert torch.equal(plait.vmap(best)(x).indices, best(x).indices)
    assert torch.equal(plait.vmap(torch.argsort)(x), x.argsort())
