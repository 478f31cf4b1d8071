"""`torch.compile(fullgraph=True)` around a transform: the loop's answer, or an error."""

import pytest
import torch
from oracles import check, derivative, loop
from torch import nn

import plait
from plait import grad, jvp, vmap


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def whole(fn, backend="aot_eager"):
    return torch.compile(fn, backend=backend, fullgraph=True)


def energy(x):
    return (0.5 * x.sin() * x.roll(1)).sum()


FORCES = vmap(grad(energy))
CALLERS = {
    "itself": FORCES,
    "made_outside": lambda xs: FORCES(xs * 1) * 1,
    "made_inside": lambda xs: vmap(grad(lambda x: energy(x)), in_dims=0)(xs * 1) * 1,
    "tree": lambda xs: vmap(lambda d: {"g": [grad(energy)(d["x"])]})({"x": xs})["g"][0],
    "hvp": lambda xs: plait.hvp(lambda y: (y * y * FORCES(xs)).sum() / 2, (xs * 1,), (xs**0,))[0],
    "jvp": lambda xs: torch.stack(
        [jvp(vmap(energy), (xs,), (e.expand_as(xs),))[1] for e in torch.eye(3)], 1
    ),
}


@pytest.mark.parametrize("fn", CALLERS.values(), ids=CALLERS)
def test_values_follow_the_arguments_and_their_shapes(fn):
    compiled = whole(fn)
    for xs in torch.randn(4, 3), torch.randn(4, 3), torch.randn(5, 3):
        check(compiled(xs), loop(derivative(energy), xs))


def doubled_until_large(x):
    return plait.while_loop(lambda x: x.norm() < 9, lambda x: (2 * x,), (x,))[0]


def stencil(x):
    return x.roll(1) * x.sin()


# These ops read tensor values or index tables, which Dynamo's fake tensors do not have.
READERS = {
    "cond": (
        grad(lambda x: plait.cond(x[0] > 0, torch.exp, torch.sin, (x,)).sum()),
        lambda x: x.exp() if x[0] > 0 else x.cos(),
    ),
    "while_loop": (plait.jacfwd(doubled_until_large), derivative(doubled_until_large)),
    "det": (grad(lambda x: x.view(5, 5).det()), derivative(lambda x: x.view(5, 5).det())),
    "jacdiag": (plait.jacdiag(stencil), lambda x: derivative(stencil)(x).diagonal()),
}


@pytest.mark.parametrize(("fn", "plain"), READERS.values(), ids=READERS)
def test_kernels_that_need_real_tensors_have_a_recordable_form(fn, plain):
    compiled, x = whole(fn), torch.randn(25)
    for point in x, -x / 3:
        check(compiled(point), plain(point))


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.power = nn.Linear(3, 3), nn.Linear(3, 1), 2

    def potential(self, x):
        return self.last(self.first(x).tanh()).sum() ** self.power

    def forward(self, xs, mapped=vmap, slope=grad):
        shift = self.first(xs).mean(0)
        return mapped(slope(lambda x: self.potential(x + shift)))(xs)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_closure_over_a_module_trains_and_follows_its_changes(backend):
    def slope(fn):
        return lambda x: torch.autograd.grad(fn(x), x, create_graph=True)[0]

    field, xs = Field(), torch.randn(4, 3, requires_grad=True)
    compiled = whole(field, backend)
    changes = [
        lambda: None,
        lambda: field.last.weight.data.mul_(2),
        lambda: setattr(field, "power", 3),
        lambda: setattr(field, "last", nn.Linear(3, 1)),
    ]
    for change in changes:
        change()
        got, want = compiled(xs), field(xs, lambda fn: lambda xs: loop(fn, xs), slope)
        check(got, want)
        leaves = [xs, *field.parameters()]
        check(*[torch.autograd.grad(y.square().sum(), leaves) for y in (got, want)])


def test_functions_that_share_their_code_are_told_apart():
    def scaled(scale):
        return lambda x: (x * scale).sum()

    compiled, x = whole(lambda fn, x, k: grad(lambda x: fn(x) * k)(x)), torch.randn(3)
    for scale, k in (2.0, 1.0), (torch.tensor(3.0), 0.5), (5.0, 0.25):
        check(compiled(scaled(scale), x, k), torch.full((3,), float(scale * k)))


def test_writes_keep_their_order():
    total = torch.zeros(3)

    def accumulate(x):
        return (total.add_(x.detach()) * x).sum()

    compiled = whole(lambda x: (total.mul_(2), grad(accumulate)(x), total + 1)[1:])
    for want in 1.0, 3.0:
        check(compiled(torch.ones(3)), (torch.full((3,), want), torch.full((3,), want + 1)))
        check(total, torch.full((3,), want))


def test_draws_are_fresh():
    compiled = whole(vmap(lambda x: x + torch.rand(()), randomness="different"))
    torch.manual_seed(1)
    got = compiled(torch.zeros(4)), compiled(torch.zeros(4))
    torch.manual_seed(1)
    check(got, (torch.rand(4), torch.rand(4)))


class Settings:
    scale, calls = 1.0, 0


SETTINGS = Settings()


def counting(x):
    SETTINGS.calls += 1
    return x.sum()


def set_beforehand(x):
    SETTINGS.scale = 2.0
    return grad(lambda x: x.sum() * SETTINGS.scale)(x)


def collecting(x):
    seen = []
    return grad(lambda x: seen.append(1) or x.sum())(x) * len(seen)


REFUSED = {
    "counter": (grad(counting), "changes Python state"),
    "local_list": (collecting, "changes Python state"),
    "earlier_change": (set_beforehand, "has changed a Python object"),
    "branch": (grad(lambda x: x.sum() if x[0] > 0 else x.prod()), "without values"),
    "object": (lambda x: grad(lambda x: (x.sum(), SETTINGS), has_aux=True)(x), "returns an object"),
}


@pytest.mark.parametrize(("fn", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_one_graph_cannot_hold_is_refused(fn, reason):
    with pytest.raises(RuntimeError, match=f"(?s){reason}.*plait.compile"):
        whole(fn)(torch.rand(3))


def test_set_up_in_the_first_call_is_refused():
    weight, pending = torch.ones(3), [True]

    def fn(x):
        if pending:
            weight.mul_(2 * pending.pop())
        return (weight * x).sum()

    with pytest.raises(RuntimeError, match="changes Python state"):
        whole(grad(fn))(torch.rand(3))
