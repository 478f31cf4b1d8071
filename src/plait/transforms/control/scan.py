"""The base class of loops with carries, and `Scan`, whose trip count is static."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from plait.ir import Flags, Graph, Type, Value, inline, prune
from plait.ir.sizes import hint
from plait.ops.base import Backend, Tangent
from plait.ops.constants import or_zeros, zeros
from plait.ops.layout import move_axis, repeat_in_front
from plait.transforms.analysis import (
    influences,
    outputs_depending_on,
    outputs_with_tangent,
    partial_eval,
    pick,
    unpick,
)
from plait.transforms.batching import batch_graph
from plait.transforms.control.base import (
    Control,
    Trimmed,
    both,
    derivatives_only,
    fixed_point,
    inputs_read,
    present,
    simplified_body,
    trim,
    with_inputs,
)
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.rewrites.matching import unbroadcast
from plait.transforms.simplify import build_flat


@dataclass(frozen=True)
class Recurrence(Control):
    """A loop whose flat `body` maps `(*carries, *slices, *constants)` to `(*carries, *results)`.

    The op has the same inputs and outputs, but with the slices and the results of all steps stacked
    along axis 0. Batching it gives a loop over the batched body.
    """

    body: Graph
    carries: int
    slices: int

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def grouped(self, items: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Split a sequence with one item per input into `(carries, slices, constants)`."""
        end = self.carries + self.slices
        return items[: self.carries], items[self.carries : end], items[end:]

    def propagate_flags(
        self, flags: Flags, reach: Callable[[Graph, Flags], Flags]
    ) -> tuple[Flags, Flags]:
        """Propagate input `flags` through the loop, to a fixed point over the carries.

        `reach(body, input flags)` gives the output flags of one step. Returns flags for the body's
        inputs and for its outputs.
        """
        inputs = fixed_point(lambda flags: reach(self.body, flags)[: self.carries], flags)
        return inputs, inputs[: self.carries] + reach(self.body, inputs)[self.carries :]

    def hoist_invariants(self) -> tuple[Graph, Graph]:
        """Hoist loop-invariant code. Return the graph that runs once and the graph of each step.

        They map `constants -> residuals` and `(*carries, *slices, *residuals)` to the body's
        outputs. Both are for a back end, and must not be differentiated.
        """
        body = simplified_body(self.body)
        changing = [i < self.carries + self.slices for i in range(len(body.inputs))]
        return partial_eval(body, changing, [True] * len(body.outputs))

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        inputs, batched = list(inputs), list(batched)
        # The history of a carry that all examples share comes as a broadcast. It can stay shared.
        for i in range(self.carries, self.carries + self.slices):
            source, dims = unbroadcast(inputs[i])
            if batched[i] and dims == tuple(range(1, inputs[i].ndim)):
                inputs[i], batched[i] = source, False
        varying, results = self.propagate_flags(tuple(batched), outputs_depending_on)
        body = batch_graph(self.body, varying, size, tuple(not flag for flag in results))
        carries, slices, constants = self.grouped(list(zip(inputs, batched, varying)))
        outputs = replace(self, body=body).emit(
            *[
                repeat_in_front(x, size) if is_batched and not was_batched else x
                for x, was_batched, is_batched in carries
            ],
            *[move_axis(x, 0, 1) if was_batched else x for x, was_batched, _ in slices],
            *[x for x, _, _ in constants],
        )
        return [
            move_axis(y, int(i >= self.carries), 0) if flag else repeat_in_front(y, size)
            for i, (y, flag) in enumerate(zip(outputs, results))
        ]

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt, of = self.propagate_flags(present(tangents), outputs_with_tangent)
        seeds = [or_zeros(t, x.type) for t, x in pick(zip(tangents, inputs), wrt)]
        carries, slices, _ = map(sum, self.grouped(wrt))
        loop = replace(self, carries=self.carries + carries, slices=self.slices + slices)

        def regrouped(values: Sequence[Value]) -> list[Value]:
            """Reorder `(*inputs, *tangents)` so that each tangent is in its input's group."""
            primals, given = values[: len(wrt)], values[len(wrt) :]
            groups = zip(self.grouped(primals), self.grouped(unpick(given, wrt)))
            return [x for group, more in groups for x in (*group, *filter(None, more))]

        body_jvp = jvp_graph(self.body, wrt, of)
        results = body_jvp.outputs[: self.carries] + body_jvp.outputs[len(of) :]
        body = prune(Graph(regrouped(body_jvp.inputs), body_jvp.nodes, results), effects=False)
        found = replace(loop, body=body).emit(*regrouped([*inputs, *seeds]))
        return unpick(found[self.carries :], of)

    def trimmed(self, needed: Flags) -> Trimmed:
        needed = fixed_point(lambda f: inputs_read(trim(self.body, f))[: self.carries], needed)
        body = trim(self.body, needed)
        read = needed[: self.carries] + inputs_read(body)[self.carries :]
        carries, slices, _ = map(sum, self.grouped(read))
        smaller = replace(self, body=with_inputs(body, read), carries=carries, slices=slices)
        return Trimmed(smaller, read, needed)


def own_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies of `tensors`.

    A step may return one of its inputs or a constant, but the caller may write to a loop's results.
    """
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


@dataclass(frozen=True)
class Scan(Recurrence):
    """A loop of `length` steps. With `reverse`, it runs from the last slice to the first.

    In either direction, result `i` belongs to slice `i`.
    """

    length: int
    reverse: bool = False
    is_segment: bool = field(default=False, repr=False)  # whether `checkpointing.py` made it

    def infer(self, *inputs: Type) -> list[Type]:
        carries, slices, constants = self.grouped(self.body.input_types)
        assert list(inputs) == carries + self._stacked(slices) + constants, inputs
        return carries + self._stacked(self.body.output_types[self.carries :])

    def _stacked(self, types: Sequence[Type]) -> list[Type]:
        return [type.with_shape((self.length, *type.shape)) for type in types]

    def bind(self, backend: Backend) -> Callable[..., list[Tensor]]:
        prepare, step = map(backend, self.hoist_invariants())
        types, count = self._stacked(self.body.output_types[self.carries :]), self.carries

        def run(*inputs: Tensor) -> list[Tensor]:
            carries, slices, constants = self.grouped(inputs)
            order = range(hint(self.length))[:: -1 if self.reverse else 1]
            if not order:
                empty = [
                    torch.empty([*map(hint, t.shape)], dtype=t.dtype, device=t.device)
                    for t in types
                ]
                return own_copies(carries) + empty
            constants = prepare(*constants)
            rows: list[Any] = list(zip(*[x.unbind() for x in slices])) or [()] * len(order)
            for i in order:
                outputs = step(*carries, *rows[i], *constants)
                carries, rows[i] = outputs[:count], outputs[count:]
            return own_copies(carries) + [torch.stack(column) for column in zip(*rows)]

        return run

    def with_history(self) -> Self:
        """Return this scan with each step's incoming carries added to its stacked results.

        The VJP needs them. If the primal scan already returns them, common subexpression
        elimination keeps it from running twice. `trim` drops those that nothing reads.
        """
        body = self.body
        missing = [x for x in body.inputs[: self.carries] if x not in body.outputs[self.carries :]]
        return replace(self, body=Graph(body.inputs, body.nodes, [*body.outputs, *missing]))

    def _history(self, inputs: Sequence[Value]) -> list[Value]:
        """Emit each step's incoming carries, stacked along axis 0."""
        scan = self.with_history()
        stacks = dict(zip(scan.body.outputs[self.carries :], scan.emit(*inputs)[self.carries :]))
        return [stacks[x] for x in scan.body.inputs[: self.carries]]

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        """Emit the VJP as a scan in the opposite direction.

        It carries the cotangents of the carries, and running sums of those of the constants.
        """
        count = self.carries

        def influential(of: Flags) -> Flags:
            return tuple(map(influences(self.body, of).__contains__, self.body.inputs))

        of = fixed_point(lambda of: influential(of)[:count], present(cotangents))
        wrt, has_tangent = self.propagate_flags(tuple(wanted), outputs_with_tangent)
        wrt, of = both(wrt, of[:count] + influential(of)[count:]), both(of, has_tangent)
        body_vjp = derivatives_only(vjp_graph(self.body, wrt, of), len(of))
        carried, sliced, _ = map(sum, self.grouped(wrt))

        _, slices, constants = self.grouped(inputs)
        seeds = [or_zeros(c, y.type) for c, y in pick(zip(cotangents, outputs), of)]
        sums = [zeros(x.type) for x in pick(constants, self.grouped(wrt)[2])]
        carries = [*seeds[:carried], *sums]
        stacks = [*self._history(inputs), *slices, *seeds[carried:]]

        def step_back(*values: Value) -> list[Value]:
            state, row = values[: len(carries)], values[len(carries) : len(carries) + len(stacks)]
            primals = [*row[: count + self.slices], *values[len(carries) + len(stacks) :]]
            found = inline(body_vjp, [*primals, *state[:carried], *row[count + self.slices :]])
            new_sums = [a + b for a, b in zip(state[carried:], found[carried + sliced :])]
            return [*found[:carried], *new_sums, *found[carried : carried + sliced]]

        rows = [x.type.with_shape(x.shape[1:]) for x in stacks]
        body = build_flat(step_back, [x.type for x in carries] + rows + [x.type for x in constants])
        back = Scan(body, len(carries), len(stacks), self.length, not self.reverse)
        found = back.emit(*carries, *stacks, *constants)
        return unpick(
            [*found[:carried], *found[len(carries) :], *found[carried : len(carries)]], wrt
        )
