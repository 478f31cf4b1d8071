"""A number that changes gives eager code's results, wherever Python or PyTorch takes it."""

import json
import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from counting import Counting
from torch.autograd import forward_ad
from torch.testing import assert_close

import plait

pytestmark = pytest.mark.filterwarnings("error:compile")
X = torch.linspace(-1, 1.2, 12, dtype=torch.float64).view(4, 3)
SCOPE = {"torch": torch, "F": F, "math": math, "np": np, "plait": plait, "json": json}
SCOPE |= {"y": X.cos(), "mask": X > 0, "whole": torch.arange(12).view(4, 3), "single": X.float()}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return -ctx.scale * cotangent, None


class Pair(torch.autograd.Function):
    """Has a rule for each mode, so plait keeps its arguments to call it again."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    backward = staticmethod(lambda ctx, cotangent: (cotangent * ctx.scale, None))
    jvp = staticmethod(lambda ctx, tangent, _: tangent * ctx.scale)


FLOATS = 0.3, 0.4, 0.55, 0.25

# Each is a group of uses of the float `s`, in one function.
SYMBOLIC = {
    "operators": "x * s, s * x, x / s, s / x, s + x, s - x, x.abs() ** s, s**x, y // s, s % y",
    "promotion": "whole * s, s - whole, mask * s, single[0, 0] * s, s * single.half(), whole < s",
    "options": "x.add(y, alpha=s), (x + 0).addcdiv_(x, y, value=s), (x + 0).lerp_(y, weight=s)",
    "bounds": "x.clamp(-s, s), (x + 0).clamp_(0, s), x.clamp_min(s), whole.clamp(s, 5)",
    "choices": "torch.where(mask, s, 0.0), x.where(mask, s), x.masked_fill(mask, s)",
    "factories": "torch.full((2,), s), torch.full_like(whole, 10 * s), torch.tensor([[s, 1]]), "
    "single.new_tensor(s), F.pad(x, (1, 0), value=s)",
    "foreach": "torch._foreach_div([x, y], [s, 1.0]), torch._foreach_add([x], [y], alpha=s), "
    "torch._foreach_addcmul([x, y], [x, y], [y, y], [s, -s]), torch._foreach_pow(s, [x])",
    "losses": "F.huber_loss(x, y, delta=s), F.smooth_l1_loss(x, y, beta=s, reduction='none'), "
    "F.cross_entropy(x, whole[:, 0] % 2, label_smoothing=s, ignore_index=1)",
    "activations": "F.softplus(x, s), F.leaky_relu(x + 0, s, True), F.elu(x, s), "
    "F.hardtanh(x, -s, s), F.scaled_dot_product_attention(x[None], y[None], y[None], scale=s)",
    "draws": "F.dropout(x, s), torch.normal(x, s), torch.empty(3).uniform_(-s, s)",
    "distribution": "torch.distributions.Normal(x, s, validate_args=False).log_prob(y)",
    "python": "x * math.cos(s), x * np.exp(s), x * max(s, 0.1), x * round(s, 1), x * float(s), "
    "x * math.floor(10 * s), x * int(s), x * (np.float64(2) * s), 2 * s",
    "types": "x * (type(s) is float), x * (type(s) == float), x * isinstance(s, float) * s",
    "items": "x / math.sqrt(x.square().sum().item() + s), x * 0.9 ** (x * s).sum().item(), "
    "float(x[0, 0] * s), (x > s).sum().item() / 12",
    "transforms": "plait.vmap(lambda row: row * s * (y * s).sum().item())(x), "
    "plait.grad(lambda a: (a.sin() * s * (y * s).sum().item()).sum())(x), "
    "plait.compile(lambda a, t: a * t)(x, s)",
    "control_flow": "plait.cond(x[3, 0] > s, lambda: x * s, lambda: x - s), "
    "plait.scan(lambda total, row: (total * s + row, total), x[0], x)[0]",
}


def results_and_slope(fn, s):
    torch.manual_seed(1)
    results = fn(x := X.clone().requires_grad_(), s)
    tensors = [y for y in torch.utils._pytree.tree_leaves(results) if torch.is_tensor(y)]
    total = sum(y.square().sum() for y in tensors if y.requires_grad) + x.sum()
    return results, torch.autograd.grad(total, x)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("source", SYMBOLIC.values(), ids=SYMBOLIC)
def test_a_float_needs_one_trace(source):
    compiled = Counting(fn := eval(f"lambda x, s: ({source})", {**SCOPE}), dynamic=True)
    for s in FLOATS:
        assert_close(results_and_slope(compiled, s), results_and_slope(fn, s))
    assert compiled.runs() == 1


GUARDED = {
    "operator": "F.layer_norm(x, (3,), eps=s)",
    "text": "x * len(f'{s}')",
    "key": "x * {0.4: 2}.get(s, 3)",
    "array": "x * np.array([s, 1]).sum()",
    "complex": "x * (1j * s), x * (-s) ** 0.5",
    "c_code": "x * len(json.dumps([s], default=str))",
}


@pytest.mark.parametrize("source", GUARDED.values(), ids=GUARDED)
def test_any_other_use_guards_the_value(source):
    compiled = Counting(fn := eval(f"lambda x, s: ({source})", {**SCOPE}))
    for s in FLOATS * 2:
        assert_close(compiled(X, s), fn(X, s))
    assert compiled.runs() <= len(FLOATS) + 1


@pytest.mark.parametrize(("dynamic", "runs"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_says_when_floats_become_inputs(dynamic, runs):
    settings = SimpleNamespace(table={"rate": 0.0})
    compiled = Counting(lambda x, s: x * s + settings.table["rate"], dynamic=dynamic)
    for s in FLOATS:
        settings.table["rate"] = np.float64(2 * s)
        assert_close(compiled(X, s), X * s + 2 * s)
    assert compiled.runs() == runs


@pytest.mark.parametrize(("function", "runs"), [(Reverse, 3), (Pair, 6)])
def test_a_function_may_keep_a_float_for_its_rules(function, runs):
    compiled = Counting(fn := lambda x, s: function.apply(x * s, s).sin())
    for s in FLOATS:
        assert_close(results_and_slope(compiled, s), results_and_slope(fn, s))
    with forward_ad.dual_level():
        for s in FLOATS[:2] if function is Pair else ():
            x = forward_ad.make_dual(X, X.cos())
            assert_close(*[forward_ad.unpack_dual(f(x, s)).tangent for f in (compiled, fn)])
    assert compiled.runs() <= runs


def test_a_comparison_guards_its_outcome():
    compiled = Counting(fn := lambda x, s: x * s if s < 0.5 else x + s, dynamic=True)
    for s in 0.1, 0.7, 0.2, 0.9, 0.5, math.nan, -0.0:
        assert_close(compiled(X, s), fn(X, s), equal_nan=True)
    assert compiled.runs() == 2


INTEGERS = {
    "size": (lambda n: torch.ones(n + 1).cumsum(0) * n, 4),
    "index": (lambda n: torch.arange(20.0)[n] * 0.9**n * math.cos(n) + (n % 2 == 0), 4),
    "timestep": (lambda n: (torch.full((2,), n), torch.tensor(n) + 1, X / (n + 1), n + 1), 2),
}


@pytest.mark.parametrize(("fn", "runs"), INTEGERS.values(), ids=INTEGERS)
def test_an_int_needs_few_traces(fn, runs):
    compiled = Counting(fn)
    for n in range(12):
        assert_close(compiled(n), fn(n))
    assert compiled.runs() <= runs


@pytest.mark.parametrize(
    "source", ["torch.zeros(n, 2) + n", "x.sum(n % 2)", "F.max_pool1d(x, n)", "x * pow(n, 2, 3)"]
)
def test_an_int_from_a_tensor_is_taken_where_an_int_is_and_floats_stay_symbolic(source):
    body = eval(f"lambda x, n: {source}", {**SCOPE})
    compiled = Counting(fn := lambda x, n: body(x, n.item()) * x.sum().item())
    for s in FLOATS * 2:
        assert_close(compiled(X + s, torch.tensor(3)), fn(X + s, torch.tensor(3)))
    assert compiled.runs() <= 2


def test_ints_that_python_loops_over_keep_a_trace_each():
    compiled = Counting(fn := lambda x, n: sum(x * i for i in range(n)))
    for n in [*range(1, 7)] * 2:
        assert_close(compiled(X, n), fn(X, n))
    assert compiled.runs() == 6


def test_numbers_come_back_real():
    compiled = Counting(lambda x, s: (x.sum().item(), s + 1, x.shape[0], 1 / x.shape[0]))
    for n in range(2, 7):
        got = compiled(x := torch.randn(n), n / 2)
        assert [*map(type, got)] == [float, float, int, float]
        assert got == pytest.approx((x.sum().item(), n / 2 + 1, n, 1 / n))
    assert compiled.runs() == 2


@pytest.mark.parametrize("source", ["x / (1 / s)", "x * (1 / (x[0, 0] * s).item())"])
def test_python_raises_as_in_eager_code(source):
    compiled = Counting(fn := eval(f"lambda x, s: {source}"))
    for s in FLOATS:
        assert_close(compiled(X, s), fn(X, s))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ZeroDivisionError):
        compiled(X, 0.0)


def test_a_compiled_function_takes_floats_inside_other_transforms():
    compiled = Counting(lambda row, s: (row * s).sin().sum())
    for s in FLOATS:
        assert_close(
            plait.vmap(lambda row, s=s: plait.grad(compiled)(row, s))(X), s * (X * s).cos()
        )
    assert compiled.runs() == 2
