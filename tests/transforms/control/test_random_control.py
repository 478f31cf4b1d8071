"""Random nests of branches and loops, under random nests of transforms, against a loop."""

from functools import partial

import plain_control
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop

import plait

pytestmark = pytest.mark.filterwarnings(
    "ignore:(vmap|compile). Python reads", "error:.*plain Python"
)


class Damped(torch.autograd.Function):
    """Its backward is deliberately not the true derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].tanh()


# Each takes the state, an earlier value that it closes over, and a shared weight.
LEAVES = {
    "operand": lambda x, z, w: x,
    "closure": lambda x, z, w: z,
    "constant": lambda x, z, w: torch.ones_like(x) * 0.3,
    "weight": lambda x, z, w: w[0].sin(),
    "dense": lambda x, z, w: (x @ w).tanh(),
    "mix": lambda x, z, w: (x * z).sin() + 0.2 * x.flip(0),
    "pick": lambda x, z, w: x.cos() * w[(x[0] > 0.05).long()],
    "function": lambda x, z, w: Damped.apply(x * w[1]),
    "detach": lambda x, z, w: x.sin() * z.detach().cos(),
}


def run_cond(flow, f, g, x):
    return flow.cond(x.sum() > 0.07, f, g, (x,))


def run_singular(flow, f, g, x):
    """Each branch is NaN wherever it is not taken."""
    gap = x[1] - 0.11
    return flow.cond(gap > 0, lambda: f(x) * (gap**3).sqrt(), lambda: g(x) * (-(gap**5)).sqrt())


def run_switch(flow, f, g, x):
    return flow.switch((2 * x[0] + 1.13).floor().long(), [f, torch.cos, g], (x,))


def run_while(flow, f, g, x):
    def step(x, left):
        return f(x).sin() + 0.1 * left, left - 0.6

    return g(flow.while_loop(lambda x, left: left > 0.03, step, (x, 1.7 * x[0].sin()))[0])


def run_scan(flow, f, g, x, reverse=False):
    carry, ys = flow.scan(lambda c, s: (f(c + s).sin(), g(c).sum()), x, x.cos(), reverse=reverse)
    return carry + 0.3 * ys


def run_if(flow, f, g, x):
    return f(x) if x[1] < 0.21 else g(x)


NODES = {
    "then": lambda flow, f, g, x: g(f(x)),
    "cond": run_cond,
    "singular": run_singular,
    "switch": run_switch,
    "while": run_while,
    "scan": run_scan,
    "reversed_scan": partial(run_scan, reverse=True),
}


def trees(depth):
    leaves = st.sampled_from(list(LEAVES))
    if not depth:
        return leaves
    children = leaves | trees(depth - 1)
    return st.tuples(st.sampled_from(list(NODES)), children, children)


programs = trees(2) | st.tuples(st.just("if"), trees(1), trees(1))


def evaluated(flow, program, z, w, x):
    if isinstance(program, str):
        return LEAVES[program](x, z, w)
    name, *children = program
    parts = [partial(evaluated, flow, child, x, w) for child in children]
    return NODES.get(name, run_if)(flow, *parts, x)


def summed(fn):
    return lambda x: fn(x).cos().sum()


# Each transform, paired with its reference implementation by autograd.
TRANSFORMS = {
    "jacrev": (plait.jacrev, derivative),
    "jacfwd": (plait.jacfwd, derivative),
    "grad": (lambda fn: plait.grad(summed(fn)), lambda fn: derivative(summed(fn))),
    "vmap": (
        lambda fn: lambda x: plait.vmap(fn)(torch.stack([x, -x.sin()])),
        lambda fn: lambda x: loop(fn, torch.stack([x, -x.sin()])),
    ),
}
nests = st.lists(st.sampled_from(list(TRANSFORMS)), max_size=2)


def nested(side, program, nest, w, x):
    def fn(x):
        # The last term keeps a graph for autograd where the program ignores its input.
        return evaluated((plait, plain_control)[side], program, x.sin(), w, x) + x.exp() * w[0]

    for name in nest:
        fn = TRANSFORMS[name][side](fn)
    return fn(x)


def with_backend(fn, backend):
    return plait.compile(fn, backend) if backend else fn


BACKENDS = {None: 20, "aten": 10, "native": 6}


@pytest.mark.parametrize("backend", BACKENDS)
def test_mapped_nest_matches_a_loop(backend):
    @settings(max_examples=BACKENDS[backend])
    @given(programs, nests, st.integers(0, 99))
    @example(("while", ("singular", "function", "pick"), "dense"), ["grad", "jacfwd"], 0)
    def holds(program, nest, seed):
        torch.manual_seed(seed)
        xs, w = torch.randn(4, 2), torch.randn(2, 2)
        ours = with_backend(plait.vmap(partial(nested, 0, program, nest), (None, 0)), backend)
        for batch in xs, -xs:
            check(ours(w, batch), loop(partial(nested, 1, program, nest, w), batch))

    holds()


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient_of_a_shared_weight_matches_a_loop(backend):
    @settings(max_examples=BACKENDS[backend] // 2)
    @given(programs, nests.map(lambda nest: nest[:1]), st.integers(0, 99))
    def holds(program, nest, seed):
        torch.manual_seed(seed)
        xs, w = torch.randn(4, 2), torch.randn(2, 2)

        def loss(w):
            return plait.vmap(partial(nested, 0, program, nest, w))(xs).sin().sum()

        want = derivative(lambda w: loop(partial(nested, 1, program, nest, w), xs).sin().sum())(w)
        check(with_backend(plait.grad(loss), backend)(w), want)
        check(derivative(with_backend(loss, backend))(w), want)

    holds()


def test_a_nest_matches_a_loop_on_inductor():
    program, xs, w = (
        ("while", "dense", ("cond", "mix", "operand")),
        torch.randn(4, 2),
        torch.randn(2, 2),
    )
    ours = plait.vmap(partial(nested, 0, program, []), (None, 0))
    check(plait.compile(ours, "inductor")(w, xs), loop(partial(nested, 1, program, [], w), xs))
