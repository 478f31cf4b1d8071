"""The names by which `_torch.autograd` recognises PyTorch's own nodes and Functions."""

import torch
from torch.autograd.function import once_differentiable

from plait import _torch


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * 2


def test_once_differentiable_leaves_an_error_node():
    x, seed = torch.ones(2, 2, requires_grad=True).unbind()
    y = Once.apply(x)
    (gradient,) = torch.autograd.grad(y, x, seed, create_graph=True)
    assert _torch.is_error_node(gradient.grad_fn)
    assert not _torch.is_error_node(y.grad_fn)
    assert not _torch.is_cpp_function_node(y.grad_fn)


def test_the_function_of_a_custom_op_is_recognised():
    @torch.library.custom_op("plait_names::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_autograd(lambda ctx, grad: grad * 2)
    node = double(torch.ones(2, requires_grad=True)).grad_fn
    assert _torch.is_custom_op_function(node._forward_cls)
    assert not _torch.is_custom_op_function(Once)
