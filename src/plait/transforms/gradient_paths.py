"""Which inputs PyTorch's autograd would link to each output of a graph, and which it would read.

Autograd gives an input that is not linked to an output `None`, and an optimizer then skips it. It
gives zeros to one that is linked, but has no effect, as in `torch.stack([a, b])[0]`. Simplification
removes such links, so they are looked up in the graph as it was traced.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from plait.ir import Flags, Graph, Node, Op, Type, Value, build_graph
from plait.ir.memo import memoised
from plait.ops.markers import Detach, Overwrite
from plait.transforms.analysis import influences, with_gradient
from plait.transforms.simplify import Call, Composite, simplify

# For each output, the set of inputs that are linked to it. Bit `i` stands for input `i`.
Paths = tuple[int, ...]


@dataclass(frozen=True)
class ProgramCall(Call):
    """A call of a whole program, with its `paths` if autograd recorded the call.

    It compares by structure. Interning it would keep thousands of large graphs alive.
    """

    paths: Paths | None = None

    def attributes(self) -> dict[str, Graph]:
        return {"body": self.body}


def union(masks: Iterable[int]) -> int:
    """Return the union of sets of inputs."""
    return functools.reduce(operator.or_, masks, 0)


def mask_of(flags: Iterable[bool]) -> int:
    """Return the set of the flagged positions."""
    return sum(flag << i for i, flag in enumerate(flags))


def members(mask: int) -> list[int]:
    """Return the positions in a set, in ascending order."""
    return [i for i in range(mask.bit_length()) if mask >> i & 1]


@memoised
def gradient_paths(graph: Graph, primal: Graph | None = None, own: range = range(0)) -> Paths:
    """Return the inputs that autograd would link to each output of `graph`.

    `primal` is the traced graph of which `graph` is a transform, with the same first inputs. The
    first outputs of `graph` are the `own` outputs of `primal`, and the others are its derivatives.
    """
    flat = simplify(graph)
    paths = _propagate(flat, _differentiable_rule)
    if primal is None:
        return paths
    traced = _traced_paths(primal)
    found = [path | traced[i] for path, i in zip(paths, own)]
    if len(found) < len(paths):
        # A backward formula stays linked to a value from which it takes only a mask, as ReLU's.
        linked = union(traced) | -1 << len(primal.inputs)
        rest = zip(paths[len(found) :], _dependencies(flat)[len(found) :])
        found += [path and path | (used & linked) for path, used in rest]
    return tuple(found)


def linked_operands(node: Node) -> Paths:
    """Return the operands that autograd links to each result of a node of a traced graph."""
    op = node.op
    if isinstance(op, ProgramCall):
        return op.paths or (0,) * len(node.outputs)
    if isinstance(op, Composite):
        return _composite_paths(op, tuple(node.input_types))
    return tuple(_differentiable_rule(node, [1 << i for i in range(len(node.inputs))]))


@functools.lru_cache(maxsize=8192)
def _composite_paths(op: Op, types: tuple[Type, ...]) -> Paths:
    """An ATen operator is one autograd node, so it links every operand that it reads at all."""
    graph = op.body if isinstance(op, Call) else build_graph(op.emit, types)
    if any(isinstance(node.op, Composite) for node in graph.nodes):
        graph = simplify(graph)
    return _dependencies(graph)


@memoised
def _traced_paths(graph: Graph) -> Paths:
    def rule(node: Node, masks: list[int]) -> list[int]:
        return [union(masks[i] for i in members(path)) for path in linked_operands(node)]

    return _propagate(graph, rule)


def _dependencies(graph: Graph) -> Paths:
    """Return the inputs from which each output is computed, also by way of masks and indices."""
    paths = zip(_propagate(graph, _dependency_rule), graph.outputs)
    return tuple(path * y.type.is_differentiable for path, y in paths)


def _dependency_rule(node: Node, masks: list[int]) -> list[int]:
    if isinstance(node.op, Detach):
        return [0]
    return [masks[1] if isinstance(node.op, Overwrite) else union(masks)] * len(node.outputs)


def _differentiable_rule(node: Node, masks: list[int]) -> list[int]:
    paths = zip(_dependency_rule(node, masks), node.outputs)
    return [path * y.type.is_differentiable for path, y in paths]


def _propagate(graph: Graph, rule: Callable[[Node, list[int]], Sequence[int]]) -> Paths:
    """Return each output's set of inputs. `rule` maps a node's operands' sets to its results'."""
    masks = {x: x.type.is_differentiable << i for i, x in enumerate(graph.inputs)}
    for node in graph.nodes:
        incoming = [masks.get(x, 0) for x in node.inputs]
        if any(incoming) and node.op.is_conditional:
            by_branch = zip(*[_propagate(branch, rule) for branch in node.op.subgraphs])
            linked = [union(incoming[1 + i] for i in members(union(x))) for x in by_branch]
            masks.update(zip(node.outputs, linked))
        elif any(incoming):
            masks.update(zip(node.outputs, rule(node, incoming)))
    return tuple(masks.get(y, 0) for y in graph.outputs)


@memoised
def read_by_derivatives(graph: Graph, wrt: Flags, of: Flags) -> Flags:
    """Return the inputs whose values affect the derivatives of the `of` outputs by the `wrt` ones.

    The others reach those outputs only through linear ops, as a last layer's bias does.
    """
    graph = simplify(graph)
    active = with_gradient(graph, wrt) & influences(graph, of)
    read: set[Value] = set()
    for node in reversed(graph.nodes):
        if not read.isdisjoint(node.outputs):
            read.update(node.inputs)
        elif not active.isdisjoint(node.outputs):
            varying = {i for i, x in enumerate(node.inputs) if x in active}
            groups = node.op.linear_in(*node.input_types)
            linear = next((group for group in groups if varying.issubset(group)), ())
            read.update(x for i, x in enumerate(node.inputs) if i not in linear)
    return tuple(x in read for x in graph.inputs)
