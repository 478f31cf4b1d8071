"""Functions with many kinds of sparsity, and a strategy that composes more of them."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from plait.tracing.capture import capture
from plait.transforms.simplify import simplify


def table(*shape):
    """The same weights on every call."""
    count = torch.Size(shape).numel()
    return torch.arange(1.0, count + 1).square().sin().reshape(shape) / shape[0] ** 0.5


def two_streams(x, spins=None):
    x = x.reshape(-1, 3)
    offsets = x[:, None] - x[None]
    one = torch.cat([x, (1 + x.square().sum(-1, keepdim=True)).sqrt()], -1)
    two = torch.cat([offsets, (1 + offsets.square().sum(-1, keepdim=True)).sqrt()], -1)
    for _ in range(2):
        means = [part.mean(0).expand_as(one) for part in one.split(spins or len(x))]
        pairs = [part.mean(0) for part in two.split(spins or len(x))]
        mixed = torch.cat([one, *means, *pairs, two.mean(1)], -1)
        one, two = (mixed @ table(mixed.shape[-1], 5)).tanh(), F.silu(two @ table(4, 4))
    return torch.linalg.slogdet(one @ table(5, len(x)) + 3 * torch.eye(len(x)))[1]


def attention(x):
    weights = ((x @ table(3, 4)) @ (x @ table(3, 4).cos()).T).softmax(-1)
    return F.layer_norm(weights @ x + x, (3,)).sin().sum(0)


def complex_wave(x):
    sign, size = torch.linalg.slogdet(torch.exp(1j * x @ table(2, 3).cdouble()) + 2 * torch.eye(3))
    return torch.stack([sign.real, sign.imag, size])


def pair_list(x):
    i, j = torch.triu_indices(len(x), len(x), 1)
    return (x[i] - x[j]).norm(dim=-1).reciprocal().sum()


def overwritten(x):
    y = x.sin().clone()
    y[1:3] = x[:2] * x[2:4]
    y[torch.tensor([0, 4])] = x[3:].exp()
    return y * x.flip(0)


def dominant(x):
    return x + 4 * torch.eye(x.shape[-1])


CASES = {
    "scalar": (lambda x: x.sin() * x, ()),
    "linear": (lambda x: 3 * x.sum(), (4,)),
    "constant": (lambda x: torch.ones(2), (3,)),
    "pointwise": (lambda x: x.tanh() / (2 + x.cos()), (2, 3)),
    "perceptron": (lambda x: ((x @ table(3, 5)).tanh() @ table(5, 2)).sigmoid(), (3,)),
    "two_streams": (two_streams, (4, 3)),
    "two_streams_flat": (two_streams, (9,)),
    "two_spins": (lambda x: two_streams(x, [3, 2]), (5, 3)),
    "attention": (attention, (4, 3)),
    "complex_wave": (lambda x: complex_wave(x.cdouble()), (3, 2)),
    "complex_modulus": (lambda x: torch.complex(x, x.flip(0) ** 2).sin().abs(), (3,)),
    "pair_list": (pair_list, (4, 2)),
    "stencil": (lambda x: ((x[2:] - 2 * x[1:-1] + x[:-2]).sin() * x[1:-1]).exp(), (9,)),
    "lattice": (lambda x: (x * x.roll(1, 0) + x.roll(-1, 1)).cos().sum(), (4, 5)),
    "transposed": (lambda x: (x * x.T).sin() @ x, (3, 3)),
    "outer": (lambda x: torch.outer(x, x.cos()).exp().diagonal(1), (4,)),
    "strided": (lambda x: (x[::2] * x[1::2]).cumsum(0).tanh(), (6,)),
    "overwritten": (overwritten, (5,)),
    "extremum": (lambda x: x.square().amax(1).exp() * x.relu().sum(1), (3, 4)),
    "opaque": (lambda x: torch.lgamma(x.square() + 1) * torch.atan2(x, x.flip(0) + 5), (3,)),
    "sorted": (lambda x: x.sin().sort()[0].cumprod(0), (4,)),
    "inverse": (lambda x: torch.linalg.inv(dominant(x)).sin(), (2, 2, 2)),
    "solve": (lambda x: torch.linalg.solve(dominant(x), x[0].sin()), (3, 3)),
    "det": (lambda x: torch.linalg.det(x.sin()), (2, 3, 3)),
    "columns": (lambda x: dominant(torch.stack([x, x**2, x.sin()])).slogdet()[1], (3,)),
    "convolution": (lambda x: F.conv1d(x.sin(), table(3, 2, 3), padding=1).tanh(), (2, 2, 4)),
    "self_convolution": (lambda x: F.conv1d(x[None, None], x[None, None, :2].cos())[0, 0], (5,)),
}


def shifted_unseen(a, b):
    y = a.sin() * 1
    with torch.no_grad():
        y[0] += 0.5
    return y * b


# Each takes two square matrices to a third, so any sequence of them is a program.
STEPS = [
    lambda a, b: a.sin(),
    lambda a, b: a * b,
    lambda a, b: a - b.T,
    lambda a, b: a / (2 + b.square()),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a @ table(*a.shape),
    lambda a, b: a.mean(0) + b,
    lambda a, b: a.sum(1, keepdim=True).cos() * b,
    lambda a, b: a.roll(1, 0),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b: F.pad(a[1:, :-1], (1, 0, 0, 1)),
    lambda a, b: a.diagonal().diag() + b[0],
    lambda a, b: a.flip(1).cumsum(0),
    lambda a, b: a.flatten().roll(2).view_as(a),
    lambda a, b: a[torch.arange(len(a)) // 2],
    lambda a, b: torch.zeros_like(a).index_add(1, torch.arange(len(a)) // 2, a),
    lambda a, b: torch.where(table(*a.shape) > 0, a, b),
    lambda a, b: a.tril().softmax(1),
    lambda a, b: F.conv1d(a[:, None], table(1, 1, 2), padding=1, dilation=2)[:, 0],
    lambda a, b: dominant(a.sin()).slogdet()[1] * b,
    lambda a, b: dominant(a.sin()).inverse(),
    lambda a, b: a * (torch.full(a.shape, 7) // 2) + torch.zeros_like(a) * b.detach(),
    lambda a, b: a * ((b.sin() * 5 + 0.123).floor().long() % 3 + 1),
    shifted_unseen,
]
programs = st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 5)), max_size=6)


def function_of(program):
    def run(x):
        values = [x]
        for step, other in program:
            values.append(STEPS[step](values[-1], values[other % len(values)]))
        return values[-1]

    return run


class Bent(torch.autograd.Function):
    """A square whose stated derivative is not the true one."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].sin()


def partly_frozen(x):
    with torch.no_grad():
        scale = x.cos()
    return (scale * x**3).sum()


ONE_SIDED = {
    "no_grad": partly_frozen,
    "detach": lambda x: (x.cos().detach() * x**3).sum(),
    "function": lambda x: Bent.apply(x).exp().sum(),
}


def _stored_sizes(fn, x):
    graph = simplify(capture(lambda x: ([fn(x)], None), [x]).graph)
    stored = [y for node in graph.nodes if not node.op.is_view for y in node.outputs]
    return [y.type.size for y in stored if y.type.is_differentiable]


def largest_value(fn, x):
    """The size of the largest floating-point tensor that `fn` computes."""
    return max(_stored_sizes(fn, x))


def operations_on(fn, x, size):
    return sum(stored >= size for stored in _stored_sizes(fn, x))
