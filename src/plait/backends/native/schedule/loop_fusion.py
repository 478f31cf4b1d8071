"""Fusing many stages into one outer loop, so that their intermediate values stay in the cache.

This is Halide's `compute_at`, for one axis. A network that carries 30 tangents would otherwise
finish each layer for all of them before it starts the next:

    before                                  after
    for t: h1[t, :] = layer1(x[t, :])       for t:
    for t: h2[t, :] = layer2(h1[t, :])          h1[:] = layer1(x[t, :])
    for t: total += f(h2[t, :])                 h2[:] = layer2(h1[:])
                                                total += f(h2[:])

`h1` and `h2` lose the axis `t`, so they need a thirtieth of the scratch. The pass tries each axis
of the kernel's largest sum:

1. `_fusible_axes` follows the axis through producers and users, which may label it differently.
2. `_latest_placements` puts the expressions in numbered groups that run in order. Groups with odd
   numbers are fused loops. One that needs all iterations of a value goes in a later group.
3. `_saved_elements` estimates the scratch that this saves.

If the best axis saves enough, `_FusionRewriter` rebuilds the expressions without it. The loads and
stores that connect a fused loop to the rest keep that axis in their access, though not in their
`axes`. Code generation uses the fused loop's index for it.
"""

from collections.abc import Iterable
from typing import NamedTuple

from plait.backends.native.kernel_ir import I64
from plait.backends.native.scalarize.accesses import (
    along_axis,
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
    LOOP,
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
_MOST_WEIGHTS = 2**16  # in a fused matmul. More would miss the cache in every iteration.
_UNFUSIBLE = BUFFERS | STANDALONE | {REDUCE_MAX, REDUCE_MIN, BAIL_OUT, LOAD}
_NO_AXIS = -1


class FusedProgram(NamedTuple):
    """A kernel's roots, and the group of each varying expression, which is 0 if not listed.

    Groups run in increasing order. Each fused loop among them has `trip_count` iterations.
    """

    roots: list[Expr]
    groups: dict[Expr, int]
    trip_count: int = 1


class _Placement(NamedTuple):
    """An expression's group and, in a fused loop, its own label for the loop's axis."""

    group: int
    axis: int = _NO_AXIS


def is_fused_loop(group: int) -> bool:
    """Return whether the group with this number runs inside a fused loop."""
    return group % 2 == 1


def fuse_loops(roots: list[Expr], vector_bytes: int) -> FusedProgram:
    """Return the program fused along one axis, or as it is if that saves too little scratch."""
    nodes = [x for x in reachable(roots) if x.varying and not is_leaf(x)]
    sums = [x for x in reversed(nodes) if x.op is REDUCE_SUM]
    best, most = None, _LEAST_SAVED_BYTES // vector_bytes
    # The body of a `LOOP` refers to its arguments, so those cannot be rebuilt.
    if sums and not any(x.op is LOOP for x in nodes) and sum(map(_size, sums)) > most:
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
    """Return the expression that `arg` is or loads, and its axis that `axis` indexes directly.

    The axis is `_NO_AXIS` unless iteration `t` of `arg` reads only iteration `t` of the producer.
    """
    buffer, access = buffer_and_access(arg)
    if axis == _NO_AXIS or not arg.axes >> axis & 1 or buffer.op in BUFFERS:
        return buffer, _NO_AXIS
    lengths = arg.builder.lengths
    positions = positions_within(arg.builder, access, dense_access(buffer)) or {}
    moving = [own for own, position in positions.items() if position.axes >> axis & 1]
    if len(moving) == 1 and lengths[moving[0]] == lengths[axis]:
        return buffer, moving[0] if positions[moving[0]] == along_axis(axis) else _NO_AXIS
    return buffer, _NO_AXIS


def _matmul_axes(x: Expr) -> Iterable[int]:
    """Return the axes that must not be fused, since `x` is a matmul that needs them whole."""
    if (matmul := match_matmul(x)) is None:
        return ()
    axes = matmul[0].access.axes
    return axes_in(axes if x.builder.volume(axes) <= _MOST_WEIGHTS else iteration_domain(x))


def _fusible_axes(nodes: list[Expr], start: Expr, axis: int) -> dict[Expr, int]:
    """Return the expressions that can share a loop along `axis` of `start`, and their axes."""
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
                # A producer no larger than one iteration of `start` can stay outside the loop.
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
    """Put each expression in the latest group possible, and so with its users if it can be.

    `axes` holds those that belong in a fused loop. The last group is 0, and earlier ones are
    negative.
    """
    deadlines: dict[Expr, int] = {}
    placements = {}
    for x in reversed(nodes):
        group = deadlines.get(x, 0)
        if is_fused_loop(group) != (x in axes):
            group -= 1
        placement = placements[x] = _Placement(group, axes.get(x, _NO_AXIS))
        for arg in x.args:
            source, axis = _producer(arg, placement.axis)
            needs_whole = x in axes and axes.get(source) != axis
            deadlines[source] = min(deadlines.get(source, 0), placement.group - needs_whole)
    return placements


def _partial_load_placement(arg: Expr, placement: _Placement) -> _Placement | None:
    """Return where a fused loop can evaluate `arg`, if that loads only part of its value.

    `placement` is that of the loaded value. If a later group needs only its diagonal, say, the loop
    stores just that. Otherwise the result is None.
    """
    source, access = buffer_and_access(arg)
    if placement.axis not in axes_in(source.axes) or _size(arg) >= _size(source):
        return None
    positions = positions_within(arg.builder, access, dense_access(source)) or {}
    position = positions.get(placement.axis)
    for axis in axes_in(arg.axes):
        is_as_long = arg.builder.lengths[axis] == arg.builder.lengths[placement.axis]
        if is_as_long and position == along_axis(axis):
            return _Placement(placement.group, axis)
    return None


def _saved_elements(placements: dict[Expr, _Placement]) -> int:
    """Estimate the scratch that fusion saves, in elements.

    Sums stand for all the values that live in scratch. One that stays inside its loop is a gain.
    Any other value that a later group reads must be stored whole, which is a loss.
    """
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
    """Rebuilds the placed expressions without their fused axes.

    `new` maps each old expression to its replacement, and `groups` gives the group of each new one.
    """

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
                # A store with a dynamic offset adds, so the iterations sum into the allocation.
                self._allocate(x, [*args, x.builder.const(0, I64)], placement)
            else:
                self.new[x] = self._create(x, x.op, args, x.data, placement)

    def _create(
        self, like: Expr, op: Opcode, args: list[Expr], data: object, placement: _Placement
    ) -> Expr:
        """Return a new expression in the group, with the type and the unfused axes of `like`."""
        axes = like.axes if placement.axis == _NO_AXIS else like.axes & ~(1 << placement.axis)
        x = like.builder.create(
            op, tuple(args), data, like.dtype, axes * (op is not ALLOCATION), True
        )
        self.groups[x] = placement.group
        return x

    def _allocate(self, x: Expr, stored: list[Expr], placement: _Placement) -> None:
        """Make an allocation for all of `x`, to which each iteration stores `stored`."""
        store = self._create(x, STORE, stored, dense_access(x), placement)
        data = AllocationData(_size(x), is_zeroed=len(stored) > 1)
        self._allocations[x] = self._create(
            x, ALLOCATION, [store], data, _Placement(placement.group + 1)
        )

    def _full_buffer(self, x: Expr) -> Expr:
        """Return a buffer that holds all iterations of `x`, for a later group to read."""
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
        """Return what replaces `arg` as an operand of an expression at `placement`."""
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
        has_fused_axis = placement.axis in axes_in(arg.axes)
        if not has_fused_axis and not arg.varying:
            return arg
        if not has_fused_axis and not is_leaf(arg) and own.axis == _NO_AXIS:
            return self.new[arg]
        loaded = self._create(arg, LOAD, [self._full_buffer(source)], access, placement)
        # Only a loop nest can use the fused loop's index in an address. The COPY puts the load in
        # one, whatever kind of stage its user is.
        return self._create(arg, COPY, [loaded], None, placement) if has_fused_axis else loaded
