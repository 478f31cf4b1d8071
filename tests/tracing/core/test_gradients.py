"""A cached call reads and assigns `.grad` as eager code does. Each case runs both ways."""

import pytest
import torch
from oracles import check
from torch import nn

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Using backward")


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))


def grads_of(net):
    grads = [p.grad for p in net.parameters()]
    return grads, [g is not None and g.requires_grad for g in grads]


def repeated(step, between=lambda i: None, calls=6):
    """Return what `step` gives for each new batch, with what `between` gives after it."""
    return [(step(torch.randn(3, 2)), between(i)) for i in range(calls)]


def accumulation(wrap):
    net = network()
    step = wrap(lambda x: net(x).square().sum().backward())
    return repeated(step, lambda i: net.zero_grad() if i == 2 else None), grads_of(net)


def a_kept_gradient(wrap, set_to_none=True):
    net = network()
    step = wrap(lambda x: (net.zero_grad(set_to_none), net(x).square().sum().backward()))
    return repeated(step, lambda _: net[0].weight.grad)


def a_kept_gradient_that_is_zeroed(wrap):
    return a_kept_gradient(wrap, set_to_none=False)


def a_gradient_that_is_also_captured(wrap):
    net = network()
    first = net[0].bias.grad = torch.ones(2)
    step = wrap(lambda x: (net(x).sum().backward(), first * 1))
    return repeated(step, lambda i: net.zero_grad() if i == 3 else None), grads_of(net)


def tied_frozen_and_unused_parameters(wrap):
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    net[1].weight = net[0].weight
    net[2].requires_grad_(False)
    step = wrap(lambda x: (net.zero_grad(), net[:3](x).square().sum().backward()))
    return repeated(step), grads_of(net)


def parameters_as_arguments(wrap):
    step = wrap(lambda w, v, x: ((x @ w) * (x @ v).sin()).sum().backward())
    weights = [nn.Parameter(torch.randn(2)) for _ in range(8)]
    for i, j in (0, 1), (2, 3), (4, 5), (6, 6), (7, 0):
        step(weights[i], weights[j], torch.randn(3, 2))
    return [w.grad for w in weights]


def an_argument_that_is_also_captured(wrap):
    weight, other = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))
    step = wrap(lambda w, x: (x @ (w * weight)).sum().backward())
    for w in other, other, other, weight, weight, other:
        step(w, torch.randn(3, 2))
    return weight.grad, other.grad


def an_argument_that_gains_a_history(wrap):
    net, scale = network(), torch.ones(2, requires_grad=True)
    step = wrap(lambda x: net(x).square().sum().backward())
    batches = [torch.randn(3, 2, requires_grad=True) for _ in range(6)]
    for i, x in enumerate(batches):
        step(x * scale if i == 4 else x)
    return [x.grad for x in batches], scale.grad, grads_of(net)


def points_of_changing_sizes(wrap):
    net = network()
    step = wrap(lambda x: net(x).square().sum().backward())
    batches = [torch.randn(size, 2, requires_grad=True) for size in range(3, 10)]
    for x in *batches, *batches:
        step(x)
    return [x.grad for x in batches], grads_of(net)


def points_with_a_history(wrap):
    net, points = network(), torch.randn(12, 2, requires_grad=True)
    step = wrap(lambda x, t: (net.zero_grad(), (net(x) * t).square().sum().backward()))
    for size in range(3, 10):
        batch = points[:size].sin()
        step(batch * net[2].bias if size == 8 else batch, batch[:, :1])
    return points.grad, grads_of(net)


def chosen_inputs(wrap):
    net, w = network(), torch.randn(1, requires_grad=True)
    step = wrap(lambda w, x: (w * net(x)).sum().backward(inputs=[w, net[0].bias]))
    return repeated(lambda x: step(w, x)), w.grad, grads_of(net)


def gradients_with_a_graph(wrap):
    net = network()
    step = wrap(lambda x: (net.zero_grad(False), net(x).exp().sum().backward(create_graph=True)))

    def curvature(_):
        return torch.autograd.grad(net[0].weight.grad.square().sum(), net[2].weight)

    return repeated(step, curvature), grads_of(net)


def a_retained_graph(wrap):
    net = network()

    @wrap
    def step(x):
        net.zero_grad()
        (loss := net(x).square().sum()).backward(retain_graph=True)
        return loss

    return repeated(lambda x: step(x).backward()), grads_of(net)


def hooks_that_come_and_go(wrap):
    net, factor, handles = network(), [2.0], []
    step = wrap(lambda x: (net.zero_grad(), net(x).sum().backward()))

    def change(i):
        if i == 2:
            handles.append(net[0].bias.register_hook(lambda grad: factor[0] * grad))
        if i == 4:
            factor[0] = 3.0
        if i == 6:
            handles[0].remove()
        return net[0].bias.grad

    return repeated(step, change, 9)


def an_optimizer_in_a_hook(wrap):
    net = network()
    optimizers = {p: torch.optim.SGD([p], 0.1, momentum=0.5) for p in net.parameters()}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in net.parameters():
        p.register_post_accumulate_grad_hook(update)
    return repeated(wrap(lambda x: net(x).square().mean().backward())), net.state_dict()


def assignments(wrap):
    a, b, c = (nn.Parameter(torch.randn(2)) for _ in range(3))
    a.grad = torch.ones(2)

    @wrap
    def step(x):
        b.grad, a.grad = a.grad, x[0] * 2
        c.grad = a.grad

    return repeated(step, lambda _: (a.grad, b.grad, c.grad is a.grad))


def strides(wrap):
    conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(conv.parameters(), 0.1, momentum=0.5)

    @wrap
    def step(x):
        optimizer.zero_grad()
        conv(x.repeat(2, 1, 1)).square().sum().backward()
        optimizer.step()

    seen = repeated(step, lambda _: (conv.weight.grad, conv.weight.grad.stride()))
    return seen, optimizer.state[conv.weight]["momentum_buffer"].stride()


def a_network_that_is_frozen_for_a_while(wrap):
    maker, judge = nn.Linear(2, 2), network()

    @wrap
    def step(x):
        judge(maker(x).detach()).sum().backward()
        judge.requires_grad_(False)
        judge(maker(x)).square().sum().backward()
        judge.requires_grad_(True)

    return repeated(step), grads_of(maker), grads_of(judge)


def a_transform_inside(wrap):
    net = network()
    forces = plait.vmap(plait.grad(lambda x: net(x).sum()))
    return repeated(wrap(lambda x: forces(x).square().sum().backward())), grads_of(net)


MOST_RUNS = {
    accumulation: 3,
    a_kept_gradient: 2,
    a_kept_gradient_that_is_zeroed: 2,
    a_gradient_that_is_also_captured: 4,
    tied_frozen_and_unused_parameters: 2,
    parameters_as_arguments: 4,
    an_argument_that_is_also_captured: 3,
    an_argument_that_gains_a_history: 3,
    points_of_changing_sizes: 4,
    points_with_a_history: 4,
    chosen_inputs: 2,
    gradients_with_a_graph: 2,
    a_retained_graph: 2,
    hooks_that_come_and_go: 5,
    an_optimizer_in_a_hook: 2,
    assignments: 2,
    strides: 2,
    a_network_that_is_frozen_for_a_while: 2,
    a_transform_inside: 2,
}


@pytest.mark.parametrize("case", MOST_RUNS, ids=lambda case: case.__name__)
def test_gradients_end_as_in_eager_code(case):
    runs = []

    def compiled(step):
        return plait.compile(lambda *args: (runs.append(0), step(*args))[1], "aten")

    want = case(lambda step: step)
    torch.manual_seed(0)
    check(case(compiled), want)
    assert len(runs) <= MOST_RUNS[case]


def test_a_loss_that_was_backpropagated_refuses_another_pass():
    net = network()

    @plait.compile(backend="aten")
    def step(x):
        (loss := net(x).square().mean()).backward()
        return loss, 2 * loss

    for _ in range(3):
        for result in step(torch.randn(3, 2)):
            assert result.requires_grad
            with pytest.raises(RuntimeError, match="second time"):
                result.backward()


def test_a_cached_backward_is_not_reused_under_vmap():
    weight, xs = nn.Parameter(torch.ones(2)), torch.randn(3, 2)

    @plait.compile(backend="aten")
    def step(x):
        (weight @ x).backward()
        return x

    for x in xs:
        step(x)
    with pytest.warns(UserWarning, match="run in a loop"):
        plait.vmap(step)(xs)
    check(weight.grad, 2 * xs.sum(0))


def test_a_sparse_gradient_stays_sparse():
    table = nn.Embedding(4, 2, sparse=True)
    step = plait.compile(lambda i: table(i).sum().backward(), "aten")
    with pytest.warns(UserWarning, match="eager code"):
        for i in range(3):
            step(torch.tensor([i]))
    assert table.weight.grad.is_sparse
    check(table.weight.grad.to_dense()[:, 0], torch.tensor([1.0, 1, 1, 0]))
