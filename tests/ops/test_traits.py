"""Each trait of each primitive, checked against what its `run` does."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from ops.cases import CASES, graphs_of
from torch.testing._internal.common_methods_invocations import binary_ufuncs, unary_ufuncs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import plait
from plait import ir
from plait.backends import aten
from plait.ops import pointwise as p
from plait.ops.axes import AxisLabels
from plait.ops.base import as_sequence
from plait.ops.checks import Require
from plait.ops.opaque import ElementwiseAten
from plait.ops.reductions import Cumsum
from plait.tracing.capture import capture
from plait.transforms.batching import Loop
from plait.transforms.control.scan import Scan
from plait.transforms.control.switch import MappedSwitch, Switch
from plait.transforms.simplify import simplify


def positive_integers(x):
    return (4 * x).long().abs() + 1


# Integer and Boolean operands, which the rows of `CASES` hardly reach.
DISCRETE = {
    "floor_divide": (lambda x: x * (positive_integers(x) // positive_integers(x + 1)), (3,)),
    "remainder": (
        lambda x: (
            x
            * (
                positive_integers(x) % positive_integers(x + 1)
                + positive_integers(x).fmod(positive_integers(-x))
            )
        ),
        (3,),
    ),
    "truncate": (
        lambda x: x * positive_integers(x).div(positive_integers(x + 1), rounding_mode="trunc"),
        (3,),
    ),
    "float_remainder": (lambda x: x % (x * x + 1) + x.detach() // 0.3, (3,)),
    "integer_power": (
        lambda x: x * positive_integers(x) ** positive_integers(x).clamp(max=2),
        (3,),
    ),
    "cross_entropy": (lambda x: F.binary_cross_entropy(x[0].sigmoid(), x[1].sigmoid()), (2, 3)),
    "logic": (lambda x: x * (x > 0).any(0) * x.signbit(), (2, 3)),
    "strided": (
        lambda x: F.conv1d(x[:, None], x[:1, None, :2], stride=2),
        (2, 5),
    ),
}
ROWS = CASES | DISCRETE
each_row = pytest.mark.parametrize(("core", "shape"), ROWS.values(), ids=ROWS)


def run(op, operands):
    return list(as_sequence(op.run(*operands)))


def types_of(operands):
    return [ir.Type.of(x) for x in operands]


def calls_of(core, shape):
    """Each distinct op in a row's graph and in its transforms, with operands that it accepts."""
    x = torch.randn(shape)
    traced = capture(lambda x: ([core(x)], None), [x])
    calls = {}
    for graph in graphs_of(core, shape):
        indices = iter([y for y in traced.operands if not y.is_floating_point()])
        values = {
            x: torch.rand(x.shape) + 0.5 if x.type.is_differentiable else next(indices)
            for x in graph.inputs
        }
        for op, inputs, outputs, _ in graph.nodes:
            operands = [values[x] for x in inputs]
            if op.has_effects:
                continue
            values.update(zip(outputs, as_sequence(op.bind(aten.build)(*operands))))
            if not op.subgraphs:
                calls[op, *types_of(operands)] = op, operands
    return calls.values()


def random_like(x):
    return torch.randn(x.shape, dtype=x.dtype)


def assert_same(got, want):
    torch.testing.assert_close(got, want, equal_nan=True, check_stride=False)


def check_axes(op, operands):
    labels = op.axes(*types_of(operands))
    if labels is None:
        return
    results = run(op, operands)
    lengths = {}
    for x, own in zip([*operands, *results], [*labels.operands, *labels.results], strict=True):
        for label, length in zip(own, x.shape, strict=True):
            assert lengths.setdefault(label, length) == length

    def along(label, change, tensors, sides):
        return [
            change(x, list(s).index(label)) if label in s else x for x, s in zip(tensors, sides)
        ]

    for label in {label for side in labels.operands for label in side} - set(labels.mixed):
        if any(label in side for side in labels.results):
            # Copying one position over another commutes with the op.
            order = torch.arange(lengths[label]).roll(1).clamp(min=min(1, lengths[label] - 1))

            def reorder(x, dim, order=order):
                return x.index_select(dim, order)

            got = run(op, along(label, reorder, operands, labels.operands))
            assert_same(got, along(label, reorder, results, labels.results))
        else:
            parts = [
                run(
                    op, along(label, lambda x, d, i=i: x.narrow(d, i, 1), operands, labels.operands)
                )
                for i in range(lengths[label])
            ]
            assert_same([sum(column) for column in zip(*parts)], results)

    for position, x in enumerate(operands):
        for dim, (target, offset) in labels.preserved(position).items():
            for i in range(x.shape[dim]) if x.is_floating_point() else ():
                changed = x.clone()
                changed.select(dim, i).mul_(0.5).add_(0.25)
                after = run(op, [*operands[:position], changed, *operands[position + 1 :]])
                for old, new in zip(results, after):
                    others = (torch.arange(old.shape[target]) != i + offset).nonzero()[:, 0]
                    assert_same(new.index_select(target, others), old.index_select(target, others))


def check_linear_in(op, operands):
    for group in op.linear_in(*types_of(operands)):
        if not all(x.is_differentiable for i, x in enumerate(types_of(operands)) if i in group):
            continue
        u, v = ([random_like(x) if i in group else x for i, x in enumerate(operands)] for _ in "uv")
        mixture = [2 * a - 3 * b if i in group else a for i, (a, b) in enumerate(zip(u, v))]
        for got, a, b in zip(run(op, mixture), run(op, u), run(op, v)):
            if ir.Type.of(got).is_differentiable:
                assert_same(got, 2 * a - 3 * b)


def check_moves_data(op, operands):
    if not op.moves_data:
        return
    sizes = [x.numel() for x in operands]

    def moved(numbers):
        return run(op, [part.view(x.shape) for part, x in zip(numbers.split(sizes), operands)])[0]

    origins, numbers = moved(torch.arange(1.0, sum(sizes) + 1)), torch.randn(sum(sizes))
    assert origins.max() <= sum(sizes) if origins.numel() else True
    assert_same(moved(numbers), torch.cat([torch.zeros(1), numbers])[origins.long()])


def check_may_raise(op, operands):
    if op.may_raise(*types_of(operands)):
        return
    floats, integers = [0, -1, math.nan, math.inf, 1e30], [0, -1, 0, 2**30, -(2**30)]
    for number, integer in zip(floats, integers):
        filled = [
            torch.full_like(x, number if ir.Type.of(x).is_differentiable else integer)
            for x in operands
        ]
        run(op, filled)


class FlopCounter(TorchDispatchMode):
    """PyTorch's own count for products, and one for each element of other arithmetic."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.overloadpacket in flop_registry:
            self.total += flop_registry[func.overloadpacket](*args, out_val=result)
        elif name in ("sum", "amax", "amin", "argmax", "argmin", "cumsum"):
            self.total += args[0].numel()
        elif torch.Tag.pointwise in func.tags and name != "clone":
            self.total += result.numel() * (2 if name == "addcmul_" else 1)
        return result


def check_flops(op, operands):
    if (flops := op.flops(*types_of(operands))) is None:
        return
    with FlopCounter() as counter:
        results = run(op, operands)
    # A conversion or a copy may count as one pass, and a product with one term has no addition.
    assert counter.total / 2 <= flops <= 2 * max(counter.total, results[0].numel())


CHECKS = [check_axes, check_linear_in, check_moves_data, check_may_raise, check_flops]


@each_row
def test_traits_describe_what_runs(core, shape):
    for op, operands in calls_of(core, shape):
        for check in CHECKS:
            try:
                check(op, operands)
            except Exception as error:
                error.add_note(f"{check.__name__} of {op.name} on {types_of(operands)}")
                raise


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_may_raise_knows_every_pointwise_operator_of_pytorch(dtype):
    raising = set()
    for info in [*unary_ufuncs, *binary_ufuncs]:
        if dtype in info.supported_dtypes("cpu") and "jiterator" not in info.name:  # CUDA only
            # `sample_inputs` searches the stack for a unittest, which takes most of the time.
            samples = info.sample_inputs_func(info, "cpu", dtype, False)
            sample = next(s for s in samples if s.input.numel())

            def call(x, info=info, sample=sample):
                return list(as_sequence(info(x, *sample.args, **sample.kwargs))), None

            for node in simplify(capture(call, [sample.input]).graph).nodes:
                if isinstance(node.op, ElementwiseAten):
                    check_may_raise(
                        node.op, [torch.empty(x.shape, dtype=x.dtype) for x in node.inputs]
                    )
                    may_raise = node.op.may_raise(*node.input_types)
                    if "polynomial" in info.name:
                        assert may_raise, info.name  # a huge degree never ends
                    else:
                        raising.add(may_raise)
    assert raising == {False, dtype == torch.int64}


def with_traits(op, **traits):
    """Return a copy of `op` with some of its traits overridden."""
    kind = type("WithTraits", (type(op),), traits)
    return kind(**{f.name: getattr(op, f.name) for f in dataclasses.fields(op)})


SHIFTED = AxisLabels(["i"], ["j"], "ij", {"i": ("j", 1)})
REMAINDER = p.Pointwise("remainder", lambda x: x.long() % x.long())
WRONG_TRAITS = {
    "unmixed": (check_axes, with_traits(Cumsum(0), axes=lambda *_: AxisLabels(["i"], ["i"]))),
    "shifted": (check_axes, with_traits(p.exp, axes=lambda *_: SHIFTED)),
    "linear": (check_linear_in, with_traits(p.relu, linear_in=lambda *_: ((0,),))),
    "moving": (check_moves_data, with_traits(Cumsum(0), moves_data=True)),
    "harmless": (check_may_raise, REMAINDER),
    "free": (check_flops, with_traits(p.exp, flops=lambda *_: 0)),
    "costly": (check_flops, with_traits(p.exp, flops=lambda *_: 1000)),
}


@pytest.mark.parametrize(("check", "op"), WRONG_TRAITS.values(), ids=WRONG_TRAITS)
def test_a_wrong_trait_is_found(check, op):
    with pytest.raises((AssertionError, RuntimeError)):
        check(op, [torch.randn(40)])


def traced_graph(fn, x):
    return capture(lambda x: ([fn(x)], None), [x]).graph


def nesting_ops(graph):
    for node in graph.nodes:
        yield node.op
        for subgraph in node.op.subgraphs:
            yield from nesting_ops(subgraph)


def graphs_in(item):
    if isinstance(item, ir.Graph):
        yield item
    elif isinstance(item, tuple):
        for member in item:
            yield from graphs_in(member)
    elif isinstance(item, ir.Op):
        yield from graphs_in(tuple(item.attributes().values()))


def halved(x):
    return plait.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))[0].sum()


NESTS = {
    "Jacobian": plait.jacrev(torch.sin),
    "Laplacian": plait.laplacian(lambda x: x.sin().sum()),
    "Mapped": plait.vmap(plait.hessian(torch.sin)),
    "Loop": plait.vmap(torch.sin, chunk_size=2),
    "Switch": lambda x: plait.cond(x[0] > 0, torch.sin, torch.cos, (x,)),
    "MappedSwitch": plait.vmap(lambda x: plait.cond(x > 0, torch.sin, torch.cos, (x,))),
    "Scan": lambda x: plait.scan(lambda c, s: (c * s, c), x[0], x)[1],
    "While": halved,
    "Replay": plait.grad(halved),
}


@pytest.mark.parametrize(("name", "fn"), NESTS.items(), ids=NESTS)
def test_subgraphs_are_the_graphs_that_an_op_holds(name, fn):
    graph = traced_graph(fn, torch.rand(5))
    ops = [*nesting_ops(graph), *nesting_ops(simplify(graph))]
    assert name in {op.name for op in ops if op.subgraphs}
    for op in ops:
        assert list(op.subgraphs) == list(graphs_in(op))


SCALAR = ir.Type((), torch.float64, torch.device("cpu"))
WRAPPERS = {
    "loop": lambda body, xs: Loop(body, (True,), (False,), 3, 2)(xs),
    "scan": lambda body, xs: Scan(body, 0, 1, 3)(xs),
    "switch": lambda body, xs: MappedSwitch(
        Switch((body, body)), (((True, True), 3),), SCALAR.with_dtype(torch.bool)
    )(p.gt(xs, 0), xs),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_op_has_the_effects_of_its_subgraphs(wrap):
    def unused(body):
        body = ir.build_graph(body, [SCALAR])
        return ir.build_graph(lambda xs: [wrap(body, xs)][:0], [SCALAR.with_shape([3])])

    assert not unused(lambda x: [p.exp(x)]).nodes
    checked = aten.build(unused(lambda x: [*Require("negative").emit(p.gt(x, 0)), p.exp(x)]))
    with pytest.raises(RuntimeError, match="negative"):
        checked(torch.tensor([1.0, -1.0, 1.0]))
