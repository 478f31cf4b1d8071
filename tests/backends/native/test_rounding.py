"""Where reassociation or a fused multiply-add would turn an exact result into another."""

import pytest
import torch

import plait
from plait.backends.native.cpu import codegen

pytestmark = pytest.mark.usefixtures("always_fuse")


def cross_of_columns(a, b):
    jacobian = plait.jacfwd(lambda t: (a * t[0] + b * t[1]).sin())(torch.ones(2))
    return torch.linalg.cross(*jacobian.unbind(1))


# Each is zero in eager code where `a == b`.
CANCELLING = {
    "squares": lambda a, b: (a.square() - b**2).sqrt(),
    "products": lambda a, b: a[0] * a[1] - b[1] * b[0],
    "negated_factor": lambda a, b: a * a[0] + (-b) * b[0],
    "sign_in_the_data": lambda a, b: a * a + b * torch.where(b > 0, -b, b),
    "constant_factor": lambda a, b: 0.3 * a - b * 0.3,
    "differences": lambda a, b: (a[2] - a[0]) * a[1] - (b[2] - b[0]) * b[1],
    "chain": lambda a, b: a[0] * a[0] - (a[1] - b[1]) ** 2 - b[0] * b[0],
    "selected": lambda a, b: torch.where(a > 0, a * a, 0) - b * b,
    "functions": lambda a, b: a.exp() - b.exp(),
    "cross": torch.linalg.cross,
    "complex": lambda a, b: (torch.complex(a, a[0]) * torch.complex(b, -b[0])).imag,
    "jacobian": cross_of_columns,
}


@pytest.mark.parametrize("fn", CANCELLING.values(), ids=CANCELLING)
def test_equal_products_cancel(fn):
    a = torch.rand(64, 3, dtype=torch.float32) + 1
    assert not plait.compile(plait.vmap(fn))(a, a.clone()).any()


def test_sums_and_the_rows_of_a_jacobian_still_fuse(monkeypatch):
    texts, generate = [], codegen.generate

    def recorded(*args):
        texts.append((generated := generate(*args))[0])
        return generated

    monkeypatch.setattr("plait.backends.native.cpu.compiled.generate", recorded)
    slopes = plait.jacfwd(lambda x: (x * x.flip(0)).sum() * x[0] - x[1] * x[2] * x[0])
    plait.compile(plait.vmap(slopes))(torch.randn(64, 3))
    additions = [line for text in texts for line in text.splitlines() if " fadd " in line]
    assert additions and all("contract" in line for line in additions)


@pytest.mark.parametrize(
    "scale",
    [
        lambda total, zero: total / zero,
        lambda total, zero: total * (1 / zero),
        lambda total, zero: total * torch.inf,
        lambda total, zero: total / 0.0,
    ],
)
def test_an_infinite_factor_stays_outside_a_batch_sum(scale):
    def fn(x, zero):
        return scale(x.sin().sum(0), zero)

    arguments = torch.randn(512, 3), torch.zeros(())
    torch.testing.assert_close(plait.compile(fn)(*arguments), fn(*arguments))
