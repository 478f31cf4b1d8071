"""Running many units inside one loop, so that what they hand each other stays in the cache.

A network that carries 30 tangents would finish each layer for all of them before the next begins.
A *sweep* takes one tangent through every layer. Each of its expressions loses that axis, and so
its scratch shrinks. They read and write the rest of the kernel at the sweep's position.
"""

from collections.abc import Iterable
from typing import NamedTuple

from plait.backends.native.kernel_ir import I64
from plait.backends.native.scalarize.buffers import Place, located, moved, natural, positions_within
from plait.backends.native.scalarize.expr import Expr, members, reachable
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
from plait.backends.native.schedule.stages import as_product, is_leaf, space_of

_LEAST_SAVED_BYTES = 256 * 1024
_MOST_WEIGHTS = 2**16  # in a product, beyond which each turn would wait for them
_UNSWEPT = BUFFERS | STANDALONE | {REDUCE_MAX, REDUCE_MIN, BAIL_OUT, LOAD}
_NONE = -1  # in place of an axis


class Phases(NamedTuple):
    """Varying expressions run in order of their numbers. An odd phase is a sweep of `turns`."""

    roots: list[Expr]
    numbers: dict[Expr, int]
    turns: int = 1


class _Spot(NamedTuple):
    """A node's phase, and the axis of it that the phase sweeps."""

    number: int
    axis: int = _NONE


def in_phases(roots: list[Expr], vector_bytes: int) -> Phases:
    """The same program, swept along an axis of its largest sum if that saves enough scratch."""
    nodes = [x for x in reachable(roots) if x.varying and not is_leaf(x)]
    sums = [x for x in reversed(nodes) if x.op is REDUCE_SUM]
    best, most = None, _LEAST_SAVED_BYTES // vector_bytes
    if sums and sum(map(_size, sums)) > most:
        largest = max(sums, key=_size)
        for axis in members(largest.axes):
            spots = _latest_spots(nodes, _swept_axes(nodes, largest, axis))
            if (saved := _saved_elements(spots)) > most:
                best, most = (spots, largest.algebra.lengths[axis]), saved
    if best is None:
        return Phases(roots, {})
    rewriter = _Rewriter(best[0])
    return Phases([rewriter.new.get(x, x) for x in roots], rewriter.numbers, best[1])


def _size(x: Expr) -> int:
    return x.algebra.volume(x.axes)


def _source(arg: Expr, axis: int) -> tuple[Expr, int]:
    """The node that `arg` is or loads, and its axis that goes step for step with `axis`."""
    buffer, place = located(arg)
    if axis == _NONE or not arg.axes >> axis & 1 or buffer.op in BUFFERS:
        return buffer, _NONE
    lengths = arg.algebra.lengths
    positions = positions_within(arg.algebra, place, natural(buffer)) or {}
    moving = [own for own, position in positions.items() if position.axes >> axis & 1]
    if len(moving) == 1 and lengths[moving[0]] == lengths[axis]:
        return buffer, moving[0] if positions[moving[0]] == Place(0, ((axis, 1),)) else _NONE
    return buffer, _NONE


def _whole_axes(x: Expr) -> Iterable[int]:
    """The axes that a product with shared weights needs all at once."""
    if (product := as_product(x)) is None:
        return ()
    axes = product[0].place.axes
    return members(axes if x.algebra.volume(axes) <= _MOST_WEIGHTS else space_of(x))


def _swept_axes(nodes: list[Expr], start: Expr, axis: int) -> dict[Expr, int]:
    """The nodes that are joined to `start`, each with its own name for `axis`."""
    algebra = start.algebra
    turns = algebra.lengths[axis]
    barred = {(node, own) for x in nodes for own in _whole_axes(x) for node in (x, x.args[0])}
    links: dict[tuple[Expr, int], list[tuple[Expr, int]]] = {
        (x, own): []
        for x in nodes
        for own in members(space_of(x))
        if x.op not in _UNSWEPT and algebra.lengths[own] == turns and (x, own) not in barred
    }
    for x, own in links:
        for arg in x.args:
            if (source := _source(arg, own)) in links:
                links[source].append((x, own))
                # An operand no larger than one turn's share may as well be computed beforehand.
                if algebra.volume(space_of(source[0])) * turns > _size(start):
                    links[x, own].append(source)
    axes: dict[Expr, int] = {}
    queue = [(start, axis)] if (start, axis) in links else []
    for x, own in queue:
        if x not in axes:
            axes[x] = own
            queue += links[x, own]
    return axes


def _latest_spots(nodes: list[Expr], axes: dict[Expr, int]) -> dict[Expr, _Spot]:
    """Each node runs as late as it can, and so in the same sweep as its users, if it may."""
    deadlines: dict[Expr, int] = {}
    spots = {}
    for x in reversed(nodes):
        number = deadlines.get(x, 0)
        spot = spots[x] = _Spot(number - (number % 2 != (x in axes)), axes.get(x, _NONE))
        for arg in x.args:
            source, axis = _source(arg, spot.axis)
            needs_whole = x in axes and axes.get(source) != axis
            deadlines[source] = min(deadlines.get(source, 0), spot.number - needs_whole)
    return spots


def _excerpt(arg: Expr, spot: _Spot) -> _Spot | None:
    """If `arg` loads a part of a swept value, such as its diagonal, where the sweep can take it."""
    source, place = located(arg)
    if spot.axis not in members(source.axes) or _size(arg) >= _size(source):
        return None
    position = (positions_within(arg.algebra, place, natural(source)) or {}).get(spot.axis)
    for axis in members(arg.axes):
        is_as_long = arg.algebra.lengths[axis] == arg.algebra.lengths[spot.axis]
        if is_as_long and position == Place(0, ((axis, 1),)):
            return _Spot(spot.number, axis)
    return None


def _saved_elements(spots: dict[Expr, _Spot]) -> int:
    """Sums stand for all the values that live in scratch. What a later phase reads is a loss."""
    swept = {x for x, spot in spots.items() if spot.axis in members(x.axes)}
    passed_on = {
        source
        for x, spot in spots.items()
        for arg in x.args
        if x.op is not ALLOCATION and (source := located(arg)[0]) in swept
        if spots[source].number != spot.number and _excerpt(arg, spots[source]) is None
    }
    gained = sum(_size(x) for x in swept - passed_on if x.op is REDUCE_SUM)
    return gained - sum(_size(x) for x in passed_on if x.op is not REDUCE_SUM)


class _Rewriter:
    """Makes a `new` node for each varying one, without the axis that its phase sweeps."""

    def __init__(self, spots: dict[Expr, _Spot]) -> None:
        self.spots = spots
        self.new: dict[Expr, Expr] = {}
        self.numbers: dict[Expr, int] = {}
        self._packs: dict[Expr, Expr] = {}
        self._operands: dict[tuple[Expr, _Spot], Expr] = {}
        for x, spot in reversed(spots.items()):
            buffers = len(x.args) if x.op is ROUTINE else x.op is LOAD
            args = [self._whole(arg) for arg in x.args[:buffers]]
            args += [
                self.new[arg] if x.op is ALLOCATION else self._operand(arg, spot)
                for arg in x.args[buffers:]
            ]
            if x.op is REDUCE_SUM and spot.axis in members(x.data):
                if rest := x.data ^ 1 << spot.axis:
                    args = [self._made(x, REDUCE_SUM, args, rest, spot)]
                # A store with a shift adds to its place.
                self._pack(x, [*args, x.algebra.const(0, I64)], spot)
            else:
                self.new[x] = self._made(x, x.op, args, x.data, spot)

    def _made(self, like: Expr, op: Opcode, args: list[Expr], data: object, spot: _Spot) -> Expr:
        axes = like.axes if spot.axis == _NONE else like.axes & ~(1 << spot.axis)
        x = like.algebra.new(op, tuple(args), data, like.dtype, axes * (op is not ALLOCATION), True)
        self.numbers[x] = spot.number
        return x

    def _pack(self, x: Expr, stored: list[Expr], spot: _Spot) -> None:
        store = self._made(x, STORE, stored, natural(x), spot)
        packing = AllocationData(_size(x), is_zeroed=len(stored) > 1)
        self._packs[x] = self._made(x, ALLOCATION, [store], packing, _Spot(spot.number + 1))

    def _whole(self, x: Expr) -> Expr:
        """A buffer with all of `x`, for a later phase."""
        if x not in self._packs:
            if x not in self.spots or self.spots[x].axis == _NONE:
                return self.new.get(x, x)
            self._pack(x, [self.new[x]], self.spots[x])
        return self._packs[x]

    def _operand(self, arg: Expr, spot: _Spot) -> Expr:
        if (arg, spot) not in self._operands:
            self._operands[arg, spot] = self._fetched(arg, spot)
        return self._operands[arg, spot]

    def _fetched(self, arg: Expr, spot: _Spot) -> Expr:
        source, place = located(arg)
        own = self.spots.get(source, _Spot(0))
        if own.axis != _NONE and own.number == spot.number:
            if source is arg:
                return self.new[arg]
            positions = positions_within(arg.algebra, place, natural(source)) or {}
            place = moved(natural(self.new[source]), positions)
            return self._made(arg, LOAD, [self.new[source]], place, spot)
        if part := _excerpt(arg, own):
            if arg not in self._packs:
                self._pack(arg, [self._fetched(arg, part)], part)
            source, place = arg, natural(arg)
        moves = spot.axis in members(arg.axes)
        if not moves and not arg.varying:
            return arg
        if not moves and not is_leaf(arg) and own.axis == _NONE:
            return self.new[arg]
        loaded = self._made(arg, LOAD, [self._whole(source)], place, spot)
        # Only a nest can follow a place that moves, so anything else gets a copy from one.
        return self._made(arg, COPY, [loaded], None, spot) if moves else loaded
