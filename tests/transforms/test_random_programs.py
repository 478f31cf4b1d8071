"""Random programs under random nests of transforms, on every back end, against a loop."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop

import plait


def square(a):
    """A well-conditioned matrix made from `a`."""
    return a.tanh() @ a.mT.cos() / a.shape[-1] + 3 * torch.eye(len(a))


def written(a, b, w):
    result = torch.zeros_like(a)
    result += a
    row = result[-1]
    row += b[0] * a[0]
    result[:, 0] = b[:, -1].sin()
    return result + row


# Each step takes two matrices of one shape and a shared square weight, and keeps that shape.
STEPS = {
    "add": lambda a, b, w: a + 0.5 * b,
    "mul": lambda a, b, w: a * b,
    "div": lambda a, b, w: a / (1.5 + b.sin()),
    "tanh": lambda a, b, w: a.tanh(),
    "exp": lambda a, b, w: (-a * a).exp(),
    "log": lambda a, b, w: (1 + a * a).log() - b,
    "root": lambda a, b, w: (1 + a * a).sqrt() ** -3,
    "where": lambda a, b, w: torch.where(a > 0.123, a, b.sigmoid()),
    "dense": lambda a, b, w: a @ w + w[0],
    "dense_transposed": lambda a, b, w: a @ w.T,
    "gram": lambda a, b, w: (a @ b.mT).tanh() @ a,
    "outer": lambda a, b, w: a[:, :1] * b[0],
    "centre": lambda a, b, w: a - b.mean(0),
    "row_sums": lambda a, b, w: a * (b * w[-1]).sum(1, keepdim=True).cos(),
    "pairs": lambda a, b, w: (a[:, None] - b[None]).sin().mean(1),
    "softmax": lambda a, b, w: a.softmax(-1) + b.amax(0),
    "shuffle": lambda a, b, w: a.T.reshape(a.shape).flip(0),
    "splice": lambda a, b, w: torch.cat([a[:, 1:], b[:, :1]], 1),
    "restack": lambda a, b, w: torch.stack(a.unbind()[::-1]) - b,
    "gather": lambda a, b, w: a[:, torch.arange(a.shape[1]) // 2],
    "cumsum": lambda a, b, w: a.cumsum(1).sin(),
    "written": written,
    "detach": lambda a, b, w: a * b.detach(),
    "slogdet": lambda a, b, w: b * torch.linalg.slogdet(square(a))[1],
    "inverse": lambda a, b, w: torch.linalg.inv(square(a)) @ b,
}

programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), min_size=1, max_size=6
)
shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 14]))
backends = st.sampled_from(["aten", "native", "native"])


def as_function(program):
    def fn(x, w):
        values = [x]
        for name, earlier in program:
            values.append(STEPS[name](values[-1], values[earlier % len(values)], w))
        return values[-1].sin().sum(-1)

    return fn


def through(basis):
    """Differentiate along two directions only, so that nests stay small enough to loop over."""

    def restricted(transform, fn):
        def along(x, w):
            return transform(lambda c: fn(x + (basis @ c).reshape(x.shape), w))(torch.zeros(2))

        return along

    return restricted


def scalar_slope(fn):
    return lambda c: fn(c).cos().sum()


# Each transform, paired with its reference implementation by autograd.
TRANSFORMS = {
    "jacrev": (plait.jacrev, derivative),
    "jacfwd": (plait.jacfwd, derivative),
    "chunked_jacrev": (lambda fn: plait.jacrev(fn, chunk_size=1), derivative),
    "chunked_jacfwd": (lambda fn: plait.jacfwd(fn, chunk_size=1), derivative),
    "grad": (lambda fn: plait.grad(scalar_slope(fn)), lambda fn: derivative(scalar_slope(fn))),
    "vmap": (
        lambda fn: lambda c: plait.vmap(fn, 1, -1)(torch.stack([c, c.cos()], 1)),
        lambda fn: lambda c: torch.stack([fn(c), fn(c.cos())], -1),
    ),
}
nests = st.lists(st.sampled_from(list(TRANSFORMS)), max_size=3)


def nested(program, nest, shape, compiled_at=None, backend=None):
    restricted = through(torch.randn(shape[0] * shape[1], 2) / 2)
    ours = theirs = as_function(program)
    for depth, name in enumerate(nest):
        ours = plait.compile(ours, backend) if depth == compiled_at else ours
        ours, theirs = (restricted(*pair) for pair in zip(TRANSFORMS[name], (ours, theirs)))
    return ours, theirs


def inputs(shape, *batch):
    return torch.randn(*batch, *shape), torch.randn(shape[1], shape[1]) / shape[1] ** 0.5


@settings(max_examples=60)
@given(programs, nests, shapes, st.sampled_from([1, 5, 19, 40]), st.integers(0, 3), backends)
def test_mapped_nest_matches_a_loop(program, nest, shape, size, compiled_at, backend):
    torch.manual_seed(0)
    ours, theirs = nested(program, nest, shape)
    xs, w = inputs(shape, size)
    ends = [0, -1]
    want = loop(lambda x: theirs(x, w), xs[ends])
    plain = plait.vmap(ours, (0, None))(xs, w)
    check(plain[ends], want)

    torch.manual_seed(0)
    ours, _ = nested(program, nest, shape, compiled_at, backend)
    mapped = plait.vmap(ours, (0, None))
    check((mapped if compiled_at < len(nest) else plait.compile(mapped, backend))(xs, w), plain)


@settings(max_examples=30)
@given(programs, nests.filter(lambda nest: len(nest) < 3), shapes, backends)
def test_weight_gradient_of_a_batch_mean_matches_a_loop(program, nest, shape, backend):
    torch.manual_seed(0)
    ours, theirs = nested(program, nest, shape)
    xs, w = inputs(shape, 9)

    def loss(w):
        return plait.vmap(ours, (0, None))(xs, w).square().mean() + w.sum()

    want = derivative(lambda w: loop(lambda x: theirs(x, w), xs).square().mean() + w.sum())(w)
    check(plait.compile(plait.grad(loss), backend)(w), want)
    check(derivative(plait.compile(loss, backend))(w), want)
