"""Programs whose sizes change, each with a recipe for its arguments and an eager reference."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

import plait

PROGRAMS = {}


def program(build):
    """Register `build() -> (function, eager reference or None, (n, m) -> arguments)`."""
    PROGRAMS[build.__name__] = build
    return build


def rows(*rest):
    return lambda n, m: (torch.randn(n, *rest),)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def by_autograd(fn):
    return lambda x, *rest: slope(fn(x := x.detach().requires_grad_(), *rest), x)


def with_gradients(module, fn=None):
    """Return a function that gives a loss of `module`, and its gradients by the parameters."""

    def run(*args):
        loss = (fn or module)(*args).square().mean()
        return loss.detach(), torch.autograd.grad(loss, list(module.parameters()))

    return run


def graph(n, m):
    return torch.randn(n, 3), torch.randint(n, (2, m))


@program
def python_arithmetic():
    def fn(x):
        n = x.shape[0]
        assert isinstance(n, int) and isinstance(n / 2, float)
        halves = x[: n // 2].sum() - x[n // 2 :].sum()
        return halves / n**0.5 + x.numel() % 5 + torch.arange(1, n + 1) / (n + 1) + max(n, 1) * 0.5

    return fn, None, rows(3)


@program
def lengths():
    return lambda x: x.sum(0) / len(x) + torch.ones(len(x), len([1, 2, 3])), None, rows(3)


@program
def slices():
    def fn(x):
        shifted = torch.cat([x[1:], x[:1]]) - x.roll(1, 0) + F.pad(x[:-1], (0, 0, 1, 0))
        return (shifted * x.flip(0)).sum() + x[-1].sum() + x[::2].square().sum() + x[:, 0].mean()

    return plait.grad(fn), by_autograd(fn), rows(3)


@program
def writes():
    def fn(x):
        y = x.new_zeros(x.shape[0] + 2, 3)
        y[1:-1] = x
        y[0] += 1
        y[:, 1].mul_(2)
        return y.view(-1, 1).expand(-1, 2).reshape(2, -1).cumsum(1)

    return fn, None, rows(3)


@program
def strided_arguments():
    def arguments(n, m):
        tokens = torch.randn(n + 1, m + 1)
        return tokens[:-1, :-1], tokens[1:, 1:].contiguous().T, tokens[0, :1].expand(m)

    return lambda a, b, c: (a * b.T + c).sum(0), None, arguments


@program
def message_passing():
    layer = nn.Linear(3, 3)

    def energy(x, edges):
        senders, receivers = edges
        gaps = x[senders] - x[receivers] + 0.1
        messages = layer(gaps) * gaps.norm(dim=-1, keepdim=True)
        return torch.zeros_like(x).index_add(0, receivers, messages).tanh().var()

    return with_gradients(layer, by_autograd(energy)), None, graph


@program
def all_pairs():
    def energy(x):
        squares = (x[:, None] - x).square().sum(-1) + torch.eye(x.shape[0])
        return squares.rsqrt().triu(1).sum()

    return plait.grad(energy), by_autograd(energy), rows(3)


@program
def jacobians():
    def fn(x):
        return (x * x.sum()).sin()

    def eager(x):
        return (torch.autograd.functional.jacobian(fn, x),) * 2

    return lambda x: (plait.jacrev(fn)(x), plait.jacfwd(fn)(x)), eager, rows()


@program
def second_derivatives():
    def fn(x):
        return (x.square().sum(-1) * x.mean()).tanh().sum()

    def eager(x):
        hessian = torch.autograd.functional.hessian(fn, x)
        return hessian, hessian.reshape(x.numel(), -1).trace()

    return lambda x: (plait.hessian(fn)(x), plait.laplacian(fn)(x)), eager, rows(2)


@program
def products():
    def both(x):
        value, pullback = plait.vjp(torch.sin, x)
        return pullback(value)[0], plait.jvp(torch.sin, (x,), (x,))[1]

    return both, lambda x: (x.sin() * x.cos(), x * x.cos()), rows(2)


@program
def mapped_laplacian():
    def fn(x):
        return (x * x.sum()).sin().sum()

    def eager(xs):
        return torch.stack([torch.autograd.functional.hessian(fn, x).trace() for x in xs])

    return plait.vmap(plait.laplacian(fn)), eager, rows(3)


@program
def nested_maps():
    kernel = plait.vmap(plait.vmap(lambda a, b: (a - b).square().sum(), (None, 0)), (0, None))
    return (
        kernel,
        lambda a, b: torch.cdist(a, b).square(),
        lambda n, m: torch.randn(n + m, 2).split([n, m]),
    )


@program
def chunks():
    return plait.vmap(plait.grad(torch.linalg.norm), chunk_size=4), F.normalize, rows(3)


@program
def control_flow():
    def fn(x):
        total, sums = plait.scan(lambda total, row: (total + row, total + row), x[0] * 0, x)
        (halved,) = plait.while_loop(lambda y: y.abs().max() > 0.5, lambda y: (y / 2,), (sums,))
        return plait.cond(total.sum() > 0, torch.sin, torch.cos, (halved,))

    return fn, None, rows(3)


@program
def random_numbers():
    def fn(x):
        noise = torch.randn_like(x) + torch.rand(x.shape[0], 1)
        picks = torch.randint(x.shape[0], (4,))
        return F.dropout(x + noise, 0.5)[torch.randperm(x.shape[0])], x[picks]

    return fn, None, rows(3)


@program
def custom_function():
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.count = x.shape[0]
            return x - x.mean(0)

        @staticmethod
        def backward(ctx, g):
            return g - g.sum(0) / ctx.count

    def fn(x):
        return Centred.apply(x).exp().sum()

    return plait.grad(fn), by_autograd(fn), rows(3)


@program
def convolutions():
    net = nn.Sequential(
        *(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3, track_running_stats=False), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)),
    )
    return with_gradients(net), None, rows(2, 6, 6)


@program
def long_signals():
    net = nn.Sequential(nn.Conv1d(2, 3, 3, padding=2), nn.GELU(), nn.Conv1d(3, 1, 3))
    return with_gradients(net), None, lambda n, m: (torch.randn(n, 2, m),)


@program
def transformer():
    table = nn.Embedding(5, 4)
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)

    def loss(tokens):
        causal = torch.full((tokens.shape[1],) * 2, -math.inf).triu(1)
        logits = layer(table(tokens), causal, is_causal=True)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten() % 4)

    model = nn.ModuleList([table, layer])
    return with_gradients(model, loss), None, lambda n, m: (torch.randint(5, (n, m)),)


@program
def recurrences():
    layers = nn.ModuleList([nn.LSTM(2, 3, batch_first=True), nn.GRU(3, 3, batch_first=True)])
    return with_gradients(layers, lambda x: layers[1](layers[0](x)[0])[0]), None, rows(3, 2)


@program
def recurrent_cells():
    cells = nn.ModuleList([nn.GRUCell(2, 3), nn.LSTMCell(3, 2), nn.RNNCell(2, 2, bias=False)])
    return with_gradients(cells, lambda x: cells[2](*cells[1](cells[0](x)))), None, rows(2)


@program
def diagonals():
    def fn(x):
        gram = (x @ x.T).sin()
        return gram.diagonal(1).sum() * gram.clone().fill_diagonal_(2.0).sum() + gram.trace()

    return by_autograd(fn), None, rows(3)


@program
def grids_and_pairs():
    def fn(x):
        n = x.shape[0]
        pairs = torch.cat([torch.triu_indices(n, n, 1), torch.tril_indices(n, n)], 1)
        return pairs, torch.einsum("i,ij,ik->jk", torch.linspace(-1, 2.5, n), x, x)

    return fn, None, rows(3)


@program
def sequences():
    lstm, rnn = nn.LSTM(2, 3, bidirectional=True, proj_size=2), nn.RNN(4, 3, 2)
    run = with_gradients(nn.ModuleList([lstm, rnn]), lambda x: rnn(lstm(x)[0])[0])
    return run, None, lambda n, m: (torch.randn(m, n, 2),)


@program
def neighbour_lists():
    def energy(x):
        with torch.no_grad():
            i, j = ((x[:, None] - x).norm(dim=-1) < 3).nonzero(as_tuple=True)
        return (x[i] - x[j]).square().sum(-1).cos().mean()

    return plait.grad(energy), by_autograd(energy), rows(3)


@program
def selections():
    def fn(x):
        x = torch.cat([x, x.new_ones(2, 3), -x.new_ones(2, 3)])
        is_positive = x[:, 0] > 0
        y = x.clone()
        y[is_positive] = x[is_positive].sqrt().nan_to_num() * 2
        return y, x[~is_positive].mean(0), torch.masked_select(x, x > 0)

    return fn, None, rows(3)


@program
def segments():
    def fn(x, edges):
        groups = edges[0].sort().values
        labels, counts = groups.unique(return_counts=True)
        return x[labels].repeat_interleave(counts, 0), torch.bincount(groups + 2)

    return fn, None, graph


class Counted:
    """A function, with a count of its runs that no guard can see."""

    def __init__(self, fn):
        self.fn, self.tickets = fn, itertools.count()

    def __call__(self, *args):
        next(self.tickets)
        return self.fn(*args)

    def runs(self):
        return next(self.tickets)
