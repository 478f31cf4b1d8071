"""The composite op for a Laplacian, which chooses the algorithm when it is expanded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from plait.ir import Flags, Graph, Op, Source, Type, Value, build_graph, inline, prune, warn_once
from plait.ops.constants import Iota, or_zeros
from plait.ops.layout import Diagonal, reduce_sum, reshape
from plait.ops.markers import NoGrad
from plait.ops.pointwise import add_all, cast, imag_part, make_complex, real
from plait.transforms.analysis import pick
from plait.transforms.batching import Loop
from plait.transforms.chains import reorder_chains
from plait.transforms.custom import Custom
from plait.transforms.derivatives import jvp_graph
from plait.transforms.jacobians import Jacobian, unit_vector
from plait.transforms.laplacian.forward import forward_laplacian
from plait.transforms.mode_agreement import find_mode_mismatch, masked_roots
from plait.transforms.simplify import Composite, build_flat, simplify


@dataclass(frozen=True)
class Laplacian(Composite):
    """Returns the results of a forward-mode `Jacobian`, then the Laplacian of each `of` output.

    It expands to the forward Laplacian, or with `chunk` to a loop over the input elements. Where
    forward mode could disagree with autograd, it takes the trace of a reverse-mode Hessian.
    """

    body: Graph
    wrt: Flags
    of: Flags
    chunk: int | None = None

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: Type) -> list[Type]:
        first = Jacobian(self.body, self.wrt, self.of, reverse=False).infer(*inputs)
        return first + pick(self.body.output_types, self.of)

    def expand(self, *inputs: Value) -> list[Value]:
        body = simplify(self.body)
        chosen = [prune(body, [y], effects=False) for y in pick(body.outputs, self.of)]
        if node := next(filter(None, (find_mode_mismatch(y, self.wrt) for y in chosen)), None):
            _warn_of_hessian(node.op, node.source)
            found = [self._by_reverse_mode(graph, inputs) for graph in chosen]
        elif self.chunk is not None and masked_roots(body, self.wrt):
            found = [self._by_reverse_mode(graph, inputs) for graph in chosen]
        elif self.chunk is not None:
            found = [self._in_chunks(graph, inputs, self.chunk) for graph in chosen]
        else:
            body = reorder_chains(body, self.wrt)
            outputs, blocks, laplacians = forward_laplacian(body, inputs, self.wrt, self.of)
            return outputs + blocks + laplacians
        blocks = [block for parts in found for block in parts[:-1]]
        return inline(body, inputs) + blocks + [parts[-1] for parts in found]

    def _leaves(self) -> list[Flags]:
        """Return one set of input flags for each `wrt` input, with only that input flagged."""
        positions = range(len(self.wrt))
        return [tuple(i == leaf for i in positions) for leaf in pick(positions, self.wrt)]

    def _by_reverse_mode(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Emit one output's Jacobian blocks and Laplacian from its reverse-mode Hessian."""
        (y,) = graph.output_types
        if y.dtype.is_complex:
            parts = [
                build_flat(lambda *xs, part=part: map(part, inline(graph, xs)), graph.input_types)
                for part in (real, imag_part)
            ]
            return list(map(make_complex, *[self._by_reverse_mode(part, inputs) for part in parts]))
        blocks, traces = [], []
        for leaf, x in zip(self._leaves(), pick(inputs, self.wrt)):
            first = build_graph(Jacobian(graph, leaf, (True,), True).emit, graph.input_types)
            _, block, second = Jacobian(first, leaf, (False, True), True, self.chunk).emit(*inputs)
            diagonal = Diagonal()(reshape(second, (*y.shape, x.type.size, x.type.size)))
            blocks.append(cast(block, y.dtype))
            traces.append(cast(reduce_sum(diagonal, [-1]), y.dtype))
        return [*blocks, or_zeros(add_all(traces), y)]

    def _in_chunks(self, graph: Graph, inputs: Sequence[Value], chunk: int) -> list[Value]:
        """Emit one output's Jacobian blocks and Laplacian by a loop over the input elements."""
        sums: list[Value] = []
        for leaf, x in zip(self._leaves(), pick(inputs, self.wrt)):
            if size := x.type.size:
                batched = (False,) * len(inputs) + (True,)
                loop = Loop(
                    _second_derivative_graph(graph, leaf), batched, (True,), size, min(chunk, size)
                )
                sums += loop.emit(*inputs, Iota(size, x.type.device)())
        _, *blocks = Jacobian(graph, self.wrt, (True,), False, chunk).emit(*inputs)
        return [*blocks, or_zeros(add_all(sums), graph.output_types[0])]


def _warn_of_hessian(op: Op, source: Source | None) -> None:
    name = op.rules.name if isinstance(op, Custom) else op.name
    name = "torch.no_grad()" if isinstance(op, NoGrad) else name
    problem = f"laplacian: forward mode may not match autograd at {name}, so a Hessian is built."
    advice = "The answer is right, but slow. Plain operators and detach() keep the fast path."
    warn_once(problem, advice, source)


def _second_derivative_graph(graph: Graph, leaf: Flags) -> Graph:
    """Return the graph from `(*inputs, i)` to the second derivative in element `i` of `leaf`."""
    (seed,) = pick(graph.input_types, leaf)
    second_jvp = jvp_graph(jvp_graph(graph, leaf, (True,)), (*leaf, False), (False, True))

    def apply(*values: Value) -> list[Value]:
        unit = unit_vector(seed, values[-1])
        return inline(prune(second_jvp, second_jvp.outputs[-1:]), [*values[:-1], unit, unit])

    return build_flat(apply, [*graph.input_types, Type((), torch.int64, seed.device)])
