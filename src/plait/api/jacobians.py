"""`jacrev` and `jacfwd`, their forms that also return the value, and `hessian`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.api.differentiated import (
    Argnums,
    positions_of,
    require_complex,
    sparse_holomorphic_error,
)
from plait.api.gradients import checked_tangents, jvp
from plait.api.mapping import Randomness, check_randomness, vmap
from plait.api.sparse_derivatives import SparseCall, differentiate
from plait.api.wrapper import P, transform
from plait.api.wrapping import check_chunk_size, transformed
from plait.ir import Type, located
from plait.tracing.core import subclasses, trees
from plait.transforms.jacobians import holomorphic_jacobian_graph
from plait.transforms.laplacian.hessian_traces import jacobian_graph


@transform
def jacrev(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    holomorphic: bool = False,
    _preallocate_and_copy: bool = False,
) -> Callable[P, Any]:
    """Return a function that computes the Jacobian of `func`, row by row in reverse mode.

    It suits few outputs and many inputs. The Jacobian is the output's pytree with the input's
    pytree at each leaf, in blocks of shape `(*output.shape, *input.shape)`.

    Args:
        argnums: Which argument to differentiate. A tuple gives a tuple at each leaf.
        has_aux: Whether `func` returns `(output, aux)`. The result is then `(jacobian, aux)`.
        chunk_size: The most rows to work on at once. It bounds memory.
        holomorphic: Whether to return the complex derivative, not conjugated. Inputs and outputs
            must then be complex. That `func` is holomorphic is assumed, and not checked.
        _preallocate_and_copy: Accepted as in `torch.func`, and ignored. Chunks are always written
            into one preallocated result.

    Example:
        >>> plait.jacrev(lambda x: x * x[0])(torch.tensor([2.0, 3.0]))
        tensor([[4., 0.],
                [3., 2.]])
    """
    return _jacobian("jacrev", func, argnums, has_aux, chunk_size, holomorphic)


@transform
def jacrev_and_value(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    holomorphic: bool = False,
    _preallocate_and_copy: bool = False,
) -> Callable[P, tuple[Any, Any]]:
    """Like `jacrev`, but the result is `(jacobian, value)`, or `(jacobian, (value, aux))`.

    Example:
        >>> plait.jacrev_and_value(torch.square)(torch.tensor([1.0, 3.0]))
        (tensor([[2., 0.],
                [0., 6.]]), tensor([1., 9.]))
    """
    return _jacobian("jacrev_and_value", func, argnums, has_aux, chunk_size, holomorphic)


@transform
def jacfwd(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: int | None = None,
    holomorphic: bool = False,
) -> Callable[P, Any]:
    """Like `jacrev`, but column by column in forward mode. It suits few inputs and many outputs.

    `randomness` is as for `vmap`, with a column in place of an example.

    Example:
        >>> plait.jacfwd(lambda t: torch.stack([t, t**2, t**3]))(torch.tensor(2.0))
        tensor([ 1.,  4., 12.])
    """
    check_randomness(randomness)
    return _jacobian("jacfwd", func, argnums, has_aux, chunk_size, holomorphic, randomness)


@transform
def jacfwd_and_value(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: int | None = None,
    holomorphic: bool = False,
) -> Callable[P, tuple[Any, Any]]:
    """Like `jacfwd`, but the result is `(jacobian, value)`, or `(jacobian, (value, aux))`.

    With `randomness="different"`, the value and `aux` are those of the first column's draws.

    Example:
        >>> plait.jacfwd_and_value(lambda t: torch.stack([t, t**3]))(torch.tensor(2.0))
        (tensor([ 1., 12.]), tensor([2., 8.]))
    """
    check_randomness(randomness)
    name = "jacfwd_and_value"
    return _jacobian(name, func, argnums, has_aux, chunk_size, holomorphic, randomness)


@transform
def hessian(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    chunk_size: int | None = None,
    holomorphic: bool = False,
) -> Callable[P, Any]:
    """Return a function that computes the second derivatives of `func`: `jacfwd(jacrev(func))`.

    Example:
        >>> plait.hessian(lambda x: x[0] ** 2 * x[1])(torch.tensor([2.0, 3.0]))
        tensor([[6., 4.],
                [4., 0.]])
    """
    check_chunk_size("hessian", chunk_size)
    jacobian = jacrev(func, argnums, chunk_size=chunk_size, holomorphic=holomorphic)
    return jacfwd(
        jacobian, argnums, randomness="same", chunk_size=chunk_size, holomorphic=holomorphic
    )


def _jacobian(
    name: str,
    func: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
    holomorphic: bool,
    randomness: Randomness = "same",
) -> Callable[..., Any]:
    check_chunk_size(name, chunk_size)
    reverse, with_value = name.startswith("jacrev"), name.endswith("_and_value")
    title = f"{name}: vjp(f, *primals)" if reverse else f"{name}: jvp(f, primals, tangents)"
    graph_of = holomorphic_jacobian_graph if holomorphic else jacobian_graph

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if randomness == "different":
            options = argnums, has_aux, chunk_size, holomorphic, with_value
            return _column_by_column(name, func, args, kwargs, *options)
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
            if holomorphic:
                raise sparse_holomorphic_error(name)
            return _sparse_jacobian_and_value(call) if with_value else call.jacobian()
        call.require_tensor_outputs(differentiable=reverse)
        _check_dtypes(name, "inputs", [Type.of(x) for x in call.inputs], holomorphic)
        _check_dtypes(name, "outputs", call.output_types, holomorphic)
        graph = graph_of(call.traced.graph, call.wrt, call.of, reverse, chunk_size)
        count = call.output.count
        results, blocks = call.traced.run(graph, skip=0 if with_value else count)
        remaining = iter(blocks)
        rows = [call.like_inputs(remaining, y.shape) for y in call.output_types]
        jacobian = call.output.fill(rows)
        if not with_value:
            return call.with_aux(jacobian, results)
        return jacobian, call.with_aux(call.like_output(results, results), results[count:])

    return transformed(func, apply)


def _sparse_jacobian_and_value(call: SparseCall) -> tuple[Any, Any]:
    found, (value, _) = call.jacobian(), call.linearize()
    return (found[0], (value, found[1])) if call.has_aux else (found, value)


def _column_by_column(
    name: str,
    func: Any,
    args: Any,
    kwargs: Any,
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
    holomorphic: bool,
    with_value: bool,
) -> Any:
    """Compute `jacfwd` with `randomness="different"`, as a `vmap` of `jvp`.

    Each column draws its own random numbers, so the columns cannot share one primal computation.
    """
    positions = positions_of(argnums, len(args))
    primals = tuple(args[i] for i in positions)
    leaves, structure = trees.flatten_to_tensors(primals)
    checked_tangents(name, primals, primals)
    inputs = list(map(subclasses.plain, leaves))
    _check_dtypes(name, "inputs", [Type.of(x) for x in inputs], holomorphic)
    sizes = [x.numel() for x in inputs]
    if not sum(sizes):  # there is no column to take the value from
        return _jacobian(name, func, argnums, has_aux, chunk_size, holomorphic)(*args, **kwargs)

    def selected(*chosen: Any) -> Any:
        given = dict(zip(positions, chosen))
        return func(*[given.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    def column(position: Tensor) -> Any:
        units = (torch.arange(sum(sizes), device=position.device) == position).split(sizes)
        tangents = [unit.reshape(x.shape).to(x) for unit, x in zip(units, inputs)]
        value, change, *aux = jvp(
            selected, primals, trees.unflatten(structure, tangents), has_aux=has_aux
        )
        return change, [value, *aux] if with_value else aux

    def blocks(columns: Tensor) -> Any:
        parts = zip(columns.movedim(0, -1).split(sizes, -1), inputs)
        tree = trees.unflatten(structure, [y.reshape(y.shape[:-1] + x.shape) for y, x in parts])
        return tree[0] if isinstance(argnums, int) else tree

    every_column = vmap(column, randomness="different", chunk_size=chunk_size)
    columns, others = every_column(torch.arange(sum(sizes), device=inputs[0].device))
    found, outputs = trees.flatten_to_tensors(columns)
    _check_dtypes(name, "outputs", list(map(Type.of, found)), holomorphic)
    jacobian = trees.unflatten(outputs, [blocks(subclasses.plain(y)) for y in found])
    if not others:
        return jacobian
    extras, shape = trees.flatten_to_arrays(tuple(others) if len(others) > 1 else others[0])
    return jacobian, trees.unflatten(shape, [y[0] if trees.is_array(y) else y for y in extras])


def _check_dtypes(name: str, side: str, types: list[Type], holomorphic: bool) -> None:
    """Raise unless the "inputs" or "outputs" are all real, or all complex if `holomorphic`."""
    if holomorphic:
        require_complex(name, side, types)
        return
    for position, type in enumerate(types):
        if type.dtype.is_complex:
            problem = (
                f"{name}: Expected all {side} to be real, but leaf {position} is {type.dtype}."
            )
            advice = "Use torch.view_as_real, or vjp and jvp, or holomorphic=True if it applies."
            raise RuntimeError(located(problem, advice))
