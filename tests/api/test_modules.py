"""Modules as functions of their state, and ensembles of them."""

import copy

import pytest
import torch
from oracles import check, weight_grads
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune, spectral_norm, weight_norm

import plait
from plait import functional_call, grad, vmap


def normalised(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Tanh())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


MODELS = pytest.mark.parametrize("make", [normalised, Tied])


@MODELS
def test_gradients_and_buffers_match_eager(make):
    net, x = make(), torch.randn(5, 2)
    fn, params, buffers = plait.make_functional_with_buffers(net)
    twin = copy.deepcopy(net)
    by_name = grad(lambda p: functional_call(twin, p, x).exp().sum())(dict(twin.named_parameters()))
    got = grad(lambda p: fn(p, buffers, x).exp().sum())(params)
    want = weight_grads(net(x).exp().sum(), net)
    check((got, tuple(by_name.values())), (want, want))
    check((buffers, tuple(twin.buffers())), (tuple(net.buffers()),) * 2)


def test_untied_on_request():
    net, x, weight = Tied(), torch.randn(2), torch.randn(2, 2)
    got = functional_call(net, {"first.weight": weight}, x, tie_weights=False)
    check(got, net.second((weight @ x + net.first.bias).tanh()))
    assert net.first.weight is net.second.weight


def test_a_module_gets_its_state_back_after_an_error():
    net = Tied()
    weight = net.first.weight
    with pytest.raises(RuntimeError):
        functional_call(net, {"first.weight": torch.ones(7, 7)}, torch.ones(2))
    assert net.first.weight is weight is net.second.weight


@MODELS
def test_an_ensemble_matches_its_members(make):
    nets, x = [make() for _ in range(3)], torch.randn(5, 2)
    params, buffers = plait.stack_module_state(nets)
    fn, *state = plait.combine_state_for_ensemble(nets)
    blank = copy.deepcopy(nets[0]).to("meta") if make is normalised else nets[0]
    got = vmap(lambda *state: functional_call(blank, state, x))(params, buffers)
    want = torch.stack([net(x) for net in nets])
    check((got, vmap(fn, (0, 0, None))(*state, x)), (want, want))
    got.exp().sum().backward()
    want.exp().sum().backward()
    for name, stack in params.items():
        check(stack.grad, torch.stack([net.get_parameter(name).grad for net in nets]))
    for name, stack in buffers.items():
        check(stack, torch.stack([net.get_buffer(name) for net in nets]))


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
def test_functional_init_makes_the_models_that_a_loop_would(shape):
    x = torch.randn(5, 2)
    torch.manual_seed(1)
    weights, buffers, fn, names, _ = plait.functional_init_with_buffers(normalised, shape)(4)
    plain, call, _ = plait.functional_init(nn.Linear, shape)(2, 4)
    torch.manual_seed(1)
    count = torch.Size(shape).numel()
    nets = [normalised(4) for _ in range(count)] + [nn.Linear(2, 4) for _ in range(count)]
    for _ in shape:
        fn, call = vmap(fn, (0, 0, None)), vmap(call, (0, None))
    got = torch.stack([fn(weights, buffers, (x,)), call(plain, (x,))])
    check(got, torch.stack([net(x) for net in nets]).reshape(2, *shape, 5, 4))
    assert names == ("0.weight", "0.bias", "1.weight", "1.bias")


def test_batch_norm_without_running_statistics_maps_in_any_mode():
    net, x = normalised(), torch.randn(4, 5, 2)
    want = torch.stack([copy.deepcopy(net)(batch) for batch in x])
    assert plait.replace_all_batch_norm_modules_(net) is net and not list(net.buffers())
    check(vmap(net.eval())(x), want)


class Attending(nn.Module):
    """It reads the pruned weight of `out_proj`, but never calls that layer."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(2, 1)
        prune.random_unstructured(self.attention.out_proj, "weight", 0.5)

    def forward(self, x):
        return self.attention(x, x, x)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = weight_norm(nn.GRU(2, 2), "weight_hh_l0")

    def forward(self, x):
        return self.cell(x)[0]


def tied_and_pruned():
    net = Tied()
    prune.random_unstructured(net.second, "weight", 0.5)
    return net


COMPUTED = {
    "pruned": lambda: prune.random_unstructured(nn.Linear(2, 3), "weight", 0.5),
    "pruned_projection": Attending,
    "tied_and_pruned": tied_and_pruned,
    "weight_norm_hook": lambda: weight_norm(nn.Linear(2, 3)),
    "weight_norm_of_a_gru": Recurrent,
    "spectral_norm_hook": lambda: spectral_norm(nn.Linear(2, 3)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(2, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(2, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(2, 2), orthogonal_map="cayley"),
}


@pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", COMPUTED)
def test_an_ensemble_with_computed_weights_matches_its_members(name):
    nets, x = [COMPUTED[name]() for _ in range(2)], torch.randn(5, 2)
    fn, params, buffers = plait.combine_state_for_ensemble(nets)
    stacks = plait.stack_module_state(nets)
    by_position = vmap(grad(lambda p, b: fn(p, b, x).sin().sum()))
    by_name = vmap(grad(lambda p, b: functional_call(nets[0], (p, b), x).sin().sum()))
    by_position = plait.compile(by_position, "aten")
    for _ in range(1 if name == "pruned_projection" else 3):  # its eager history serves once
        got = by_position(params, buffers), tuple(by_name(*stacks).values())
        want = [weight_grads(net(x).sin().sum(), net) for net in nets]
        check(got, (tuple(map(torch.stack, zip(*want))),) * 2)
    check(buffers, tuple(map(torch.stack, zip(*[net.buffers() for net in nets]))))


def test_a_pruned_layer_keeps_its_own_weight():
    layer = prune.random_unstructured(nn.Linear(2, 3), "weight", 0.5)
    weight = layer.weight
    vmap(lambda w: functional_call(layer, {"weight_orig": w}, torch.ones(2)))(torch.randn(4, 3, 2))
    assert layer.weight is weight


def test_members_must_agree_in_ties_and_parametrizations():
    untied = Tied()
    untied.second = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="same tied weights"):
        plait.stack_module_state([Tied(), untied])
    steps = nn.Tanh(), nn.ReLU()
    nets = [parametrize.register_parametrization(nn.Linear(2, 2), "bias", step) for step in steps]
    with pytest.raises(RuntimeError, match="same parametrizations"):
        plait.combine_state_for_ensemble(nets)
