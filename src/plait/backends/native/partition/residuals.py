"""Saving the costly values of a forward scan for the scan of its VJP, which would recompute them.

`Scan.vjp` keeps only each step's carries, which takes the least memory. In a kernel the history
lies in the cache, so loading a product or a `tanh` is several times faster than computing it again.
"""

from dataclasses import replace

from plait.backends.native.partition.tasks import size_of
from plait.backends.native.scalarize.elementary import INSTRUCTION_COUNTS
from plait.ir import Graph, Node, Value, prune
from plait.ir.sizes import hint
from plait.ops import pointwise as p
from plait.ops.base import Primitive
from plait.transforms.analysis import dependents
from plait.transforms.control.scan import Scan

# Pairs of the fewest instructions that a saved element must spare, and the most bytes to save for
# one example. A block's worth of the first stays in L2, and one of the second does not.
_BUDGETS = (8, 2**16), (32, 2**18)
_MOST_BYTES = 2**28  # for the whole batch, in case the two scans end up in different kernels


def with_saved_residuals(graph: Graph) -> Graph:
    """Return `graph`, with the same inputs and outputs, and with its scans saving values."""
    nodes = list(graph.nodes)
    scans = [i for i, node in enumerate(nodes) if isinstance(node.op, Scan)]
    for position, later in enumerate(scans):
        for earlier in scans[:position]:
            if pair := _passing_values(nodes[earlier], nodes[later]):
                nodes[earlier], nodes[later] = pair
    return Graph(graph.inputs, nodes, graph.outputs)


def batch_of(scan: Scan) -> int:
    """Return the likely number of examples in a scan, given that `vmap` puts its axis first."""
    state = max(scan.body.inputs[: scan.carries], key=size_of, default=None)
    return max(1, hint(state.shape[0])) if state and state.ndim else 1


def _passing_values(forward: Node, backward: Node) -> tuple[Node, Node] | None:
    """Return the scans, with the first one saving values for the second, or None if none pay."""
    first, second = forward.op, backward.op
    stacks = forward.outputs[first.carries :]
    if not first.carries or set(stacks).isdisjoint(second.grouped(backward.inputs)[1]):
        return None
    twins = _twins(forward, backward)
    for least, most in _BUDGETS:
        saved = _costly(second, twins, least)
        size = hint(first.length) * sum(size_of(x) * x.dtype.itemsize for x in saved)
        if saved and size <= min(most * batch_of(first), _MOST_BYTES):
            break
    else:
        return None
    passed = tuple(Value(x.type.with_shape((first.length, *x.shape))) for x in saved)
    body, at = first.body, second.carries
    first = replace(first, body=prune(body, [*body.outputs, *map(twins.__getitem__, saved)]))
    body = second.body
    nodes = [node for node in body.nodes if set(node.outputs).isdisjoint(saved)]
    body = prune(Graph([*body.inputs[:at], *saved, *body.inputs[at:]], nodes, body.outputs))
    return (
        forward._replace(op=first, outputs=forward.outputs + passed),
        backward._replace(
            op=replace(second, body=body, slices=second.slices + len(saved)),
            inputs=(*backward.inputs[:at], *passed, *backward.inputs[at:]),
        ),
    )


def _twins(forward: Node, backward: Node) -> dict[Value, Value]:
    """Map values of the second scan's body to those of the first that equal them at each step."""
    first, second = forward.op, backward.op
    _, slices, constants = first.grouped(list(zip(forward.inputs, first.body.inputs)))
    results = list(zip(forward.outputs, first.body.outputs))[first.carries :]
    groups = second.grouped(list(zip(backward.inputs, second.body.inputs)))[1:]
    twins = {
        inner: known[outer]
        for known, group in zip((dict(slices + results), dict(constants)), groups)
        for outer, inner in group
        if outer in known
    }
    computed = {(node.op, node.inputs): node.outputs for node in first.body.nodes}
    for node in second.body.nodes:
        if not node.op.has_effects and all(x in twins for x in node.inputs):
            inputs = tuple(twins[x] for x in node.inputs)
            swapped = inputs[::-1] if node.op is p.add or node.op is p.mul else inputs
            found = computed.get((node.op, inputs)) or computed.get((node.op, swapped), ())
            twins.update(zip(node.outputs, found))
    return twins


def _costly(scan: Scan, twins: dict[Value, Value], least: int) -> list[Value]:
    """Return the last of the `twins` that take at least `least` instructions for each element."""
    body = scan.body
    changing = dependents(body, [i < scan.carries + scan.slices for i in range(len(body.inputs))])
    shared = changing & twins.keys()
    needed, saved = set(body.outputs), []
    for node in reversed(body.nodes):
        if needed.isdisjoint(node.outputs) and not node.op.has_effects:
            continue
        is_known = len(node.outputs) == 1 and node.outputs[0] in shared
        if is_known and _instructions(node) >= least:
            saved += node.outputs
        else:
            needed.update(node.inputs)
    return saved


def _instructions(node: Node) -> float:
    """Return about how many instructions each element of the node's one result takes."""
    if not isinstance(node.op, Primitive) or node.op.subgraphs:
        return 0
    flops = node.op.flops(*node.input_types) or 0
    return INSTRUCTION_COUNTS.get(node.op.name, hint(flops) / 2 / size_of(node.outputs[0]))
