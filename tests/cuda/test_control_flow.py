"""Loops, branches and solvers that mix CUDA tensors with Python numbers and CPU scalars."""

import pytest
import torch
from oracles import check, derivative, loop

import plait

ZERO = torch.zeros((), dtype=torch.float64)


def python_scan(fn, carry, xs):
    ys = []
    for x in xs:
        carry, y = fn(carry, x)
        ys.append(torch.as_tensor(y).cuda())
    return carry, torch.stack(ys)


def python_while(test, step, carried, max_steps=None):
    while test(*carried):
        carried = step(*carried)
    return carried


def python_cond(pred, yes, no, operands):
    return (yes if pred else no)(*operands).cuda()


class Python:
    scan, while_loop, cond = map(staticmethod, (python_scan, python_while, python_cond))


def running_sum(ops, x):
    total, before = ops.scan(lambda c, y: (c + y.sin(), c), 0.0, x)
    return total * before.sum()


def delayed(ops, x):
    (a, b, _), _ = ops.scan(lambda c, y: ((c[1], c[1] + y, c[2] + 1), y), (ZERO, 1.0, 0), x)
    return a * b


def reset(ops, x):
    return ops.scan(lambda c, y: (ZERO + 1, c * y), x.sum(), x)[1].sum()


def counted(ops, x, **limit):
    def step(y, total, count):
        return y / 2, total + y.sum(), count + 1

    _, total, count = ops.while_loop(lambda y, *_: y.norm() > 0.3, step, (x * 3, 0.0, 0), **limit)
    return total * count


def by_counter(ops, x):
    return ops.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * x[i]), (0, 1.0))[1]


PROGRAMS = {
    "running_sum": running_sum,
    "delayed": delayed,
    "reset": reset,
    "counted": counted,
    "bounded": lambda ops, x: counted(ops, x, max_steps=50),
    "by_counter": by_counter,
    "constant_branch": lambda ops, x: ops.cond(x[0] > 0, torch.prod, lambda _: ZERO + 2, (x,)),
    "host_predicate": lambda ops, x: ops.cond(x.cpu()[0] > 0, torch.prod, torch.sum, (x,)),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_scalars_on_the_cpu_join_the_gpu(program):
    def fn(x):
        return program(plait, x).cuda()

    def want(x):
        return program(Python, x).cuda()

    xs = (torch.rand(4, 3) + 0.2).cuda() * torch.tensor([[1], [-1], [1], [-1]]).cuda()
    check(loop(fn, xs), loop(want, xs))
    slopes = loop(derivative(lambda x: want(x) + 0 * x.sum()), xs)
    compiled = plait.compile(plait.vmap(plait.grad_and_value(fn)), "aten")
    check(compiled(xs), (slopes, loop(want, xs)))
    check(plait.vmap(plait.jacfwd(fn))(xs), slopes)


def test_a_vector_cannot_change_its_device():
    with pytest.raises(RuntimeError, match="the carry changes"):
        plait.scan(lambda c, y: (y, None), torch.zeros(2), torch.ones(3, 2, device="cuda"))


@pytest.mark.parametrize("start", [1.0, ZERO + 1], ids=["number", "scalar"])
def test_a_solver_starts_from_a_number(start):
    def root(a):
        return plait.root(lambda x: x * x - a, start)

    def fixed_point(a):
        return plait.fixed_point(lambda x: (x + a / x) / 2, start)

    values = torch.rand(3, device="cuda") + 1
    for solve in root, fixed_point:
        check(solve(values[0]), values[0].sqrt())
        check(plait.vmap(plait.grad(solve))(values), 0.5 / values.sqrt())
