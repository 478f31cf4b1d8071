"""Graphs: their equality, their printer and their checker."""

import pytest
import torch

from plait import ir
from plait.ops import pointwise as p
from plait.ops.layout import reduce_sum
from plait.transforms.simplify import call_of, simplify

VECTOR = ir.Type((3,), torch.float32, torch.device("cpu"))


def graph_of(fn):
    return ir.build_graph(lambda x: [fn(x)], [VECTOR])


def test_graphs_are_equal_by_structure():
    assert graph_of(lambda x: p.sin(x) * 2) == graph_of(lambda x: p.sin(x) * 2)
    assert (
        len({graph_of(lambda x, c=c: x * c) for c in (0.0, -0.0, 1.0, 1, torch.nan, torch.nan)})
        == 4
    )


def test_a_nested_graph_prints_indented():
    call = call_of(graph_of(p.tanh))
    assert str(graph_of(lambda x: reduce_sum(call(x)))).splitlines() == [
        "graph(v0: float32[3]):",
        "  v1: float32[3] = Call(v0)",
        "    body(v2: float32[3]):",
        "      v3: float32[3] = tanh(v2)",
        "      return v3",
        "  v4: float32[] = Sum(v1, dims=(0,))",
        "  return v4",
    ]


def test_simplify_inlines_calls_merges_duplicates_and_folds_constants():
    flat = simplify(graph_of(lambda x: (p.sin(x) * 1 + 0) * call_of(graph_of(p.sin))(x)))
    assert [node.op.name for node in flat.nodes] == ["sin", "mul"]


@pytest.mark.parametrize("fault", ["undefined", "twice", "should give"])
def test_the_checker_finds_faults(fault):
    good = graph_of(lambda x: p.cos(p.sin(x)))
    ir.check(good)
    first, second = good.nodes
    nodes = {
        "undefined": [second, first],
        "twice": [first, first, second],
        "should give": [first._replace(outputs=(ir.Value(VECTOR.with_shape([2])),))],
    }[fault]
    with pytest.raises(TypeError, match=fault):
        ir.check(ir.Graph(good.inputs, nodes, good.outputs))


def test_interpret_hands_each_node_to_the_rule_with_its_source_line():
    own, caller = ir.Source("model.py", 3), ir.Source("main.py", 7)
    with ir.Builder() as builder:
        y = p.sin(builder.input(VECTOR))
        builder.source = own
        graph = builder.finish([p.exp(y)])

    def doubled(node, operands):
        return [y + y for y in node.op.emit(*operands)]

    with ir.Builder() as builder:
        builder.source = caller
        (y,) = ir.interpret(graph, [builder.input(VECTOR)], doubled)
        nodes = builder.finish([-y]).nodes
    assert [(node.op.name, node.source) for node in nodes] == [
        *[("sin", caller), ("add", caller)],
        *[("exp", own), ("add", own)],
        ("neg", caller),
    ]
