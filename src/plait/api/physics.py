"""Laplacians, Hessian-vector products, and diagonal or sparse Jacobians and Hessians."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.differentiated import Argnums, Differentiated
from plait.api.sparse import sparse_matrix
from plait.api.wrapper import P, in_dynamo_graph, transform
from plait.api.wrapping import check_chunk_size, transformed
from plait.ir import Flags, Graph, Shape, build_graph, located
from plait.ir.memo import memoised
from plait.tracing.core import trees
from plait.tracing.core.modes import untraced
from plait.tracing.core.subclasses import plain
from plait.tracing.core.trace import tracing
from plait.tracing.execute import concretization
from plait.transforms.analysis import pick
from plait.transforms.derivatives import vjp_graph
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.laplacian import Laplacian
from plait.transforms.laplacian.hessian_traces import jacobian_graph
from plait.transforms.sparsity.entries import Known, diagonal_graph, entries_graph
from plait.transforms.sparsity.pattern import index_inputs

Function = Callable[..., Any]

# Up to this many input elements, a pass for each costs less than retracing when an index changes.
_MOST_DENSE_PASSES = 16


@transform
def laplacian(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Return a function that computes the Laplacian of `func`, without building a Hessian.

    The Laplacian is the sum of the second derivatives with respect to each element of the
    argument. It is shaped like the output.

    Args:
        argnums: Which argument to differentiate. It may be a pytree of real tensors.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(laplacian, aux)`.
        chunk_size: The most directions to work on at once. It bounds memory, but is slower.

    Example:
        >>> plait.laplacian(lambda x: (x**3).sum())(torch.tensor([1.0, 2.0]))
        tensor(18.)
    """

    def apply(call: Differentiated) -> Any:
        graph = _laplacian_graph(call.traced.graph, call.wrt, call.of, chunk_size)
        aux, laplacians = _run(call, graph, call.output.count)
        return call.with_aux(call.output.fill(laplacians), aux)

    return _operator("laplacian", apply, func, argnums, has_aux, chunk_size)


@transform
def value_grad_laplacian(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Like `laplacian` for a scalar `func`, but the result is `(value, gradient, laplacian)`.

    It costs no more than `laplacian` alone. If the value is complex, so are the other two, and
    they are not conjugated.

    Example:
        >>> plait.value_grad_laplacian(lambda x: (x**3).sum())(torch.tensor([1.0, 2.0]))
        (tensor(9.), tensor([ 3., 12.]), tensor(18.))
    """

    def apply(call: Differentiated) -> Any:
        _require_scalar(call)
        graph = _laplacian_graph(call.traced.graph, call.wrt, call.of, chunk_size)
        (value, *aux), (*gradients, laplacian) = call.traced.run(graph)
        if not value.is_complex():
            gradients = [gradient.to(x.dtype) for gradient, x in zip(gradients, call.inputs)]
        return call.with_aux(
            (call.like_output([value], [value, *aux]), call.like_inputs(gradients), laplacian), aux
        )

    return _operator("value_grad_laplacian", apply, func, argnums, has_aux, chunk_size)


@transform
def jacdiag(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Return a function that computes the diagonal of the Jacobian of `func`.

    The output of `func` must be shaped like its argument. It takes one backward pass for each set
    of elements that do not affect one another: a few for a stencil, and one for each element if
    the Jacobian is dense.

    Args:
        argnums: Which argument to differentiate. It may be a pytree of real tensors.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(diagonal, aux)`.
        chunk_size: The most passes to work on at once. By default memory is linear in the input.

    Example:
        >>> plait.jacdiag(lambda x: x * x.sum())(torch.tensor([1.0, 2.0]))
        tensor([4., 5.])
    """

    def apply(call: Differentiated) -> Any:
        aux, diagonals = _jacobian_diagonals(call, chunk_size)
        return call.with_aux(trees.unflatten(call.input_structure, diagonals), aux)

    return _operator("jacdiag", apply, func, argnums, has_aux, chunk_size)


@transform
def divergence(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Return a function that computes the trace of the Jacobian of `func`: the sum of `jacdiag`.

    Example:
        >>> plait.divergence(lambda x: x * x.sum())(torch.tensor([1.0, 2.0]))
        tensor(9.)
    """

    def apply(call: Differentiated) -> Any:
        aux, diagonals = _jacobian_diagonals(call, chunk_size)
        return call.with_aux(functools.reduce(torch.add, map(torch.sum, diagonals)), aux)

    return _operator("divergence", apply, func, argnums, has_aux, chunk_size)


@transform
def hessdiag(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Return a function that computes the diagonal of the Hessian of a scalar `func`.

    The diagonal is shaped like the argument. The options and the cost are as for `jacdiag`.

    Example:
        >>> plait.hessdiag(lambda x: (x**3).sum())(torch.tensor([1.0, 2.0]))
        tensor([ 6., 12.])
    """

    def apply(call: Differentiated) -> Any:
        graph, gradients = _gradient(call)
        order = tuple(pick(range(len(gradients)), gradients))
        graph = diagonal_graph(graph, call.wrt, order, _known_indices(call), chunk_size)
        aux, diagonals = _run(call, graph, len(call.inputs))
        return call.with_aux(trees.unflatten(call.input_structure, diagonals), aux)

    return _operator("hessdiag", apply, func, argnums, has_aux, chunk_size)


@_torch.never_compiled
def hvp(
    func: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...], *, has_aux: bool = False
) -> Any:
    """Compute the Hessian of a scalar `func` with respect to all of `primals`, times `tangents`.

    Returns a tuple like `primals`, or with `has_aux` a pair of that and `aux`.

    Example:
        >>> x, v = torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0])
        >>> plait.hvp(lambda x: (x**3).sum(), (x,), (v,))
        (tensor([ 0., 12.]),)
    """
    if torch.compiler.is_dynamo_compiling():
        return in_dynamo_graph(hvp, (func, primals, tangents), {"has_aux": has_aux})
    if not isinstance(primals, tuple) or not primals:
        problem = f"hvp: Expected primals to be a tuple that is not empty, got {type(primals)}."
        raise RuntimeError(located(problem, "Write hvp(f, (x,), (v,))."))

    def apply(call: Differentiated) -> Any:
        graph, gradients = _gradient(call)
        vectors = _like_the_input(call, "tangents", tangents)
        vectors = [plain(vector).to(x.dtype) for vector, x in zip(vectors, call.inputs)]
        aux, products = _run(call, vjp_graph(graph, call.wrt, gradients), len(vectors), vectors)
        return call.with_aux(call.like_inputs(products), aux)

    return _operator("hvp", apply, func, tuple(range(len(primals))), has_aux)(*primals)


@transform
def sparse_jacobian(
    func: Callable[P, Any], argnums: int = 0, *, has_aux: bool = False
) -> Callable[P, Any]:
    """Return a function that computes the Jacobian of `func` as a sparse COO matrix.

    The differentiated argument and the output must each be one tensor. Rows index the flattened
    output, and columns the flattened argument. Every entry that could be nonzero for some argument
    is stored. Under `vmap` the matrix gains a leading sparse axis.

    Example:
        >>> jacobian = plait.sparse_jacobian(lambda x: x[1:] - x[:-1])(torch.ones(3))
        >>> jacobian.indices().tolist(), jacobian.values()
        ([[0, 0, 1, 1], [0, 1, 1, 2]], tensor([-1.,  1., -1.,  1.]))
    """

    def apply(call: Differentiated) -> Any:
        if call.output.structure is not None:
            problem = f"Expected f to return a Tensor, got {trees.describe(call.output.structure)}."
            raise call.error(problem, "Flatten the outputs and join them with torch.cat.")
        _require_real(call, "outputs", call.output_types)
        return _sparse_block(call, call.traced.graph, call.of)

    return _operator("sparse_jacobian", apply, func, argnums, has_aux)


@transform
def sparse_hessian(
    func: Callable[P, Any], argnums: int = 0, *, has_aux: bool = False
) -> Callable[P, Any]:
    """Like `sparse_jacobian`, for the Hessian of a scalar function of one tensor.

    Example:
        >>> hessian = plait.sparse_hessian(lambda x: (x**3).sum())(torch.tensor([1.0, 2.0]))
        >>> hessian.indices().tolist(), hessian.values()
        ([[0, 1], [0, 1]], tensor([ 6., 12.]))
    """

    def apply(call: Differentiated) -> Any:
        return _sparse_block(call, *_gradient(call))

    return _operator("sparse_hessian", apply, func, argnums, has_aux)


def _jacobian_diagonals(call: Differentiated, chunk: int | None) -> Any:
    _require_real(call, "outputs", call.output_types)
    graph = call.traced.graph
    leaves = [_Leaf(i, y.shape) for i, y in enumerate(call.output_types)]
    outputs = trees.unflatten(call.output.structure, leaves)
    order = tuple(leaf.index for leaf in _like_the_input(call, "the output", outputs))
    return _run(
        call, diagonal_graph(graph, call.wrt, order, _known_indices(call), chunk), len(order)
    )


def _sparse_block(call: Differentiated, graph: Graph, of: Flags) -> Any:
    if call.input_structure is not None:
        problem = (
            f"Expected one Tensor to differentiate, got {trees.describe(call.input_structure)}."
        )
        raise call.error(problem, "Pass one flat tensor, and split it inside the function.")
    shape = pick(graph.output_types, of)[0].size, call.inputs[0].numel()
    graph, indices = entries_graph(graph, call.wrt, of, _known_indices(call))
    aux, (values,) = _run(call, graph, 1)
    return call.with_aux(sparse_matrix(indices, values, shape), aux)


def _gradient(call: Differentiated) -> tuple[Graph, Flags]:
    """Return the graph with the gradient appended to its outputs, and flags that select it."""
    _require_scalar(call)
    _require_real(call, "outputs", call.output_types)
    graph = jacobian_graph(call.traced.graph, call.wrt, call.of, reverse=True)
    return graph, (False,) * len(call.of) + (True,) * len(call.inputs)


def _run(
    call: Differentiated, graph: Graph, count: int, extra: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Run `graph`, and return the tensors in `aux` and the last `count` outputs."""
    own, end = len(call.of), len(graph.outputs) - count
    kept = tuple(not own <= i < end for i in range(len(graph.outputs)))
    return call.traced.run(with_outputs(graph, kept), extra, skip=call.output.count)


def _known_indices(call: Differentiated) -> tuple[Known, ...]:
    """Return the values of the index tensors that determine the sparsity pattern.

    Each is concretized, which adds a guard as when Python reads a value. An index that is left out
    counts as unknown, which gives a denser pattern.
    """
    traced, trace = call.traced, tracing.trace
    is_small = sum(x.numel() for x in call.inputs) <= _MOST_DENSE_PASSES
    if is_small or (trace and any(outer.options.control_flow for outer in trace.lineage())):
        return ()
    known = []
    for position in pick(range(len(call.wrt)), index_inputs(traced.graph, call.wrt)):
        tensor = traced.operands[position - len(traced.floats)]
        if tensor.is_meta or (trace and concretization.evaluate(trace, tensor).levels):
            continue  # it has no values, or they differ between examples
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
    """Return a function that traces a call of `func`, checks it, and passes it to `finish`."""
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
    """A pytree leaf that stands for the output at `index`."""

    def __init__(self, index: int, shape: Shape) -> None:
        self.index, self.shape = index, shape


def _like_the_input(call: Differentiated, name: str, tree: Any) -> list[Any]:
    """Check that `tree` has the input's structure and shapes, and flatten it in the same order."""
    leaves, structure = trees.flatten_to_tensors(tree)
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
