"""`associative_scan` against a serial loop."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nestings import check_derivatives, check_outer_autograd
from oracles import check, derivative, loop
from tensor_types import Table, Turns, check_alike

import plait
from plait import associative_scan

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def compose(first, second):
    """Affine maps, one after the other. They do not commute."""
    shift = second["scale"] * first["shift"] + second["shift"]
    return {"shift": shift, "scale": first["scale"] * second["scale"]}


def serial(fn, xs, dim=0, reverse=False):
    """The scan of a dict of tensors, one slice at a time."""
    order = slice(None, None, -1 if reverse else 1)
    rows = [dict(zip(xs, row)) for row in zip(*[x.unbind(dim) for x in xs.values()])]
    rows = list(itertools.accumulate(rows[order], fn))[order]
    return {key: torch.stack([row[key] for row in rows], dim) for key in xs} if rows else xs


def recurrence(scan):
    def run(x):
        xs = {"scale": torch.cat([x, x[:2].cos()]), "shift": torch.cat([x[1:], x.sin()])}
        xs = {key: x[:, None] * torch.tensor([1.0, -0.5]) for key, x in xs.items()}
        forward = scan(compose, xs)["shift"].sum(1)
        return scan(compose, {"scale": forward, "shift": forward.cos()}, reverse=True)["shift"][:3]

    return run


@given(st.integers(0, 40), st.integers(-3, 2), st.booleans())
def test_matches_a_loop(length, dim, reverse):
    shape = [2, 3, 1]
    shape[dim] = length
    xs = {"scale": torch.randn(shape), "shift": torch.randn(shape)}
    check(
        associative_scan(compose, xs, dim=dim, reverse=reverse), serial(compose, xs, dim, reverse)
    )


def test_reverse_puts_the_later_slices_first():
    a, b, c = xs = torch.randn(3, 2, 2)
    check(associative_scan(torch.matmul, xs), torch.stack([a, a @ b, a @ b @ c]))
    check(associative_scan(torch.matmul, xs, reverse=True), torch.stack([c @ b @ a, c @ b, c]))


@pytest.mark.parametrize("length", [2, 3, 64, 1000])
def test_depth_is_logarithmic_and_work_is_linear(length):
    sizes = []

    def add(a, b):
        sizes.append(len(a))
        return a + b

    check(associative_scan(add, torch.ones(length)), torch.arange(1.0, length + 1))
    assert len(sizes) <= 2 * math.log2(length) and sum(sizes) < 2 * length and all(sizes)


def test_leaves_keep_their_own_ranks_and_dtypes():
    xs = torch.rand(7) > 0.7, None, torch.randint(9, (2, 7))
    got = associative_scan(lambda a, b: (a[0] | b[0], None, a[2] + b[2]), xs, dim=-1)
    check(got, (xs[0].cumsum(0) > 0, None, xs[2].cumsum(1)))


@pytest.mark.parametrize("length", [1, 2, 5])
def test_the_result_is_a_new_tensor(length):
    xs = torch.ones(length)
    associative_scan(lambda a, b: a, xs).zero_()
    assert xs.all()


@pytest.mark.parametrize("wrap", [lambda f: f, plait.compile], ids=["plain", "compiled"])
def test_classes_and_containers_with_a_shape_are_kept(wrap):
    def add(a, b):
        assert isinstance(a[0], Turns) and a[1].shape == a[0].shape
        return a[0] + b[0], Table(a[1].shape, v=a[1].columns["v"] + b[1].columns["v"])

    x, v = torch.randn(6), torch.randn(6, 2)
    got = wrap(lambda xs: associative_scan(add, xs, dim=-1))(
        (x.as_subclass(Turns), Table([6], v=v))
    )
    check_alike(got, (x.cumsum(0).as_subclass(Turns), Table([6], v=v.cumsum(0))))


@pytest.mark.parametrize(("order", "backend"), [(2, None), (1, "auto")])
def test_derivatives(order, backend):
    check_derivatives(recurrence(associative_scan), order, backend, recurrence(serial))


def test_plain_autograd():
    x = torch.randn(3)
    check(derivative(recurrence(associative_scan), 2)(x), derivative(recurrence(serial), 2)(x))
    check_outer_autograd(recurrence(associative_scan), 2, reference=recurrence(serial))


def test_complex_derivatives():
    def total(z):
        return associative_scan(torch.mul, z).sum().abs()

    z = torch.randn(5, dtype=torch.complex128, requires_grad=True)
    (want,) = torch.autograd.grad(z.cumprod(0).sum().abs(), z)
    check((plait.grad(total)(z), *torch.autograd.grad(total(z), z)), (want, want))


def test_gradient_of_what_fn_closes_over():
    def total(k, x):
        return associative_scan(lambda a, b: a + b + k * a * b, x)[-1]

    k, xs = torch.tensor(0.7), torch.randn(3, 6)
    want = loop(lambda x: derivative(lambda k: ((1 + k * x).prod() - 1) / k)(k), xs)
    check(plait.vmap(plait.grad(total), (None, 0))(k, xs), want)


def test_is_one_kernel_when_mapped():
    mapped = plait.compile(plait.vmap(lambda x: associative_scan(torch.maximum, x)))
    xs = torch.randn(256, 21, 2)
    check(mapped(xs), xs.cummax(1).values)
    report = plait.explain(mapped, xs)
    assert report.count("Native kernel") == 1 and "ATen" not in report


def test_similar_lengths_share_a_trace():
    traces = []

    @plait.compile
    def gradient(x):
        traces.append(None)
        return plait.grad(lambda x: associative_scan(torch.mul, x).sum())(x)

    for length in range(12, 16):
        x = torch.randn(length, 2)
        check(gradient(x), derivative(lambda x: x.cumprod(0).sum())(x))
    assert len(traces) == 2


ERRORS = {
    "fn must be callable": lambda x: associative_scan(x, torch.add),
    "at least one tensor": lambda x: associative_scan(torch.add, [None]),
    r"only tensors, got \(\w+, float\)": lambda x: associative_scan(torch.add, (x, 1.0)),
    "dim=1 is no axis": lambda x: associative_scan(torch.add, x, dim=1),
    r"one length along dim=0, got \[\[4\], \[3\]\]": lambda x: associative_scan(max, (x, x[1:])),
    r"in structure.\n.*\n  result: \(float64\[2\],\)": lambda x: associative_scan(
        lambda a, b: (a + b,), x
    ),
    r"in structure.\n.*\n  result: 0": lambda x: associative_scan(lambda a, b: 0, x),
    r"float64\[2\]\n  result: float64\[\]": lambda x: associative_scan(torch.dot, x),
    r"shape or dtype.\n.*\n  result: bool\[2\]": lambda x: associative_scan(torch.eq, x),
    "writes in place": lambda x: associative_scan(torch.Tensor.add_, x.clone()),
}


@pytest.mark.parametrize("wrap", [lambda f: f, plait.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("text", ERRORS)
def test_errors(text, wrap):
    with pytest.raises(RuntimeError, match=f"(?s)associative_scan: .*{text}.*test_associative.py:"):
        wrap(ERRORS[text])(torch.ones(4))
