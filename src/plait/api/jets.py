"""`jet`: higher derivatives along a curve, in Taylor mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.differentiated import Differentiated, with_classes
from plait.api.wrapper import in_dynamo_graph
from plait.ir import Flags, Graph, Type, build_graph, located
from plait.ir.memo import memoised
from plait.tracing.aten.sparse_tracers import is_sparse
from plait.tracing.capture import capture
from plait.tracing.core import subclasses, trees
from plait.tracing.core.inference_mode import autograd_enabled
from plait.tracing.core.trace import Traceable
from plait.tracing.core.tracer import require_static_shape
from plait.transforms.analysis import pick
from plait.transforms.taylor import Jet

_TITLE = "jet(f, primals, series)"
_FORM = "Write jet(f, (x,), ((dx, d2x, d3x),)), with one tuple of derivatives for each primal."


@_torch.never_compiled
def jet(
    func: Callable[..., Any], primals: Sequence[Any], series: Sequence[Sequence[Any]]
) -> tuple[Any, Any]:
    """Compute `func(*primals)`, and its first `k` derivatives along a curve (Taylor mode).

    Returns `(output, terms)`, where `terms[i]` is derivative `i + 1`. If the output is a pytree,
    `terms` is one like it, with such a list for each tensor. The cost is quadratic in `k`, where
    that of nested derivatives is exponential.

    Args:
        primals: The point on the curve: a tuple of the arguments, which are pytrees of tensors.
        series: For each primal, a tuple of its first `k` derivatives along the curve. Each is a
            pytree like that primal. Neither these nor `terms` are divided by factorials.

    Example:
        >>> x, one, zero = torch.tensor(2.0), torch.tensor(1.0), torch.tensor(0.0)
        >>> plait.jet(lambda x: x**3, (x,), ((one, zero, zero),))
        (tensor(8.), [tensor(12.), tensor(12.), tensor(6.)])
    """
    if torch.compiler.is_dynamo_compiling():
        return in_dynamo_graph(jet, (func, primals, series), {})
    if not callable(func):
        raise _error(f"Expected f to be a function, got {type(func).__name__}.", _FORM)
    order = _checked_order(primals, series)
    terms = [x for i, pair in enumerate(zip(primals, series)) for x in _checked_terms(i, *pair)]
    if not terms:
        raise _error("Expected primals to hold at least one Tensor.", _FORM)
    call = _TaylorCall(func, primals, order)
    graph = _jet_graph(call.traced.graph, call.wrt, call.of, order)
    results, found = call.traced.run(graph, terms)
    by_order = [with_classes(found[k::order], call.output_classes(results)) for k in range(order)]
    return call.like_output(results, results), call.output.fill_only(map(list, zip(*by_order)))


class _TaylorCall(Differentiated):
    """One call of `func`, traced for `order` derivatives with respect to all its arguments."""

    def __init__(self, func: Callable[..., Any], primals: Sequence[Any], order: int) -> None:
        def checked(*args: Any) -> Any:
            output = func(*args)
            if any(map(is_sparse, trees.flatten_to_tensors(output)[0])):
                raise _error(
                    "Expected f(*primals) to be dense.", "Return its values(), or to_dense()."
                )
            return output

        self.order = order
        super().__init__(_TITLE, checked, primals, {}, tuple(range(len(primals))), has_aux=False)
        if not self.output.leaves:
            raise self.error("Expected f to be a function that has non-empty output.")
        for leaf in pick(self.output.leaves, [not flag for flag in self.output.is_tensor]):
            problem = f"Expected f(*primals) to return only tensors, got {type(leaf).__name__}."
            raise self.error(problem, "Convert it with torch.as_tensor, or leave it out.")

    def _capture(self, body: Traceable, reverse: bool, forbids_draws: bool) -> list[Type]:
        def on_curve(*tracers: Tensor) -> Any:
            # A point on a curve is no leaf, so the function may write to it.
            return body(*[x.clone() for x in tracers])

        # The derivatives are autograd's, so the function is traced as for reverse mode.
        with autograd_enabled():
            self.traced = capture(on_curve, self.inputs, differentiated=True, order=self.order)
        return self.traced.graph.output_types


@memoised
def _jet_graph(graph: Graph, wrt: Flags, of: Flags, order: int) -> Graph:
    terms = [type for type in pick(graph.input_types, wrt) for _ in range(order)]
    return build_graph(Jet(graph, wrt, of, order).emit, graph.input_types + terms)


def _checked_order(primals: Any, series: Any) -> int:
    """Check that there is a series for each primal, and return their common length."""
    for name, given in ("primals", primals), ("series", series):
        if not isinstance(given, tuple | list):
            raise _error(f"Expected {name} to be a tuple, got {type(given).__name__}.", _FORM)
    if not primals:
        raise _error("Expected at least one primal.", _FORM)
    if len(series) != len(primals):
        problem = f"Expected one series for each of {len(primals)} primals, got {len(series)}."
        raise _error(problem, _FORM)
    for i, terms in enumerate(series):
        if not isinstance(terms, tuple | list):
            problem = f"Expected series[{i}] to be a tuple of terms, got {type(terms).__name__}."
            raise _error(problem, f"{_FORM} Split stacked terms with unbind().")
    lengths = [len(terms) for terms in series]
    if len(set(lengths)) > 1:
        problem = f"Expected all series to have the same length, got the lengths {lengths}."
        raise _error(problem, "Pad the shorter ones with zeros, from torch.zeros_like.")
    if not lengths[0]:
        raise _error("Expected at least one term in each series, but they are empty.", _FORM)
    return lengths[0]


def _checked_terms(position: int, primal: Any, terms: Sequence[Any]) -> list[Tensor]:
    """Check one primal and its series. Return the terms of its first leaf, of its second, ..."""
    points, structure = trees.flatten_to_tensors(primal)
    for point in points:
        _require_dense_tensor(f"primals[{position}]", point)
        if not Type.of(point).is_differentiable:
            problem = f"Expected primals[{position}] of floating point dtype, got {point.dtype}."
            raise _error(problem, "Convert it with .float(), or close over it.")
    columns = []
    for k, term in enumerate(terms):
        name, (found, own) = f"series[{position}][{k}]", trees.flatten_to_tensors(term)
        leaves = found if own == structure else None
        # Two trees that are prefixes of each other differ at most in the order of a dict's keys.
        if leaves is None and trees.broadcast_prefix(primal, own) is not None:
            leaves = trees.broadcast_prefix(term, structure)
        if leaves is None:
            problem = (
                f"Expected {name} to have the structure of its primal, "
                f"{trees.describe(structure)}, but got {trees.describe(own)}."
            )
            raise _error(
                problem, "A series is a tuple of terms, and each is a tree like the primal."
            )
        for leaf, point in zip(leaves, points):
            _require_like(name, leaf, point)
        columns.append(leaves)
    return [subclasses.plain(leaf) for row in zip(*columns) for leaf in row]


def _require_dense_tensor(name: str, leaf: Any) -> None:
    if not isinstance(leaf, Tensor):
        problem = f"Expected {name} to hold only tensors, got {type(leaf).__name__}."
        raise _error(problem, "Convert it with torch.as_tensor. For a zero, use torch.zeros_like.")
    if is_sparse(leaf):
        problem = f"Expected {name} to hold only dense tensors, got {leaf.layout}."
        raise _error(problem, "Pass its values, and build the sparse tensor inside the function.")
    require_static_shape(leaf)


def _require_like(name: str, term: Any, primal: Tensor) -> None:
    _require_dense_tensor(name, term)
    for field, got, wanted in zip(Type._fields, Type.of(term), Type.of(primal)):
        if got != wanted:
            problem = f"{name} has the {field} {got}, but its primal has the {field} {wanted}."
            advice = (
                "Use expand_as or reshape." if field == "shape" else "Convert it with .to(primal)."
            )
            raise _error(problem, advice)


def _error(problem: str, advice: str) -> RuntimeError:
    return RuntimeError(located(f"{_TITLE}: {problem}", advice))
