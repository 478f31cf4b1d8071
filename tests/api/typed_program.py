"""A user's program, which `test_types.py` gives to mypy.

Each call in `rejected` names the error that it must get: mypy reports an unused `type: ignore`.
"""

from functools import partial
from typing import Any, assert_type

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

import plait


def energy(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return scale * x.square().sum()


@plait.compile
def halves(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return x.chunk(2, dim)


@plait.compile(backend="aten")
def doubled(x: Tensor) -> Tensor:
    return 2 * x


@partial(plait.vmap, in_dims=(0, None))
def shifted(x: Tensor, shift: float) -> Tensor:
    return x + shift


class Net(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return self.encode(x).sum()

    @plait.compile
    def encode(self, x: Tensor) -> Tensor:
        return x.tanh()


def accepted(x: Tensor, xs: Tensor) -> Tensor:
    assert_type(halves(x, dim=0), tuple[Tensor, ...])
    assert_type(plait.compile(energy, "aten", check=True)(x, scale=2.0), Tensor)
    assert_type(plait.memory_efficient_fusion(energy)(x), Tensor)
    assert_type(plait.aot.aot_function(energy, plait.aot.nop)(x), Tensor)
    assert_type(plait.vmap(energy, randomness="same")(xs, scale=2.0), Tensor)
    assert_type(plait.chunk_vmap(energy)(xs), Tensor)
    assert_type(plait.distributed.vmap(energy, reduce="sum")(xs), Tensor)
    assert_type(plait.functionalize(energy)(x), Tensor)
    assert_type(plait.make_fx(doubled)(x), GraphModule)
    doubled(x).sum()
    shifted(xs, 1.0).sum()

    # The structure of a derivative is not that of the function's result.
    assert_type(plait.grad(energy)(x), Any)
    assert_type(plait.jacrev(halves)(x), Any)
    assert_type(plait.grad_and_value(energy)(x), tuple[Any, Any])
    plait.compile(plait.vmap(plait.hessian(energy)))(xs, scale=2.0)

    # Lambdas, partial functions, and a later overload of an overloaded function.
    plait.vmap(lambda x, power=2: x**power)(xs)
    plait.compile(lambda *xs: sum(xs))(x, x)
    plait.grad(partial(energy, scale=2.0))(x)
    plait.vmap(torch.where)(xs > 0, xs, -xs)
    plait.jacfwd(lambda x: torch.sum(x, 0))(xs)
    plait.compile(torch.max)(xs, 0).indices.sum()

    net = Net()
    net = plait.compile(net)
    assert_type(net.encode(x), Tensor)
    assert_type(plait.aot.aot_module(Net(), plait.aot.nop), Net)
    assert_type(plait.memory_efficient_fusion(Net()), Net)
    net.eval().state_dict()
    return plait.vmap(net)(xs)


def rejected(x: Tensor) -> None:
    halves(x, dim="rows")  # type: ignore[arg-type]
    Net().encode()  # type: ignore[call-arg]
    doubled("x")  # type: ignore[arg-type]
    plait.vmap(torch.where)(x, x)  # type: ignore[call-overload]
    plait.compile(energy)(x, size=2.0)  # type: ignore[call-arg]
    plait.compile(energy, backend="fast")  # type: ignore[call-overload]
    plait.compile(dynamic="yes")  # type: ignore[call-overload]
    plait.compile(3)  # type: ignore[call-overload]
    plait.vmap(energy, randomness="random")  # type: ignore[call-overload]
    plait.chunk_vmap(energy, randomness="random")  # type: ignore[call-overload]
    plait.distributed.vmap(energy, randomness="random")  # type: ignore[call-overload]
    plait.jacfwd(energy, randomness="random")  # type: ignore[arg-type]
    plait.vmap(Net()).parameters()  # type: ignore[attr-defined]
    plait.vmap(plait.grad(energy))(x, 2.0)  # type: ignore[call-arg]
    plait.grad_and_value(energy)()  # type: ignore[call-arg]
    plait.jacrev(energy)()  # type: ignore[call-arg]
    plait.jacfwd(energy)()  # type: ignore[call-arg]
    plait.hessian(energy)()  # type: ignore[call-arg]
    plait.laplacian(energy)()  # type: ignore[call-arg]
    plait.value_grad_laplacian(energy)()  # type: ignore[call-arg]
    plait.jacdiag(energy)()  # type: ignore[call-arg]
    plait.hessdiag(energy)()  # type: ignore[call-arg]
    plait.divergence(energy)()  # type: ignore[call-arg]
    plait.sparse_jacobian(energy)()  # type: ignore[call-arg]
    plait.sparse_hessian(energy)()  # type: ignore[call-arg]
