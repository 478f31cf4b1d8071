"""Putting expressions in order, as units: loop nests, matrix products and routines.

Sums, stores and routines run at the first level at which their operands exist. Pointwise
expressions wait for the first of those that needs them and join its loop, which is all the fusion
there is. Uniform expressions are scheduled apart, to run once for the whole batch.
"""

from collections import Counter
from typing import NamedTuple

from plait.backends.native.scalarize.expr import Expr, reachable
from plait.backends.native.scalarize.opcodes import (
    ADD,
    ALLOCATION,
    BUFFERS,
    COPY,
    INPUT,
    LOAD,
    MUL,
    REDUCTIONS,
    SCALE,
    STANDALONE,
    WRITES,
)
from plait.backends.native.schedule.loop_fusion import Phases
from plait.backends.native.schedule.order import interleaved
from plait.backends.native.schedule.stages import (
    Nest,
    Product,
    Unit,
    Weights,
    as_product,
    is_leaf,
    operands,
    reads,
    space_of,
    writes,
)
from plait.backends.native.target import Target

_IN_MEMORY = BUFFERS | REDUCTIONS
_ONCE = -(2**30)  # the phase of uniform work
# LLVM's time for a function grows faster than its length.
_LONGEST_FUNCTION = 600
# The processor overlaps chains of dependent instructions by itself, up to about this length.
_LONGEST_HIDDEN_CHAIN = 10
_MOST_DUPLICATED = 12_000  # expressions in a kernel whose loops may still be unrolled


class Stage(NamedTuple):
    """Units that run in order, for each of `turns` positions if they are a sweep."""

    units: list[Unit]
    turns: int = 1


class Schedule(NamedTuple):
    once: list[Unit]
    per_block: list[Stage]
    packs: dict[Expr, Expr]  # for each store


def schedule(phases: Phases, target: Target, accumulators: int) -> Schedule:
    nodes = reachable(phases.roots)
    packs = {store: x for x in nodes if x.op is ALLOCATION for store in x.args}
    numbers = {x: phases.numbers.get(x, 0) if x.varying else _ONCE for x in nodes}
    scheduler = _Scheduler(target, accumulators, Counter(arg for x in nodes for arg in x.args))
    units: dict[int, list[Unit]] = {_ONCE: []}
    for (number, _), level in sorted(_levels(nodes, numbers).items()):
        units.setdefault(number, []).extend(scheduler.level(level, number != _ONCE))
    _mark_kept([unit for phase in units.values() for unit in phase])
    is_set_up: set[Expr] = set()
    once, stages = _with_buffers(units.pop(_ONCE), False, packs, is_set_up), []
    for number, phase in units.items():
        listed = _with_buffers(phase, True, packs, is_set_up)
        if number % 2:
            stages.append(Stage([unit for unit in listed if isinstance(unit, Expr)]))
            stages.append(Stage(phase, phases.turns))
        else:
            stages.append(Stage(listed))
    return Schedule(once, stages, packs)


def _levels(nodes: list[Expr], phases: dict[Expr, int]) -> dict[tuple[int, int], list[Expr]]:
    """For each phase and level, the nodes that cannot wait for a user's loop."""
    ready: dict[Expr, int] = {}  # the first level at which a node can be used in its phase
    buffers = {x.args[0] for x in nodes if x.op is LOAD}
    levels: dict[tuple[int, int], list[Expr]] = {}
    for x in nodes:
        level = max([ready[arg] for arg in x.args if phases[arg] == phases[x]], default=0)
        if x.op is LOAD:
            buffer = x.args[0]
            if phases[buffer] == phases[x] and buffer.op not in _IN_MEMORY:
                level = max(level, ready[buffer] + 1)
        is_barrier = x.op in REDUCTIONS or x.op in STANDALONE
        ready[x] = level + (is_barrier or x.op is ALLOCATION)
        if is_barrier or x.op in WRITES or (x in buffers and x.op not in BUFFERS):
            levels.setdefault((phases[x], level), []).append(x)
    for x in nodes:
        for arg in operands(x):
            if phases[arg] != phases[x] and x.op is not ALLOCATION and not is_leaf(arg):
                levels.setdefault((phases[arg], 2 * len(nodes)), []).append(arg)
    return levels


def _is_cheaper_to_repeat(x: Expr) -> bool:
    """A scaling is free inside an addition, and an outer product is larger than its factors."""
    if x.op is MUL and x.axes.bit_count() > 1:
        return all(arg.axes != x.axes for arg in x.args)
    return x.op is SCALE or x.op is COPY


class _Scheduler:
    def __init__(self, target: Target, accumulators: int, uses: Counter[Expr]) -> None:
        self.target, self.accumulators, self.uses = target, accumulators, uses
        self.done: set[Expr] = set()

    def level(self, roots: list[Expr], varying: bool) -> list[Unit]:
        products: dict[Weights, Product] = {}
        last: list[Unit] = []
        wanted: dict[int, dict[Expr, None]] = {}

        def want(x: Expr) -> None:
            if x.varying == varying and not is_leaf(x) and x.op not in BUFFERS:
                wanted.setdefault(space_of(x), {})[x] = None

        for x in roots:
            if x in self.done:
                continue
            if x.op in STANDALONE:
                self.done.add(x)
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
                factors = [f for x in bodies for f in (x.args if x.op is MUL else [x])]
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
            depths[x] = (x.op is not SCALE) + max([depths.get(arg, 0) for arg in x.args], default=0)
        depth, count = max(depths.values(), default=0), sum(x.op is not SCALE for x in nodes)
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
                    operands(x), key=lambda arg: (arg.op is not ADD, arg.id), reverse=True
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


def _with_buffers(
    units: list[Unit], varying: bool, packs: dict[Expr, Expr], seen: set[Expr]
) -> list[Unit]:
    """`units`, with each input and each pack set up just before its first use."""
    result: list[Unit] = []
    for unit in units:
        for x in (*reads(unit), *writes(unit, packs)):
            if x.op in (INPUT, ALLOCATION) and x.varying == varying and x not in seen:
                seen.add(x)
                result.append(x)
        result.append(unit)
    return result
