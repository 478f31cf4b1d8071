"""Anomaly mode raises where it does in eager code, and names the line."""

import pytest
import torch
from oracles import check
from torch.autograd import set_detect_anomaly

import plait
from plait import grad, hessian, jacfwd, jacrev, vjp, vmap

pytestmark = pytest.mark.filterwarnings("ignore:Error detected", "error:This needs real tensors")

GOOD, BAD = torch.tensor([1.0, 4.0]).double(), torch.tensor([1.0, -4.0]).double()


def masked_root(x):
    root = x.sqrt()
    return torch.where(x > 0, root, 0).sum()


def hidden_nan(x):
    """The NaN is masked again before it reaches the gradient."""
    root = torch.where(x > 0, x, -1).sqrt()
    return torch.where(x > 0, root, 0).sum()


def backward(fn):
    def gradient(x):
        x = x.clone().requires_grad_()
        fn(x).sum().backward()
        return x.grad

    return gradient


GRADIENTS = {
    "grad": grad,
    "vjp": lambda f: lambda x: vjp(f, x)[1](torch.ones(()))[0],
    "jacrev": jacrev,
    "hessian": hessian,
    "vmap": lambda f: vmap(grad(f)),
    "compiled": lambda f: plait.compile(vmap(grad(f))),
    "backward_of_compiled": lambda f: backward(plait.compile(f)),
    "compiled_backward": lambda f: plait.compile(backward(f)),
    "backward_of_vmap": lambda f: backward(vmap(f)),
}


@pytest.mark.parametrize("fn", [masked_root, hidden_nan])
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_nan_raises_only_while_the_mode_is_on(name, fn):
    gradient = GRADIENTS[name](fn)
    good, bad = gradient(GOOD), gradient(BAD)
    for _ in range(2):
        with set_detect_anomaly(True):
            check(gradient(GOOD), good)
            with pytest.raises(RuntimeError, match="nan values"):
                backward(fn)(BAD)
            with pytest.raises(RuntimeError, match=r"nan values.\n.*test_anomaly.py.*sqrt\(\)"):
                gradient(BAD)
        check(gradient(BAD), bad)
        with set_detect_anomaly(True, check_nan=False):
            check(gradient(BAD), bad)


def test_only_a_nan_of_a_backward_pass_raises():
    with set_detect_anomaly(True):
        check(grad(lambda x: (x + x.detach().log()).sum())(BAD), torch.ones(2))
        check(grad(lambda x: x.log().sum())(BAD), 1 / BAD)
        assert jacfwd(torch.sqrt)(BAD).isnan().any()
        _, pullback = vjp(masked_root, BAD)
    assert pullback(torch.ones(()))[0].isnan().any()


def test_the_mode_may_be_entered_inside_a_transform():
    def gradient(x):
        with set_detect_anomaly(True):
            return grad(masked_root)(x)

    check(vmap(gradient)(GOOD), 0.5 / GOOD.sqrt())
    with pytest.raises(RuntimeError, match="nan values"):
        vmap(gradient)(BAD)


def test_operators_that_pytorch_differentiates_do_not_raise_while_they_are_traced():
    def fn(x):
        return (
            torch.linalg.matrix_exp(x).sum() + torch.cdist(x, x + 1).sum() + x.renorm(2, 0, 1).sum()
        )

    x = torch.randn(3, 3)
    with set_detect_anomaly(True):
        check(grad(fn)(x), backward(fn)(x))


def test_the_mode_may_be_on_for_the_backward_pass_alone():
    _, pullback = vjp(masked_root, BAD)
    with set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan values"):
        pullback(torch.ones(()))


def entropy(p):
    logs = p.log()
    return -(p * logs).square().sum()


@pytest.mark.parametrize(
    "fn",
    [plait.compile(entropy), plait.compile(vmap(grad(entropy))), vmap(grad(entropy))],
    ids=["compiled", "compiled_gradient", "gradient"],
)
def test_the_error_quotes_the_line_of_the_first_nan(fn):
    for size in 2, 3, 4:
        with set_detect_anomaly(True):
            fn(torch.ones(size))
            with pytest.raises(RuntimeError, match=r"nan values.\n.*logs = p.log\(\)"):
                fn(-torch.ones(size))


def test_compiled_code_may_mask_a_nan_or_pass_one_on():
    masked, padded = plait.compile(masked_root), plait.compile(lambda x: x.where(x > 0, torch.nan))
    with set_detect_anomaly(True):
        check(masked(BAD), torch.tensor(1.0))
        assert padded(BAD).isnan().any()
        assert plait.compile(torch.sin)(BAD.sqrt()).isnan().any()


@pytest.mark.parametrize("loss", [entropy, masked_root])
def test_a_compiled_step_that_makes_a_nan_leaves_the_parameters(loss):
    weight = torch.nn.Parameter(GOOD.clone())
    optimizer = torch.optim.Adam([weight])

    @plait.compile
    def step(x):
        optimizer.zero_grad()
        loss(weight * x).backward()
        optimizer.step()

    with set_detect_anomaly(True):
        for _ in range(3):
            step(GOOD)
        before = weight.detach().clone()
        with pytest.raises(RuntimeError, match=r"nan values.\n.*(log|sqrt)\(\)"):
            step(BAD)
    check(weight.detach(), before)


def test_a_backward_pass_in_a_compiled_step_names_the_forward_line():
    def distance(x):
        squares = x.square().sum()
        return squares.sqrt()

    gradient = plait.compile(backward(distance))
    with set_detect_anomaly(True):
        for _ in range(3):
            check(gradient(GOOD), GOOD / GOOD.norm())
        with pytest.raises(RuntimeError, match=r"nan values.\n.*squares = x.square"):
            gradient(0 * GOOD)
