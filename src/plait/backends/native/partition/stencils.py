"""Cutting the stencils out of a graph, as kernels that each make one pass over a grid.

Along a shifted axis neighbours interact, so no such axis can be the lanes of an ordinary kernel. A
stencil kernel instead loads each neighbour from memory, at its own address. So a value that is read
at several shifts is either computed again for each, or *stored* by an earlier pass.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.backends.native.kernel_ir import ELEMENT_TYPES
from plait.backends.native.partition.convolutions import with_shifted_sums
from plait.backends.native.partition.cost_models import costs
from plait.backends.native.partition.elements import (
    MOST_UNROLLED,
    Elements,
    GridAccess,
    Index,
    is_shift,
    is_supported,
    reduced,
    reduced_shape,
    reduces_grid,
    reduction_of,
    regroups,
)
from plait.backends.native.partition.plan import CostAnalysis, FallbackSegment, Kernel, plan
from plait.backends.native.scalarize.elementary import INSTRUCTION_COUNTS
from plait.backends.native.scalarize.expr import TooLarge
from plait.backends.native.stencil_ir import Element, Operation, Positions, Run, StencilIR, Write
from plait.backends.native.target import Target
from plait.ir import Graph, Node, Value
from plait.ops.layout import Broadcast
from plait.ops.slicing import Concat, Pad, Update
from plait.transforms.analysis import dependents, is_free

_SHORTEST_ROW = 8  # a shorter last axis is unrolled, and vectors lie along the one before it
_MOST_REPEATED = 32  # instructions for each element, that cost as much as storing it in a pass
_DEEPEST = 48  # nodes in a chain between two stored values, which bounds the recursion
_INSTRUCTION = 0.12  # ns for one of LLVM's, of which a load and a sum often become one
_MOST_OPERATIONS = 4000  # in one kernel

Shape = tuple[int, ...]


def plan_with_stencils(
    graph: Graph, target: Target, analyse: CostAnalysis
) -> list[Kernel | FallbackSegment]:
    """Return the parts from `plan` or from `plan_stencils`, whichever are estimated faster."""
    plans = plan(graph, target, analyse), plan_stencils(graph, target, analyse)
    return min((x for x in plans if x is not None), key=lambda x: sum(part.time for part in x))


def plan_stencils(
    graph: Graph, target: Target, analyse: CostAnalysis
) -> list[Kernel | FallbackSegment] | None:
    """Return parts as `plan` does, with stencil kernels among them, or None if there are none."""
    graph = with_shifted_sums(graph)
    if not (region := _region(graph)):
        return None
    try:
        return _Passes(graph, region).parts(target, analyse)
    except TooLarge:
        return None


def _region(graph: Graph) -> dict[Value, Node]:
    """Return the producers of the values that supported nodes connect to a shift, in order."""
    todo = [node for node in graph.nodes if is_shift(node)]
    if not todo:
        return {}
    variable = dependents(graph, [True] * len(graph.inputs))
    neighbours = defaultdict(list)
    for node in graph.nodes:
        for x in (*node.outputs, *[x for x in node.inputs if x in variable]):
            neighbours[x].append(node)
    is_inside: dict[int, bool] = {}
    while todo:
        if id(node := todo.pop()) not in is_inside:
            is_inside[id(node)] = is_supported(node)
            for x in (node.inputs + node.outputs) * is_inside[id(node)]:
                todo += neighbours.pop(x, [])
    return {node.outputs[0]: node for node in graph.nodes if is_inside.get(id(node))}


class _Root(NamedTuple):
    """A value that a pass writes: its grid, and a term for each index of it at one point."""

    grid: Shape
    terms: dict[Index, Any]
    reduction: str  # over the grid, if it is not empty


class _Passes:
    """Decides which values of a region are stored, and by which pass.

    Passes have odd levels, and the nodes outside the region have even ones.
    """

    def __init__(self, graph: Graph, region: dict[Value, Node]) -> None:
        self.graph, self.region, self.elements = graph, region, Elements(region)
        self.order = {y: i for i, node in enumerate(graph.nodes) for y in node.outputs}
        joins = [
            y.shape[n.op.dim] for y, n in region.items() if isinstance(n.op, Concat | Pad | Update)
        ]
        # Positions along such an axis have different formulas, so each gets its own code.
        self.joined = {length for length in joins if length < 2 * _SHORTEST_ROW}
        self.outside = [n for n in graph.nodes if not (n.outputs and n.outputs[0] in region)]
        self.shared = self._shared_views()
        read = [x for node in self.outside for x in node.inputs]
        regrouped = [node.inputs[0] for node in region.values() if regroups(node)]
        self.wanted = {
            *graph.outputs,
            *self._cone(read, self.shared)[1],
            *regrouped,
        } & region.keys()
        # Other passes load the stored values. They read through a value that only moves data.
        self.stored = {y for y in self.wanted if self._is_computed(y)}
        self.stored.update(y for y, node in region.items() if reduces_grid(node))
        self._all_reads: dict[Value, dict[Value, set[Index]]] = {}
        self.roots: dict[Value, _Root] = {}
        self.accesses: dict[Value, set[tuple[Shape, Index]]] = defaultdict(set)
        self._choose_roots()

    def _is_computed(self, y: Value) -> bool:
        node = self.region[y]
        return bool(node.inputs) and not node.op.moves_data

    def _shared_views(self) -> set[Value]:
        """Return the constants and views that a node outside the region makes for itself."""
        shared: set[Value] = set()
        borrowed: set[Value] = set()  # those that need nothing from a pass
        for y, node in self.region.items():
            if is_free(node) and (node.op.moves_data or not node.inputs):
                if all(x in borrowed or x not in self.region for x in node.inputs):
                    borrowed.add(y)
                if y in borrowed or regroups(node) or isinstance(node.op, Broadcast):
                    shared.add(y)
        return shared - set(self.graph.outputs)

    def _cone(self, values: Sequence[Value], inside: Any) -> tuple[list[Node], list[Value]]:
        """Return the nodes of the values `inside` that `values` need, and the others they read."""
        made, read, todo = set[Value](), dict[Value, None](), list(values)
        for x in todo:
            if x not in inside:
                read[x] = None
            elif x not in made:
                made.add(x)
                if regroups(node := self.region[x]):
                    read[node.inputs[0]] = None
                else:
                    todo += node.inputs
        return [self.region[x] for x in sorted(made, key=self.order.__getitem__)], list(read)

    def _weights(self) -> dict[Value, float]:
        """Return roughly how many instructions an element takes, from the values stored so far."""
        cones: dict[Value, dict[Value, float]] = {}
        depths: dict[Value, int] = {}
        for y, node in self.region.items():
            own = INSTRUCTION_COUNTS.get(node.op.name, 1) * self._is_computed(y)
            cones[y] = {y: own * math.prod(reduced_shape(node)) + isinstance(node.op, Concat | Pad)}
            inlined = [x for x in node.inputs if x in cones and x not in self.stored]
            for x in node.inputs:
                cone = cones[x] if x in inlined else {x: 1}
                cones[y].update(itertools.islice(cone.items(), 4 * _MOST_REPEATED))
            depths[y] = 1 + max([depths[x] for x in inlined], default=0)
            if depths[y] > _DEEPEST and self._is_computed(y):
                self.stored.add(y)
            if depths[y] > 2 * _DEEPEST:
                raise TooLarge
        return {y: sum(cone.values()) for y, cone in cones.items()}

    def _choose_roots(self) -> None:
        """Go backwards, and store each value whose elements would be computed too often."""
        weights = self._weights()
        for y, node in reversed(self.region.items()):
            reads = self.accesses[y]
            visits = sum(_visits(grid, index) for grid, index in reads)
            repeated = (visits / y.type.size - 1) * (weights[y] - 1)
            if repeated > _MOST_REPEATED and self._is_computed(y):
                self.stored.add(y)
            terms = []
            if y not in self.stored and not regroups(node):
                terms += [
                    (grid, self.elements.expand(GridAccess(y, index))) for grid, index in reads
                ]
            if y in self.stored or y in self.wanted:
                root = self.roots[y] = self._root(node)
                terms += [(root.grid, term) for term in root.terms.values()]
            for grid, term in terms:
                for x, index in [term] if isinstance(term, GridAccess) else term.accesses():
                    self.accesses[x].add((grid, index))

    def _root(self, node: Node) -> _Root:
        (y,), is_reduced = node.outputs, reduces_grid(node)
        shape = y.shape + reduced_shape(node) * is_reduced
        unrolled = {d for d, n in enumerate(shape) if n == 1 or (is_reduced and d < y.ndim)}
        for d, n in reversed(list(enumerate(shape))):
            is_last = unrolled.issuperset(range(d + 1, len(shape)))
            has_room = n * math.prod(shape[d] for d in unrolled) <= MOST_UNROLLED
            if has_room and (n in self.joined or (is_last and n < _SHORTEST_ROW)):
                unrolled.add(d)
        looped = [d for d in range(len(shape)) if d not in unrolled]
        choices: list[Any] = [range(n) for n in shape]
        for axis, d in enumerate(looped):
            choices[d] = [Positions(axis, (Run(0, shape[d], 0, 1),))]
        terms = defaultdict(list)
        for index in itertools.product(*choices):
            if is_reduced:
                terms[index[: y.ndim]].append(self.elements.reduction_term(node, index))
            else:
                terms[index].append(self.elements.define(GridAccess(y, index)))
        grid = tuple(shape[d] for d in looped) or (1,)
        return _Root(
            grid,
            {at: reduced(each, node) for at, each in terms.items()},
            reduction_of(node) * is_reduced,
        )

    def _levels(self) -> dict[Any, int]:
        """Return the level of each root, and of each node outside the region by its `id`."""
        inlined = self.region.keys() - self.stored
        levels: dict[Any, int] = defaultdict(int)
        users: dict[Value, list[tuple[Any, int]]] = defaultdict(list)
        floor = 0  # nodes that can raise or have effects keep their order
        for node in self.graph.nodes:
            y = node.outputs[0] if node.outputs else None
            key: Any = y
            if y in self.roots:
                needs = node.inputs if regroups(node) else self._cone(node.inputs, inlined)[1]
                gaps = {x: self._gap(x, y) for x in needs}
                levels[y] = max([levels[x] + gap for x, gap in gaps.items()], default=0) | 1
            elif y not in self.region:
                key, gaps = id(node), dict.fromkeys(self._cone(node.inputs, self.shared)[1], 0)
                is_ordered = node.op.has_effects or node.op.may_raise(*node.input_types)
                level = max([floor * is_ordered, *[levels[x] for x in gaps]])
                levels.update(dict.fromkeys([key, *node.outputs], level + level % 2))
                floor = levels[key] if is_ordered else floor
            else:
                continue
            for x, gap in gaps.items():
                users[x].append((key, gap))
        # A root joins the last pass over its grid that is early enough, so that passes are few.
        passes = {(root.grid, levels[y]) for y, root in self.roots.items()}
        for y, root in self.roots.items():
            latest = min([levels[user] - gap for user, gap in users[y]], default=math.inf)
            levels[y] = max(at for grid, at in passes if grid == root.grid and at <= latest)
        return levels

    def _gap(self, x: Value, user: Any) -> int:
        """Return 0 if the pass that writes `x` may also write `user`, and otherwise 1."""
        root = self.roots.get(x)
        if root is None or root.reduction or root.grid != self.roots[user].grid:
            return 1
        reads = self._reads(user).get(x, ())
        return int(not all(index in root.terms for index in reads))

    def _reads(self, y: Value) -> dict[Value, set[Index]]:
        """Return the indices at which a root reads each stored value."""
        if y not in self._all_reads:
            reads: dict[Value, set[Any]] = defaultdict(set)
            seen, todo = set(), list(self.roots[y].terms.values())
            for term in todo:
                for access in [term] if isinstance(term, GridAccess) else term.accesses():
                    node = self.region.get(access.value)
                    if node is None or access.value in self.stored:
                        reads[access.value].add(access.at)
                    elif regroups(node):
                        reads[node.inputs[0]].add(None)
                    elif access not in seen:
                        seen.add(access)
                        todo.append(self.elements.expand(access))
            self._all_reads[y] = reads
        return self._all_reads[y]

    def parts(self, target: Target, analyse: CostAnalysis) -> list[Kernel | FallbackSegment]:
        """Return the passes, and between them the parts of the other nodes."""
        levels = self._levels()
        groups: dict[tuple[int, Shape], list[Any]] = defaultdict(list)
        for y in reversed(self.roots):
            groups[levels[y], self.roots[y].grid].append(y)
        for node in self.outside:
            groups[levels[id(node)], ()].append(node)
        needed, parts = set(self.graph.outputs), list[Kernel | FallbackSegment]()
        for level, grid in sorted(groups, reverse=True):
            members = groups[level, grid]
            if grid:
                found = self._kernels(members, needed, target, analyse)
            else:
                found = self._planned(members, needed, target, analyse)
            needed.update(x for part in found for x in part.graph.inputs)
            parts[:0] = found
        return parts

    def _planned(
        self, nodes: list[Node], needed: set[Value], target: Target, analyse: CostAnalysis
    ) -> list[Any]:
        views, read = self._cone([x for node in nodes for x in node.inputs], self.shared)
        made = dict.fromkeys(y for node in nodes for y in node.outputs)
        own = {id(node) for node in views + nodes}
        nodes = [node for node in self.graph.nodes if id(node) in own]
        graph = Graph([x for x in read if x not in made], nodes, [y for y in made if y in needed])
        return plan(graph, target, analyse)

    def _kernels(
        self, roots: list[Value], needed: set[Value], target: Target, analyse: CostAnalysis
    ) -> list[Any]:
        """Return the kernel for a pass, unless nothing needs its roots."""
        if not (outputs := [y for y in roots if y in needed]):
            return []
        nodes, inputs = self._cone(outputs, (self.region.keys() - self.stored).union(roots))
        stencil: Any = _Outliner(self, inputs).outline(roots, outputs)
        analysis = analyse(stencil)
        if isinstance(analysis, str):
            raise TooLarge
        points = math.prod(stencil.shape)
        moved = [min(x.type.size, MOST_UNROLLED * points) / x.type.size for x in inputs + outputs]
        time = sum(
            share * costs(target).transfer(x, ()) for x, share in zip(inputs + outputs, moved)
        )
        # Loads and stores overlap with the arithmetic, since no transpose separates them.
        time = max(time / 2, analysis[0] * stencil.batch * _INSTRUCTION)
        return [Kernel(Graph(inputs, nodes, outputs), stencil, stencil.batch, (), time)]


def _visits(grid: Shape, index: Index) -> float:
    """Return for how many elements a pass computes a value. It does so once a row, if it can."""
    along_row = [at for at in index if not isinstance(at, int) and at.axis == len(grid) - 1]
    spans = [run.stop - run.start for at in along_row for run in at.runs]
    return math.prod(grid[:-1]) * max(1, sum(spans))


class _Outliner:
    """Turns the terms of a pass into a `StencilIR`, with equal operations shared."""

    def __init__(self, passes: _Passes, inputs: list[Value]) -> None:
        self.passes, self.inputs = passes, {x: i for i, x in enumerate(inputs)}
        self.operations: dict[Operation, int] = {}
        self.known: dict[GridAccess, int] = {}

    def outline(self, roots: list[Value], outputs: list[Value]) -> StencilIR:
        writes = []
        for y in roots:
            root = self.passes.roots[y]
            for index, term in (
                root.terms.items() if y in outputs or y in self.passes.stored else ()
            ):
                number = self.known[GridAccess(y, index)] = self._number(term)
                if y in outputs:
                    element = _element(outputs.index(y), y.shape, index)
                    writes.append(Write(number, element, root.reduction))
        return StencilIR(root.grid, len(self.inputs), tuple(self.operations), tuple(writes))

    def _number(self, term: Any) -> int:
        """Return the number of the operation for a term or an access."""
        if not isinstance(term, GridAccess):
            operands = tuple(self._number(x) for x in term.operands)
            return self._add(Operation(term.kind, term.data, operands, ELEMENT_TYPES[term.dtype]))
        if term not in self.known:
            x, node = term.value, self.passes.region.get(term.value)
            if x in self.inputs or (node and regroups(node)):
                tensor = self.inputs[x if x in self.inputs or not node else node.inputs[0]]
                load = _element(tensor, x.shape, term.at)
                self.known[term] = self._add(Operation("load", load, (), ELEMENT_TYPES[x.dtype]))
            else:
                self.known[term] = self._number(self.passes.elements.expand(term))
        return self.known[term]

    def _add(self, operation: Operation) -> int:
        if len(self.operations) > _MOST_OPERATIONS:
            raise TooLarge
        return self.operations.setdefault(operation, len(self.operations))


def _element(tensor: int, shape: Shape, index: Index) -> Element:
    """Return the element at `index` of a contiguous tensor."""
    pairs = [(at, math.prod(shape[dim + 1 :])) for dim, at in enumerate(index)]
    terms = sorted(at.mapped(0, stride) for at, stride in pairs if not isinstance(at, int))
    return Element(tensor, sum(at * n for at, n in pairs if isinstance(at, int)), tuple(terms))
