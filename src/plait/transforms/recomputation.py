"""Rematerialization: which values the forward pass saves, and which the backward pass recomputes.

The functions here take a flat `joint` graph that holds both passes. `is_cotangent` flags its
cotangent inputs. Its first `results` outputs are the function's, and the rest are gradients.

The saved values form a cut of that graph, between the values that are costly to compute and those
that the backward pass reads. A minimum cut saves the fewest bytes (He and Yu, "Transcending
runtime-memory tradeoffs in checkpointing by being fusion aware", MLSys 2023).
"""

from collections.abc import Sequence

from plait.ir import Graph, Node, Value, inline, prune, prune_derivative
from plait.ops.constants import full
from plait.ops.convolution import Convolve
from plait.ops.layout import expand, reshape
from plait.ops.pointwise import cast
from plait.transforms.analysis import dependents, pick, without_results
from plait.transforms.simplify import build_flat

# Up to this many flops per element, recomputing a result is faster than storing and loading it.
_CHEAP_FLOPS = 32


def _is_cheap(node: Node) -> bool:
    """Return whether the backward pass may recompute the node rather than load its results."""
    flops = node.op.flops(*node.input_types)
    # ATen's convolution is slow however small its kernel is.
    if flops is None or node.op.has_effects or isinstance(node.op, Convolve):
        return False
    is_one_pass = flops <= max((x.type.size for x in node.inputs), default=0)
    return is_one_pass or flops <= _CHEAP_FLOPS * node.outputs[0].type.size


def split_for_training(
    joint: Graph, is_cotangent: Sequence[bool], results: int
) -> tuple[Graph, Graph]:
    """Return the forward and backward graphs, as `split_at` does, that save the least memory."""
    saved, gradients = cheapest_to_save(joint, is_cotangent, results), joint.outputs[results:]
    seeds = pick(joint.input_types, is_cotangent)
    is_loss = len(seeds) == 1 and seeds[0].size == 1 and seeds[0].dtype.is_floating_point
    if not is_loss or sum(y.type.size for y in gradients) >= sum(y.type.size for y in saved):
        return split_at(joint, is_cotangent, results, saved)
    # The gradients of a scalar are proportional to its cotangent. Here they are smaller than the
    # residuals, so the forward pass computes them for a cotangent of 1 and the backward scales.
    inputs = joint.input_types[:-1]

    def scale(*values: Value) -> list[Value]:
        factor = reshape(values[-1], ())
        return [y * expand(cast(factor, y.dtype), y.shape) for y in values[len(inputs) : -1]]

    forward = build_flat(lambda *xs: inline(joint, [*xs, full(seeds[0], 1)]), inputs)
    return forward, build_flat(scale, [*inputs, *(y.type for y in gradients), *seeds])


def cheapest_to_save(joint: Graph, is_cotangent: Sequence[bool], results: int) -> list[Value]:
    """Return the residuals of fewest bytes that leave only cheap nodes to be recomputed."""
    import networkx  # the import takes a tenth of a second, and only training needs it

    needs_cotangent = dependents(joint, is_cotangent)
    forward = {y for node in prune(joint, joint.outputs[:results]).nodes for y in node.outputs}
    network = networkx.DiGraph()
    network.add_nodes_from(["costly", "needed"])
    # Cutting the edge from `y` to `(y, "saved")` saves `y`. The other edges have no capacity, which
    # networkx takes as infinite. Inputs are kept in any case, so no edge leads to them.
    for node in prune(joint, joint.outputs[results:], effects=False).nodes:
        if not needs_cotangent.isdisjoint(node.inputs):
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


def all_residuals(joint: Graph, is_cotangent: Sequence[bool], results: int) -> list[Value]:
    """Return every forward value that the backward pass reads, so that nothing is recomputed."""
    varying = dependents(joint, [not flag for flag in is_cotangent])
    nodes = prune(joint, joint.outputs[:results]).nodes
    forward = {y for node in nodes for y in node.outputs if y in varying and not node.op.is_view}
    rest = Graph(
        (), [n for n in joint.nodes if forward.isdisjoint(n.outputs)], joint.outputs[results:]
    )
    read = [x for node in prune(rest, effects=False).nodes for x in node.inputs]
    return [x for x in dict.fromkeys([*read, *rest.outputs]) if x in forward]


def split_at(
    joint: Graph, is_cotangent: Sequence[bool], results: int, saved: Sequence[Value]
) -> tuple[Graph, Graph]:
    """Split `joint` into a forward and a backward graph, given the values to save.

    They map `inputs -> (*results, *saved)` and `(*inputs, *saved, *cotangents) -> gradients`.
    """
    inputs = pick(joint.inputs, [not flag for flag in is_cotangent])
    needs_cotangent, kept = dependents(joint, is_cotangent), set(saved)
    forward_nodes = [node for node in joint.nodes if needs_cotangent.isdisjoint(node.inputs)]
    forward = prune(Graph(inputs, forward_nodes, [*joint.outputs[:results], *saved]))
    # A node with several results may have one saved and another recomputed.
    nodes = [without_results(node, kept) for node in joint.nodes]
    given = [*inputs, *saved, *pick(joint.inputs, is_cotangent)]
    return forward, prune_derivative(Graph(given, nodes, ()), joint.outputs[results:])
