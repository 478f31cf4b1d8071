"""`nn.TransformerEncoder` gives padded positions what it gives them in a loop."""

import pytest
import torch
from oracles import check, derivative, loop
from torch import nn

import plait
from plait import grad, vmap

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "error:.*slow")

# The last example has padding in the middle of a row, which rules out the fast path.
PADDING = torch.tensor([[[0, 0, 1], [0, 0, 0]], [[0, 1, 1], [0, 0, 1]], [[0, 1, 0], [0, 0, 1]]]) > 0


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
    net = nn.TransformerEncoder(layer, 2, **options).eval()
    for weight in net.parameters():
        nn.init.normal_(weight)
    return net


@pytest.mark.parametrize("padding", [PADDING, torch.where(PADDING, -torch.inf, 0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": nn.LayerNorm(4).double()},
        {"mask_check": False},
        {"enable_nested_tensor": False},
    ],
)
def test_inference_matches_a_loop(options, padding):
    net, xs = encoder(**options), torch.randn(3, 2, 3, 4)

    def encode(x, padding):
        return net(
            x, src_key_padding_mask=padding if padding.dtype == torch.bool else padding.double()
        )

    compiled = plait.compile(vmap(encode), "aten")
    for is_grad_enabled in False, True, False:
        with torch.set_grad_enabled(is_grad_enabled):
            want = loop(encode, xs, padding)
            check((vmap(encode)(xs, padding), compiled(xs, padding)), (want, want))


def test_a_derivative_by_the_input_sees_the_padded_positions():
    net, x = encoder().requires_grad_(False), torch.randn(2, 3, 4)

    def loss(x):
        return net(x, src_key_padding_mask=PADDING[0]).sin().sum()

    check(grad(loss)(x), derivative(loss)(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_still_compiles_the_module():
    net, xs = encoder(), torch.randn(1, 2, 3, 4)
    check(vmap(net)(xs)[0], torch.jit.script(net)(xs[0]))
