"""`jacrev`, `jacfwd` and `hessian`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.api.differentiated import Argnums, positions_of
from plait.api.gradients import checked_tangents, jvp
from plait.api.mapping import Randomness, check_randomness, vmap
from plait.api.sparse_derivatives import SparseCall, differentiate
from plait.api.wrapper import P, transform
from plait.api.wrapping import check_chunk_size, transformed
from plait.ir import Type, located
from plait.tracing.core import subclasses, trees
from plait.transforms.laplacian.hessian_traces import jacobian_graph


@transform
def jacrev(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
) -> Callable[P, Any]:
    """Return a function that computes the Jacobian of `func`, row by row in reverse mode.

    It suits few outputs and many inputs. The Jacobian is the output's pytree with the input's
    pytree at each leaf, in blocks of shape `(*output.shape, *input.shape)`.

    Args:
        argnums: Which argument to differentiate. A tuple gives a tuple at each leaf.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(jacobian, aux)`.
        chunk_size: The most rows to work on at once. It bounds memory.
        _preallocate_and_copy: Accepted as in `torch.func`, and ignored. Chunks are always written
            into one preallocated result.

    Example:
        >>> plait.jacrev(lambda x: x * x[0])(torch.tensor([2.0, 3.0]))
        tensor([[4., 0.],
                [3., 2.]])
    """
    return _jacobian("jacrev", func, argnums, has_aux, chunk_size)


@transform
def jacfwd(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """Like `jacrev`, but column by column in forward mode. It suits few inputs and many outputs.

    `randomness` is as for `vmap`, with a column in place of an example.

    Example:
        >>> plait.jacfwd(lambda t: torch.stack([t, t**2, t**3]))(torch.tensor(2.0))
        tensor([ 1.,  4., 12.])
    """
    check_randomness(randomness)
    return _jacobian("jacfwd", func, argnums, has_aux, chunk_size, randomness)


@transform
def hessian(
    func: Callable[P, Any], argnums: Argnums = 0, *, chunk_size: int | None = None
) -> Callable[P, Any]:
    """Return a function that computes the second derivatives of `func`: `jacfwd(jacrev(func))`.

    Example:
        >>> plait.hessian(lambda x: x[0] ** 2 * x[1])(torch.tensor([2.0, 3.0]))
        tensor([[6., 4.],
                [4., 0.]])
    """
    check_chunk_size("hessian", chunk_size)
    jacobian = jacrev(func, argnums, chunk_size=chunk_size)
    return jacfwd(jacobian, argnums, randomness="same", chunk_size=chunk_size)


def _jacobian(
    name: str,
    func: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
    randomness: Randomness = "same",
) -> Callable[..., Any]:
    check_chunk_size(name, chunk_size)
    reverse = name == "jacrev"
    title = "jacrev: vjp(f, *primals)" if reverse else "jacfwd: jvp(f, primals, tangents)"

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if randomness == "different":
            return _column_by_column(func, args, kwargs, argnums, has_aux, chunk_size)
        forbids_draws = randomness == "error"
        call = differentiate(
            title,
            func,
            args,
            kwargs,
            argnums,
            has_aux,
            reverse=reverse,
            forbids_draws=forbids_draws,
        )
        if isinstance(call, SparseCall):
            return call.jacobian()
        call.require_tensor_outputs(differentiable=reverse)
        _require_real(name, "inputs", [Type.of(x) for x in call.inputs])
        _require_real(name, "outputs", call.output_types)
        graph = jacobian_graph(call.traced.graph, call.wrt, call.of, reverse, chunk_size)
        aux, blocks = call.traced.run(graph, skip=call.output.count)
        remaining = iter(blocks)
        rows = [call.like_inputs(remaining, y.shape) for y in call.output_types]
        return call.with_aux(call.output.fill(rows), aux)

    return transformed(func, apply)


def _column_by_column(
    func: Any, args: Any, kwargs: Any, argnums: Argnums, has_aux: bool, chunk_size: int | None
) -> Any:
    """Compute `jacfwd` with `randomness="different"`, as a `vmap` of `jvp`.

    Each column draws its own random numbers, so the columns cannot share one primal computation.
    """
    positions = positions_of(argnums, len(args))
    primals = tuple(args[i] for i in positions)
    leaves, structure = trees.flatten_to_tensors(primals)
    checked_tangents("jacfwd", primals, primals)
    inputs = list(map(subclasses.plain, leaves))
    _require_real("jacfwd", "inputs", [Type.of(x) for x in inputs])
    sizes = [x.numel() for x in inputs]

    def selected(*chosen: Any) -> Any:
        given = dict(zip(positions, chosen))
        return func(*[given.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    def column(position: Tensor) -> Any:
        units = (torch.arange(sum(sizes), device=position.device) == position).split(sizes)
        tangents = [unit.reshape(x.shape).to(x) for unit, x in zip(units, inputs)]
        return jvp(selected, primals, trees.unflatten(structure, tangents), has_aux=has_aux)[1:]

    def blocks(columns: Tensor) -> Any:
        parts = zip(columns.movedim(0, -1).split(sizes, -1), inputs)
        tree = trees.unflatten(structure, [y.reshape(y.shape[:-1] + x.shape) for y, x in parts])
        return tree[0] if isinstance(argnums, int) else tree

    every_column = vmap(column, randomness="different", chunk_size=chunk_size)
    columns, *aux = every_column(torch.arange(sum(sizes), device=inputs[0].device))
    found, outputs = trees.flatten_to_tensors(columns)
    _require_real("jacfwd", "outputs", list(map(Type.of, found)))
    jacobian = trees.unflatten(outputs, [blocks(subclasses.plain(y)) for y in found])
    if not has_aux:
        return jacobian
    extras, shape = trees.flatten_to_arrays(aux[0])
    return jacobian, trees.unflatten(shape, [y[0] if trees.is_array(y) else y for y in extras])


def _require_real(name: str, side: str, types: list[Type]) -> None:
    for position, type in enumerate(types):
        if type.dtype.is_complex:
            problem = (
                f"{name}: Expected all {side} to be real, but leaf {position} is {type.dtype}."
            )
            raise RuntimeError(located(problem, "Use torch.view_as_real, or vjp and jvp."))
