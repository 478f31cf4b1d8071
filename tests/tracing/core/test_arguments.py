"""A function sees the Python state of a tensor argument, and a compiled one sees it change."""

import pytest
import torch
from oracles import check
from torch import nn

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def step(p):
    slope = 0 if p.grad is None else p.grad
    return p * (1 + isinstance(p, nn.Parameter)) - getattr(p, "rate", 0.5) * slope


def in_branch(p):
    return plait.cond(p.sum() > 0, step, step, (p,))


def states():
    """Yield arguments, each of which differs from the one before in one way."""
    yield (p := torch.randn(3, requires_grad=True))
    yield (p := nn.Parameter(p))
    for p.grad in torch.randn(2, 3):
        yield p
    for p.rate in 0.1, 0.2, torch.rand(3):
        yield p
    p.grad.mul_(2)
    yield p
    del p.rate
    yield p
    p.grad = None
    yield p


@pytest.mark.parametrize("fn", [step, in_branch, plait.compile(step, "aten")])
def test_each_compiled_call_sees_the_state(fn):
    compiled = plait.compile(fn, "aten")
    for p in states():
        for _ in range(3):
            check(compiled(p), step(p))


def test_derivatives_see_the_state():
    for p in states():
        check(plait.jvp(step, (p,), (torch.ones(3),))[0], step(p))
        if p.grad is None:
            check(plait.vjp(step, p)[0], step(p))


def test_a_row_is_no_parameter():
    weight = nn.Parameter(torch.ones(2, 1))
    check(plait.vmap(lambda row: row + isinstance(row, nn.Parameter))(weight), torch.ones(2, 1))


def test_an_optimizer_step_is_traced_once_for_all_gradients():
    @plait.compile
    @torch.no_grad()
    def update(params):
        runs.append(0)
        for p in params:
            p.sub_(p.grad)
            p.grad.zero_()

    runs, counts = [], []
    for i in range(6):
        params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
        for p in params:
            p.grad = torch.full((2,), float(i))
        update(params)
        check([(p.data, p.grad) for p in params], [(torch.ones(2) - i, torch.zeros(2))] * 2)
        counts.append(len(runs))
    assert counts[2] == counts[-1]


def test_assigning_to_grad_reaches_the_caller():
    compiled = plait.compile(lambda p: setattr(p, "grad", 2 * p.detach()))
    for p in map(nn.Parameter, torch.randn(4, 2)):
        compiled(p)
        check(p.grad, 2 * p.data)


def test_setting_an_attribute_of_an_argument_warns():
    with pytest.warns(UserWarning, match="changes a container"):
        plait.compile(lambda x: setattr(x, "seen", True))(torch.ones(2))


def test_a_training_step_may_leave_gradients_in_its_parameters():
    def train(transform):
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.5)

        @transform
        def update(x):
            (weight.grad,) = torch.autograd.grad((weight @ x).sin(), weight)
            optimizer.step()

        for x in torch.arange(6.0).view(3, 2):
            update(x)
        return weight, weight.grad

    check(train(plait.compile), train(lambda f: f))


def test_a_parameter_that_is_made_inside_and_kept_is_trainable():
    kept = []
    with pytest.warns(UserWarning, match="creates a parameter"):
        plait.compile(lambda x: kept.append(nn.Parameter(2 * x)))(torch.ones(2))
    kept[0].square().sum().backward()
    check(kept[0].grad, torch.full((2,), 4.0))


@pytest.mark.parametrize("flag", [True, False])
def test_requires_grad_can_be_assigned_on_an_argument_that_has_it(flag):
    weight = torch.ones(3, requires_grad=True)

    def f(x):
        x.requires_grad = flag
        return (x * weight).sum()

    x = torch.randn(3, requires_grad=True)
    plait.compile(f)(x).backward()
    assert (x.grad is not None) == flag


def test_an_attribute_may_lead_back_to_its_container():
    group = {"rate": 0.5, "members": [torch.randn(2) for _ in range(12)]}
    group["all"] = [group]
    for member in group["members"]:
        member.group = group
    step, x = plait.compile(lambda x: x * x.group["rate"]), group["members"][0]
    check(step(x), x * 0.5)
    group["rate"] = 2.0
    check(step(x), x * 2)
