"""A C++ extension, called in each of the ways that Python code can call one."""

import shutil
from pathlib import Path

import pytest
import torch
from curves import check_jet
from nestings import check_derivatives, check_outer_autograd
from oracles import check, derivative, loop, weight_grads
from torch.utils import cpp_extension

import plait

pytestmark = [
    pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="no compiler"),
    pytest.mark.filterwarnings("ignore:(?s).*right, but slow", "ignore:`torch.jit"),
]


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    source = str(Path(__file__).with_name("kernels.cpp"))
    # In PyTorch's shared folder, the lock left by an interrupted build would hang the next one.
    folder = str(tmp_path_factory.mktemp("build"))
    module = cpp_extension.load("plait_kernels", [source], ["-O0"], build_directory=folder)

    class Wrapper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return module.raw_cube(x)

        @staticmethod
        def backward(ctx, cotangent):
            return 6 * ctx.saved_tensors[0].square() * cotangent

    def scripted(x):
        return torch.ops.plait_kernels.cube(x.sin()) + x

    return {
        "in_a_function": Wrapper.apply,
        "operator": torch.ops.plait_kernels.cube,
        "from_torchscript": torch.jit.script(scripted),
        "bound_directly": module.cube,
        "bound_and_traceable": module.aten_cube,
        "normalising": module.normalising_cube,
    }


ROUTES = ["in_a_function", "operator", "from_torchscript", "bound_directly", "bound_and_traceable"]


@pytest.mark.parametrize("backend", [None, "aten"])
@pytest.mark.parametrize("route", ROUTES)
def test_own_backward_at_two_orders(routes, route, backend):
    def fn(x):
        return routes[route](x * x.roll(1)).sin()

    for order in 0, 1, 2:
        check_derivatives(fn, order, backend)
    for order in 1, 2:
        check_outer_autograd(fn, order, backend)


@pytest.mark.parametrize("route", ROUTES)
def test_jet_follows_the_backward(routes, route):
    check_jet(lambda x: routes[route](x * x.roll(1)).sin(), torch.randn(3), 3)


@pytest.mark.parametrize("route", ROUTES)
def test_training_on_forces(routes, route):
    net, batch = torch.nn.Linear(3, 3), torch.randn(2, 3)

    def energy(x):
        return routes[route](net(x)).sum()

    want = loop(lambda x: torch.autograd.functional.jacobian(energy, x, True), batch)
    got = plait.vmap(plait.grad(energy))(batch)
    check(got, want)
    check(weight_grads(got.square().sum(), net), weight_grads(want.square().sum(), net))


def test_forward_mode_from_a_backward_that_is_not_linear_as_written(routes):
    cube, batch = routes["normalising"], torch.randn(2, 3)
    check(plait.vmap(plait.jacfwd(cube))(batch), torch.diag_embed(6 * batch**2))
    want = loop(derivative(lambda x: cube(x).sin().sum(), 2), batch)
    check(plait.vmap(plait.hessian(lambda x: cube(x).sin().sum()))(batch), want)


def test_the_eager_fallback_warns_and_keeps_no_history(routes):
    def fn(x):
        return routes["bound_directly"](x).sum()

    with pytest.warns(UserWarning, match=r"(?s)needs real tensors.*test_extension.py"):
        slope = plait.grad(fn)(torch.ones(2))
    check(slope, torch.full((2,), 6.0))
    assert not slope.requires_grad
