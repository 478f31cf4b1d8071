"""`cond` and `switch`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from plait import _torch
from plait.api.bodies import (
    as_predicate,
    call_without_writes,
    common_types,
    fall_back,
    format_tree,
    mismatch_error,
    require_functions,
    require_tuple,
    same_leaves,
    same_structure,
    take_tensors_like,
)
from plait.ir import Graph, Type, build_graph, inline, located, user_source
from plait.ir.errors import ConcretizationError
from plait.ops.pointwise import to_device
from plait.tracing.bodies import NeedsPython, call_bodies, is_recording, trace_body
from plait.tracing.capture import Traced
from plait.tracing.core import trees
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.execute.concretization import evaluate
from plait.transforms.control.closure_conversion import switch_graph


@_torch.hidden_from_dynamo
def cond(
    pred: bool | Tensor,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """Compute `true_fn(*operands) if pred else false_fn(*operands)` as one traceable operation.

    Under `vmap` each example takes its own branch without the batch being split, and a NaN in the
    other branch affects neither values nor derivatives. Under `compile` one trace serves both
    outcomes.

    Args:
        pred: A bool, or a tensor with one element.
        true_fn, false_fn: May close over tensors and modules, and may return an operand but not
            write to one. Their results must agree in structure, and also in shape and dtype if
            `pred` is batched or the call is compiled.
        operands: A tuple of tensors, containers or anything else.

    Example:
        >>> def root(x):
        ...     return plait.cond(x > 0, torch.sqrt, torch.zeros_like, (x,))
        >>> plait.vmap(plait.grad(root))(torch.tensor([4.0, -1.0]))
        tensor([0.2500, 0.0000])
    """
    branches = {"false_fn": false_fn, "true_fn": true_fn}
    return _choose("cond", as_predicate("cond", "pred", pred), branches, operands)


@_torch.hidden_from_dynamo
def switch(
    index: int | Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any] = ()
) -> Any:
    """Compute `branches[index](*operands)`, with `index` clamped into range.

    The branches and the operands follow the rules of `cond`.

    Example:
        >>> def choose(i, x):
        ...     return plait.switch(i, [torch.neg, torch.square], (x,))
        >>> plait.vmap(choose)(torch.tensor([0, 1, 7]), torch.tensor([2.0, 3.0, 4.0]))
        tensor([-2.,  9., 16.])
    """
    named = {f"branch {i}": branch for i, branch in enumerate(branches)}
    if not named:
        raise ValueError(located("switch: there must be at least one branch."))
    if isinstance(index, Tensor):
        if index.numel() != 1 or index.is_floating_point() or index.is_complex():
            problem = f"switch: the index must be one integer, got {Type.of(index)}."
            raise RuntimeError(located(problem, "To choose for each row, use vmap."))
        index = index.reshape(()).long().clamp(0, len(named) - 1)
    elif hasattr(index, "__index__"):
        index = min(max(int(index), 0), len(named) - 1)
    else:
        raise RuntimeError(located(f"switch: the index must be an int or a tensor, got {index!r}."))
    return _choose("switch", index, named, operands)


def _choose(title: str, index: int | Tensor, branches: dict[str, Any], operands: Any) -> Any:
    """Run the branch at `index`. Inside a trace, record all branches as one op if possible."""
    require_functions(title, branches)
    require_tuple(title, "operands", operands)
    functions = list(branches.values())

    def in_python() -> Any:
        return call_without_writes(title, functions[int(index)], *operands)

    if not isinstance(index, Tensor):
        return in_python()
    if not is_recording():
        result = in_python()
        _check_other_branches(title, branches, int(index), operands, result)
        return result

    tensors, skeleton = trees.take_tensors(operands)
    traces: list[Traced] = []
    for function in functions:
        like = traces[0].static.structure if traces else None
        traced = trace_body(title, _body(function, skeleton, like), tensors)
        if isinstance(traced, NeedsPython):
            return fall_back(title, traced, in_python)
        traces.append(traced)
    first, (first_name, *names) = traces[0], branches
    types = first.graph.output_types
    for name, other in zip(names, traces[1:]):
        sides = {first_name: _result_of(first), name: _result_of(other)}
        if not same_structure(first.static, other.static):
            raise mismatch_error(f"{title}: the branches differ in structure.", sides)
        if first.static.structure != other.static.structure:
            reason = NeedsPython("returns a tensor with its own class or attributes", user_source())
            return fall_back(title, reason, in_python)
        if types != other.graph.output_types:
            if _is_known(tracing.trace, index):
                return in_python()
            if (common := common_types(types, other.graph.output_types)) is None:
                raise mismatch_error(f"{title}: the branches differ in shape or dtype.", sides)
            types = common
    if not all(same_leaves(first.static, other.static) for other in traces):
        reason = NeedsPython("returns a Python value of its own", user_source())
        return fall_back(title, reason, in_python)
    for traced in traces:
        traced.graph = _with_results_on_devices(traced.graph, types)
    return first.static.fill(call_bodies(switch_graph, [index, *tensors], traces, len(tensors)))


def _body(function: Callable[..., Any], operands: trees.Skeleton, like: trees.Structure) -> Any:
    return lambda *tracers: take_tensors_like(function(*operands.fill(tracers)), like)


def _with_results_on_devices(graph: Graph, types: list[Type]) -> Graph:
    if graph.output_types == types:
        return graph
    return build_graph(
        lambda *xs: [to_device(y, type.device) for y, type in zip(inline(graph, xs), types)],
        graph.input_types,
    )


def _result_of(traced: Traced) -> str:
    return format_tree(traced.static, traced.graph.output_types)


def _is_known(trace: Trace | None, index: Tensor) -> bool:
    """Whether `index` has one concrete value: it is not batched, and no trace is reused."""
    if trace is None or any(level.options.is_reused for level in trace.lineage()):
        return False
    try:
        return not evaluate(trace, index).levels
    except ConcretizationError:
        return False


def _check_other_branches(
    title: str, branches: dict[str, Any], taken: int, operands: Any, result: Any
) -> None:
    """Raise if a branch that was not taken returns another structure than `result`.

    Outside a transform only one branch runs, so the others are traced to find their structure.
    """
    (tensors, skeleton), (results, expected) = map(trees.take_tensors, (operands, result))
    names = list(branches)
    for name in names[:taken] + names[taken + 1 :]:
        try:
            body = _body(branches[name], skeleton, expected.structure)
            traced = trace_body(title, body, tensors, _refuse_draw)
        except Exception:  # a branch that is not taken need not be able to run
            continue
        if isinstance(traced, Traced) and not same_structure(expected, traced.static):
            sides = {
                names[taken]: format_tree(expected, map(Type.of, results)),
                name: _result_of(traced),
            }
            raise mismatch_error(f"{title}: the branches differ in structure.", sides)


def _refuse_draw(*_: Any) -> Tensor:
    raise ConcretizationError  # a draw would advance the random generator
