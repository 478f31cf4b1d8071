"""Mapping a graph over a leading axis: all at once by each op's rule, or in a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plait.ir import (
    Graph,
    Node,
    Source,
    Type,
    Value,
    current_builder,
    inline,
    interpret,
    prune_derivative,
    warn_once,
)
from plait.ir.memo import memoised
from plait.ir.threads import cached_property
from plait.ops.base import Backend, Tangent, VjpOp, as_sequence
from plait.ops.foreign import Foreign
from plait.ops.layout import move_axis, repeat_in_front
from plait.transforms.analysis import Flags, dependents, partial_eval, pick, unpick
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.simplify import build_flat, simplify


def stacked(types: Sequence[Type], batched: Sequence[bool], size: int) -> list[Type]:
    return [t.with_shape((size, *t.shape)) if flag else t for t, flag in zip(types, batched)]


@memoised
def batch_graph(
    graph: Graph, batched: Flags, size: int, shared: Flags = (), chunk: int | None = None
) -> Graph:
    """`graph` for `size` examples, which stand along axis 0 of the `mapped` inputs.

    Each output has that axis too, except the `shared` ones, which must not depend on the example.
    With `chunk`, at most that many examples are worked on at once.
    """
    graph = simplify(graph)
    shared = shared or (False,) * len(graph.outputs)

    def apply(*inputs: Value) -> list[Value]:
        if chunk is None or chunk >= size:
            return _all_at_once(graph, inputs, batched, size, shared)
        return in_loop(
            graph,
            inputs,
            batched,
            shared,
            lambda body, flags: Loop(body, flags, (False,) * len(body.outputs), size, chunk),
        )

    return build_flat(apply, stacked(graph.input_types, batched, size))


def _all_at_once(
    graph: Graph, inputs: Sequence[Value], batched: Flags, size: int, shared: Flags
) -> list[Value]:
    varying = dependents(graph, batched)

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        flags = tuple(x in varying for x in node.inputs)
        return _batch_op(node.op, operands, flags, size) if any(flags) else node.op.emit(*operands)

    return [
        new if y in varying or is_shared else repeat_in_front(new, size)
        for y, new, is_shared in zip(graph.outputs, interpret(graph, inputs, rule), shared)
    ]


def _batch_op(op: Any, inputs: Sequence[Value], batched: Flags, size: int) -> Sequence[Value]:
    results = op.batch_some(inputs, batched, size)
    if results is NotImplemented:
        results = op.batch(*[x if m else repeat_in_front(x, size) for x, m in zip(inputs, batched)])
    if results is not NotImplemented:
        return as_sequence(results)
    source = current_builder().source
    _warn_of_loop(op.name, source)

    def one_example(*values: Value) -> Sequence[Value]:
        current_builder().source = source
        return op.emit(*values)

    types = [x.type.with_shape(x.shape[1:]) if m else x.type for x, m in zip(inputs, batched)]
    body = build_flat(one_example, types)
    return Loop(body, batched, (False,) * len(body.outputs), size, 1).emit(*inputs)


def _warn_of_loop(name: str, source: Source | None) -> None:
    problem = f"plait has no batching rule for {name}, so it runs once for each example."
    advice = "The answer is right, but slow. If it matters, express it with other operators."
    warn_once(problem, advice, source)


def in_loop(
    graph: Graph,
    inputs: Sequence[Value],
    batched: Flags,
    shared: Flags,
    make_loop: Callable[[Graph, Flags], "Loop"],
) -> list[Value]:
    """Emit what all examples share once, and the rest as `make_loop(body, mapped inputs)`."""
    looped = [not flag for flag in shared]
    before, body = partial_eval(graph, batched, looped)
    early = inline(before, pick(inputs, [not flag for flag in batched]))
    residuals = early[sum(shared) :]
    flags = (True,) * sum(batched) + (False,) * len(residuals)
    loop = make_loop(body, flags)
    once, each = iter(early), iter(loop.emit(*pick(inputs, batched), *residuals))
    return [next(once if is_shared else each) for is_shared in shared]


@dataclass(frozen=True)
class Loop(VjpOp):
    """`body` on each of `size` examples, `chunk` at a time. Outputs are stacked, or `summed`.

    Its derivatives are loops too, so they hold no more at once than it does.
    """

    body: Graph
    batched: Flags
    summed: Flags
    size: int
    chunk: int

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def autograd_agrees(self) -> bool:
        # Autograd would keep every chunk's intermediates. But a foreign call that has run already
        # may hang on tensors that only autograd knows of.
        ops = [node.op for node in simplify(self.body).nodes]
        has_history = any(isinstance(op, Foreign | Loop) for op in ops)
        return has_history and all(op.autograd_agrees for op in ops)

    @property
    def modes_agree(self) -> bool:
        return True

    @cached_property
    def _is_stacked(self) -> Flags:
        return tuple(not flag for flag in self.summed)

    def infer(self, *inputs: Type) -> list[Type]:
        assert list(inputs) == stacked(self.body.input_types, self.batched, self.size), inputs
        return stacked(self.body.output_types, self._is_stacked, self.size)

    def bind(self, backend: Backend) -> Callable[..., list[Tensor]]:
        if self.chunk == 1:
            steps = {1: backend(self.body)}
        else:
            lengths = {self.chunk, self.size % self.chunk} - {0}
            steps = {n: backend(batch_graph(self.body, self.batched, n)) for n in lengths}
        types = stacked(self.body.output_types, self._is_stacked, self.size)

        def run(*inputs: Tensor) -> list[Tensor]:
            results = [
                (torch.zeros if summed else torch.empty)(t.shape, dtype=t.dtype, device=t.device)
                for t, summed in zip(types, self.summed)
            ]
            for start in range(0, self.size, self.chunk):
                self._step(steps[min(self.chunk, self.size - start)], start, inputs, results)
            return results

        return run

    def _step(self, step: Any, start: int, inputs: Sequence[Tensor], results: list[Tensor]) -> None:
        rows = start if self.chunk == 1 else slice(start, start + self.chunk)
        parts = step(*[x[rows] if batched else x for x, batched in zip(inputs, self.batched)])
        for result, part, summed in zip(results, parts, self.summed):
            if summed:
                result += part if self.chunk == 1 else part.sum(0)
            else:
                result[rows] = part

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        body = batch_graph(self.body, tuple(batched), size)
        swapped = [
            move_axis(x, 0, 1) if outer and inner else x
            for x, outer, inner in zip(inputs, batched, self.batched)
        ]
        results = replace(self, body=body).emit(*swapped)
        return [y if summed else move_axis(y, 0, 1) for y, summed in zip(results, self.summed)]

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt = tuple(t is not None for t in tangents)
        of = tuple(y.type.is_differentiable for y in outputs)
        body = jvp_graph(self.body, wrt, of)
        loop = self._derived(body, pick(self.batched, wrt), pick(self.summed, of))
        return unpick(loop.emit(*inputs, *pick(tangents, wrt)), of)

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Any],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        of = tuple(c is not None for c in cotangents)
        body = vjp_graph(self.body, tuple(wanted), of)
        summed = [not flag for flag in pick(self.batched, wanted)]
        loop = self._derived(body, pick(self._is_stacked, of), summed)
        return unpick(loop.emit(*inputs, *pick(cotangents, of)), wanted)

    def _derived(self, body: Graph, batched: list[bool], summed: list[bool]) -> "Loop":
        """A loop over the derivatives that `body` returns after this loop's own outputs."""
        body = prune_derivative(body, body.outputs[len(self.summed) :])
        return replace(self, body=body, batched=(*self.batched, *batched), summed=tuple(summed))
