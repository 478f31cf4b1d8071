"""Putting expressions in order, as units: loop nests, matrix products and routines.

Sums, stores and routines run at the first level at which their operands exist. Pointwise
expressions wait for the first of those that needs them and join its loop, which is all the fusion
there is. Uniform expressions are scheduled apart, to run once for the whole batch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.backends.native.codegen.order import interleaved
from plait.backends.native.form import BYTES, FLOATS
from plait.backends.native.lowering.buffers import Place, located, natural
from plait.backends.native.lowering.expr import Expr, members, reachable
from plait.backends.native.target import Target

REDUCTIONS = ("sum", "max", "min")
WRITES = ("store", "accumulate", "fault")
_WHOLE = ("routine", "outer", "export")
_BUFFERS = ("input", "pack", "routine")

# LLVM's time for a function grows faster than its length.
_LONGEST_FUNCTION = 600
# The processor overlaps chains of dependent instructions by itself, up to about this length.
_LONGEST_HIDDEN_CHAIN = 10
_MOST_DUPLICATED = 12_000  # expressions in a kernel whose loops may still be unrolled


@dataclass(eq=False)
class Nest:
    """Loops over `outer` and, inside them, over `inner`, which the reductions run along."""

    outer: int
    inner: int
    nodes: list[Expr]
    copies: int  # how many iterations are best interleaved
    kept: set[Expr] = field(default_factory=set)  # those that later units read

    def vector_axis(self, target: Target) -> tuple[int, int] | None:
        """Uniform work has no examples to fill the lanes: the axis that does, and how many."""
        first, axis = self.nodes[0], self.outer.bit_length() - 1
        if first.varying or axis < 0:
            return None
        if any(x.op in ("load", "store") and len(x.args) > 1 for x in self.nodes):
            return None
        width = target.vector_bytes // max(4, *[BYTES[x.dtype] for x in self.nodes])
        return (axis, width) if first.algebra.lengths[axis] >= width else None


class Weights(NamedTuple):
    """A matrix that all examples share, and the strides of the rows that it meets and makes."""

    buffer: Expr
    place: Place
    depth: int  # the summed axis
    column: int
    row_stride: int
    result_stride: int


@dataclass(eq=False)
class Product:
    """Sums that multiply rows by the same weights."""

    weights: Weights
    rows: dict[Expr, Expr]  # for each sum, its varying factor


# An input, a pack, a routine, an outer product or an export is a unit by itself.
Unit = Nest | Product | Expr


class Schedule(NamedTuple):
    once: list[Unit]
    per_block: list[Unit]
    packs: dict[Expr, Expr]  # for each store


def is_leaf(x: Expr) -> bool:
    """Whether `x` is fetched where it is used, and never computed."""
    return x.op == "const" or x.op == "seed" or (x.op == "load" and len(x.args) == 1)


def operands(x: Expr) -> tuple[Expr, ...]:
    """The arguments that are values, as opposed to buffers."""
    return x.args[1:] if x.op == "load" else x.args


def reads(unit: Unit) -> Iterator[Expr]:
    """The buffers and kept values that `unit` takes from memory."""
    if isinstance(unit, Product):
        yield unit.weights.buffer
        yield from (located(row)[0] for row in unit.rows.values())
    elif isinstance(unit, Nest):
        own = set(unit.nodes)
        for node in unit.nodes:
            if node.op == "load":
                yield node.args[0]
            for arg in operands(node):
                if arg not in own and not arg.is_constant:
                    yield located(arg)[0]
    elif unit.op in _WHOLE:
        yield from (located(arg)[0] for arg in unit.args)


def writes(unit: Unit, packs: dict[Expr, Expr]) -> Iterable[Expr]:
    if isinstance(unit, Nest):
        return [packs.get(x, x) for x in unit.nodes if x in unit.kept or x in packs]
    if isinstance(unit, Product):
        return unit.rows
    return [unit] if unit.op in _BUFFERS else []


def schedule(roots: list[Expr], target: Target, accumulators: int) -> Schedule:
    nodes = reachable(roots)
    packs = {store: x for x in nodes if x.op == "pack" for store in x.args}
    ready, buffers = _levels(nodes)
    by_level: dict[tuple[bool, int], list[Expr]] = {}
    for x in nodes:
        is_barrier = x.op in REDUCTIONS or x.op in _WHOLE
        if is_barrier or x.op in WRITES or (x in buffers and x.op not in _BUFFERS):
            by_level.setdefault((x.varying, ready[x] - is_barrier), []).append(x)
    hoisted = {
        arg: None
        for x in nodes
        if x.varying and x.op != "pack"
        for arg in operands(x)
        if not arg.varying and not is_leaf(arg)
    }
    by_level[False, len(nodes) * 2] = list(hoisted)

    scheduler = _Scheduler(target, accumulators, Counter(arg for x in nodes for arg in x.args))
    phases: dict[bool, list[Unit]] = {False: [], True: []}
    for (varying, _), level in sorted(by_level.items()):
        phases[varying] += scheduler.level(level, varying)
    _mark_kept(phases[False] + phases[True])
    once, per_block = (_with_buffers(units, varying, packs) for varying, units in phases.items())
    return Schedule(once, per_block, packs)


def _levels(nodes: list[Expr]) -> tuple[dict[Expr, int], set[Expr]]:
    """The first level at which each node can be used, and the nodes that loads read."""
    ready: dict[Expr, int] = {}
    buffers = set()
    for x in nodes:
        level = max([ready[arg] for arg in x.args if arg.varying == x.varying], default=0)
        if x.op == "load":
            buffer = x.args[0]
            buffers.add(buffer)
            if buffer.varying == x.varying and buffer.op not in _BUFFERS + REDUCTIONS:
                level = max(level, ready[buffer] + 1)
        ready[x] = level + (x.op in REDUCTIONS or x.op in _WHOLE or x.op == "pack")
    return ready, buffers


def as_product(x: Expr) -> tuple[Weights, Expr] | None:
    """The weights and the row, if `x` is a varying row times a uniform matrix."""
    if x.op != "sum" or x.data.bit_count() != 1 or x.args[0].op != "mul" or x.dtype not in FLOATS:
        return None
    matrix, row = sorted(x.args[0].args, key=lambda factor: factor.varying)
    column = matrix.axes & ~row.axes
    if matrix.varying or not row.varying or column.bit_count() != 1:
        return None
    if matrix.axes != column | x.data or not row.axes & x.data:
        return None
    (depth,), (across,) = members(x.data), members(column)
    strides = dict(located(row)[1].strides)[depth], dict(natural(x).strides)[across]
    return Weights(*located(matrix), depth, across, *strides), row


def _space(x: Expr) -> int:
    return x.axes | x.data if x.op in REDUCTIONS else x.axes


def _is_cheaper_to_repeat(x: Expr) -> bool:
    """A scaling is free inside an addition, and an outer product is larger than its factors."""
    if x.op == "mul" and x.axes.bit_count() > 1:
        return all(arg.axes != x.axes for arg in x.args)
    return x.op == "scale"


class _Scheduler:
    def __init__(self, target: Target, accumulators: int, uses: Counter[Expr]) -> None:
        self.target, self.accumulators, self.uses = target, accumulators, uses
        self.done: set[Expr] = set()

    def level(self, roots: list[Expr], varying: bool) -> list[Unit]:
        products: dict[Weights, Product] = {}
        last: list[Unit] = []
        wanted: dict[int, dict[Expr, None]] = {}

        def want(x: Expr) -> None:
            if x.varying == varying and not is_leaf(x) and x.op not in _BUFFERS:
                wanted.setdefault(_space(x), {})[x] = None

        for x in roots:
            if x.op in _WHOLE:
                last.append(x)
                for arg in x.args:
                    want(arg)
            elif found := as_product(x):
                products.setdefault(found[0], Product(found[0], {})).rows[x] = found[1]
                want(found[1])
                self.done.add(x)
            else:
                want(x)
        # A loop's operands have some of its axes, so loops with fewer axes run first.
        units: list[Unit] = []
        while wanted:
            space = max(wanted, key=lambda axes: (axes.bit_count(), axes))
            nests = self._nests(space, [x for x in wanted.pop(space) if x not in self.done])
            for arg in (arg for nest in nests for x in nest.nodes for arg in operands(x)):
                if arg.axes != space:
                    want(arg)
            units[:0] = nests
        return [*units, *products.values(), *last]

    def _nests(self, space: int, roots: list[Expr]) -> list[Nest]:
        groups: dict[int, list[Expr]] = {0: []}
        for x in sorted(roots, key=lambda x: x.id):
            groups.setdefault(x.data if x.op in REDUCTIONS else 0, []).append(x)
        # Where sums fill the registers, their factors are computed in a loop of their own.
        for inner, group in groups.items():
            if inner and len(group) > self.accumulators // 2:
                bodies = [x.args[0] for x in group]
                factors = [f for x in bodies for f in (x.args if x.op == "mul" else [x])]
                groups[0] += [f for f in dict.fromkeys(factors) if self._is_due(f, space, group[0])]
        nests = []
        for inner, group in groups.items():
            count = -(-len(group) // self.accumulators) if inner else 1
            for i in range(count):
                chunk = group[i * len(group) // count : (i + 1) * len(group) // count]
                cone = self._cone(chunk, space)
                copies = self._copies(cone, space)
                free = self.target.registers - (len(chunk) if inner else 0)
                free = free // copies + 2 if space and copies > 1 else free
                nodes = interleaved(cone, max(free, 6), self.uses, operands)
                self.done.update(chunk, [x for x in nodes if not _is_cheaper_to_repeat(x)])
                nests += [Nest(space & ~inner, inner, part, copies) for part in _cut(nodes)]
        return nests

    def _copies(self, nodes: list[Expr], space: int) -> int:
        """Interleaved iterations hide a long chain's latency, and share what they both load."""
        depths: dict[Expr, int] = {}
        for x in nodes:
            depths[x] = (x.op != "scale") + max([depths.get(arg, 0) for arg in x.args], default=0)
        depth, count = max(depths.values(), default=0), sum(x.op != "scale" for x in nodes)
        if len(self.uses) > _MOST_DUPLICATED:
            return 1
        if depth >= _LONGEST_HIDDEN_CHAIN and count < 4 * depth:
            return 4 if count < 2 * depth else 2
        last = 1 << space.bit_length() >> 1
        fixed = sum(not arg.axes & last and not arg.is_constant for x in nodes for arg in x.args)
        return 2 if space and 5 * fixed > count else 1

    def _is_due(self, x: Expr, space: int, user: Expr) -> bool:
        """Whether `x` is yet to be computed, and in the same loop as its user."""
        is_here = x.axes == space and x.varying == user.varying
        return is_here and x not in self.done and not is_leaf(x)

    def _cone(self, roots: list[Expr], space: int) -> list[Expr]:
        """What must still be computed in this space for `roots`, depth first."""
        order: list[Expr] = []
        seen = set()
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            x, is_ready = stack.pop()
            if is_ready:
                order.append(x)
            elif x not in seen:
                seen.add(x)
                stack.append((x, True))
                # The newest argument goes first, which follows a chain back to its start.
                for arg in sorted(
                    operands(x), key=lambda arg: (arg.op != "add", arg.id), reverse=True
                ):
                    if self._is_due(arg, space, x):
                        stack.append((arg, False))
        return order


def _cut(nodes: list[Expr]) -> list[list[Expr]]:
    count = -(-len(nodes) // _LONGEST_FUNCTION)
    return [nodes[i * len(nodes) // count : (i + 1) * len(nodes) // count] for i in range(count)]


def _mark_kept(units: list[Unit]) -> None:
    latest: dict[Expr, Nest] = {}
    stored: set[Expr] = set()
    for unit in units:
        for x in reads(unit):
            if x in latest and x not in stored:
                latest[x].kept.add(x)
                stored.add(x)
        if isinstance(unit, Nest):
            latest.update(dict.fromkeys(unit.nodes, unit))


def _with_buffers(units: list[Unit], varying: bool, packs: dict[Expr, Expr]) -> list[Unit]:
    """`units`, with each input and each pack set up just before its first use."""
    result: list[Unit] = []
    seen = set()
    for unit in units:
        for x in (*reads(unit), *writes(unit, packs)):
            if x.op in ("input", "pack") and x.varying == varying and x not in seen:
                seen.add(x)
                result.append(x)
        result.append(unit)
    return result
