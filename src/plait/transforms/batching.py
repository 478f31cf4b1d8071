"""The graph pass behind `vmap`: vectorization by each op's batching rule, or a loop over chunks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import (
    Flags,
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
from plait.ir.sizes import hint, is_symbolic
from plait.ir.threads import cached_property
from plait.ops.base import Backend, Tangent, VjpOp, as_sequence
from plait.ops.foreign import Foreign
from plait.ops.layout import move_axis, repeat_in_front
from plait.transforms.analysis import dependents, partial_eval, pick, unpick
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.simplify import build_flat, simplify


def stacked(types: Sequence[Type], batched: Sequence[bool], size: int) -> list[Type]:
    """Return `types` with a leading axis of length `size` added to the `batched` ones."""
    return [t.with_shape((size, *t.shape)) if flag else t for t, flag in zip(types, batched)]


@memoised
def batch_graph(
    graph: Graph, batched: Flags, size: int, unbatched_outputs: Flags = (), chunk: int | None = None
) -> Graph:
    """Return `graph` vectorized over `size` examples, along axis 0 of the `batched` inputs.

    Each output gets that axis too, except the `unbatched_outputs`, which must not depend on a
    batched input. With `chunk`, a loop computes at most that many examples at a time.
    """
    graph = simplify(graph)
    unbatched_outputs = unbatched_outputs or (False,) * len(graph.outputs)

    def apply(*inputs: Value) -> list[Value]:
        # An exported program cannot be traced again for a size that fails a guard.
        is_open = is_symbolic(size) and size.env.is_exported  # type: ignore[attr-defined]
        if chunk is None or (not is_open and chunk >= size):
            return _emit_vectorized(graph, inputs, batched, size, unbatched_outputs)
        return emit_loop(
            graph,
            inputs,
            batched,
            unbatched_outputs,
            lambda body, flags: Loop(body, flags, (False,) * len(body.outputs), size, chunk),
        )

    return build_flat(apply, stacked(graph.input_types, batched, size))


def _emit_vectorized(
    graph: Graph, inputs: Sequence[Value], batched: Flags, size: int, unbatched_outputs: Flags
) -> list[Value]:
    """Emit the flat `graph` for the whole batch, and return its outputs."""
    varying = dependents(graph, batched)

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        flags = tuple(x in varying for x in node.inputs)
        return _batch_op(node.op, operands, flags, size) if any(flags) else node.op.emit(*operands)

    return [
        new if y in varying or is_unbatched else repeat_in_front(new, size)
        for y, new, is_unbatched in zip(
            graph.outputs, interpret(graph, inputs, rule), unbatched_outputs
        )
    ]


def _batch_op(op: Any, inputs: Sequence[Value], batched: Flags, size: int) -> Sequence[Value]:
    """Emit `op` on operands of which some are batched. Without a batching rule, emit a loop."""
    results = op.batch_some(inputs, batched, size)
    if results is NotImplemented:
        results = op.batch(
            *[
                x if is_batched else repeat_in_front(x, size)
                for x, is_batched in zip(inputs, batched)
            ]
        )
    if results is not NotImplemented:
        return as_sequence(results)
    source = current_builder().source
    _warn_of_missing_rule(op.name, source)

    def one_example(*values: Value) -> Sequence[Value]:
        current_builder().source = source
        return op.emit(*values)

    types = [
        x.type.with_shape(x.shape[1:]) if is_batched else x.type
        for x, is_batched in zip(inputs, batched)
    ]
    body = build_flat(one_example, types)
    return Loop(body, batched, (False,) * len(body.outputs), size, 1).emit(*inputs)


def _warn_of_missing_rule(name: str, source: Source | None) -> None:
    problem = f"plait has no batching rule for {name}, so it runs once for each example."
    advice = "The answer is right, but slow. If it matters, express it with other operators."
    warn_once(problem, advice, source)


def emit_loop(
    graph: Graph,
    inputs: Sequence[Value],
    batched: Flags,
    unbatched_outputs: Flags,
    make_loop: Callable[[Graph, Flags], "Loop"],
) -> list[Value]:
    """Emit the flat `graph` as a loop over the batch, and return its outputs.

    Whatever depends on no batched input is hoisted out of the loop. `make_loop(body, batched)`
    returns the op that runs the rest.
    """
    looped = [not flag for flag in unbatched_outputs]
    invariant, body = partial_eval(graph, batched, looped)
    hoisted = inline(invariant, pick(inputs, [not flag for flag in batched]))
    residuals = hoisted[sum(unbatched_outputs) :]
    flags = (True,) * sum(batched) + (False,) * len(residuals)
    loop = make_loop(body, flags)
    unbatched_results, loop_results = (
        iter(hoisted),
        iter(loop.emit(*pick(inputs, batched), *residuals)),
    )
    return [
        next(unbatched_results if is_unbatched else loop_results)
        for is_unbatched in unbatched_outputs
    ]


@dataclass(frozen=True)
class Loop(VjpOp):
    """Runs `body` on `size` examples, `chunk` at a time.

    The `batched` inputs have the examples along axis 0. The `summed` outputs are summed over the
    examples, and the others are stacked. The JVP and the VJP are loops with the same `chunk`, so
    they too hold only one chunk's intermediates at a time.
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
        # Autograd would keep every chunk's intermediates, so the loop's own VJP is preferred.
        # The exception is a foreign call that has already run: its result may depend on tensors
        # that only autograd tracks.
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
        @functools.cache
        def step(length: int) -> Callable[..., Sequence[Tensor]]:
            with _torch.pristine_dispatcher():
                is_row = self.chunk == 1
                return backend(
                    self.body if is_row else batch_graph(self.body, self.batched, length)
                )

        types = stacked(self.body.output_types, self._is_stacked, self.size)
        has_fixed_rest = not is_symbolic(self.size)
        for length in {self.chunk, hint(self.size) % self.chunk * has_fixed_rest} - {0}:
            step(length)

        def run(*inputs: Tensor) -> list[Tensor]:
            results = [
                (torch.zeros if summed else torch.empty)(
                    [*map(hint, t.shape)], dtype=t.dtype, device=t.device
                )
                for t, summed in zip(types, self.summed)
            ]
            start, size = 0, int(hint(self.size))
            while start < size:
                length = min(self.chunk, size - start)
                if length < self.chunk and not has_fixed_rest:  # few lengths, each compiled once
                    length = 1 << length.bit_length() - 1
                rows = start if self.chunk == 1 else slice(start, start + length)
                self._run_chunk(step(length), rows, inputs, results)
                start += length
            return results

        return run

    def _run_chunk(
        self, step: Any, rows: int | slice, inputs: Sequence[Tensor], results: list[Tensor]
    ) -> None:
        """Run `step` on these rows, and write or add its results to `results`."""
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
        loop = self._derivative_loop(body, pick(self.batched, wrt), pick(self.summed, of))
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
        loop = self._derivative_loop(body, pick(self._is_stacked, of), summed)
        return unpick(loop.emit(*inputs, *pick(cotangents, of)), wanted)

    def _derivative_loop(self, body: Graph, batched: list[bool], summed: list[bool]) -> "Loop":
        """Return a loop that computes only the derivatives in `body`, a JVP or VJP of `self.body`.

        `batched` flags the added tangents or cotangents, and `summed` the derivatives.
        """
        body = prune_derivative(body, body.outputs[len(self.summed) :])
        return replace(self, body=body, batched=(*self.batched, *batched), summed=tuple(summed))
