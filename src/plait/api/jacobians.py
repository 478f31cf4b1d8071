"""`jacrev`, `jacfwd` and `hessian`."""

from collections.abc import Callable
from typing import Any

from plait.api import trees
from plait.api.differentiated import Argnums, Differentiated
from plait.api.mapping import check_randomness
from plait.api.wrapping import check_chunk_size, transformed
from plait.ir import Type, located
from plait.transforms.jacobians import jacobian_graph


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
) -> Callable[..., Any]:
    """The Jacobian of `func`, row by row in reverse mode. It suits few outputs and many inputs.

    The result is the output's tree with the input's tree at each leaf, in blocks of shape
    `(*output.shape, *input.shape)`.

    Args:
        argnums: Which argument to differentiate. A tuple gives a tuple at each leaf.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(jacobian, aux)`.
        chunk_size: The most rows to work on at once. It bounds memory.
        _preallocate_and_copy: Accepted for `torch.func`'s sake. Chunks always do this.
    """
    return _jacobian("jacrev", func, argnums, has_aux, chunk_size)


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Like `jacrev`, but column by column in forward mode. It suits few inputs and many outputs."""
    check_randomness(randomness)
    return _jacobian("jacfwd", func, argnums, has_aux, chunk_size)


def hessian(
    func: Callable[..., Any], argnums: Argnums = 0, *, chunk_size: int | None = None
) -> Callable[..., Any]:
    """The second derivatives of `func`: `jacfwd(jacrev(func))`."""
    check_chunk_size("hessian", chunk_size)
    slopes = jacrev(func, argnums, chunk_size=chunk_size)
    return jacfwd(slopes, argnums, chunk_size=chunk_size)


def _jacobian(
    name: str, func: Callable[..., Any], argnums: Argnums, has_aux: bool, chunk_size: int | None
) -> Callable[..., Any]:
    check_chunk_size(name, chunk_size)
    reverse = name == "jacrev"
    title = "jacrev: vjp(f, *primals)" if reverse else "jacfwd: jvp(f, primals, tangents)"

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Differentiated(title, func, args, kwargs, argnums, has_aux, reverse=reverse)
        call.require_tensor_outputs(differentiable=reverse)
        _require_real(name, "inputs", [Type.of(x) for x in call.inputs])
        _require_real(name, "outputs", call.output_types)
        graph = jacobian_graph(call.traced.graph, call.wrt, call.of, reverse, chunk_size)
        aux, blocks = call.traced.run(graph, skip=call.output.count)
        remaining = iter(blocks)
        rows = [trees.unflatten(call.input_structure, remaining) for _ in call.output_types]
        return call.with_aux(call.output.fill(rows), aux)

    return transformed(func, apply)


def _require_real(name: str, side: str, types: list[Type]) -> None:
    for position, type in enumerate(types):
        if type.dtype.is_complex:
            problem = (
                f"{name}: Expected all {side} to be real, but leaf {position} is {type.dtype}."
            )
            raise RuntimeError(located(problem, "Use torch.view_as_real, or vjp and jvp."))
