"""Each local rewrite fires on a graph of its own, and keeps its values and derivatives.

The expected values are those of the graph as it was written, run op by op under PyTorch's autograd.
"""

import pytest
import torch
from oracles import check, derivative

from plait import ir
from plait.backends import aten
from plait.ops import pointwise as p
from plait.ops.base import as_sequence
from plait.ops.checks import CheckBounds
from plait.ops.constants import Basis, full, positions, zeros
from plait.ops.contraction import contract, matmul
from plait.ops.indexing import Gather, ScatterAdd
from plait.ops.layout import (
    Broadcast,
    Diagonal,
    Embed,
    Reshape,
    broadcast_in_dim,
    reduce_sum,
    repeat_in_front,
    reshape,
)
from plait.ops.markers import Detach
from plait.ops.slicing import Concat, Pad, Slice, Update, concat, narrow, select
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.rewrites import matching
from plait.transforms.simplify import Simplifier


def integer_zeros(x):
    return zeros(x.type.with_dtype(torch.int64))


def rows(x, count=3):
    return repeat_in_front(x, count)


def signs(x):
    return p.cast(p.gt(x, 0), torch.int64)


def basis(x):
    return Basis(x.shape[0], x.dtype, x.type.device)()


def layer_on_own_and_shared(x):
    features = concat([narrow(x, 1, 0, 2), rows(select(x, 0, 0), 2)], 1)
    return contract(features, "ik", concat([x, narrow(x, 1, 0, 2)], 1), "jk", "ij")


def checked(x, index):
    CheckBounds(3).emit(index)
    return x


# For each rewrite, functions of one value that it applies to, and that value's shape.
TABLE = {
    "absorb_zeros": [
        (lambda x: x + x * zeros(x.type), (3,)),
        (lambda x: x + matmul(x, zeros(x.type)), (2, 2)),
        (lambda x: x + Gather(0)(zeros(x.type), p.cast(p.gt(x, 0), torch.int64)), (3,)),
        (lambda x: x + p.where(p.gt(x, 0), zeros(x.type), zeros(x.type)) / x, (3,)),
    ],
    "apply_identities": [
        (lambda x: (x + 0) * 1 - (-p.sin(x)) / -1, (3,)),
        (lambda x: p.neg(-x) * (zeros(x.type) - x), (3,)),
        (lambda x: p.where(full(x.type.with_dtype(torch.bool), True), p.sin(x), x), (3,)),
    ],
    "detach_once": [(lambda x: x * Detach()(Detach()(x)), (3,))],
    "fold_literals": [(lambda x: x * p.exp(full(x.type, 2) * 0.25), ())],
    "compute_before_broadcast": [(lambda x: p.sin(rows(x)) * rows(x), (2,))],
    "compute_before_merge": [(lambda x: reshape(x, [6]) * reshape(p.sin(x), [6]), (2, 3))],
    "multiply_when_nothing_is_summed": [(lambda x: contract(x, "i", p.sin(x), "j", "ji"), (3,))],
    "drop_unit_labels": [(lambda x: contract(x, "uk", p.sin(x), "vk", "uv"), (1, 3))],
    "contract_before_broadcast": [
        (lambda x: contract(rows(select(x, 0, 0)), "ik", x, "jk", "ij"), (2, 3)),
        (lambda x: contract(full(x.type, 3), "ik", x, "jk", "ij"), (2, 3)),
    ],
    "skip_the_basis": [(lambda x: contract(basis(x), "ik", x, "kj", "ji"), (2, 3))],
    "contract_before_merge": [
        (lambda x: contract(reshape(x, [4, 3]), "ik", reduce_sum(x, [0, 1]), "k", "i"), (2, 2, 3))
    ],
    "contract_piece_by_piece": [(layer_on_own_and_shared, (2, 8))],
    "contract_a_summed_product": [
        (lambda x: reduce_sum(x * rows(select(x, 0, 0), 2), [1]), (2, 3))
    ],
    "join_broadcasts": [(lambda x: broadcast_in_dim(rows(x), (2, 4, 3), (2, 0)), (2,))],
    "join_reshapes": [(lambda x: Reshape((3, 2))(Reshape((6,))(x)), (2, 3))],
    "add_unit_axes_by_broadcast": [(lambda x: Reshape((1, 6, 1))(x), (2, 3))],
    "reshape_before_broadcast": [
        (lambda x: Reshape((3, 4))(rows(x)), (2, 2)),
        (lambda x: Reshape((2, 2, 3))(Broadcast((4, 3), (1, 0))(x)), (3, 4)),
    ],
    "sum_before_broadcast": [(lambda x: reduce_sum(rows(x), [0, 2]), (2, 2))],
    "drop_unit_sums": [(lambda x: reduce_sum(x, [0, 2]), (1, 2, 3))],
    "sum_before_merge": [(lambda x: reduce_sum(reshape(x, [4, 2]), [0]), (2, 2, 2))],
    "slice_before_broadcast": [
        (lambda x: Slice(1, 0, 3, 2)(rows(x)), (3,)),
        (lambda x: Slice(0, 1, 3)(rows(x)), (3,)),
    ],
    "slice_the_source": [
        (lambda x: Slice(0, 1, 3)(Slice(0, 1, 6, 2)(x)), (6,)),
        (lambda x: Slice(0, 4, 6)(Concat(0)(x, p.sin(x))), (3,)),
        (lambda x: Slice(0, 1, 4)(Pad(0, 1, 4, 1, 6)(x)), (3,)),
        (lambda x: x + Slice(0, 4, 7)(Pad(0, 1, 4, 1, 7)(x)), (3,)),
        (lambda x: Slice(0, 0, 2)(Update(0, 0, 2)(x, narrow(p.sin(x), 0, 1, 2))), (3,)),
    ],
    "drop_whole_windows": [
        (Pad(0, 0, 3, 1, 3), (3,)),
        (lambda x: Update(0, 0, 3)(x, p.sin(x)), (3,)),
    ],
    "index_whole_rows": [
        (lambda x: Gather(1)(x, rows(signs(select(x, 0, 0)), 2)), (2, 3)),
        (lambda x: ScatterAdd(1, (2, 4))(x, rows(signs(select(x, 0, 0)), 2)), (2, 3)),
    ],
    "scatter_before_broadcast": [
        (lambda x: ScatterAdd(0, (4, 2))(broadcast_in_dim(x, (3, 2), [0]), signs(x)), (3,))
    ],
    "drop_empty_pieces": [(lambda x: Concat(0)(x, Slice(0, 1, 1)(x), p.sin(x)), (3,))],
    "concat_before_broadcast": [(lambda x: Concat(1)(rows(x), rows(p.sin(x))), (2,))],
    "check_before_layout": [(lambda x: checked(x, rows(p.cast(p.gt(x, 0), torch.int64))), (3,))],
    "drop_constant_checks": [
        (lambda x: checked(x, positions(x.type, 0)), (3,)),
        (lambda x: checked(x, full(x.type.with_dtype(torch.int64), -3)), (3,)),
    ],
    "undo_embed": [(lambda x: Diagonal()(Embed()(x)), (3,))],
    "diagonal_before_broadcast": [(lambda x: Diagonal()(rows(x)), (3,))],
}
ROWS = [
    pytest.param(name, *row, id=f"{name}-{i}")
    for name, cases in TABLE.items()
    for i, row in enumerate(cases)
]


def as_written(graph):
    def run(x):
        values = {graph.inputs[0]: x}
        for op, inputs, outputs, _ in graph.nodes:
            values.update(zip(outputs, as_sequence(op.run(*[values[x] for x in inputs]))))
        return values[graph.outputs[0]]

    return run


@pytest.fixture
def fired(monkeypatch):
    """The names of the rewrites that have returned a result."""
    names, rules_for = set(), matching._rules_for

    def recorded(rule):
        def apply(*args):
            if (result := rule(*args)) is not None:
                names.add(rule.__name__)
            return result

        return apply

    monkeypatch.setattr(matching, "_rules_for", lambda *key: map(recorded, rules_for(*key)))
    return names


@pytest.mark.parametrize(("name", "fn", "shape"), ROWS)
def test_a_rewrite_fires_and_keeps_values_and_derivatives(name, fn, shape, fired):
    x = torch.randn(shape)
    graph = ir.build_graph(lambda x: [p.sin(fn(x))], [ir.Type.of(x)])
    rewritten = ir.rebuilt(graph, Simplifier())
    assert name in fired and rewritten != graph
    ir.check(rewritten)

    want = as_written(graph)
    check(aten.build(rewritten)(x)[0], want(x))
    tangent, cotangent, jacobian = (
        torch.randn(shape),
        torch.randn_like(want(x)),
        derivative(want)(x),
    )
    forward, reverse = (mode(rewritten, (True,), (True,)) for mode in (jvp_graph, vjp_graph))
    check(aten.build(forward)(x, tangent)[1], torch.tensordot(jacobian, tangent, x.ndim))
    check(
        aten.build(reverse)(x, cotangent)[1], torch.tensordot(cotangent, jacobian, cotangent.ndim)
    )


def test_the_table_has_every_rewrite():
    assert set(TABLE) == {rule.__name__ for *_, rule in matching._RULES}


def test_integer_zeros_absorb_nothing_that_stands_beside_them():
    def joined(counts):
        return [concat([integer_zeros(counts), counts], 0)]

    counts = torch.tensor([4, 5])
    rewritten = ir.rebuilt(ir.build_graph(joined, [ir.Type.of(counts)]), Simplifier())
    check(aten.build(rewritten)(counts)[0], torch.tensor([0, 0, 4, 5]))
