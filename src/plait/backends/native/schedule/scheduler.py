"""Grouping expressions into stages, and ordering the stages.

Some expressions are barriers, whose users cannot share their loop: reductions, routines, and values
that are loaded with another access. An expression's *level* is the number of barriers on the
longest path to it. Barriers and stores run as early as they can, level by level. A pointwise
expression is computed as late as it can be: in the first loop nest over its axes that needs it. For
`y = exp(x) / sum(exp(x))` that gives:

    level 0   for i: e[i] = exp(x[i]); s += e[i]      (e is live out, so it is stored)
    level 1   for i: y[i] = e[i] / s

Within a level, expressions with the same iteration domain share a nest, as far as registers allow,
and sums that multiply by the same matrix become one `Matmul`. Each group from loop fusion is
scheduled by itself. So are the uniform expressions, which run once for the whole batch, and so is
the body of each `LOOP`.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from plait.backends.native.partition.loops import ASSUMED_STEPS
from plait.backends.native.scalarize.expr import Expr, reachable
from plait.backends.native.scalarize.opcodes import (
    ADD,
    ALLOCATION,
    BUFFERS,
    COPY,
    INPUT,
    LOAD,
    LOOP,
    MUL,
    REDUCTIONS,
    SCALE,
    STANDALONE,
    WRITES,
)
from plait.backends.native.schedule.carries import in_place_updates
from plait.backends.native.schedule.instruction_order import list_schedule
from plait.backends.native.schedule.loop_fusion import FusedProgram, is_fused_loop
from plait.backends.native.schedule.stages import (
    LoopNest,
    Stage,
    is_leaf,
    iteration_domain,
    matmuls_among,
    operands,
    reads,
    writes,
)
from plait.backends.native.target import Target

_IN_MEMORY = BUFFERS | REDUCTIONS
_UNIFORM = -(2**30)  # the group of uniform work, which sorts first
# LLVM's compile time for a function grows faster than its length.
_LONGEST_FUNCTION = 600
# The processor overlaps chains of dependent instructions by itself, up to about this length.
_LONGEST_HIDDEN_CHAIN = 10
_MOST_DUPLICATED = 12_000  # expressions in a kernel, beyond which nothing is interleaved
# On a GPU, a store and a load of scratch take about as long as this many instructions.
_MOST_RECOMPUTED = 48


class StageGroup(NamedTuple):
    """Stages that run in order, `trip_count` times over. That is 1 outside a fused loop."""

    stages: list[Stage]
    trip_count: int = 1


class Schedule(NamedTuple):
    """The uniform stages, which run `once` per call, and the varying ones for each block."""

    once: list[Stage]
    per_block: list[StageGroup]
    allocations: dict[Expr, Expr]  # the allocation that each store writes to
    bodies: dict[Stage, list[Stage]]  # the stages of one step of each `LOOP`
    in_place: dict[Expr, Expr]  # the allocations that overwrite another, and those others

    def with_bodies(self, stages: list[Stage], repeats: int = 1) -> list[StageGroup]:
        """Return a group of the stages, and one for the body of each loop within them."""
        groups = [StageGroup(stages, repeats)]
        for loop in filter(self.bodies.__contains__, stages):
            assert isinstance(loop, Expr)
            steps = loop.data.length or ASSUMED_STEPS
            groups += self.with_bodies(self.bodies[loop], repeats * steps)
        return groups


def schedule(program: FusedProgram, target: Target, accumulators: int) -> Schedule:
    """Return the stages of a program. A loop nest holds at most `accumulators` reductions."""
    nodes = reachable(program.roots)
    everything = list(nodes)
    for x in everything:
        everything += x.data.body if x.op is LOOP else ()
    allocations = {store: x for x in everything if x.op is ALLOCATION for store in x.args}
    groups = {x: program.groups.get(x, 0) if x.varying else _UNIFORM for x in nodes}
    uses = Counter(arg for x in everything for arg in x.args)
    scheduler = _Scheduler(target, accumulators, uses)
    stages: dict[int, list[Stage]] = {_UNIFORM: []}
    for (group, _), level in sorted(_levels(nodes, groups).items()):
        stages.setdefault(group, []).extend(scheduler.level(level, group != _UNIFORM))
    _mark_live_out([stage for members in stages.values() for stage in members])
    is_set_up: set[Expr] = set()
    once, per_block = _with_buffers(stages.pop(_UNIFORM), False, allocations, is_set_up), []
    for group, members in stages.items():
        listed = _with_buffers(members, True, allocations, is_set_up)
        if is_fused_loop(group):  # its buffers are set up once, before the loop
            per_block.append(StageGroup([stage for stage in listed if isinstance(stage, Expr)]))
            per_block.append(StageGroup(members, program.trip_count))
        else:
            per_block.append(StageGroup(listed))
    plan = Schedule(once, per_block, allocations, {}, {})
    scopes = [set(nodes), *[set(x.data.body) for x in everything if x.op is LOOP]]
    for loop in (x for x in everything if x.op is LOOP):
        scope = next(each for each in scopes if loop in each)
        steps = scheduler.step(loop)
        _mark_live_out(steps)
        is_set_up.update(loop.data.stacks, loop.data.updates.values())
        plan.bodies[loop] = _with_buffers(steps, loop.varying, allocations, is_set_up)
        plan.in_place.update(in_place_updates(loop, steps, scope, uses))
    return plan


def _levels(nodes: Sequence[Expr], groups: dict[Expr, int]) -> dict[tuple[int, int], list[Expr]]:
    """Return, for each group and level, the expressions that cannot wait for a user's loop."""
    ready: dict[Expr, int] = {}  # the first level at which a node can be used in its group
    buffers = {x.args[0] for x in nodes if x.op is LOAD}
    levels: dict[tuple[int, int], list[Expr]] = {}
    for x in nodes:
        level = max([ready[arg] for arg in x.args if groups[arg] == groups[x]], default=0)
        if x.op is LOAD:
            buffer = x.args[0]
            if groups[buffer] == groups[x] and buffer.op not in _IN_MEMORY:
                level = max(level, ready[buffer] + 1)
        is_barrier = x.op in REDUCTIONS or x.op in STANDALONE
        ready[x] = level + (is_barrier or x.op is ALLOCATION)
        if is_barrier or x.op in WRITES or (x in buffers and x.op not in BUFFERS):
            levels.setdefault((groups[x], level), []).append(x)
    # What only a later group needs is computed in a last level of its own group.
    for x in nodes:
        for arg in operands(x):
            if groups[arg] != groups[x] and x.op is not ALLOCATION and not is_leaf(arg):
                levels.setdefault((groups[arg], 2 * len(nodes)), []).append(arg)
    return levels


def _is_cheaper_to_recompute(x: Expr) -> bool:
    """Return whether each nest should compute `x` again, and not load it from scratch.

    A scaling is free inside an addition, and an outer product is larger than its factors.
    """
    if x.op is MUL and x.axes.bit_count() > 1:
        return all(arg.axes != x.axes for arg in x.args)
    return x.op is SCALE or x.op is COPY


class _Scheduler:
    """Builds the stages of one level after another, and remembers what is `done`."""

    def __init__(self, target: Target, accumulators: int, uses: Counter[Expr]) -> None:
        self.target, self.accumulators, self.uses = target, accumulators, uses
        self.done: set[Expr] = set()

    def step(self, loop: Expr) -> list[Stage]:
        """Return the stages of the body of a `LOOP` whose arguments are done."""
        body = loop.data.body
        groups = {arg: _UNIFORM for x in body for arg in x.args} | dict.fromkeys(body, 0)
        levels = sorted(_levels(body, groups).items())
        return [
            stage
            for (group, _), roots in levels
            if group == 0
            for stage in self.level(roots, loop.varying)
        ]

    def level(self, roots: list[Expr], varying: bool) -> list[Stage]:
        """Return the stages that compute `roots`, and the pointwise expressions they need."""
        # A GPU has no microkernel. Its products are loop nests, which are tiled too.
        due = (x for x in roots if x not in self.done and not self.target.is_gpu)
        matmuls = matmuls_among(due)
        standalone: list[Stage] = []
        wanted: dict[int, dict[Expr, None]] = {}

        def want(x: Expr) -> None:
            if x.varying == varying and not is_leaf(x) and x.op not in BUFFERS:
                wanted.setdefault(iteration_domain(x), {})[x] = None

        for matmul in matmuls:
            self.done.update(matmul.rows)
            for factor in (matmul.weights.buffer, *matmul.rows.values()):
                want(factor)
        for x in roots:
            if x in self.done:
                continue
            if x.op in STANDALONE:
                self.done.add(x)
                standalone.append(x)
                for arg in operands(x):
                    want(arg)
            else:
                want(x)
        # A nest's operands have a subset of its axes. So nests are built from the most axes to the
        # fewest, and run in the opposite order.
        stages: list[Stage] = []
        while wanted:
            domain = max(wanted, key=lambda axes: (axes.bit_count(), axes))
            nests = self._nests(domain, [x for x in wanted.pop(domain) if x not in self.done])
            for arg in (arg for nest in nests for x in nest.nodes for arg in operands(x)):
                if arg.axes != domain:
                    want(arg)
            stages[:0] = nests
        return [*stages, *matmuls, *standalone]

    def _nests(self, domain: int, roots: list[Expr]) -> list[LoopNest]:
        """Return the loop nests over `domain` that compute `roots`."""
        by_inner: dict[int, list[Expr]] = {0: []}
        for x in sorted(roots, key=lambda x: x.id):
            by_inner.setdefault(x.data if x.op in REDUCTIONS else 0, []).append(x)
        # Where sums fill the registers, their factors are computed in a loop of their own.
        for inner, members in by_inner.items():
            if inner and len(members) > self.accumulators // 2:
                bodies = [x.args[0] for x in members]
                factors = [f for x in bodies for f in (x.args if x.op is MUL else [x])]
                by_inner[0] += [
                    f for f in dict.fromkeys(factors) if self._is_due(f, domain, members[0])
                ]
        nests = []
        for inner, members in by_inner.items():
            count = -(-len(members) // self.accumulators) if inner else 1
            for i in range(count):
                chunk = members[i * len(members) // count : (i + 1) * len(members) // count]
                needed = self._needed_in(chunk, domain)
                interleave = self._interleave_count(needed, domain)
                free = self.target.registers - (len(chunk) if inner else 0)
                free = free // interleave + 2 if domain and interleave > 1 else free
                nodes = list_schedule(needed, max(free, 6), self.uses, operands)
                self.done.update(chunk, self._worth_keeping(nodes, domain))
                nests += [
                    LoopNest(domain & ~inner, inner, part, interleave)
                    for part in _split_into_functions(nodes)
                ]
        return nests

    def _worth_keeping(self, nodes: list[Expr], domain: int) -> list[Expr]:
        """Return the nodes of a nest that later nests should load, and not compute again."""
        if not (self.target.is_gpu and domain and nodes and nodes[0].varying):
            return [x for x in nodes if not _is_cheaper_to_recompute(x)]
        kept: list[Expr] = []
        needs: dict[Expr, set[Expr]] = {}  # what a later nest would compute for each
        for x in nodes:
            own = {x}.union(*[needs.get(arg, ()) for arg in x.args])
            if len(own) > _MOST_RECOMPUTED or x.op in REDUCTIONS or x.op is LOAD:
                kept.append(x)
            else:
                needs[x] = own
        return kept

    def _interleave_count(self, nodes: list[Expr], domain: int) -> int:
        """Return how many iterations to interleave: 1, 2 or 4.

        Interleaving hides the latency of a long chain, and shares the loads of loop-invariant
        operands.
        """
        depths: dict[Expr, int] = {}
        for x in nodes:
            depths[x] = (x.op is not SCALE) + max([depths.get(arg, 0) for arg in x.args], default=0)
        depth, count = max(depths.values(), default=0), sum(x.op is not SCALE for x in nodes)
        if len(self.uses) > _MOST_DUPLICATED:
            return 1
        if depth >= _LONGEST_HIDDEN_CHAIN and count < 4 * depth:
            return 4 if count < 2 * depth else 2
        innermost = 1 << domain.bit_length() >> 1
        invariant = sum(
            not arg.axes & innermost and not arg.is_constant for x in nodes for arg in x.args
        )
        return 2 if domain and 5 * invariant > count else 1

    def _is_due(self, x: Expr, domain: int, user: Expr) -> bool:
        """Return whether `x` is yet to be computed, and belongs in the same nest as `user`."""
        is_here = x.axes == domain and x.varying == user.varying
        return is_here and x not in self.done and not is_leaf(x)

    def _needed_in(self, roots: list[Expr], domain: int) -> list[Expr]:
        """Return what must still be computed over `domain` for `roots`, depth first."""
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
                    if self._is_due(arg, domain, x):
                        stack.append((arg, False))
        return order


def _split_into_functions(nodes: list[Expr]) -> list[list[Expr]]:
    """Split a long loop body into about equal parts, which become separate nests."""
    count = -(-len(nodes) // _LONGEST_FUNCTION)
    return [nodes[i * len(nodes) // count : (i + 1) * len(nodes) // count] for i in range(count)]


def _mark_live_out(stages: list[Stage]) -> None:
    """Mark each value that a later stage reads as live out of the nest that computed it."""
    latest: dict[Expr, LoopNest] = {}
    stored: set[Expr] = set()
    for stage in stages:
        for x in reads(stage):
            if x in latest and x not in stored:
                latest[x].live_out.add(x)
                stored.add(x)
        if isinstance(stage, LoopNest):
            latest.update(dict.fromkeys(stage.nodes, stage))


def _with_buffers(
    stages: list[Stage], varying: bool, allocations: dict[Expr, Expr], seen: set[Expr]
) -> list[Stage]:
    """Return `stages` with each input and allocation inserted just before its first use.

    As a stage, an input is transposed into scratch, and an allocation is zeroed if it needs to be.
    """
    result: list[Stage] = []
    for stage in stages:
        for x in (*reads(stage), *writes(stage, allocations)):
            if x.op in (INPUT, ALLOCATION) and x.varying == varying and x not in seen:
                seen.add(x)
                result.append(x)
        result.append(stage)
    return result
