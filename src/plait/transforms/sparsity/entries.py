"""Graphs for a Jacobian's diagonal and for its nonzero entries, with one JVP or VJP per colour."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.ir import Flags, Graph, Type, Value, inline, prune
from plait.ir.memo import memoised
from plait.ops.constants import Constant, Iota, full, zeros
from plait.ops.indexing import Gather
from plait.ops.layout import broadcast_new_dims, reduce_sum, reshape
from plait.ops.pointwise import eq, keep_where
from plait.ops.slicing import split
from plait.transforms.analysis import partial_eval, pick
from plait.transforms.batching import Loop, batch_graph
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.mode_agreement import masked_roots, suits_forward_mode
from plait.transforms.simplify import build_flat, simplify
from plait.transforms.sparsity.colouring import diagonal_colours, row_colours
from plait.transforms.sparsity.column_sets import Indices
from plait.transforms.sparsity.pattern import find_pattern

# Without a `chunk_size`, colours are batched until the largest value has this many elements, but a
# chunk always holds at least `_MIN_CHUNK` colours.
_ELEMENTS_AT_ONCE = 2**18
_MIN_CHUNK = 32


@dataclasses.dataclass(frozen=True)
class Known:
    """The value of the graph's integer input at `position`.

    It compares by a hash of the tensor's contents, so that sparsity patterns can be cached.
    """

    position: int
    tensor: Tensor = dataclasses.field(compare=False)
    digest: bytes = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        contents = self.tensor.cpu().numpy().tobytes()
        object.__setattr__(self, "digest", hashlib.sha256(contents).digest())


@memoised
def diagonal_graph(
    graph: Graph, wrt: Flags, partners: tuple[int, ...], known: tuple[Known, ...], chunk: int | None
) -> Graph:
    """Return a graph of the outputs, then the Jacobian's diagonal for each `wrt` input.

    `partners` holds, for each `wrt` input, the position of the output that is paired with it.
    """
    graph = simplify(graph)
    field, of = prune(graph, [graph.outputs[i] for i in partners]), (True,) * len(partners)
    leaves = pick(graph.input_types, wrt)
    colours = diagonal_colours(*find_pattern(field, wrt, of, _tensors(known)))
    count, table = _colour_count(colours), _constant_op(colours, leaves[0].device)
    vjp = _derivative_outputs(vjp_graph(field, wrt, of), of)

    def one_colour(*values: Value) -> list[Value]:
        masks = _colour_masks(table(), values[-1], leaves)
        seeds = map(_ones_where, masks, field.output_types)
        return list(map(keep_where, masks, inline(vjp, [*values[:-1], *seeds])))

    def apply(*inputs: Value) -> list[Value]:
        if count == 0:
            return inline(graph, inputs) + [zeros(leaf) for leaf in leaves]
        return inline(graph, inputs) + _emit_for_colours(
            one_colour, inputs, leaves[0], count, chunk, True
        )

    return build_flat(apply, graph.input_types)


@memoised
def entries_graph(
    graph: Graph, wrt: Flags, of: Flags, known: tuple[Known, ...]
) -> tuple[Graph, Indices]:
    """Return a graph of the outputs, then the Jacobian's entries that may be nonzero.

    `wrt` and `of` each flag one value. Also returns the entries' rows and columns, with shape
    `(2, entries)`.
    """
    graph = simplify(graph)
    (x,), (y,) = pick(graph.input_types, wrt), pick(graph.output_types, of)
    sets, ids = find_pattern(graph, wrt, of, _tensors(known))
    rows, columns = sets.members(ids)
    # Forward mode needs at least as many colours as the fullest row has entries, and reverse mode
    # as many as the fullest column.
    widest, tallest = (np.bincount(lines, minlength=1).max() for lines in (rows, columns))
    is_forward = (
        widest < tallest and suits_forward_mode(graph, wrt, of) and not masked_roots(graph, wrt)
    )
    lines, positions, seed, read = (columns, rows, x, y) if is_forward else (rows, columns, y, x)
    colours = row_colours(lines, positions, (seed.size, read.size))
    count, table = _colour_count(colours), _constant_op(colours, x.device)
    derivative = _derivative_outputs((jvp_graph if is_forward else vjp_graph)(graph, wrt, of), of)

    def one_colour(*values: Value) -> list[Value]:
        (mask,) = _colour_masks(table(), values[-1], [seed])
        return inline(derivative, [*values[:-1], _ones_where(mask, seed)])

    def apply(*inputs: Value) -> list[Value]:
        if len(rows) == 0:
            return [*inline(graph, inputs), zeros(read.with_shape([0]))]
        (sums,) = _emit_for_colours(one_colour, inputs, x, count, None, False)
        index = _constant_op(colours[lines] * read.size + positions, x.device)()
        return [*inline(graph, inputs), Gather(0)(reshape(sums, [sums.type.size]), index)]

    return build_flat(apply, graph.input_types), np.stack([rows, columns])


def _tensors(known: Sequence[Known]) -> dict[int, Tensor]:
    return {given.position: given.tensor for given in known}


def _colour_count(colours: Indices) -> int:
    return int(colours.max(initial=-1)) + 1


def _derivative_outputs(derived: Graph, of: Flags) -> Graph:
    """Return a JVP or VJP graph without its primal outputs and its effects."""
    return prune(derived, derived.outputs[len(of) :], effects=False)


def _constant_op(numbers: Indices, device: torch.device) -> Constant | Iota:
    """Return an op that produces the constant `numbers` on `device`."""
    if np.array_equal(numbers, np.arange(len(numbers))):
        return Iota(len(numbers), device)
    # A tensor made in inference mode could not be saved for a later backward.
    with _torch.pristine_dispatcher(), torch.inference_mode(False):
        return Constant(torch.from_numpy(numbers).to(device))


def _colour_masks(colours: Value, colour: Value, leaves: Sequence[Type]) -> list[Value]:
    """Emit for each leaf a mask of its elements that have `colour`."""
    parts = split(colours, 0, [leaf.size for leaf in leaves])
    parts = [reshape(part, leaf.shape) for part, leaf in zip(parts, leaves)]
    return [eq(part, broadcast_new_dims(colour, part.shape, range(part.ndim))) for part in parts]


def _ones_where(mask: Value, type: Type) -> Value:
    return keep_where(mask, full(type, 1))


def _emit_for_colours(
    one_colour: Callable[..., list[Value]],
    inputs: Sequence[Value],
    like: Type,
    count: int,
    chunk: int | None,
    summed: bool,
) -> list[Value]:
    """Emit `one_colour(*inputs, colour)` for `count` colours, stacked or `summed`.

    With more than one chunk of colours it emits a loop, and hoists what no colour affects.
    """
    graph = build_flat(one_colour, [*(x.type for x in inputs), Type((), torch.int64, like.device)])
    is_colour = (False,) * len(inputs) + (True,)
    invariant, body = partial_eval(graph, is_colour, (True,) * len(graph.outputs))
    largest = max([1, *(y.type.size for node in body.nodes for y in node.outputs)])
    chunk = chunk or max(_MIN_CHUNK, _ELEMENTS_AT_ONCE // largest)
    colours = Iota(count, like.device)()
    if chunk >= count:
        results = inline(batch_graph(graph, is_colour, count), [*inputs, colours])
        return [reduce_sum(y, [0]) if summed else y for y in results]
    residuals = inline(invariant, inputs)
    batched = (True,) + (False,) * len(residuals)
    loop = Loop(body, batched, (summed,) * len(body.outputs), count, chunk)
    return list(loop.emit(colours, *residuals))
