"""Recurrent layers and cells on CUDA, which PyTorch sends to cuDNN or to fused kernels."""

import copy

import pytest
import torch
from oracles import check, derivative, loop
from torch import nn
from torch.nn.utils import rnn

import plait

# A slow fallback warns.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*without cuDNN")

DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = {
    "lstm": lambda: nn.LSTM(2, 3, batch_first=True, **DEEP),
    "projected": lambda: nn.LSTM(2, 3, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(2, 3, **DEEP),
    "tanh": lambda: nn.RNN(2, 3, bias=False),
    "relu": lambda: nn.RNN(2, 3, nonlinearity="relu"),
}
CELLS = {
    "lstm_cell": lambda: nn.LSTMCell(2, 3),
    "gru_cell": lambda: nn.GRUCell(2, 3),
    "lstm_without_bias": lambda: nn.LSTMCell(2, 3, bias=False),
    "gru_without_bias": lambda: nn.GRUCell(2, 3, bias=False),
}


def on_both(make):
    """The same module on the CPU, where it has every derivative, and on CUDA."""
    module = make()
    return module, copy.deepcopy(module).cuda()


def total(results):
    return sum(y.sin().sum() for y in plait.tree.leaves(results))


@pytest.mark.parametrize("make", CELLS.values(), ids=CELLS)
def test_a_cell_is_batched_and_has_second_derivatives(make):
    def loss(cell):
        return lambda x: total(cell(x, cell(x * 2)))

    (reference, cell), xs = on_both(make), torch.randn(3, 2, 2)
    check(
        plait.vmap(plait.hessian(loss(cell)))(xs.cuda()).cpu(),
        loop(derivative(loss(reference), 2), xs),
    )

    def by_autograd(x, cell=cell):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(cell)(x), [x, *cell.parameters()])

    got = plait.vmap(by_autograd)(xs.cuda())
    check([y[1].cpu() for y in got], list(by_autograd(xs[1], reference)))


@pytest.mark.parametrize("make", (LAYERS | CELLS).values(), ids=LAYERS | CELLS)
def test_batched_cotangents_pass_through_a_module_that_ran_outside(make):
    x = torch.randn(4, 2)

    def pullback(module, x):
        x = x.requires_grad_()
        y = plait.tree.leaves(module(x))[0]
        return y, lambda v: torch.autograd.grad(y, [x, *module.parameters()], v, retain_graph=True)

    reference, module = on_both(make)
    (y, want), (_, got) = pullback(reference, x.clone()), pullback(module, x.cuda())
    seeds = torch.randn(3, *y.shape)
    check([g[2].cpu() for g in plait.vmap(got)(seeds.cuda())], list(want(seeds[2])))


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_per_example_gradients_by_functional_call(make, monkeypatch, no_synchronisation):
    (reference, layer), xs = on_both(make), torch.randn(3, 3, 2, 2)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.is_cuda)
    loss = lambda weights, x: total(plait.functional_call(layer, weights, (x,)))  # noqa: E731
    gradients = plait.compile(plait.vmap(plait.grad(loss), in_dims=(None, 0)), "aten")
    arguments = dict(layer.named_parameters()), xs.cuda()
    gradients(*arguments)
    with no_synchronisation():
        got = gradients(*arguments)
    want = torch.autograd.grad(total(reference(xs[1])), list(reference.parameters()))
    check([y[1].cpu() for y in got.values()], list(want))


@pytest.mark.parametrize("longest", [4, 17], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("name", ["projected", "gru"])
def test_packed_sequences_of_unequal_lengths(name, longest):
    def loss(layer):
        def packed(x):
            y, state = layer(rnn.pack_padded_sequence(x, [longest, 2, 1]))
            return total([rnn.pad_packed_sequence(y)[0], state])

        return packed

    (reference, layer), xs = on_both(LAYERS[name]), torch.randn(2, longest, 3, 2)
    check(
        plait.vmap(plait.grad(loss(layer)))(xs.cuda()).cpu(), loop(derivative(loss(reference)), xs)
    )


def test_dropout_between_layers_follows_the_randomness_of_vmap():
    layer, xs = nn.GRU(2, 8, 2, dropout=0.5).cuda(), torch.ones(2, 3, 2, device="cuda")
    same, different = (
        plait.vmap(lambda x: layer(x)[0], randomness=kind)(xs) for kind in ("same", "different")
    )
    check(same[0], same[1])
    assert not torch.allclose(different[0], different[1])


@pytest.mark.parametrize("counts", [[], [2, 2, 1]], ids=["padded", "packed"])
@pytest.mark.parametrize(("mode", "kind"), [(2, nn.LSTM), (3, nn.GRU)])
def test_cudnns_operator_and_its_backward(mode, kind, counts):
    reference, layer = on_both(lambda: kind(2, 3, **DEEP))
    xs = torch.randn((3, 5, 2) if counts else (3, 4, 2, 2))

    def by_operator(x):
        state = x.new_zeros(4, 2, 3), x.new_zeros(4, 2, 3) if kind is nn.LSTM else None
        settings = mode, 3, 0, 2, False, 0.0, True, True, counts, None
        return total(torch._cudnn_rnn(x, [*layer.parameters()], 4, None, *state, *settings)[:3])

    def by_module(x):
        y, state = reference(rnn.PackedSequence(x, torch.tensor(counts)) if counts else x)
        return total([y.data if counts else y, state])

    def by_autograd(x):
        return torch.autograd.grad(by_operator(x := x.detach().requires_grad_()), x)[0]

    for gradient in plait.grad(by_operator), by_autograd:
        check(plait.vmap(gradient)(xs.cuda()).cpu(), loop(derivative(by_module), xs))


@pytest.mark.parametrize("steps", [3, 17])
def test_an_lstm_under_autocast_returns_half_precision(steps):
    layer = nn.LSTM(2, 3).to("cuda", torch.float32)
    xs = torch.randn(2, steps, 2, device="cuda", dtype=torch.float32)
    with torch.autocast("cuda"):
        got = plait.vmap(lambda x: layer(x)[0])(xs)
    assert got.dtype == torch.float16
    check(got.float(), loop(lambda x: layer(x)[0], xs), tol=1e-2)
