"""Conditionals: `Switch` has one index for the whole batch, and `MappedSwitch` one per example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plait.ir import Flags, Graph, Op, Type, Value, inline
from plait.ir.memo import memoised
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.base import Backend, Runner, Tangent
from plait.ops.constants import zeros
from plait.ops.indexing import Gather
from plait.ops.layout import broadcast_in_dim, reduce_sum, repeat_in_front
from plait.ops.markers import Detach
from plait.ops.reductions import ArgExtremum
from plait.transforms.analysis import dependents, influences, outputs_with_tangent, pick, unpick
from plait.transforms.batching import batch_graph, stacked
from plait.transforms.control.base import (
    Control,
    Trimmed,
    both,
    derivatives_only,
    either,
    graph_may_raise,
    inputs_read,
    present,
    replace_nodes,
    simplified_body,
    trim,
    with_inputs,
)
from plait.transforms.control.dispatch import dispatch, pays_to_dispatch
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.simplify import build_flat


@dataclass(frozen=True)
class Switch(Control):
    """Computes `branches[index](*operands)`. The branches are flat, and have the same types.

    The index is a scalar: an int64 that is in range, or a bool if there are two branches.
    """

    branches: tuple[Graph, ...]

    is_conditional = True

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.branches

    def may_raise(self, *inputs: Type) -> bool:
        return any(map(graph_may_raise, self.branches))

    def infer(self, index: Type, *operands: Type) -> list[Type]:
        assert not index.shape and list(operands) == self.branches[0].input_types, operands
        return self.branches[0].output_types

    def bind(self, backend: Backend) -> Callable[..., Sequence[Tensor]]:
        branches = [backend(with_own_outputs(simplified_body(branch))) for branch in self.branches]
        return lambda index, *operands: branches[int(index)](*operands)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        if batched[0]:
            index = inputs[0].type.with_shape(())
            return MappedSwitch(self, ((tuple(batched), size),), index).emit(*inputs)
        flags = tuple(batched[1:])
        return Switch(tuple(batch_graph(b, flags, size) for b in self.branches)).emit(*inputs)

    def jvp_switch(self, wrt: Flags) -> tuple["Switch", Flags]:
        """Return the switch of `(*inputs, *tangents) -> output tangents`.

        Also returns flags for the outputs that have a tangent in some branch.
        """
        of = either(*[outputs_with_tangent(branch, wrt[1:]) for branch in self.branches])
        derived = [derivatives_only(jvp_graph(b, wrt[1:], of), len(of)) for b in self.branches]
        return Switch(tuple(derived)), of

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        switch, of = self.jvp_switch(present(tangents))
        return unpick(switch.emit(*inputs, *filter(None, tangents)), of)

    def vjp_switch(self, wanted: Sequence[bool], of: Flags) -> tuple["Switch", Flags]:
        """Return the switch of `(*inputs, *cotangents) -> input cotangents`.

        Also returns flags for the inputs that get a cotangent from some branch.
        """
        reached = [map(influences(b, of).__contains__, b.inputs) for b in self.branches]
        wrt = both(wanted[1:], either(*reached))
        derived = [derivatives_only(vjp_graph(b, wrt, of), len(of)) for b in self.branches]
        return Switch(tuple(derived)), (False, *wrt)

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        switch, wrt = self.vjp_switch(wanted, present(cotangents))
        return unpick(switch.emit(*inputs, *filter(None, cotangents)), wrt)

    def trimmed(self, needed: Flags) -> Trimmed:
        branches = [trim(branch, needed) for branch in self.branches]
        read = either(*map(inputs_read, branches))
        return Trimmed(Switch(tuple(with_inputs(b, read) for b in branches)), (True, *read), needed)


@dataclass(frozen=True)
class MappedSwitch(Control):
    """A batched `switch` in which each example has its own index.

    `levels` has an entry for each `vmap`, innermost first: flags for the batched inputs, and the
    batch size. An input has one leading axis for each level that batches it, outermost first. An
    output has the axes of all levels.

    All branches run on all examples, and a mask selects the results. That alone would be wrong for
    a branch that can raise, so `_emit_guarded` replaces the inputs of the examples that do not take
    it. Large branches run on their own examples only: see `dispatch`.

    The VJP of that select would give NaN, as a zero cotangent times an infinite derivative. So each
    example selects among the branches' VJPs, which keeps the examples apart, as a kernel needs. If
    that would give each a cotangent of large shared weights, the branches are guarded instead.
    """

    switch: Switch
    levels: tuple[tuple[Flags, int], ...]
    index: Type  # the type of one example's index

    is_conditional = True

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.switch.branches

    def may_raise(self, *inputs: Type) -> bool:
        return self.switch.may_raise()

    def attributes(self) -> dict[str, Any]:
        return {"sizes": [size for _, size in self.levels], **self.switch.attributes()}

    def infer(self, *inputs: Type) -> list[Type]:
        sizes = [size for _, size in reversed(self.levels)]
        return [y.with_shape((*sizes, *y.shape)) for y in self.switch.branches[0].output_types]

    def bind(self, backend: Backend) -> Callable[..., Sequence[Tensor]]:
        def masked() -> Runner:
            return backend(with_own_outputs(simplified_body(_as_select(self, False))))

        if not self._is_dispatched():
            return masked()
        return dispatch(self.switch.branches, self.levels[0][0][1:], backend, masked)

    def decomposition(self) -> Graph | None:
        return None if self._is_dispatched() else _as_select(self, False)

    def _is_dispatched(self) -> bool:
        (batched, size), *outer = self.levels
        return not outer and pays_to_dispatch(self.switch.branches, batched[1:], size)

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        return replace(self, levels=(*self.levels, (tuple(batched), size))).emit(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt = present(tangents)
        switch, of = self.switch.jvp_switch(wrt)
        levels = tuple(((*batched, *pick(batched, wrt)), size) for batched, size in self.levels)
        return unpick(
            MappedSwitch(switch, levels, self.index).emit(*inputs, *filter(None, tangents)), of
        )

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        of, operands = present(cotangents), [*inputs, *filter(None, cotangents)]
        if self.may_raise() or not self._shares_little(wanted):
            derived = vjp_graph(_as_select(self, True), tuple(wanted), of)
            return unpick(inline(derivatives_only(derived, len(outputs)), operands), wanted)
        switch, wrt = self.switch.vjp_switch(wanted, of)
        levels = tuple(((*batched, *[True] * sum(of)), size) for batched, size in self.levels)
        found = unpick(MappedSwitch(switch, levels, self.index).emit(*operands), wrt)
        shared = [
            [dim for dim, (batched, _) in enumerate(reversed(levels)) if not batched[i]]
            for i in range(len(inputs))
        ]
        return [reduce_sum(x, dims) if x and dims else x for x, dims in zip(found, shared)]

    def _shares_little(self, wanted: Sequence[bool]) -> bool:
        """Return whether each example can afford its own cotangents of the shared values."""
        is_own = [all(flags) for flags in zip(*[batched[1:] for batched, _ in self.levels])]
        own_size, shared_size = 1, 0
        for branch in self.switch.branches:
            own = dependents(branch, is_own)
            own_size += sum(estimate(x.type.size) for x in own)
            shared = dependents(branch, wanted[1:]) - own
            shared_size += sum(estimate(x.type.size) for x in shared)
        return shared_size <= _MOST_SHARED_RATIO * own_size

    def trimmed(self, needed: Flags) -> Trimmed:
        switch, read, _ = self.switch.trimmed(needed)
        assert isinstance(switch, Switch)
        levels = tuple((tuple(pick(batched, read)), size) for batched, size in self.levels)
        return Trimmed(MappedSwitch(switch, levels, self.index), read, needed)


def any_of(flags: Value) -> Value:
    """Emit whether any element of the bool tensor `flags` is true."""
    return p.gt(reduce_sum(p.cast(flags, torch.int64)), 0) if flags.ndim else flags


def _select(mask: Value, taken: Value, other: Value) -> Value:
    """Emit `where(mask, taken, other)`, with `mask` along the leading axes."""
    return p.where(
        broadcast_in_dim(p.to_device(mask, taken.type.device), taken.shape, range(mask.ndim)),
        taken,
        other,
    )


@memoised
def _as_select(op: MappedSwitch, for_reverse_mode: bool) -> Graph:
    """Return the graph that runs each branch of `op` on the whole batch and selects the results."""
    (batched, size), *outer_levels = op.levels

    def select(index: Value, *operands: Value) -> list[Value]:
        results: list[Value] = []
        for position, branch in enumerate(op.switch.branches):
            mask = p.eq(index, position)
            vectorized = batch_graph(branch, batched[1:], size)
            if branch.nodes and (for_reverse_mode or graph_may_raise(branch)):
                taken = _emit_guarded(vectorized, batched[1:], mask, operands)
            else:
                taken = inline(vectorized, operands)
            results = [_select(mask, *pair) for pair in zip(taken, results)] if position else taken
        return results

    graph = build_flat(
        select, stacked([op.index, *op.switch.branches[0].input_types], batched, size)
    )
    for flags, length in outer_levels:
        graph = batch_graph(graph, flags, length)
    return graph


def _emit_guarded(
    branch: Graph, batched: Flags, mask: Value, operands: Sequence[Value]
) -> list[Value]:
    """Emit a batched `branch` so that it sees only the inputs of examples that take it.

    Each example outside `mask` is replaced by a detached copy of the first one inside it. If there
    is none, the branch is skipped. The results of the copies are discarded, so they add zeros to
    the gradients of unbatched operands, which therefore need not be computed per example.
    """

    def on_copies(mask: Value, *operands: Value) -> list[Value]:
        first = ArgExtremum(0, largest=True)(p.cast(mask, torch.int64))

        def filled(x: Value) -> Value:
            copy = Gather(0)(Detach()(x), p.to_device(first, x.type.device))
            return _select(mask, x, repeat_in_front(copy, x.shape[0]))

        return inline(branch, [filled(x) if flag else x for x, flag in zip(operands, batched)])

    types = [x.type for x in (mask, *operands)]
    skip = build_flat(lambda *_: [zeros(y) for y in branch.output_types], types)
    if not mask.shape[0]:
        return inline(skip, [mask, *operands])
    return list(Switch((skip, build_flat(on_copies, types))).emit(any_of(mask), mask, *operands))


def without_small_branches(graph: Graph) -> Graph:
    """Return `graph` with each small `Switch` that cannot raise converted to a select.

    This is if-conversion. Running all such branches costs less than leaving a kernel to choose one.
    """

    def if_convert(op: Op, inputs: Sequence[Type]) -> Graph | None:
        if not isinstance(op, Switch) or op.may_raise():
            return None
        branches = [without_small_branches(simplified_body(branch)) for branch in op.branches]
        if (
            sum(estimate(y.type.size) for b in branches for n in b.nodes for y in n.outputs)
            > _MAX_IF_CONVERTED_ELEMENTS
        ):
            return None

        def select(index: Value, *operands: Value) -> list[Value]:
            results = inline(branches[0], operands)
            for position, branch in enumerate(branches[1:], 1):
                mask = p.eq(index, position)
                results = [_select(mask, *pair) for pair in zip(inline(branch, operands), results)]
            return results

        return build_flat(select, inputs)

    return replace_nodes(graph, lambda node: if_convert(node.op, node.input_types))


_MAX_IF_CONVERTED_ELEMENTS = 100_000  # elements computed in all branches together
_MOST_SHARED_RATIO = 8  # between the elements that all examples share, and one example's own
