"""Jacobians, as a JVP or a VJP that is batched over the standard basis."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from plait.ir import Flags, Graph, Type, Value, build_graph, inline, prune_derivative
from plait.ir.memo import memoised
from plait.ops.constants import Basis, Iota, full
from plait.ops.layout import broadcast_new_dims, move_axis, reshape
from plait.ops.pointwise import cast, conj, eq
from plait.ops.slicing import split
from plait.transforms.analysis import pick
from plait.transforms.batching import batch_graph
from plait.transforms.custom import has_nonlinear_rules
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.simplify import Composite, build_flat, simplify

# A separate pass for each seeded input or output skips the nodes that it does not reach, but adds
# a copy of the graph. With more of them than this, they share one pass.
_MAX_SEPARATE_PASSES = 4


@dataclass(frozen=True)
class Jacobian(Composite):
    """Returns the outputs of `body`, then a Jacobian block for each `of` output and `wrt` input.

    Blocks are ordered by output and then by input, with shape `(*output.shape, *input.shape)`. A
    gradient is the Jacobian of a scalar in `reverse` mode. With `chunk`, at most that many basis
    vectors are processed at a time.
    """

    body: Graph
    wrt: Flags
    of: Flags
    reverse: bool
    chunk: int | None = None

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: Type) -> list[Type]:
        return self.body.output_types + [
            (x if self.reverse else y).with_shape((*y.shape, *x.shape))
            for y in pick(self.body.output_types, self.of)
            for x in pick(inputs, self.wrt)
        ]

    def expand(self, *inputs: Value) -> list[Value]:
        outputs = inline(simplify(self.body), inputs)
        seeded = [i for i, flag in enumerate(self.of if self.reverse else self.wrt) if flag]
        is_joint = len(seeded) > _MAX_SEPARATE_PASSES and self.chunk is None
        is_joint = is_joint and not (self.reverse and has_nonlinear_rules(self.body))
        groups = [seeded] if is_joint else [[leaf] for leaf in seeded]
        rows = [row for group in groups for row in self._batch_over_basis(group, inputs)]
        if not self.reverse:
            rows = [[move_axis(part, 0, -1) for part in column] for column in zip(*rows)]
        types = self.result_types(inputs)[len(outputs) :]
        parts = [part for row in rows for part in row]
        return outputs + [reshape(part, type.shape) for part, type in zip(parts, types)]

    def _batch_over_basis(self, leaves: list[int], inputs: Sequence[Value]) -> list[list[Value]]:
        """Emit one JVP or VJP, batched over the basis vectors of `leaves`.

        `leaves` are positions of inputs in forward mode, and of outputs in reverse mode. Returns
        for each of them the list of derivatives, with its basis vectors along axis 0.
        """
        flags = tuple(i in leaves for i in range(len(self.of if self.reverse else self.wrt)))
        if self.reverse:
            graph = vjp_graph(self.body, self.wrt, flags)
        else:
            graph = jvp_graph(self.body, flags, self.of)
        graph = prune_derivative(graph, graph.outputs[len(self.of) :])
        seeds = graph.input_types[len(inputs) :]
        sizes = [seed.size for seed in seeds]
        count = sum(sizes)
        if sizes == [1]:
            results = inline(graph, [*inputs, full(seeds[0], 1)])
            return [[broadcast_new_dims(y, (1, *y.shape), (0,)) for y in results]]
        if self.chunk is not None and self.chunk < count:
            batched = (False,) * len(inputs) + (True,)
            looped = batch_graph(_seeded_by_index(graph), batched, count, chunk=self.chunk)
            return [inline(looped, [*inputs, Iota(count, seeds[0].device)()])]
        basis = [
            reshape(split(Basis(count, t.dtype, t.device)(), 1, sizes)[i], (count, *t.shape))
            for i, t in enumerate(seeds)
        ]
        batched = (False,) * len(inputs) + (True,) * len(seeds)
        results = inline(batch_graph(graph, batched, count), [*inputs, *basis])
        by_result = [split(y, 0, sizes) for y in results]
        return [[parts[i] for parts in by_result] for i in range(len(leaves))]


@dataclass(frozen=True)
class HolomorphicJacobian(Composite):
    """Like `jacobian`, but its blocks are the complex derivatives of a holomorphic body.

    It is no `Jacobian` itself, so the rewrites that assume real variables pass it by.
    """

    jacobian: Jacobian

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.jacobian.subgraphs

    def infer(self, *inputs: Type) -> list[Type]:
        return self.jacobian.infer(*inputs)

    def expand(self, *inputs: Value) -> list[Value]:
        results, count = self.jacobian.expand(*inputs), len(self.jacobian.body.outputs)
        if not self.jacobian.reverse:
            return results
        # As in PyTorch, a VJP multiplies by the conjugate of the derivative.
        return results[:count] + [conj(block) for block in results[count:]]


@memoised
def holomorphic_jacobian_graph(
    graph: Graph, wrt: Flags, of: Flags, reverse: bool, chunk: int | None = None
) -> Graph:
    """Return a graph with one node, which computes what `HolomorphicJacobian` describes."""
    op = HolomorphicJacobian(Jacobian(graph, wrt, of, reverse, chunk))
    return build_graph(op.emit, graph.input_types)


def unit_vector(type: Type, position: Value) -> Value:
    """Emit a one-hot tensor of `type`, with the 1 at `position` of the flattened tensor."""
    indices = Iota(type.size, type.device)()
    return reshape(
        cast(eq(indices, broadcast_new_dims(position, indices.shape, (0,))), type.dtype), type.shape
    )


def _seeded_by_index(graph: Graph) -> Graph:
    """Return `graph` with its last input, a one-hot vector, replaced by the index of the 1.

    A loop over the indices then materializes only one chunk of the basis at a time.
    """
    *types, seed = graph.input_types

    def apply(*values: Value) -> list[Value]:
        return inline(graph, [*values[:-1], unit_vector(seed, values[-1])])

    return build_flat(apply, [*types, Type((), torch.int64, seed.device)])
