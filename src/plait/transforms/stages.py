"""Cutting a graph into stages that run one after another, each as a node of PyTorch's autograd."""

from collections.abc import Collection, Sequence

from plait.ir import Flags, Graph, Node, Value, prune
from plait.ir.memo import memoised
from plait.ir.sizes import estimate
from plait.ops.indexing import Gather
from plait.ops.slicing import Slice
from plait.transforms.analysis import is_free, pick, with_gradient, without_results
from plait.transforms.gradient_paths import linked_operands, members, union
from plait.transforms.simplify import simplify

# A value with more than this many times the elements of all inputs and outputs is recomputed by
# each stage that reads it. Per-example gradients are that large, and need never be materialized.
_MOST_PASSED = 16
# Copying this many elements takes about as long as the call of one more stage.
_CHEAP_TO_COPY = 1 << 16


def cut_at(graph: Graph, cuts: Collection[Value], shared: int) -> list[Graph]:
    """Split a traced graph, so that no gradient flows to one of `cuts` in the stage that makes it.

    The stages keep the `Value`s of `graph`, by which their inputs and outputs are matched. Each
    takes the first `shared` inputs of `graph` first.
    """
    stage_of = _assign_stages(graph, cuts)
    limit = _MOST_PASSED * sum(estimate(x.type.size) for x in (*graph.inputs, *graph.outputs))
    producers = {y: i for i, node in enumerate(graph.nodes) for y in node.outputs}
    results = set(graph.outputs)

    def is_passed(y: Value) -> bool:
        if y in results or y not in producers:
            return True
        node = graph.nodes[producers[y]]
        return node.op.has_effects or (bool(node.inputs) and estimate(y.type.size) <= limit)

    count = stage_of[-1] + 1 if stage_of else 1
    outputs: list[dict[Value, None]] = [{} for _ in range(count)]
    effects: list[list[int]] = [[] for _ in range(count)]
    for y in filter(producers.__contains__, graph.outputs):
        outputs[stage_of[producers[y]]][y] = None
    for i, node in enumerate(graph.nodes):
        if node.op.has_effects:
            effects[stage_of[i]].append(i)
    stages = []
    for stage in reversed(range(count)):
        inputs = dict.fromkeys(graph.inputs[:shared])
        included = set(effects[stage])
        todo = [*outputs[stage], *(x for i in included for x in graph.nodes[i].inputs)]
        while todo:
            if (i := producers.get(x := todo.pop(), -1)) < 0:
                inputs[x] = None
            elif stage_of[i] < stage and is_passed(x):
                inputs[x] = outputs[stage_of[i]][x] = None
            elif i not in included:
                included.add(i)
                todo += graph.nodes[i].inputs
        nodes = [without_results(graph.nodes[i], inputs) for i in sorted(included)]
        stages.append(Graph(inputs, nodes, outputs[stage]))
    return [stage for stage in reversed(stages) if stage.outputs or stage.nodes]


def _assign_stages(graph: Graph, cuts: Collection[Value]) -> list[int]:
    """Return each node's stage. A new one starts where a gradient would reach a cut of this one."""
    live, links = set(graph.outputs), []
    for node in reversed(graph.nodes):
        paths = pick(linked_operands(node), [y in live for y in node.outputs])
        links.append([node.inputs[i] for i in members(union(paths))])
        live.update(links[-1])
    stages, stage, made = [], 0, set[Value]()
    for node, linked in zip(graph.nodes, reversed(links)):
        if not made.isdisjoint(linked):
            stage, made = stage + 1, set()
        made.update(y for y in node.outputs if y in cuts)
        stages.append(stage)
    return stages


def with_outputs_given(graph: Graph, positions: Sequence[int]) -> Graph:
    """Return `graph` with an input appended for each of these outputs, which its users read."""
    inputs = dict.fromkeys(graph.inputs)
    for y in (graph.outputs[i] for i in positions):
        inputs[Value(y.type) if y in inputs else y] = None
    return Graph(inputs, [without_results(node, inputs) for node in graph.nodes], graph.outputs)


@memoised
def reading_prefix(graph: Graph, wrt: Flags, copied: Flags) -> tuple[Graph, ...]:
    """Split off the nodes that read the `copied` inputs, if that saves much less than the copies.

    These nodes either have no gradient, as in a frozen network, or only select elements, as from an
    embedding table. So no derivative needs their operands.

    Returns no graph, or two. The first maps the inputs to values that the second takes after them.
    """
    if _size(pick(graph.inputs, copied)) <= _CHEAP_TO_COPY:
        return ()
    graph = simplify(graph)
    active = with_gradient(graph, wrt)
    tables = active.intersection(pick(graph.inputs, copied))
    early: list[Node] = []
    late: set[Value] = set()
    for node in graph.nodes:
        selects = isinstance(node.op, Gather | Slice) and node.inputs[0] in tables
        if late.isdisjoint(node.inputs) and (selects or active.isdisjoint(node.outputs)):
            early.append(node)
        else:
            late.update(node.outputs)
    made = {y for node in early for y in node.outputs}
    # Views and constants are free to recompute, and their results may be large. A slice is smaller.
    nodes = [
        node
        for node in graph.nodes
        if not late.isdisjoint(node.outputs or node.inputs)
        or (is_free(node) and not isinstance(node.op, Slice))
    ]
    rest = prune(Graph(graph.inputs, nodes, graph.outputs))
    read = dict.fromkeys([*(x for node in rest.nodes for x in node.inputs), *rest.outputs])
    defined = {y for node in rest.nodes for y in node.outputs}
    passed = [y for y in read if y in made and y not in defined]
    spared = [x for x in pick(graph.inputs, copied) if x not in read]
    if _size(spared) <= _CHEAP_TO_COPY + 2 * _size(passed):
        return ()
    first = prune(Graph(graph.inputs, early, passed))
    return first, Graph([*graph.inputs, *passed], rest.nodes, rest.outputs)


def _size(values: Sequence[Value]) -> int:
    return sum(estimate(x.type.size) for x in values)
