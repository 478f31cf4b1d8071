"""Under `vmap`, a branch or loop body that can raise runs only on the examples that take it."""

import pytest
import torch
from oracles import check, derivative, loop

import plait

DIVISIONS = {
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "fmod": torch.fmod,
    "truncate": lambda a, b: a.div(b, rounding_mode="trunc"),
    "floor": lambda a, b: a.div(b, rounding_mode="floor"),
    "number_over": lambda a, b: 100 // b + a,
    "number_modulo": lambda a, b: 100 % b + a,
    "in_place": lambda a, b: a.clone().floor_divide_(b),
    "int32": lambda a, b: (a.int() // b.int()).long(),
    "uint8": lambda a, b: (a.byte() % b.byte()).long(),
}
each_division = pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
each_backend = pytest.mark.parametrize("backend", [None, "aten", "native"])
A, B = torch.tensor([6, 7, 8, 45, 0] * 4), torch.tensor([2, 0, 4, 27, 0] * 4)


def vmapped(fn, backend):
    return plait.compile(plait.vmap(fn), backend) if backend else plait.vmap(fn)


@each_backend
@each_division
def test_a_branch_guards_a_division(divide, backend):
    safe = vmapped(lambda a, b: plait.cond(b != 0, divide, lambda a, b: a * 0, (a, b)), backend)
    for b in B, B * 0, B + 1:
        check(safe(A, b), loop(lambda a, b: divide(a, b) if b != 0 else a * 0, A, b))


@each_backend
def test_a_branch_inside_a_branch_under_two_maps(backend):
    def safe(a, b):
        def inner():
            return plait.switch(b.clamp(max=2), [lambda: a, lambda: -a, lambda: a % b])

        return plait.cond(a > 6, inner, lambda: a + b)

    def plain(a, b):
        return a + b if a <= 6 else a % b if b >= 2 else -a if b else a

    a, b = A.view(4, 5), B.view(4, 5)
    check(vmapped(plait.vmap(safe), backend)(a, b), loop(plain, A, B).view(4, 5))


@each_backend
def test_a_branch_guards_a_cross_entropy(backend):
    def loss(p):
        return torch.nn.functional.binary_cross_entropy(p, torch.ones_like(p))

    ps = torch.tensor([0.5, 1.5, 0.25, -1.0])
    got = vmapped(lambda p: plait.cond((p > 0) & (p < 1), loss, torch.abs, (p,)), backend)(ps)
    check(got, loop(lambda p: loss(p) if 0 < p < 1 else p.abs(), ps))


@each_backend
def test_a_branch_guards_a_polynomial_of_huge_degree(backend):
    legendre = torch.special.legendre_polynomial_p

    def guarded(x, n):
        return plait.cond(n < 100, legendre, lambda x, n: x * 0, (x, n))

    got = vmapped(guarded, backend)(torch.tensor([0.5, 0.5]), torch.tensor([2.0, 1e15]))
    check(got, torch.tensor([(3 * 0.5**2 - 1) / 2, 0]))


@each_backend
def test_euclids_algorithm(backend):
    def gcd(a, b):
        return plait.while_loop(lambda a, b: b != 0, lambda a, b: (b, a % b), (a, b))[0]

    check(vmapped(gcd, backend)(A, B), torch.gcd(A, B))


@each_backend
@pytest.mark.parametrize("transform", [plait.jacrev, plait.jacfwd])
def test_derivatives_through_a_guarded_division(transform, backend):
    def scaled(x, a, b):
        return plait.cond(b != 0, lambda: x.sin() * (a // b), lambda: x * x)

    def plain(x, a, b):
        return derivative(lambda x: x.sin() * (a // b) if b != 0 else x * x)(x)

    xs = torch.randn(len(A))
    check(vmapped(transform(scaled), backend)(xs, A, B), loop(plain, xs, A, B))


@each_backend
def test_a_branch_in_a_compiled_scan_is_not_turned_into_a_selection(backend):
    def total(a, b):
        def step(total, pair):
            return plait.cond(pair[1] != 0, lambda: total + pair[0] // pair[1], lambda: total), None

        return plait.scan(step, a[0] * 0, (a, b))[0]

    got = (plait.compile(total, backend) if backend else total)(A, B)
    check(got, (A[B != 0] // B[B != 0]).sum())


@each_backend
def test_a_division_by_zero_that_an_example_takes_still_raises(backend):
    unsafe = vmapped(lambda a, b: plait.cond(a > 6, torch.floor_divide, torch.add, (a, b)), backend)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        unsafe(A, B)
