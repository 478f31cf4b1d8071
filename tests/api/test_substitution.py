"""No name that is given to `functional_call` is ignored in silence."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import plait
from plait import functional_call, grad, vmap

COMPUTED = {
    "orthogonal": parametrizations.orthogonal,
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm_hook": nn.utils.weight_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "error::UserWarning")
@pytest.mark.parametrize("name", COMPUTED)
def test_weight_that_the_module_computes_is_replaced_by_its_plain_name(name):
    model = nn.Sequential(COMPUTED[name](nn.Linear(3, 3)), nn.Tanh()).eval()
    x, weights = torch.randn(3), torch.randn(2, 3, 3)
    before = model(x)
    slopes = vmap(grad(lambda w: functional_call(model, {"0.weight": w}, x).sum()))
    want = loop(derivative(lambda w: F.linear(x, w, model[0].bias).tanh().sum()), weights)
    check(slopes(weights), want)
    check(plait.compile(slopes, "aten")(weights), want)
    check(model(x), before)


def test_cached_parametrization_is_neither_read_nor_changed():
    layer, other = (parametrizations.weight_norm(nn.Linear(3, 2)) for _ in range(2))
    x, want = torch.randn(3), other.weight.sum(1) + other.bias
    with parametrize.cached():
        before = layer(x)
        for state in dict(other.named_parameters()), {"weight": other.weight, "bias": other.bias}:
            check(functional_call(layer, state, torch.ones(3)), want)
        check(layer(x), before)


def test_tensor_like_weight():
    class Diagonal:
        def __init__(self, entries):
            self.entries = entries

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            x, weight, bias = args
            return x * weight.entries + bias

    layer, x, rows = nn.Linear(3, 3), torch.randn(3), torch.randn(2, 3)
    got = vmap(lambda row: functional_call(layer, {"weight": Diagonal(row)}, x))(rows)
    check(got, x * rows + layer.bias)


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
        self.listed = [self.inner.weight]

    @property
    def weight(self):
        return self.inner.weight

    def forward(self, x):
        return (self.listed[0] @ x).sum()


@pytest.mark.parametrize("name", ["weight", "inner"])
def test_property_and_submodule_are_refused(name):
    with pytest.raises(TypeError, match=f"(?s)'{name}' is a property or a submodule.*{__file__}"):
        functional_call(Indirect(), {name: torch.ones(2, 2)}, torch.ones(2))


def test_unknown_name_warns():
    with pytest.warns(UserWarning, match="has no 'wieght'"):
        functional_call(nn.Linear(2, 2), {"wieght": torch.ones(2, 2)}, torch.ones(2))


def test_weight_that_is_read_through_another_reference_warns():
    model, x = Indirect(), torch.ones(2)
    with pytest.warns(UserWarning, match="also reads its own 'inner.weight'"):
        grad(lambda w: functional_call(model, {"inner.weight": w}, x))(torch.ones(2, 2))


def test_dynamo_traces_the_call():
    layer, x, weight = nn.Linear(2, 2), torch.randn(2), torch.randn(2, 2)

    @torch.compile(backend="eager", fullgraph=True)
    def call(weight):
        return functional_call(layer, {"weight": weight}, x)

    check(call(weight), F.linear(x, weight, layer.bias))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_weight_of_a_scripted_child_is_refused():
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(RuntimeError, match="is in a Jitted module"):
        functional_call(model, {"0.weight": torch.ones(2, 2)}, torch.ones(2))
