"""Running many units inside one loop, so that what they hand each other stays in the cache.

A network that carries 30 tangents would finish each layer for all of them before the next begins.
A *sweep* takes one tangent through every layer. Each of its expressions loses that axis, and so
its scratch shrinks. They read and write the rest of the kernel at the sweep's position.
"""

from collections.abc import Iterable
from typing import NamedTuple

from plait.backends.native.kernel_ir import I64
from plait.backends.native.scalarize.accesses import (
    AffineAccess,
    buffer_and_access,
    composed,
    dense_access,
    positions_within,
)
from plait.backends.native.scalarize.expr import Expr, axes_in, reachable
from plait.backends.native.scalarize.opcodes import (
    ALLOCATION,
    BAIL_OUT,
    BUFFERS,
    COPY,
    LOAD,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_SUM,
    ROUTINE,
    STANDALONE,
    STORE,
    AllocationData,
    Opcode,
)
from plait.backends.native.schedule.stages import is_leaf, iteration_domain, match_matmul

_LEAST_SAVED_BYTES = 256 * 1024
_MOST_WEIGHTS = 2**16  # in a product, beyond which each turn would wait for them
_UNFUSIBLE = BUFFERS | STANDALONE | {REDUCE_MAX, REDUCE_MIN, BAIL_OUT, LOAD}
_NO_AXIS = -1  # in place of an axis


class FusedProgram(NamedTuple):
    """Varying expressions run in order of their numbers. An odd phase is a sweep of `turns`."""

    roots: list[Expr]
    groups: dict[Expr, int]
    trip_count: int = 1


class _Placement(NamedTuple):
    """A node's phase, and the axis of it that the phase sweeps."""

    group: int
    axis: int = _NO_AXIS


def fuse_loops(roots: list[Expr], vector_bytes: int) -> FusedProgram:
    """The same program, swept along an axis of its largest sum if that saves enough scratch."""
    nodes = [x for x in reachable(roots) if x.varying and not is_leaf(x)]
    sums = [x for x in reversed(nodes) if x.op is REDUCE_SUM]
    best, most = None, _LEAST_SAVED_BYTES // vector_bytes
    if sums and sum(map(_size, sums)) > most:
        largest = max(sums, key=_size)
        for axis in axes_in(largest.axes):
            placements = _latest_placements(nodes, _fusible_axes(nodes, largest, axis))
            if (saved := _saved_elements(placements)) > most:
                best, most = (placements, largest.builder.lengths[axis]), saved
    if best is None:
        return FusedProgram(roots, {})
    rewriter = _FusionRewriter(best[0])
    return FusedProgram([rewriter.new.get(x, x) for x in roots], rewriter.groups, best[1])


def _size(x: Expr) -> int:
    return x.builder.volume(x.axes)


def _producer(arg: Expr, axis: int) -> tuple[Expr, int]:
    """The node that `arg` is or loads, and its axis that goes step for step with `axis`."""
    buffer, access = buffer_and_access(arg)
    if axis == _NO_AXIS or not arg.axes >> axis & 1 or buffer.op in BUFFERS:
        return buffer, _NO_AXIS
    lengths = arg.builder.lengths
    positions = positions_within(arg.builder, access, dense_access(buffer)) or {}
    moving = [own for own, position in positions.items() if position.axes >> axis & 1]
    if len(moving) == 1 and lengths[moving[0]] == lengths[axis]:
        return buffer, moving[0] if positions[moving[0]] == AffineAccess(
            0, ((axis, 1),)
        ) else _NO_AXIS
    return buffer, _NO_AXIS


def _matmul_axes(x: Expr) -> Iterable[int]:
    """The axes that a product with shared weights needs all at once."""
    if (matmul := match_matmul(x)) is None:
        return ()
    axes = matmul[0].access.axes
    return axes_in(axes if x.builder.volume(axes) <= _MOST_WEIGHTS else iteration_domain(x))


def _fusible_axes(nodes: list[Expr], start: Expr, axis: int) -> dict[Expr, int]:
    """The nodes that are joined to `start`, each with its own name for `axis`."""
    builder = start.builder
    trip_count = builder.lengths[axis]
    barred = {(node, own) for x in nodes for own in _matmul_axes(x) for node in (x, x.args[0])}
    links: dict[tuple[Expr, int], list[tuple[Expr, int]]] = {
        (x, own): []
        for x in nodes
        for own in axes_in(iteration_domain(x))
        if x.op not in _UNFUSIBLE and builder.lengths[own] == trip_count and (x, own) not in barred
    }
    for x, own in links:
        for arg in x.args:
            if (source := _producer(arg, own)) in links:
                links[source].append((x, own))
                # An operand no larger than one turn's share may as well be computed beforehand.
                if builder.volume(iteration_domain(source[0])) * trip_count > _size(start):
                    links[x, own].append(source)
    axes: dict[Expr, int] = {}
    queue = [(start, axis)] if (start, axis) in links else []
    for x, own in queue:
        if x not in axes:
            axes[x] = own
            queue += links[x, own]
    return axes


def _latest_placements(nodes: list[Expr], axes: dict[Expr, int]) -> dict[Expr, _Placement]:
    """Each node runs as late as it can, and so in the same sweep as its users, if it may."""
    deadlines: dict[Expr, int] = {}
    placements = {}
    for x in reversed(nodes):
        group = deadlines.get(x, 0)
        placement = placements[x] = _Placement(
            group - (group % 2 != (x in axes)), axes.get(x, _NO_AXIS)
        )
        for arg in x.args:
            source, axis = _producer(arg, placement.axis)
            needs_whole = x in axes and axes.get(source) != axis
            deadlines[source] = min(deadlines.get(source, 0), placement.group - needs_whole)
    return placements


def _partial_load_placement(arg: Expr, placement: _Placement) -> _Placement | None:
    """If `arg` loads a part of a swept value, such as its diagonal, where the sweep can take it."""
    source, access = buffer_and_access(arg)
    if placement.axis not in axes_in(source.axes) or _size(arg) >= _size(source):
        return None
    position = (positions_within(arg.builder, access, dense_access(source)) or {}).get(
        placement.axis
    )
    for axis in axes_in(arg.axes):
        is_as_long = arg.builder.lengths[axis] == arg.builder.lengths[placement.axis]
        if is_as_long and position == AffineAccess(0, ((axis, 1),)):
            return _Placement(placement.group, axis)
    return None


def _saved_elements(placements: dict[Expr, _Placement]) -> int:
    """Sums stand for all the values that live in scratch. What a later phase reads is a loss."""
    fused = {x for x, placement in placements.items() if placement.axis in axes_in(x.axes)}
    passed_on = {
        source
        for x, placement in placements.items()
        for arg in x.args
        if x.op is not ALLOCATION and (source := buffer_and_access(arg)[0]) in fused
        if placements[source].group != placement.group
        and _partial_load_placement(arg, placements[source]) is None
    }
    gained = sum(_size(x) for x in fused - passed_on if x.op is REDUCE_SUM)
    return gained - sum(_size(x) for x in passed_on if x.op is not REDUCE_SUM)


class _FusionRewriter:
    """Makes a `new` node for each varying one, without the axis that its phase sweeps."""

    def __init__(self, placements: dict[Expr, _Placement]) -> None:
        self.placements = placements
        self.new: dict[Expr, Expr] = {}
        self.groups: dict[Expr, int] = {}
        self._allocations: dict[Expr, Expr] = {}
        self._operands: dict[tuple[Expr, _Placement], Expr] = {}
        for x, placement in reversed(placements.items()):
            buffers = len(x.args) if x.op is ROUTINE else x.op is LOAD
            args = [self._full_buffer(arg) for arg in x.args[:buffers]]
            args += [
                self.new[arg] if x.op is ALLOCATION else self._operand(arg, placement)
                for arg in x.args[buffers:]
            ]
            if x.op is REDUCE_SUM and placement.axis in axes_in(x.data):
                if rest := x.data ^ 1 << placement.axis:
                    args = [self._create(x, REDUCE_SUM, args, rest, placement)]
                # A store with a shift adds to its place.
                self._allocate(x, [*args, x.builder.const(0, I64)], placement)
            else:
                self.new[x] = self._create(x, x.op, args, x.data, placement)

    def _create(
        self, like: Expr, op: Opcode, args: list[Expr], data: object, placement: _Placement
    ) -> Expr:
        axes = like.axes if placement.axis == _NO_AXIS else like.axes & ~(1 << placement.axis)
        x = like.builder.create(
            op, tuple(args), data, like.dtype, axes * (op is not ALLOCATION), True
        )
        self.groups[x] = placement.group
        return x

    def _allocate(self, x: Expr, stored: list[Expr], placement: _Placement) -> None:
        store = self._create(x, STORE, stored, dense_access(x), placement)
        data = AllocationData(_size(x), is_zeroed=len(stored) > 1)
        self._allocations[x] = self._create(
            x, ALLOCATION, [store], data, _Placement(placement.group + 1)
        )

    def _full_buffer(self, x: Expr) -> Expr:
        """A buffer with all of `x`, for a later phase."""
        if x not in self._allocations:
            if x not in self.placements or self.placements[x].axis == _NO_AXIS:
                return self.new.get(x, x)
            self._allocate(x, [self.new[x]], self.placements[x])
        return self._allocations[x]

    def _operand(self, arg: Expr, placement: _Placement) -> Expr:
        if (arg, placement) not in self._operands:
            self._operands[arg, placement] = self._rewrite_operand(arg, placement)
        return self._operands[arg, placement]

    def _rewrite_operand(self, arg: Expr, placement: _Placement) -> Expr:
        source, access = buffer_and_access(arg)
        own = self.placements.get(source, _Placement(0))
        if own.axis != _NO_AXIS and own.group == placement.group:
            if source is arg:
                return self.new[arg]
            positions = positions_within(arg.builder, access, dense_access(source)) or {}
            access = composed(dense_access(self.new[source]), positions)
            return self._create(arg, LOAD, [self.new[source]], access, placement)
        if part := _partial_load_placement(arg, own):
            if arg not in self._allocations:
                self._allocate(arg, [self._rewrite_operand(arg, part)], part)
            source, access = arg, dense_access(arg)
        moves = placement.axis in axes_in(arg.axes)
        if not moves and not arg.varying:
            return arg
        if not moves and not is_leaf(arg) and own.axis == _NO_AXIS:
            return self.new[arg]
        loaded = self._create(arg, LOAD, [self._full_buffer(source)], access, placement)
        # Only a nest can follow a place that moves, so anything else gets a copy from one.
        return self._create(arg, COPY, [loaded], None, placement) if moves else loaded
