"""Derivatives at the points that random samples miss: kinks, ties, zeros and saturation."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, finite_difference

from plait import jacfwd, jacrev

POINTS = [-800.0, -6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 800]
UNARY = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.celu, F.selu, F.gelu, F.silu, F.mish, F.softplus),
    *(F.hardtanh, F.hardswish, F.hardshrink, F.softshrink, F.logsigmoid, F.softsign, F.tanhshrink),
    *(torch.abs, torch.frac, torch.tan, torch.nan_to_num, torch.sinc, torch.sigmoid),
]
BINARY = [
    *(torch.maximum, torch.fmin, torch.logaddexp, torch.clamp_min, torch.clamp_max, torch.copysign),
    *(F.huber_loss, F.smooth_l1_loss, F.l1_loss, F.mse_loss, torch.dist),
]
MASK = torch.tensor([[True, False], [False, False]])

CASES = {
    **{fn.__name__: (lambda x, fn=fn: fn(x).sum(), POINTS) for fn in UNARY},
    **{fn.__name__: (lambda x, fn=fn: fn(*x).sum(), [[0.0, 1, 2], [0, 2, 2]]) for fn in BINARY},
    "hardsigmoid": (lambda x: (F.hardsigmoid(x) * x).sum(), POINTS),
    "sinh": (lambda x: x.sinh().sum(), [0.0, 1e-9, -3, 709]),
    "cosh": (lambda x: x.cosh().sum(), [0.0, 1e-9, -3, 709]),
    "threshold": (lambda x: F.threshold(x, 0.5, 2.0).sum(), POINTS),
    "clamp": (lambda x: x.clamp(-1, 1).sum(), POINTS),
    "clamp_on_one_side": (lambda x: (x.clamp_min(-1) + 2 * x.clamp(max=1.0)).sum(), POINTS),
    "clamp_to_tensors": (
        lambda x: x[0].clamp(x[1], x[2]).sum(),
        [[1.0, 2, 5, 1, 4], [1, 0, 3, 1, 1], [2, 2, 1, 1, 1]],
    ),
    "clamp_of_nan": (
        lambda x: (x.clamp(-1, 1) + x.clamp_min(0) + x.clamp_max(0)).sum(),
        [math.nan, 0.5],
    ),
    "clamp_to_nan": (
        lambda x: (x[0].clamp(x[1], x[2]) + x[0].clamp_min(x[1]) + x[0].clamp_max(x[2])).sum(),
        [[math.nan, 1, 1, 3], [0, math.nan, 0, 0], [2, 2, math.nan, 2]],
    ),
    "prelu": (lambda x: F.prelu(x[1:], x[:1]).sum(), [0.3, 0, -1, 1]),
    "logits": (lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x)), POINTS),
    "saturated": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)), POINTS),
    "masked_logits": (lambda x: F.cross_entropy(x, torch.tensor(0)), [1.0, -math.inf, 2]),
    "ignored_class": (lambda x: F.nll_loss(x, torch.tensor([1, -100])), [[1.0, 2], [-math.inf, 0]]),
    "median": (torch.median, [1.0, 2, 2, 2, 3]),
    "amax": (torch.amax, [2.0, 1, 2]),
    "cummax": (lambda x: x.cummax(0).values.sum(), [2.0, 1, 2]),
    "max_pool": (lambda x: F.max_pool1d(x[None], 2).sum(), [1.0, 1, 0, 0]),
    "std": (torch.std, [1.0, 1, 1]),
    "nansum": (torch.nansum, [1.0, math.nan]),
    "xlogy": (lambda x: torch.xlogy(*x), [0.0, 2]),
    "normalize": (lambda x: F.normalize(x, dim=0).sum(), [0.0, 0]),
    "renorm": (lambda x: x.renorm(2, 0, 1).sum(), [[0.0, 0], [3, 4]]),
    **{
        f"norm_{order}": (lambda x, order=order: x.norm(order, 1).sum(), [[0.0, 0], [0, 2], [1, 1]])
        for order in (0.5, 1, 2, 3, math.inf)
    },
    **{
        f"cdist_{mode}": (lambda x, mode=mode: torch.cdist(x, x, 2, mode).sum(), [[0.0, 0], [3, 4]])
        for mode in ("use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
    },
    "masked_row": (
        lambda x: F.scaled_dot_product_attention(x, x, x, MASK).sum(),
        [[1.0, 2], [0.5, -1]],
    ),
    "image_border": (
        lambda x: F.grid_sample(x[None, None], x[None, None], "bilinear", "border", True).sum(),
        [[-1.0, 1], [0, -1]],
    ),
}


@pytest.mark.parametrize("mode", [jacrev, jacfwd])
@pytest.mark.parametrize(("fn", "point"), CASES.values(), ids=CASES)
def test_first_derivative_is_autograds(fn, point, mode):
    x = torch.tensor(point)
    check(mode(fn)(x), derivative(fn)(x))


SMOOTH = ["log_sigmoid", "logaddexp", "huber_loss", "smooth_l1_loss", "logits", "softplus", "gelu"]


@pytest.mark.parametrize("name", SMOOTH)
def test_a_formula_has_no_kink_where_its_function_has_none(name):
    fn, point = CASES[name]
    x = torch.tensor(point).clamp(-30, 30) * 0.9
    check(jacfwd(jacrev(fn))(x), derivative(fn, 2)(x))


def test_scattered_product_has_second_derivatives_at_repeated_zeros():
    index, x = torch.tensor([1, 0, 1, 1]), torch.tensor([0.0, 2, 0, 3])

    def scattered(x):
        return torch.ones(2).scatter_reduce(0, index, x, "prod")

    want = derivative(lambda x: torch.stack([x[1], x[0] * x[2] * x[3]]), 2)(x)
    check(jacfwd(jacrev(scattered))(x), want)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.as_strided_scatter(x[:2].sin(), (2,), (2,), 1),
        lambda x: x.index_fill(0, torch.tensor([1, 1, -1]), x[0].sin()),
    ],
)
def test_overwritten_elements_count_once(fn):
    x, direction = torch.randn(2, 5)
    check(jacrev(fn)(x) @ direction, finite_difference(fn, x, direction))
