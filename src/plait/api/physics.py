"""Laplacians, and the parts of a Jacobian or Hessian that can be had without the whole."""

from collections.abc import Callable
from typing import Any

from plait.api import trees
from plait.api.differentiated import Argnums, Differentiated
from plait.api.wrapping import check_chunk_size, transformed
from plait.ir import Graph, build_graph
from plait.transforms.analysis import Flags
from plait.transforms.finishing import with_outputs
from plait.transforms.laplacian import Laplacian
from plait.transforms.simplify import memoised

Function = Callable[..., Any]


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
        blocks = len(call.inputs) * call.output.count
        kept = (True,) * len(call.of) + (False,) * blocks + (True,) * call.output.count
        aux, laplacians = call.traced.run(with_outputs(graph, kept), skip=call.output.count)
        return call.with_aux(call.output.fill(laplacians), aux)

    return _operator("laplacian", apply, func, argnums, has_aux, chunk_size)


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
        for x in call.inputs:
            if x.is_complex():
                problem = f"Expected all inputs to be real, but one is {x.dtype}."
                raise call.error(problem, "Use torch.view_as_real.")
        return finish(call)

    return transformed(func, apply)


def _require_scalar(call: Differentiated) -> None:
    shapes = call.output.fill([type.shape for type in call.output_types])
    if shapes != () or len(call.output_types) != 1:
        raise call.error(
            f"Expected f to return a scalar Tensor, of shape (), but got shape {shapes}.",
            "Sum the output, or select one element.",
        )
