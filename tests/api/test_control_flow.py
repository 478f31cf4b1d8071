"""`cond`, `switch`, `while_loop` and `scan` against the same programs in plain Python."""

import dataclasses
import functools
import itertools

import plain_control
import pytest
import torch
from oracles import check, derivative, loop, weight_grads
from torch import nn

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def singular(flow, x, w):
    """Each branch has a NaN or an infinite slope where it is not taken, in `w` too."""
    return flow.cond(x[0] > 0, lambda: (x[0] * w).sqrt() * x, lambda: (1 - x[0] * w).log() * x)


def routed(flow, x, w):
    branches = [lambda x: x, lambda x: (w * x).sin(), torch.zeros_like, lambda x: w.exp()]
    return flow.switch((2 * x[0]).round().long() + 1, branches, (x,)) * x.exp() * w


def bounded_index(flow, x, w):
    """The index is out of range for the examples that do not use it."""
    index = (3 * x[0].abs()).long()
    return flow.cond(index < 2, lambda: w[index] * x.sin(), lambda: w * x.cos())


def newton(flow, x, w):
    a = (w * x.exp()).square().sum()
    (root,) = flow.while_loop(
        lambda r: (r * r - a).abs() > 1e-3, lambda r: ((r + a / r) / 2,), (a,)
    )
    return root * x


def overshoots(flow, x, w):
    """One step too many takes the logarithm of a negative number."""

    def step(left, y):
        return left - 0.4, (y * w).sin() + left.log()

    return flow.while_loop(lambda left, y: left > 0, step, (x[0] - 0.01, x * w))[1].exp()


def recurrence(flow, x, w):
    def step(h, s):
        h = flow.cond(h.sum() > s, lambda h: (h * w).cos(), lambda h: h.tanh() + s, (h,))
        return h, h * s

    h, ys = flow.scan(step, torch.zeros(2), torch.cat([x, w * x]), reverse=True)
    return h + ys.sum(0) * w


def hidden_from_reverse_mode(flow, x, w):
    def step(h, s):
        with torch.no_grad():
            scale = h.cos()
        return (h + s * w).sin() * scale, s

    return flow.scan(step, torch.zeros(2), x)[0]


CASES = [singular, routed, bounded_index, newton, overshoots, recurrence]
cases = pytest.mark.parametrize("case", CASES)
backends = pytest.mark.parametrize("backend", [None, "aten", "native"])


def inputs():
    xs = torch.tensor([[0.9, 0.2], [-0.7, 1.1], [0.0, -0.4], [0.3, 0.5], [1.4, -0.6]])
    return xs, torch.tensor([0.6, 1.3])


def with_backend(fn, backend):
    return plait.compile(fn, backend) if backend else fn


@cases
@pytest.mark.parametrize("modes", [*itertools.product("rf", repeat=2), "rfr"], ids="".join)
def test_mapped_derivatives_match_a_loop(case, modes):
    xs, w = inputs()
    ours = functools.partial(case, plait, w=w)
    for mode in modes:
        ours = (plait.jacrev if mode == "r" else plait.jacfwd)(ours)
    want = loop(derivative(functools.partial(case, plain_control, w=w), len(modes)), xs)
    assert want.isfinite().all()
    check(plait.vmap(ours)(xs), want)
    check(ours(xs[0]), want[0])


@cases
@pytest.mark.parametrize("backend", [None, "native"])
def test_plain_autograd_reaches_shared_weights_at_second_order(case, backend):
    xs, w = inputs()
    ours = with_backend(plait.vmap(functools.partial(case, plait), (0, None)), backend)
    want = derivative(lambda w: loop(lambda x: case(plain_control, x, w), xs).sin().sum(), 2)(w)
    assert want.isfinite().all()
    check(derivative(lambda w: ours(xs, w).sin().sum(), 2)(w), want)


@cases
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_two_maps_over_different_operands(case, chunk_size):
    xs, w = inputs()
    ws = torch.stack([w, w / 2, w.flip(0)])
    inner = plait.vmap(functools.partial(case, plait), (0, None), chunk_size=chunk_size)
    ours = plait.vmap(inner, (None, 0))

    def theirs(xs, ws):
        return loop(lambda w: loop(lambda x: case(plain_control, x, w), xs), ws)

    check(ours(xs, ws), theirs(xs, ws))
    want = torch.autograd.functional.jacobian(theirs, (xs, ws))
    check(plait.jacrev(ours, (0, 1))(xs, ws), want)
    check(plait.jacfwd(ours, (0, 1))(xs, ws), want)


@cases
def test_outside_any_transform(case):
    xs, w = inputs()
    for x in xs:
        want = derivative(functools.partial(case, plain_control, x), 2)(w)
        check(derivative(functools.partial(case, plait, x), 2)(w), want)


@cases
@pytest.mark.parametrize("backend", [None, "native"])
def test_empty_batch(case, backend):
    xs, w = inputs()
    mapped = plait.vmap(plait.jacrev(functools.partial(case, plait)), (0, None))
    assert with_backend(mapped, backend)(xs[:0], w).shape == (0, 2, 2)
    loss = plait.grad(lambda w: plait.vmap(lambda x: case(plait, x, w))(xs[:0]).sum())
    check(with_backend(loss, backend)(w), torch.zeros(2))


@cases
def test_laplacian(case):
    xs, w = inputs()
    want = loop(derivative(lambda x: case(plain_control, x, w).sum(), 2), xs)
    got = plait.vmap(plait.laplacian(lambda x: case(plait, x, w).sum()))(xs)
    check(got, want.diagonal(0, 1, 2).sum(1))


@cases
def test_one_compiled_trace_serves_every_path(case):
    (xs, w), calls = inputs(), []
    compiled = plait.compile(plait.jacrev(lambda x: calls.append(1) or case(plait, x, w)), "aten")
    check(loop(compiled, xs), loop(derivative(lambda x: case(plain_control, x, w)), xs))
    assert len(calls) == 1


def test_no_grad_holds_for_a_carry_that_requires_grad_only_later():
    xs, w = inputs()
    want = derivative(lambda w: hidden_from_reverse_mode(plain_control, xs[0], w))(w)
    check(plait.jacrev(lambda w: hidden_from_reverse_mode(plait, xs[0], w))(w), want)


def test_a_branch_that_no_example_takes_leaves_its_weight_alone():
    def loss(w):
        return plait.vmap(lambda x: plait.cond(x > 0, lambda: x * w, lambda: w.sqrt()))(xs).sum()

    xs = torch.tensor([1.0, 2.0])
    check(plait.grad(loss)(torch.tensor(0.0)), torch.tensor(3.0))


@backends
def test_a_check_fires_only_in_the_branch_that_is_taken(backend):
    def root(a, limit):
        return plait.cond(a[0, 0] > limit, torch.linalg.cholesky, torch.zeros_like, (a,))

    mapped = with_backend(plait.vmap(root, (0, None)), backend)
    a = torch.tensor([4.0, -1.0]).view(2, 1, 1)
    check(mapped(a, torch.tensor(0.0)).flatten(), torch.tensor([2.0, 0.0]))
    with pytest.raises(torch.linalg.LinAlgError):
        mapped(a, torch.tensor(-2.0))


def test_a_loop_that_would_not_end_stays_behind_its_branch():
    def halvings(x):
        def count():
            return plait.while_loop(lambda x, n: x != 1, lambda x, n: (x // 2, n + 1), (x, 0))[1]

        return plait.cond(x > 0, count, lambda: torch.tensor(-1))

    assert plait.vmap(halvings)(torch.tensor([8, 0, 1, -3])).tolist() == [3, -1, 0, -1]


@dataclasses.dataclass
class State:
    position: torch.Tensor
    name: str = "walker"


@backends
def test_containers_in_and_out(backend):
    def step(carry, x):
        moved = plait.cond(
            x["go"],
            lambda s: {"state": State(s.position + x["by"]), "none": None},
            lambda s: {"none": None, "state": s},
            (carry["state"],),
        )
        return {"steps": carry["steps"] + 1, "state": moved["state"]}, [carry["steps"], None]

    def walk(start, xs):
        return plait.scan(step, {"state": State(start), "steps": 0}, xs)

    xs = {"go": torch.tensor([[True, False, True], [False] * 3]), "by": torch.randn(2, 3)}
    start = torch.randn(2)
    carry, (steps, nothing) = with_backend(plait.vmap(walk), backend)(start, xs)
    check(carry["state"].position, start + (xs["by"] * xs["go"]).sum(1))
    assert (carry["state"].name, carry["steps"].tolist(), nothing) == ("walker", [3, 3], None)
    assert steps.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_along_an_axis(dim, reverse):
    def run(flow, xs):
        init = torch.ones_like(xs.select(dim, 0))
        return flow.scan(lambda c, x: (c * x.cos(), c + x), init, xs, dim=dim, reverse=reverse)

    xs = torch.randn(2, 3, 4)
    check(run(plait, xs), run(plain_control, xs))
    check(plait.compile(functools.partial(run, plait), "aten")(xs), run(plain_control, xs))


def test_scan_of_no_steps():
    def run(init):
        return plait.scan(lambda c, x: (c * x, c.repeat(2)), init, torch.zeros(0))

    init = torch.randn(3)
    check(run(init), (init, torch.zeros(0, 6)))
    check(plait.jacrev(run)(init), (torch.eye(3), torch.zeros(0, 6, 3)))


@backends
def test_results_share_no_memory_with_operands(backend):
    def run(x):
        kept = plait.cond(x.sum() > 0, lambda x: x, torch.neg, (x,))
        return kept, *plait.while_loop(lambda x: x.sum() < 0, lambda x: (x + 1,), (x,))

    x = torch.ones(2, 2)
    for result in with_backend(plait.vmap(lambda _: run(x)), backend)(torch.ones(1)):
        result.zero_()
    check(x, torch.ones(2, 2))


def test_graph_size_does_not_depend_on_the_length():
    def text(length):
        def last(xs):
            return plait.scan(lambda c, x: ((c + x).tanh(), c), torch.zeros(()), xs)[0]

        return plait.explain(plait.compile(plait.grad(last), "aten"), torch.ones(length))

    assert len(text(10).splitlines()) == len(text(10_000).splitlines())


def test_modules_that_keep_tensors_aside_work_in_a_body():
    @functools.cache
    def mask():
        return torch.ones(2, 2).tril()

    with pytest.warns(FutureWarning):
        layer = nn.utils.weight_norm(nn.Linear(2, 2))

    def run(flow, x):
        return flow.scan(lambda c, s: (layer(c) @ mask() + s, s), x, x)[0] @ mask()

    xs = torch.randn(3, 2)
    got = plait.vmap(functools.partial(run, plait))(xs)
    want = loop(functools.partial(run, plain_control), xs)
    check(got, want)
    check(weight_grads(got.sum(), layer), weight_grads(want.sum(), layer))


def test_transforms_inside_a_body():
    def descend(flow, slope, x, w):
        def step(x, _):
            return x - 0.1 * slope(lambda x: (x * w).cos().prod())(x), x

        return flow.scan(step, x, torch.arange(3))[0]

    xs, w = inputs()
    want = loop(lambda x: derivative(lambda w: descend(plain_control, derivative, x, w))(w), xs)
    for slope in plait.grad, derivative:
        ours = plait.jacrev(functools.partial(descend, plait, slope), 1)
        check(plait.vmap(ours, (0, None))(xs, w), want)


# PyTorch's own operators, and its graphs


class TorchFlow:
    cond = staticmethod(torch.cond)
    while_loop = staticmethod(torch.while_loop)
    scan = staticmethod(torch._higher_order_ops.scan)


@pytest.mark.parametrize("case", [singular, overshoots, recurrence])
def test_pytorchs_operators_in_the_users_code(case):
    xs, w = inputs()
    want = loop(derivative(lambda x: case(plain_control, x, w)), xs)
    check(
        plait.compile(plait.vmap(plait.jacrev(lambda x: case(TorchFlow, x, w))), "aten")(xs), want
    )


def test_pytorchs_map_in_the_users_code():
    xs, w = inputs()
    mapped = functools.partial(torch._higher_order_ops.map, lambda x, w: (x * w).sum(), xs)
    check(plait.grad(lambda w: mapped(w).sum())(w), xs.sum(0))


@pytest.mark.parametrize("case", [singular, routed, recurrence, newton])
@pytest.mark.parametrize("order", [0, 1])
def test_make_fx_keeps_every_path(case, order):
    xs, w = inputs()
    ours = functools.partial(case, plait)
    if order:
        ours = (plait.jacfwd if case is newton else plait.jacrev)(ours)
    module = plait.make_fx(lambda x, w: ours(x, w))(xs[0], w)
    want = loop(derivative(lambda x: case(plain_control, x, 2 * w), order), xs)
    check(loop(lambda x: module(x, 2 * w), xs), want)


def test_make_fx_refuses_reverse_mode_through_a_while_loop():
    xs, w = inputs()
    with pytest.raises(NotImplementedError, match="reverse mode through a while_loop"):
        plait.make_fx(plait.jacrev(lambda x: newton(plait, x, w)))(xs[0])
