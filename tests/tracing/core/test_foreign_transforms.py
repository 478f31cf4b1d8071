"""plait's transforms inside those of `torch.func`."""

import pytest
import torch
from oracles import check

import plait


def test_an_argument_that_pytorch_maps_is_differentiated():
    x = torch.randn(5)
    check(torch.func.vmap(plait.grad(torch.sin))(x), x.cos())


def test_closing_over_a_tensor_that_pytorch_maps_is_an_error():
    def slope(scale):
        return plait.grad(lambda x: (x * scale).sin().sum())(torch.ones(3))

    with pytest.raises(NotImplementedError, match="inside a transform of torch"):
        torch.func.vmap(slope)(torch.randn(2, 3))
