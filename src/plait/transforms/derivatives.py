"""Automatic differentiation: forward mode by JVP rules, and reverse mode by transposing them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plait.ir import Builder, Flags, Graph, Node, Type, Value, current_builder, inline, interpret
from plait.ir.memo import memoised
from plait.ir.sizes import hint, is_known_less
from plait.ops.base import Primitive, Tangent, VjpOp, as_sequence, is_linear
from plait.ops.constants import or_zeros, zeros
from plait.ops.duals import DualOp, no_tangent_error, with_tangents_read
from plait.ops.pointwise import add_all
from plait.ops.slicing import Slice, concat, resized
from plait.transforms.analysis import influences, outputs_depending_on, partial_eval, pick, unpick
from plait.transforms.simplify import build_flat, simplify

# `rule(op, inputs, outputs, input tangents)` emits the output tangents.
TangentRule = Callable[[Any, Sequence[Value], Sequence[Value], Sequence[Tangent]], Any]


@memoised
def jvp_graph(graph: Graph, wrt: Flags, of: Flags) -> Graph:
    """Return the graph of `(*inputs, *input tangents) -> (*outputs, *output tangents)`.

    Only the `wrt` inputs and the `of` outputs have tangents.
    """
    graph, count = simplify(graph), len(graph.inputs)

    def jvp_fn(*values: Value) -> list[Value]:
        outputs, tangents = _propagate(graph, values[:count], unpick(values[count:], wrt), of, _jvp)
        return outputs + [or_zeros(t, y.type) for t, y in pick(zip(tangents, outputs), of)]

    return build_flat(jvp_fn, graph.input_types + pick(graph.input_types, wrt))


@memoised
def vjp_graph(graph: Graph, wrt: Flags, of: Flags) -> Graph:
    """Return the graph of `(*inputs, *output cotangents) -> (*outputs, *input cotangents)`.

    Only the `wrt` inputs and the `of` outputs have cotangents. The primal nodes are emitted while a
    second builder records the linearized function, which is then transposed.
    """
    graph, count = simplify(graph), len(graph.inputs)

    def vjp_fn(*values: Value) -> list[Value]:
        linear = Builder()
        seeds = [linear.input(type) for type in pick(graph.input_types, wrt)]

        def linearize(op: Primitive, *operands: Any) -> Any:
            linear.source = current_builder().source
            with linear:
                return _linearize(op, *operands)

        outputs, tangents = _propagate(graph, values[:count], unpick(seeds, wrt), of, linearize)
        cotangents = _transpose_linear_map(linear, pick(tangents, of), values[count:])
        return outputs + [or_zeros(c, seed.type) for c, seed in zip(cotangents, seeds)]

    return build_flat(vjp_fn, graph.input_types + pick(graph.output_types, of))


@memoised
def split_jvp(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Graph]:
    """Partially evaluate the JVP with unknown tangents, as `jax.linearize` does.

    Returns `inputs -> (*outputs, *residuals)` and `(*tangents, *residuals) -> tangents`.
    """
    unknown = (False,) * len(wrt) + (True,) * sum(wrt)
    joint = jvp_graph(graph, wrt, of)
    if any(outputs_depending_on(joint, unknown)[: len(of)]):
        raise no_tangent_error()
    return partial_eval(joint, unknown, (False,) * len(of) + (True,) * sum(of))


@memoised
def split_vjp(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Graph]:
    """Partially evaluate the VJP with unknown cotangents, as `jax.vjp` does.

    Returns `inputs -> (*outputs, *residuals)` and `(*cotangents, *residuals) -> cotangents`.
    """
    unknown = (False,) * len(wrt) + (True,) * sum(of)
    return partial_eval(vjp_graph(graph, wrt, of), unknown, (False,) * len(of) + (True,) * sum(wrt))


def _propagate(
    graph: Graph, inputs: Sequence[Value], seeds: Sequence[Tangent], of: Flags, rule: TangentRule
) -> tuple[list[Value], list[Tangent]]:
    """Emit `graph`, and return its outputs and their tangents.

    `seeds` are the inputs' tangents. `rule` is applied to each node on a path from a seed to an
    `of` output.
    """
    relevant = influences(graph, of) | (with_tangents_read(graph) if rule is _jvp else set())
    tangents = {x: seed for x, seed in zip(graph.inputs, seeds) if x.type.is_differentiable}

    def differentiate(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        incoming = [tangents.get(x) for x in node.inputs]
        if isinstance(node.op, DualOp) and rule is _jvp:
            result, tangents[node.outputs[0]] = node.op.resolve(operands, incoming)
            return (result,)
        results = node.op.emit(*operands)
        if any(incoming) and not relevant.isdisjoint(node.outputs):
            outgoing = as_sequence(rule(node.op, operands, results, incoming))
            tangents.update((y, t) for y, t in zip(node.outputs, outgoing) if y in relevant)
        return results

    outputs = interpret(graph, inputs, differentiate)
    return outputs, [tangents.get(y) for y in graph.outputs]


def _jvp(op: Any, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
    """Emit the output tangents of `op` by its JVP rule, or else by way of its VJP rule."""
    result = op.jvp(inputs, outputs, tangents)
    if result is not NotImplemented:
        return result
    # The VJP is linear in its cotangents, so the VJP of the VJP is the JVP. It is the same for
    # all cotangents, and is taken at zero.
    wanted = tuple(t is not None for t in tangents)
    differentiable = tuple(y.type.is_differentiable for y in outputs)
    primals, source = [*inputs, *outputs], current_builder().source
    zero_cotangents = [zeros(y.type) for y in pick(outputs, differentiable)]

    def vjp_fn(*values: Value) -> list[Value]:
        xs, ys = values[: len(inputs)], values[len(inputs) : len(primals)]
        current_builder().source = source
        found = op.vjp(xs, ys, unpick(values[len(primals) :], differentiable), wanted)
        return [or_zeros(c, x.type) for c, x in pick(zip(found, xs), wanted)]

    backward = build_flat(vjp_fn, [value.type for value in primals + zero_cotangents])
    wrt = (False,) * len(primals) + (True,) * len(zero_cotangents)
    transposed = vjp_graph(backward, wrt, (True,) * sum(wanted))
    return unpick(
        inline(transposed, primals + zero_cotangents + pick(tangents, wanted))[sum(wanted) :],
        differentiable,
    )


def _linearize(op: Any, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
    """Emit the output tangents of `op` from ops that have transpose rules."""
    if not isinstance(op, VjpOp):
        return op.linearize(inputs, outputs, tangents)
    wanted = tuple(t is not None for t in tangents)
    return _Linearized(op, wanted, len(outputs)).emit(*inputs, *outputs, *pick(tangents, wanted))


@dataclass(frozen=True)
class _Linearized(Primitive):
    """The JVP of an op that has only a VJP rule. It is only ever transposed, and never runs.

    Its operands are the op's inputs, its `results` outputs, and the tangents of the `wanted`
    inputs.
    """

    op: VjpOp
    wanted: Flags
    results: int

    def infer(self, *operands: Type) -> list[Type]:
        return list(operands[len(self.wanted) :][: self.results])

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        count = len(self.wanted)
        outputs = inputs[count : count + self.results]
        found = self.op.vjp(inputs[:count], outputs, cotangents, self.wanted)
        return [None] * (count + self.results) + pick(found, self.wanted)


def _transpose_linear_map(
    linear: Builder, outputs: Sequence[Tangent], cotangents: Sequence[Value]
) -> list[Tangent]:
    """Emit the transpose of the linear map in `linear`, and return its inputs' cotangents."""
    builder = current_builder()
    sums = {x: _Cotangent(x.type) for x in linear.inputs}
    coefficients: dict[Value, Node] = {}
    for node in linear.nodes:
        if any(x in sums for x in node.inputs):
            sums.update((y, _Cotangent(y.type)) for y in node.outputs)
        else:
            coefficients.update(dict.fromkeys(node.outputs, node))

    def operand(x: Value) -> Any:
        # A coefficient such as cos(x) is emitted at its use, so that only x stays live until then.
        if (node := coefficients.get(x)) is not None:
            return node.op.emit(*map(operand, node.inputs))[node.outputs.index(x)]
        return x.type if x in sums else x

    for output, cotangent in zip(outputs, cotangents):
        if output in sums:
            sums[output].add(cotangent)
    for node in reversed(linear.nodes):
        builder.source = node.source
        incoming = [sums[y].emit_sum() for y in node.outputs if y in sums]
        if not any(incoming):
            continue
        if isinstance(node.op, Slice) and node.op.step == 1:
            sums[node.inputs[0]].add_window(node.op, *incoming)
            continue
        operands = [operand(x) for x in node.inputs]
        for x, given, contribution in zip(
            node.inputs, operands, node.op.transpose_rule(operands, incoming)
        ):
            if is_linear(given):
                sums[x].add(contribution)
    builder.source = None
    return [sums[x].emit_sum() for x in linear.inputs]


class _Cotangent:
    """Accumulates the contributions to one value's cotangent.

    Those from disjoint slices are concatenated. Padding each to the full size and adding them would
    take time quadratic in their number.
    """

    def __init__(self, type: Type) -> None:
        self.type = type
        self.unsliced: Tangent = None
        self.windows: dict[Slice, Any] = {}

    def add(self, contribution: Tangent) -> None:
        self.unsliced = add_all([self.unsliced, contribution])

    def add_window(self, window: Slice, contribution: Tangent) -> None:
        """Add a contribution to the slice `window`."""
        self.windows[window] = add_all([self.windows.get(window), contribution])

    def emit_sum(self) -> Tangent:
        """Emit the sum of all contributions, or return None if there are none."""
        while self.windows:
            self.add(self._join_disjoint_windows())
        return self.unsliced

    def _join_disjoint_windows(self) -> Value:
        """Remove some disjoint slices from `windows`, and emit them as one full-size tensor."""
        dim = next(iter(self.windows)).dim
        chosen: list[Slice] = []
        for window in sorted(
            (w for w in self.windows if w.dim == dim), key=lambda w: hint(w.start)
        ):
            if not chosen or is_known_less(chosen[-1].stop, window.start + 1):
                chosen.append(window)
        if len(chosen) == 1:
            return chosen[0].transpose(self.windows.pop(chosen[0]), self.type)
        pieces, end = [], 0
        for window in chosen:
            pieces += [zeros(resized(self.type, dim, window.start - end)), self.windows.pop(window)]
            end = window.stop
        return concat([*pieces, zeros(resized(self.type, dim, self.type.shape[dim] - end))], dim)
