"""Running a graph again and again on its own results, for a number of steps known in advance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from plait.ir import Graph, Type, Value, inline, prune
from plait.ops.base import Backend, Tangent
from plait.ops.constants import or_zeros, zeros
from plait.ops.layout import move_axis, repeat_in_front
from plait.transforms.analysis import (
    Flags,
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
from plait.transforms.simplify import build_flat


@dataclass(frozen=True)
class Recurrence(Control):
    """A loop over a flat `body`, from `(*carries, *slices, *constants)` to `(*carries, *results)`.

    The op takes and returns the same, with the steps' slices and results stacked along axis 0.
    A mapped loop is a loop over the mapped body.
    """

    body: Graph
    carries: int
    slices: int

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def grouped(self, items: Sequence[Any]) -> tuple[Any, Any, Any]:
        """One item for each input, as those of the carries, the slices and the constants."""
        end = self.carries + self.slices
        return items[: self.carries], items[self.carries : end], items[end:]

    def reached(self, flags: Flags, reach: Callable[[Graph, Flags], Flags]) -> tuple[Flags, Flags]:
        """The body's inputs and outputs that the flagged inputs `reach`, at some step."""
        inputs = fixed_point(lambda flags: reach(self.body, flags)[: self.carries], flags)
        return inputs, inputs[: self.carries] + reach(self.body, inputs)[self.carries :]

    def hoist_invariants(self) -> tuple[Graph, Graph]:
        """For a back end: what the constants alone decide, to run once, and the rest of a step."""
        body = simplified_body(self.body)
        changing = [i < self.carries + self.slices for i in range(len(body.inputs))]
        return partial_eval(body, changing, [True] * len(body.outputs))

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        varying, results = self.reached(tuple(batched), outputs_depending_on)
        body = batch_graph(self.body, varying, size, tuple(not flag for flag in results))
        carries, slices, constants = self.grouped(list(zip(inputs, batched, varying)))
        outputs = replace(self, body=body).emit(
            *[repeat_in_front(x, size) if now and not was else x for x, was, now in carries],
            *[move_axis(x, 0, 1) if was else x for x, was, _ in slices],
            *[x for x, _, _ in constants],
        )
        return [
            move_axis(y, int(i >= self.carries), 0) if flag else repeat_in_front(y, size)
            for i, (y, flag) in enumerate(zip(outputs, results))
        ]

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt, of = self.reached(present(tangents), outputs_with_tangent)
        seeds = [or_zeros(t, x.type) for t, x in pick(zip(tangents, inputs), wrt)]
        carries, slices, _ = map(sum, self.grouped(wrt))
        loop = replace(self, carries=self.carries + carries, slices=self.slices + slices)

        def regrouped(values: Sequence[Value]) -> list[Value]:
            """Inputs and then tangents, with each tangent moved to its input's group."""
            own, pushed = values[: len(wrt)], values[len(wrt) :]
            groups = zip(self.grouped(own), self.grouped(unpick(pushed, wrt)))
            return [x for group, more in groups for x in (*group, *filter(None, more))]

        pushed = jvp_graph(self.body, wrt, of)
        results = pushed.outputs[: self.carries] + pushed.outputs[len(of) :]
        body = prune(Graph(regrouped(pushed.inputs), pushed.nodes, results), effects=False)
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
    """A step may return its input or a constant, but a loop's results belong to its caller."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


@dataclass(frozen=True)
class Scan(Recurrence):
    """`length` steps, from the last slice to the first if `reverse`. Results keep their order."""

    length: int
    reverse: bool = False

    def infer(self, *inputs: Type) -> list[Type]:
        carries, slices, constants = self.grouped(self.body.input_types)
        assert list(inputs) == carries + self._stacked(slices) + constants, inputs
        return carries + self._stacked(self.body.output_types[self.carries :])

    def _stacked(self, types: Sequence[Type]) -> list[Type]:
        return [type.with_shape((self.length, *type.shape)) for type in types]

    def bind(self, backend: Backend) -> Callable[..., list[Tensor]]:
        prepare, step = map(backend, self.hoist_invariants())
        types, count = self._stacked(self.body.output_types[self.carries :]), self.carries
        order = range(self.length)[:: -1 if self.reverse else 1]

        def run(*inputs: Tensor) -> list[Tensor]:
            carries, slices, constants = self.grouped(inputs)
            if not order:
                empty = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in types]
                return own_copies(carries) + empty
            constants = prepare(*constants)
            rows: list[Any] = list(zip(*[x.unbind() for x in slices])) or [()] * self.length
            for i in order:
                outputs = step(*carries, *rows[i], *constants)
                carries, rows[i] = outputs[:count], outputs[count:]
            return own_copies(carries) + [torch.stack(column) for column in zip(*rows)]

        return run

    def with_history(self) -> Self:
        """This scan, with the carries that each step starts from among its results.

        The pullback reads them. A scan that has them from the start does not run again for it,
        and `trim` drops those that nothing reads.
        """
        body = self.body
        missing = [x for x in body.inputs[: self.carries] if x not in body.outputs[self.carries :]]
        return replace(self, body=Graph(body.inputs, body.nodes, [*body.outputs, *missing]))

    def _history(self, inputs: Sequence[Value]) -> list[Value]:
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
        """A scan the other way. It carries cotangents, and sums those of the constants."""
        count = self.carries

        def influential(of: Flags) -> Flags:
            return tuple(map(influences(self.body, of).__contains__, self.body.inputs))

        of = fixed_point(lambda of: influential(of)[:count], present(cotangents))
        wrt, smooth = self.reached(tuple(wanted), outputs_with_tangent)
        wrt, of = both(wrt, of[:count] + influential(of)[count:]), both(of, smooth)
        pull = derivatives_only(vjp_graph(self.body, wrt, of), len(of))
        carried, sliced, _ = map(sum, self.grouped(wrt))

        _, slices, constants = self.grouped(inputs)
        seeds = [or_zeros(c, y.type) for c, y in pick(zip(cotangents, outputs), of)]
        sums = [zeros(x.type) for x in pick(constants, self.grouped(wrt)[2])]
        carries = [*seeds[:carried], *sums]
        stacks = [*self._history(inputs), *slices, *seeds[carried:]]

        def step_back(*values: Value) -> list[Value]:
            state, row = values[: len(carries)], values[len(carries) : len(carries) + len(stacks)]
            primals = [*row[: count + self.slices], *values[len(carries) + len(stacks) :]]
            found = inline(pull, [*primals, *state[:carried], *row[count + self.slices :]])
            totals = [a + b for a, b in zip(state[carried:], found[carried + sliced :])]
            return [*found[:carried], *totals, *found[carried : carried + sliced]]

        rows = [x.type.with_shape(x.shape[1:]) for x in stacks]
        body = build_flat(step_back, [x.type for x in carries] + rows + [x.type for x in constants])
        back = Scan(body, len(carries), len(stacks), self.length, not self.reverse)
        found = back.emit(*carries, *stacks, *constants)
        return unpick(
            [*found[:carried], *found[len(carries) :], *found[carried : len(carries)]], wrt
        )
