"""The table of functions that tests every primitive's rules and traits. Add a row for a new one."""

import pytest
import torch
import torch.nn.functional as F

from plait.tracing.capture import capture
from plait.transforms.batching import batch_graph
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.simplify import simplify

SPARSE = torch.tensor([[0, 2.0, 0], [1, 0, -1]], dtype=torch.float64).to_sparse()
PICKS = torch.tensor([2, 0, 2, -1])


def regular(x):
    return x + 4 * torch.eye(x.shape[-1])


def positive_definite(x):
    return x @ x.mT + torch.eye(len(x))


def positive(x):
    return x * x + 0.5


def as_complex(x):
    return torch.complex(x[0], x[1])


def overwritten(x):
    y = x.clone()
    y[1:, ::2] = x[:1, 1:].sin()
    return y


def indexed_write(x):
    y = x.clone()
    y[torch.tensor([2, 0])] = x[:2].cos()
    return y


CASES = {
    "add": (lambda x: x + x[0], (2, 3)),
    "sub": (lambda x: x[:, :1] - x, (2, 3)),
    "neg": (torch.neg, (3,)),
    "mul": (lambda x: x[0] * x[1] * 0.3, (2, 2)),
    "div": (lambda x: x[0] / positive(x[1]), (2, 2)),
    "power": (lambda x: x**3 + positive(x) ** -1.5 + x**0, (3,)),
    "tensor_power": (lambda x: positive(x[0]) ** x[1], (2, 2)),
    "exp": (torch.exp, (3,)),
    "expm1": (torch.expm1, (3,)),
    "log": (lambda x: positive(x).log(), (3,)),
    "log1p": (lambda x: positive(x).log1p(), (3,)),
    "sqrt": (lambda x: positive(x).sqrt(), (3,)),
    "rsqrt": (lambda x: positive(x).rsqrt(), (3,)),
    "sin": (torch.sin, (3,)),
    "cos": (torch.cos, (3,)),
    "tanh": (torch.tanh, (3,)),
    "tanh_of_scalar": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, (3,)),
    "erf": (torch.erf, (3,)),
    "relu": (torch.relu, (3,)),
    "abs": (lambda x: x.abs() + x.sign(), (3,)),
    "steps": (lambda x: x * (x.floor() + x.ceil() + x.round() + x.trunc()), (3,)),
    "maximum": (lambda x: torch.maximum(x[0], x[1]) * torch.minimum(x[0], x[1].cos()), (2, 2)),
    "where": (lambda x: torch.where((x > 0) & (x <= 1) | ~(x != 2), x.exp(), x), (3,)),
    "comparisons": (lambda x: x * ((x < 0) ^ (x >= 1) ^ (x == 5)), (3,)),
    "cast": (lambda x: x * (3 * x).long() + x.to(torch.complex128).exp().real, (3,)),
    "complex": (lambda x: (as_complex(x).conj() * as_complex(x).exp()).imag, (2, 2)),
    "modulus": (lambda x: as_complex(x).abs() + as_complex(x).sgn().real, (2, 2)),
    "permute": (lambda x: x.permute(2, 0, 1), (2, 1, 3)),
    "expand": (lambda x: x[:, None].expand(2, 3, 2), (3,)),
    "reshape": (lambda x: x.T.reshape(2, 3), (2, 3)),
    "flip": (lambda x: x.flip(0, -1), (2, 2)),
    "diagonal": (lambda x: x.diagonal(1) + x.trace(), (2, 3)),
    "slice": (lambda x: x[1:, ::2], (2, 3)),
    "unbind": (lambda x: x[0] * x[2] + x[2:].sum(), (4,)),
    "update": (overwritten, (2, 3)),
    "concat": (lambda x: torch.cat([x, torch.ones(2, 1), x.exp()], 1), (2, 2)),
    "gather": (lambda x: x[:, PICKS], (2, 3)),
    "gather_by_value": (lambda x: x.max(1).values * x.min(0).values[0], (2, 3)),
    "index_select": (lambda x: x.index_select(0, PICKS[:3]), (3,)),
    "scatter": (indexed_write, (3,)),
    "scatter_by_value": (lambda x: x.scatter(0, x.argmax()[None], x[:1].exp()), (3,)),
    "scatter_add": (lambda x: x[:3].index_put((PICKS,), x, accumulate=True), (4,)),
    "sum": (lambda x: x.sum((0, 2), keepdim=True) + x.mean(), (2, 2, 2)),
    "amax": (lambda x: x.amax(0) * x.amin(), (2, 3)),
    "cumsum": (lambda x: x.cumsum(-1), (2, 3)),
    "prod": (lambda x: x.prod() + x.cumprod(0), (5,)),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(0), (2, 2)),
    "norms": (lambda x: x.norm(dim=0) + x.std(1) + x.var(), (2, 2)),
    "activations": (lambda x: F.gelu(x) + F.softplus(x) + F.silu(x) + F.elu(x), (3,)),
    "matmul": (lambda x: x @ x.T, (2, 3)),
    "stacked_matmul": (lambda x: F.linear(x, x[0], x[1, 0]) @ x, (2, 2, 2)),
    "dot": (lambda x: x @ x[0] + x[0] @ x[1], (2, 2)),
    "slogdet": (lambda x: torch.linalg.slogdet(regular(x))[1], (3, 3)),
    "complex_slogdet": (lambda x: torch.linalg.slogdet(regular(as_complex(x)))[0].imag, (2, 2, 2)),
    "det": (lambda x: torch.linalg.det(regular(x)) / 16, (2, 2)),
    "inverse": (lambda x: torch.linalg.inv(regular(x)), (2, 2)),
    "solve": (lambda x: torch.linalg.solve(regular(x), x[0]), (2, 2)),
    "cholesky_solve": (lambda x: torch.cholesky_solve(x, regular(x).tril()), (2, 2)),
    "cross": (lambda x: torch.linalg.cross(x, x[:1].sin()), (2, 3)),
    "cholesky": (lambda x: torch.linalg.cholesky(positive_definite(x)), (2, 2)),
    "triangular_solve": (
        lambda x: torch.linalg.solve_triangular(regular(x), x, upper=True),
        (2, 2),
    ),
    "convolve": (lambda x: F.conv1d(x[None], x[:, None, :2], padding=1, groups=2), (2, 3)),
    "sparse_product": (lambda x: SPARSE @ x, (3, 2)),
    "sort": (lambda x: x.sort(0, descending=True).values, (3, 2)),
    "selection": (lambda x: x.topk(2).values * x.kthvalue(2).values + x.median(0).values, (4,)),
    "matrix_exp": (lambda x: torch.matrix_exp(x / 2), (2, 2)),
    "qr": (lambda x: torch.cat([y.ravel() for a in (x, x.T) for y in torch.linalg.qr(a)]), (3, 2)),
    "cofactors": (lambda x: torch.linalg.det(regular(x) / 4), (5, 5)),
    "opaque": (lambda x: torch.linalg.eigvalsh(positive_definite(x)), (2, 2)),
    "opaque_pointwise": (lambda x: torch.special.i0e(x) + positive(x).lgamma(), (2,)),
}

each_case = pytest.mark.parametrize(("core", "shape"), CASES.values(), ids=CASES)


def curved(core):
    """Compose `core` with nonlinear functions, so that a linear op has higher derivatives too."""
    return lambda x: core(x + 0.2 * x.sin()).sin()


def graphs_of(core, shape):
    """Return a row's flat graph, and its JVP, VJP and batched graphs."""
    graph = simplify(capture(lambda x: ([curved(core)(x)], None), [torch.randn(shape)]).graph)
    wrt, of = (False,) * (len(graph.inputs) - 1), (True,)
    position = [value.shape for value in graph.inputs].index(shape) if shape else len(wrt)
    wrt = (*wrt[:position], True, *wrt[position:])
    return [graph, jvp_graph(graph, wrt, of), vjp_graph(graph, wrt, of), batch_graph(graph, wrt, 5)]
