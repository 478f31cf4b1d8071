"""Batching and derivative rules, for each row of `cases.CASES`."""

import itertools

import pytest
import torch
from ops.cases import CASES, curved, each_case, graphs_of
from oracles import check, derivative, finite_difference, loop

import plait
from plait import ir
from plait.ops import pointwise
from plait.ops.base import Primitive


def along(mode, fn, direction):
    """The derivative of `fn` along `direction`, as a function."""
    if mode == "forward":
        return lambda x: plait.jvp(fn, (x,), (direction,))[1]
    return lambda x: (plait.jacrev(fn)(x) * direction).reshape(*fn(x).shape, -1).sum(-1)


@each_case
@pytest.mark.parametrize("backend", [None, "aten", "native"])
@pytest.mark.sweep
def test_batched_value_and_jacobians_match_a_loop(core, shape, backend):
    fn, batch = curved(core), torch.randn(19, *shape)
    batched = plait.vmap(lambda x: (fn(x), plait.jacrev(fn)(x), plait.jacfwd(fn)(x)))
    jacobians = loop(derivative(fn), batch[-3:])
    value, reverse, forward = (plait.compile(batched, backend) if backend else batched)(batch)
    check((value, reverse[-3:], forward[-3:]), (loop(fn, batch), jacobians, jacobians))


@each_case
@pytest.mark.sweep
def test_every_nesting_to_third_order_matches_finite_differences(core, shape):
    """Each order is checked against finite differences of the one below, down to plain PyTorch."""
    x, below = torch.randn(shape), [curved(core)]
    for _ in range(3):
        direction = 0.5 * torch.randn(shape)
        want = finite_difference(below[0], x, direction)
        below = [
            along(m, fn, direction) for fn, m in itertools.product(below, ["forward", "reverse"])
        ]
        for fn in below:
            check(fn(x), want, tol=1e-5)


@each_case
def test_results_join_ordinary_autograd(core, shape):
    fn, batch = curved(core), torch.randn(2, *shape, requires_grad=True)
    got, want = plait.vmap(plait.jacfwd(fn))(batch), loop(derivative(fn), batch)
    weights = torch.randn_like(want)
    check(*(torch.autograd.grad(each, batch, weights) for each in (got, want)))


@each_case
@pytest.mark.sweep
def test_a_recorded_gradient_holds_for_other_values_and_strides(core, shape):
    def loss(x):
        return curved(core)(x).sum()

    example, batch = torch.randn(shape).expand(2, *shape), torch.randn(2, *shape)
    recorded = plait.make_fx(lambda xs: plait.vmap(plait.grad(loss))(xs))(example)
    check(recorded(batch), loop(derivative(loss), batch))


@each_case
def test_passes_make_well_formed_graphs(core, shape):
    for graph in graphs_of(core, shape):
        ir.check(graph)


def concrete_primitives(kind=Primitive):
    for subclass in kind.__subclasses__():
        if "__dataclass_fields__" in vars(subclass):
            yield subclass
        yield from concrete_primitives(subclass)


def test_the_table_reaches_every_primitive():
    # Finite differences cannot check these, or they have tests of their own.
    elsewhere = {"Basis", "Constant", "Copy", "ToDevice", "NoGrad", "Overwrite", "Guard"}
    elsewhere |= {"GammaSample", "GammaSlope", "NoTangent", "Require", "Collective", "Foreign"}
    elsewhere |= {"RequireOfCotangent", "CheckCotangent", "Watched", "MakeDual", "TangentOf"}
    elsewhere |= {"Size", "BindSize", "Print", "Decided", "GuardAny", "RandomBits"}
    elsewhere |= {"CheckSolve", "Solved"}
    named = [op for op in vars(pointwise).values() if isinstance(op, pointwise.Pointwise)]
    wanted = {op.name for op in named} | {
        kind.__name__
        for kind in concrete_primitives()
        if kind.__module__.startswith("plait.ops.") and kind is not pointwise.Pointwise
    }
    ops = [node.op for case in CASES.values() for g in graphs_of(*case) for node in g.nodes]
    assert wanted - elsewhere - {op.name for op in ops} - {type(op).__name__ for op in ops} == set()
