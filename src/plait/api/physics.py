"""Laplacians, and the parts of a Jacobian or Hessian that can be had without the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.differentiated import Argnums, Differentiated
from plait.api.sparse import sparse_matrix
from plait.api.wrapper import in_dynamo_graph, transform
from plait.api.wrapping import check_chunk_size, transformed
from plait.ir import Graph, Shape, build_graph, located
from plait.ir.memo import memoised
from plait.tracing.core import trees
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import tracing
from plait.tracing.execute import concretization
from plait.transforms.analysis import Flags, pick
from plait.transforms.derivatives import vjp_graph
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.laplacian import Laplacian
from plait.transforms.laplacian.hessian_traces import jacobian_graph
from plait.transforms.sparsity.entries import Known, diagonal_graph, entries_graph
from plait.transforms.sparsity.pattern import index_inputs

Function = Callable[..., Any]

# So few passes cost less than tracing again whenever an index changes.
_MOST_DENSE_PASSES = 16


@transform
def laplacian(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The sum of the second derivatives of `func` in every element of an argument.

    The result is shaped like the output. No Hessian is built.

    Args:
        argnums: Which argument to differentiate. It may be a tree of real tensors.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(laplacian, aux)`.
        chunk_size: The most directions to work on at once. It bounds memory, but is slower.
    """

    def apply(call: Differentiated) -> Any:
        graph = _laplacian_graph(call.traced.graph, call.wrt, call.of, chunk_size)
        aux, laplacians = _run(call, graph, call.output.count)
        return call.with_aux(call.output.fill(laplacians), aux)

    return _operator("laplacian", apply, func, argnums, has_aux, chunk_size)


@transform
def value_grad_laplacian(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """`(value, gradient, laplacian)` of a scalar `func`, for the cost of `laplacian` alone.

    If the value is complex, so are the other two: they are not conjugated.
    """

    def apply(call: Differentiated) -> Any:
        _require_scalar(call)
        graph = _laplacian_graph(call.traced.graph, call.wrt, call.of, chunk_size)
        (value, *aux), (*slopes, curvature) = call.traced.run(graph)
        if not value.is_complex():
            slopes = [slope.to(x.dtype) for slope, x in zip(slopes, call.inputs)]
        return call.with_aux((value, trees.unflatten(call.input_structure, slopes), curvature), aux)

    return _operator("value_grad_laplacian", apply, func, argnums, has_aux, chunk_size)


@transform
def jacdiag(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The diagonal of the Jacobian of `func`, whose output must be shaped like its argument.

    It takes one backward pass for each set of elements that do not affect one another: a few for
    a stencil, and one for each element if the Jacobian is dense.

    Args:
        argnums: Which argument to differentiate. It may be a tree of real tensors.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(diagonal, aux)`.
        chunk_size: The most passes to work on at once. By default memory is linear in the input.
    """

    def apply(call: Differentiated) -> Any:
        aux, diagonals = _jacobian_diagonals(call, chunk_size)
        return call.with_aux(trees.unflatten(call.input_structure, diagonals), aux)

    return _operator("jacdiag", apply, func, argnums, has_aux, chunk_size)


@transform
def divergence(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The trace of the Jacobian of `func`: the sum of everything that `jacdiag` returns."""

    def apply(call: Differentiated) -> Any:
        aux, diagonals = _jacobian_diagonals(call, chunk_size)
        return call.with_aux(functools.reduce(torch.add, map(torch.sum, diagonals)), aux)

    return _operator("divergence", apply, func, argnums, has_aux, chunk_size)


@transform
def hessdiag(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The diagonal of the Hessian of a scalar `func`, shaped like its argument. See `jacdiag`."""

    def apply(call: Differentiated) -> Any:
        graph, slopes = _gradient(call)
        order = tuple(pick(range(len(slopes)), slopes))
        graph = diagonal_graph(graph, call.wrt, order, _known(call), chunk_size)
        aux, diagonals = _run(call, graph, len(call.inputs))
        return call.with_aux(trees.unflatten(call.input_structure, diagonals), aux)

    return _operator("hessdiag", apply, func, argnums, has_aux, chunk_size)


@_torch.never_compiled
def hvp(
    func: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...], *, has_aux: bool = False
) -> Any:
    """The Hessian of a scalar `func` in all of `primals`, times `tangents`.

    The result is a tuple like `primals`, or with `has_aux` a pair of that and `aux`.
    """
    if torch.compiler.is_dynamo_compiling():
        return in_dynamo_graph(hvp, (func, primals, tangents), {"has_aux": has_aux})
    if not isinstance(primals, tuple) or not primals:
        problem = f"hvp: Expected primals to be a tuple that is not empty, got {type(primals)}."
        raise RuntimeError(located(problem, "Write hvp(f, (x,), (v,))."))

    def apply(call: Differentiated) -> Any:
        graph, slopes = _gradient(call)
        vectors = _like_the_input(call, "tangents", tangents)
        vectors = [vector.to(x.dtype) for vector, x in zip(vectors, call.inputs)]
        aux, products = _run(call, vjp_graph(graph, call.wrt, slopes), len(vectors), vectors)
        return call.with_aux(trees.unflatten(call.input_structure, products), aux)

    return _operator("hvp", apply, func, tuple(range(len(primals))), has_aux)(*primals)


@transform
def sparse_jacobian(func: Function, argnums: int = 0, *, has_aux: bool = False) -> Function:
    """The Jacobian of a function from a tensor to a tensor, as a sparse COO matrix.

    Rows count through the flattened output, and columns through the flattened argument. Every
    entry that could be nonzero for some argument is stored. Under `vmap` the matrix gains a
    leading sparse axis.
    """

    def apply(call: Differentiated) -> Any:
        if call.output.structure is not None:
            problem = f"Expected f to return a Tensor, got {trees.describe(call.output.structure)}."
            raise call.error(problem, "Flatten the outputs and join them with torch.cat.")
        _require_real(call, "outputs", call.output_types)
        return _sparse_block(call, call.traced.graph, call.of)

    return _operator("sparse_jacobian", apply, func, argnums, has_aux)


@transform
def sparse_hessian(func: Function, argnums: int = 0, *, has_aux: bool = False) -> Function:
    """The Hessian of a scalar function of a tensor, as a sparse matrix. See `sparse_jacobian`."""

    def apply(call: Differentiated) -> Any:
        return _sparse_block(call, *_gradient(call))

    return _operator("sparse_hessian", apply, func, argnums, has_aux)


def _jacobian_diagonals(call: Differentiated, chunk: int | None) -> Any:
    _require_real(call, "outputs", call.output_types)
    graph = call.traced.graph
    leaves = [_Leaf(i, y.shape) for i, y in enumerate(call.output_types)]
    outputs = trees.unflatten(call.output.structure, leaves)
    order = tuple(leaf.index for leaf in _like_the_input(call, "the output", outputs))
    return _run(call, diagonal_graph(graph, call.wrt, order, _known(call), chunk), len(order))


def _sparse_block(call: Differentiated, graph: Graph, of: Flags) -> Any:
    if call.input_structure is not None:
        problem = (
            f"Expected one Tensor to differentiate, got {trees.describe(call.input_structure)}."
        )
        raise call.error(problem, "Pass one flat tensor, and split it inside the function.")
    shape = pick(graph.output_types, of)[0].size, call.inputs[0].numel()
    graph, indices = entries_graph(graph, call.wrt, of, _known(call))
    aux, (values,) = _run(call, graph, 1)
    return call.with_aux(sparse_matrix(indices, values, shape), aux)


def _gradient(call: Differentiated) -> tuple[Graph, Flags]:
    """The graph with the gradient appended, and flags for that."""
    _require_scalar(call)
    _require_real(call, "outputs", call.output_types)
    graph = jacobian_graph(call.traced.graph, call.wrt, call.of, reverse=True)
    return graph, (False,) * len(call.of) + (True,) * len(call.inputs)


def _run(
    call: Differentiated, graph: Graph, count: int, extra: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The tensors in `aux`, and the graph's last `count` outputs."""
    own, end = len(call.of), len(graph.outputs) - count
    kept = tuple(not own <= i < end for i in range(len(graph.outputs)))
    return call.traced.run(with_outputs(graph, kept), extra, skip=call.output.count)


def _known(call: Differentiated) -> tuple[Known, ...]:
    """The indices that shape the pattern. Reading one guards it, as when Python reads a value."""
    traced, trace = call.traced, tracing.trace
    is_small = sum(x.numel() for x in call.inputs) <= _MOST_DENSE_PASSES
    if is_small or (trace and any(outer.options.control_flow for outer in trace.lineage())):
        return ()
    known = []
    for position in pick(range(len(call.wrt)), index_inputs(traced.graph, call.wrt)):
        tensor = traced.operands[position - len(traced.floats)]
        if tensor.is_meta or (trace and concretization.evaluate(trace, tensor).levels):
            continue  # each example has its own
        tensor = concretization.concretize(trace, tensor) if trace else tensor.clone()
        with untraced():
            known.append(Known(position, tensor))
    return tuple(known)


@memoised
def _laplacian_graph(graph: Graph, wrt: Flags, of: Flags, chunk: int | None) -> Graph:
    return build_graph(Laplacian(graph, wrt, of, chunk).emit, graph.input_types)


def _operator(
    name: str,
    finish: Callable[[Differentiated], Any],
    func: Function,
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None = None,
) -> Function:
    check_chunk_size(name, chunk_size)

    def apply(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Differentiated(name, func, args, kwargs, argnums, has_aux)
        call.require_tensor_outputs(differentiable=True)
        if not call.inputs:
            raise call.error("Expected at least one Tensor to differentiate.")
        _require_real(call, "inputs", call.inputs)
        return finish(call)

    return transformed(func, apply)


def _require_scalar(call: Differentiated) -> None:
    shapes = trees.unflatten(call.output.structure, [type.shape for type in call.output_types])
    if call.output.structure is not None or shapes != ():
        raise call.error(
            f"Expected f to return a scalar Tensor, of shape (), but got shape {shapes}.",
            "Sum the output, or select one element.",
        )


def _require_real(call: Differentiated, side: str, leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if leaf.dtype.is_complex:
            problem = f"Expected all {side} to be real, but one is {leaf.dtype}."
            raise call.error(problem, "Use torch.view_as_real.")


class _Leaf:
    """Stands in a tree for the output at `index`."""

    def __init__(self, index: int, shape: Shape) -> None:
        self.index, self.shape = index, shape


def _like_the_input(call: Differentiated, name: str, tree: Any) -> list[Any]:
    """The leaves of `tree` in the order of the input's, whose structure and shapes it must have."""
    leaves, structure = trees.flatten(tree)
    matched = trees.broadcast_prefix(tree, call.input_structure) or []
    shapes, wanted = _shapes(matched), _shapes(call.inputs)
    # Two trees that are prefixes of each other differ at most in the order of a dict's keys.
    is_alike = trees.broadcast_prefix(trees.unflatten(call.input_structure, call.inputs), structure)
    if shapes != wanted or not is_alike:
        got = trees.unflatten(structure, _shapes(leaves))
        raise call.error(
            f"Expected {name} to have the structure and shapes of the input, "
            f"{trees.unflatten(call.input_structure, wanted)}, but got {got}.",
            "Reshape it, or use jacrev or jvp, which take any shapes.",
        )
    return matched


def _shapes(leaves: Sequence[Any]) -> list[Any]:
    return [tuple(x.shape) if isinstance(x, Tensor | _Leaf) else type(x) for x in leaves]
