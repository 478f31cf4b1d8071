"""Choosing what a forward pass saves for the backward pass, and what that computes again.

Saving is a cut through the joint graph, between what is costly to compute and what the backward
pass reads. The cheapest cut in bytes is a minimum cut (He and Yu, "Transcending runtime-memory
tradeoffs in checkpointing by being fusion aware", MLSys 2023).
"""

import math
from collections.abc import Sequence

from plait.ir import Graph, Node, Value, prune, prune_derivative
from plait.ops.contraction import Contract
from plait.ops.indexing import Gather
from plait.ops.layout import Diagonal, Flip, Sum
from plait.ops.opaque import Aten
from plait.ops.pointwise import Elementwise
from plait.ops.reductions import Extremum
from plait.ops.slicing import Concat, Pad
from plait.transforms.analysis import dependents, pick

# A product with this few terms for each element is quicker to redo than to write and read.
_CHEAP_TERMS = 16


def _is_cheap(node: Node) -> bool:
    op = node.op
    if isinstance(op, Contract):
        lengths = op.lengths(*[x.shape for x in node.inputs])
        return math.prod(lengths[label] for label in op.summed) <= _CHEAP_TERMS
    if isinstance(op, Aten) or op.has_effects:
        return False
    light = Elementwise | Sum | Extremum | Flip | Diagonal | Concat | Pad | Gather
    return not node.inputs or op.is_view or isinstance(op, light)


def cheapest_to_save(joint: Graph, late: Sequence[bool], results: int) -> list[Value]:
    """The values of fewest bytes from which, with the inputs, the rest is cheap to get.

    `joint` is flat. Its `late` inputs are cotangents, and its outputs after `results` gradients.
    """
    import networkx  # it takes a tenth of a second, and only training needs it

    waiting = dependents(joint, late)
    forward = {y for node in prune(joint, joint.outputs[:results]).nodes for y in node.outputs}
    network = networkx.DiGraph()
    network.add_nodes_from(["costly", "needed"])
    # An edge with no capacity cannot be cut. Inputs are kept in any case, so they are left out.
    for node in prune(joint, joint.outputs[results:], effects=False).nodes:
        if not waiting.isdisjoint(node.inputs):
            network.add_edges_from(((x, "saved"), "needed") for x in node.inputs if x in forward)
            continue
        for y in node.outputs:
            if y not in forward:
                network.add_edges_from(((x, "saved"), "needed") for x in node.inputs)
                continue
            network.add_edge(y, (y, "saved"), capacity=y.type.size * y.dtype.itemsize)
            sources = [(x, "saved") for x in node.inputs] if _is_cheap(node) else ["costly"]
            network.add_edges_from((source, y) for source in sources)
    network.add_edges_from(((y, "saved"), "needed") for y in joint.outputs[results:])
    _, (before, after) = networkx.minimum_cut(network, "costly", "needed")
    made = (y for node in joint.nodes for y in node.outputs)
    return [y for y in made if y in before and (y, "saved") in after]


def all_that_is_read(joint: Graph, late: Sequence[bool], results: int) -> list[Value]:
    """Every value of the forward pass that the backward pass reads, so that nothing is redone."""
    varying = dependents(joint, [not flag for flag in late])
    nodes = prune(joint, joint.outputs[:results]).nodes
    forward = {y for node in nodes for y in node.outputs if y in varying and not node.op.is_view}
    rest = Graph(
        (), [n for n in joint.nodes if forward.isdisjoint(n.outputs)], joint.outputs[results:]
    )
    read = [x for node in prune(rest, effects=False).nodes for x in node.inputs]
    return [x for x in dict.fromkeys([*read, *rest.outputs]) if x in forward]


def split_at(
    joint: Graph, late: Sequence[bool], results: int, saved: Sequence[Value]
) -> tuple[Graph, Graph]:
    """`inputs -> (*results, *saved)` and `(*inputs, *saved, *cotangents) -> gradients`."""
    inputs = pick(joint.inputs, [not flag for flag in late])
    waiting, kept = dependents(joint, late), set(saved)
    early = [node for node in joint.nodes if waiting.isdisjoint(node.inputs)]
    forward = prune(Graph(inputs, early, [*joint.outputs[:results], *saved]))
    # A node with several results may have one saved and another computed again.
    nodes = [
        node._replace(outputs=tuple(Value(y.type) if y in kept else y for y in node.outputs))
        for node in joint.nodes
    ]
    given = [*inputs, *saved, *pick(joint.inputs, late)]
    return forward, prune_derivative(Graph(given, nodes, ()), joint.outputs[results:])
