"""`grad`, `grad_and_value`, `vjp`, `jvp` and `linearize`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.differentiated import (
    Argnums,
    Differentiated,
    require_complex,
    sparse_holomorphic_error,
    with_classes,
)
from plait.api.eager_gradients import NeedsTrace, TapedCall, history_of
from plait.api.residuals import run_and_save_residuals
from plait.api.sparse_derivatives import SparseCall, as_dense, differentiate
from plait.api.wrapper import P, in_dynamo_graph, transform
from plait.api.wrapping import transformed
from plait.ir import Type, located
from plait.ops.anomaly import checked_for_nan
from plait.tracing.core import subclasses, trees
from plait.tracing.core.generators import GeneratorStates, default_generators
from plait.tracing.core.tracer import require_static_shape
from plait.transforms.analysis import outputs_depending_on
from plait.transforms.control.checkpointing import split_vjp_with_checkpoints
from plait.transforms.derivatives import jvp_graph, split_jvp
from plait.transforms.jacobians import holomorphic_jacobian_graph
from plait.transforms.laplacian.hessian_traces import jacobian_graph
from plait.transforms.simplify import simplify

_GRAD = "grad_and_value(f)(*args)"
_SCALAR_ADVICE = "Sum the result, or use jacrev or vjp."


@transform
def grad(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    holomorphic: bool = False,
) -> Callable[P, Any]:
    """Return a function that computes the gradient of `func`, which returns a real scalar.

    The gradient has the pytree structure and the shapes of the differentiated argument.

    Args:
        argnums: Which argument to differentiate. A tuple gives a tuple of gradients.
        has_aux: Whether `func` returns `(scalar, aux)`. The result is then `(gradient, aux)`.
        holomorphic: Whether to return the complex derivative, not conjugated. The argument and the
            scalar must then be complex. That `func` is holomorphic is assumed, and not checked.

    Example:
        >>> plait.grad(lambda x: x.square().sum())(torch.tensor([1.0, 2.0]))
        tensor([2., 4.])
        >>> plait.grad(lambda z: z * z, holomorphic=True)(torch.tensor(1 + 2j))
        tensor(2.+4.j)
    """

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _gradient(func, args, kwargs, argnums, has_aux, holomorphic, with_value=False)

    return transformed(func, apply)


@transform
def grad_and_value(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    holomorphic: bool = False,
) -> Callable[P, tuple[Any, Any]]:
    """Like `grad`, but the result is `(gradient, value)`, or `(gradient, (value, aux))`.

    Example:
        >>> plait.grad_and_value(lambda x: x.square().sum())(torch.tensor([1.0, 2.0]))
        (tensor([2., 4.]), tensor(5.))
    """

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _gradient(func, args, kwargs, argnums, has_aux, holomorphic, with_value=True)

    return transformed(func, apply)


def _gradient(
    func: Any,
    args: Any,
    kwargs: Any,
    argnums: Argnums,
    has_aux: bool,
    holomorphic: bool,
    with_value: bool,
) -> Any:
    """Return the result of one call of `grad`, or of `grad_and_value`."""
    skip = int(not with_value)
    call: Any = None
    history = None if holomorphic else history_of(func, (*args, *kwargs.values()))
    if history and history.uses_autograd:
        states = GeneratorStates(default_generators())
        try:
            call = TapedCall(_GRAD, func, args, kwargs, argnums, has_aux)
            _require_scalar(call, holomorphic)
            results, gradients = call.gradient(skip)
        except NeedsTrace:
            history.uses_autograd, call = False, None
            states.rewind()
    if call is None:
        watched = history.watching(func) if history else func
        call = differentiate(_GRAD, watched, args, kwargs, argnums, has_aux)
        if isinstance(call, SparseCall):
            if holomorphic:
                raise sparse_holomorphic_error(_GRAD)
            return call.gradient(with_value=with_value)
        _require_scalar(call, holomorphic)
        if history:
            history.note(call.traced)
        graph_of = holomorphic_jacobian_graph if holomorphic else jacobian_graph
        graph = graph_of(call.traced.graph, call.wrt, call.of, reverse=True)
        results, gradients = call.traced.run(graph, skip=skip)
    if not with_value:
        return call.with_aux(call.like_inputs(gradients), results)
    value = call.with_aux(call.like_output(results, results), results[1:])
    return call.like_inputs(gradients), value


def _require_scalar(call: Differentiated, holomorphic: bool) -> None:
    if call.output.structure is not None or not call.output.count:
        got = type(call.output.fill([torch.empty(0)] * call.output.count)).__name__
        advice = "Return one scalar, and anything else as aux with has_aux=True."
        raise call.error(f"Expected f(*args) to return a Tensor, got {got}.", advice)
    (output,) = call.output_types
    if output.shape:
        problem = f"Expected f(*args) to return a scalar Tensor, got shape {output.shape}."
        raise call.error(problem, _SCALAR_ADVICE)
    if holomorphic:
        require_complex(_GRAD, "inputs", map(Type.of, call.inputs))
        require_complex(_GRAD, "outputs", call.output_types)
    elif output.dtype.is_complex:
        problem = "a gradient exists only for real scalar outputs, and f(*args) is complex."
        advice = "Take its real part or its modulus, or use vjp, or holomorphic=True if it applies."
        raise call.error(problem, advice)


@_torch.hidden_from_dynamo
def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Compute `func(*primals)`, and a function for its vector-Jacobian products (reverse mode).

    Returns `(output, vjp_fn)`, or with `has_aux` `(output, vjp_fn, aux)`. `vjp_fn(cotangents)`
    takes a pytree like the output and returns a tuple like `primals`. It may be called any number
    of times.

    Example:
        >>> output, vjp_fn = plait.vjp(torch.square, torch.tensor([1.0, 2.0]))
        >>> vjp_fn(torch.tensor([1.0, 10.0]))
        (tensor([ 2., 40.]),)
    """
    if not primals:
        raise RuntimeError(located("vjp(f, *primals): Expected at least one primal."))
    call = differentiate("vjp(f, *primals)", func, primals, {}, _all(primals), has_aux)
    if isinstance(call, SparseCall):
        return call.vjp()
    call.require_tensor_outputs(differentiable=True)
    results, transposed = run_and_save_residuals(
        call.traced, *split_vjp_with_checkpoints(call.traced.graph, call.wrt, call.of)
    )
    inputs, output, types = call.input_structure, call.output, call.output_types
    # `vjp_fn` keeps no plain primal alive.
    models = [None if subclasses.is_plain(x) else x for x in call.inputs]

    @_torch.hidden_from_dynamo
    def vjp_fn(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        seeds, structure = trees.flatten_to_tensors(cotangents)
        if structure != output.structure:
            problem = (
                "Expected pytree structure of cotangents to be the same as that of the outputs, "
                f"but got {trees.describe(structure)} and {trees.describe(output.structure)}."
            )
            raise RuntimeError(located(problem))
        with torch.set_grad_enabled(
            torch.is_grad_enabled() if create_graph is None else create_graph
        ):
            seeds = [_conformed("cotangent", "output", *pair) for pair in zip(seeds, types)]
            found = zip(models, map(checked_for_nan, transposed([*map(as_dense, seeds)])))
            return trees.unflatten(
                inputs, [g if x is None else subclasses.like_gradient(x, g) for x, g in found]
            )

    result = call.like_output(results, results), vjp_fn
    return (*result, call.aux.fill(results[output.count :])) if has_aux else result


@_torch.never_compiled
def jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Compute `func(*primals)`, and its Jacobian times `tangents` (forward mode).

    `primals` and `tangents` are tuples of the same structure and shapes. Returns
    `(output, tangent)`, or with `has_aux` `(output, tangent, aux)`. With `strict`, an output that
    does not depend on the primals is an error.

    Example:
        >>> x, v = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 0.0])
        >>> plait.jvp(torch.square, (x,), (v,))
        (tensor([1., 4.]), tensor([2., 0.]))
    """
    if torch.compiler.is_dynamo_compiling():
        options = {"strict": strict, "has_aux": has_aux}
        return in_dynamo_graph(jvp, (func, primals, tangents), options)
    title = "jvp(f, primals, tangents)"
    seeds = checked_tangents(title, primals, tangents)
    call = differentiate(title, func, primals, {}, _all(primals), has_aux, seeds, reverse=False)
    if isinstance(call, SparseCall):
        return call.jvp(tangents, strict)
    seeds = [*map(as_dense, seeds)]
    call.require_tensor_outputs(differentiable=False)
    count = call.output.count
    if strict and not all(outputs_depending_on(simplify(call.traced.graph), call.wrt)[:count]):
        raise call.error("The output of f is independent of the inputs, which strict=True forbids.")
    results, changes = call.traced.run(jvp_graph(call.traced.graph, call.wrt, call.of), seeds)
    result = call.like_output(results, results), call.like_output(changes, results)
    return (*result, call.aux.fill(results[count:])) if has_aux else result


@_torch.hidden_from_dynamo
def linearize(func: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[..., Any]]:
    """Compute `func(*primals)`, and a function for its Jacobian-vector products.

    Returns `(output, jvp_fn)`. Whatever does not depend on the tangents is computed once and
    saved, so `jvp_fn(*tangents)` does less work than another call of `jvp`.

    Example:
        >>> output, jvp_fn = plait.linearize(torch.square, torch.tensor([1.0, 2.0]))
        >>> jvp_fn(torch.ones(2))
        tensor([2., 4.])
    """
    title = "linearize(f, *primals)"
    checked_tangents(title, primals, primals)
    call = differentiate(title, func, primals, {}, _all(primals), False, reverse=False)
    if isinstance(call, SparseCall):
        return call.linearize()
    call.require_tensor_outputs(differentiable=False)
    results, linear = run_and_save_residuals(
        call.traced, *split_jvp(call.traced.graph, call.wrt, call.of)
    )
    inputs, output, types = call.input_structure, call.output, list(map(Type.of, call.inputs))
    classes = call.output_classes(results)

    @_torch.hidden_from_dynamo
    def jvp_fn(*tangents: Any) -> Any:
        seeds, structure = trees.flatten_to_tensors(tangents)
        if structure != inputs or not all(isinstance(seed, Tensor) for seed in seeds):
            problem = (
                f"Expected the tangents, {trees.describe(structure)}, to be tensors and to have "
                f"the same argspec as the primals, {trees.describe(inputs)}."
            )
            raise RuntimeError(located(f"{title}: {problem}"))
        for i, (seed, like) in enumerate(zip(seeds, types)):
            for name, got, wanted in zip(Type._fields, Type.of(seed), like):
                if got != wanted:
                    problem = f"tangent {i} in flattened pytree doesn't match the {name}"
                    raise RuntimeError(
                        located(f"{title}: {problem} of its primal: {got}, not {wanted}.")
                    )
        seeds = [*map(as_dense, seeds)]
        return output.fill(with_classes(linear([*map(subclasses.plain, seeds)]), classes))

    return call.like_output(results, results), jvp_fn


def checked_tangents(title: str, primals: Any, tangents: Any) -> list[Tensor]:
    """Check `tangents` against `primals`, and return its leaves in their primals' dtypes."""
    if not isinstance(primals, tuple):
        problem = f"{title}: Expected primals to be a tuple, got {type(primals).__name__}."
        raise RuntimeError(located(problem, "Write one argument as (x,)."))
    (points, structure), (seeds, other) = (
        trees.flatten_to_tensors(primals),
        trees.flatten_to_tensors(tangents),
    )
    if structure != other:
        problem = (
            f"{title}: Expected primals and tangents to have the same python structure, but got "
            f"{trees.describe(structure)} and {trees.describe(other)}."
        )
        raise RuntimeError(located(problem))
    if not points:
        raise RuntimeError(located(f"{title}: Expected primals to hold at least one Tensor."))
    for leaf in points + seeds:
        if not isinstance(leaf, Tensor):
            problem = f"{title}: Expected primals and tangents to only contain Tensors"
            raise RuntimeError(located(f"{problem}, got {type(leaf).__name__}."))
    for point in points:
        require_static_shape(point)
        if not Type.of(point).is_differentiable:
            problem = f"{title}: Expected primals of floating point dtype, got {point.dtype}."
            raise RuntimeError(located(problem, "Close over what is not differentiated."))
    return [_conformed("tangent", "primal", t, Type.of(x)) for t, x in zip(seeds, points)]


def _conformed(role: str, partner: str, seed: Any, like: Type) -> Tensor:
    """Check the shape of a tangent or cotangent, and convert it to the dtype and device of `like`.

    `role` and `partner` name the two in error messages.
    """
    if not isinstance(seed, Tensor) or seed.shape != like.shape:
        got = f"shape {tuple(seed.shape)}" if isinstance(seed, Tensor) else type(seed).__name__
        problem = (
            f"Mismatch in shape: a {role} has {got}, but its {partner} has shape {like.shape}."
        )
        raise RuntimeError(located(problem))
    seed = subclasses.plain(seed)
    if seed.dtype.is_complex and not like.dtype.is_complex:
        raise RuntimeError(located(f"A {role} has {seed.dtype}, but its {partner} is real."))
    return seed if Type.of(seed) == like else seed.to(like.device, like.dtype)


def _all(primals: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(range(len(primals)))
