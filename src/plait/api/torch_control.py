"""Redirect PyTorch's `cond`, `while_loop`, `scan` and `map` to plait's inside a transform."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from plait import _torch
from plait._torch import control_flow
from plait.api.branches import cond
from plait.api.loops import scan, while_loop
from plait.ir import located
from plait.tracing.core.modes import Recording, before_first_trace, overrides
from plait.tracing.core.trace import Trace, tracing


def _map(fn: Callable[[Any], Any], xs: Any) -> Any:
    return scan(lambda _, x: (None, fn(x)), None, xs)[1]


_STAND_INS: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map": _map,
}


def _stand_in(name: str, *args: Any) -> Any:
    if name not in _STAND_INS:
        problem = f"plait does not support PyTorch's higher-order operator in {name} here."
        raise NotImplementedError(located(problem, "Express it with plait.scan or a Python loop."))
    return _STAND_INS[name](*args)


@before_first_trace
def _intercept() -> None:
    # PyTorch's operators would start Dynamo, which cannot trace plait's tracers.
    _torch.intercept_control_flow(lambda: tracing.trace is not None, _stand_in)


def _graph_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    return cond(pred if isinstance(pred, Tensor) else bool(pred), true_fn, false_fn, operands)


def _graph_while_loop(test: Any, step: Any, carries: Any, constants: Any) -> Any:
    return while_loop(lambda *xs: test(*xs, *constants), lambda *xs: step(*xs, *constants), carries)


def _graph_scan(step: Any, carries: Any, stacks: Any, constants: Any) -> Any:
    def split(carries: Any, rows: Any) -> tuple[Any, Any]:
        results = tuple(step(*carries, *rows, *constants))
        return results[: len(carries)], results[len(carries) :]

    last, results = scan(split, tuple(carries), tuple(stacks))
    return *last, *results


def _graph_map(function: Any, stacks: Any, constants: Any) -> Any:
    return _map(lambda rows: function(*rows, *constants), tuple(stacks))


# The operators as an fx graph calls them: on flat lists, with what the bodies capture at the end.
_GRAPH_STAND_INS: dict[Any, Callable[..., Any]] = {
    control_flow.fx_cond: _graph_cond,
    control_flow.fx_while_loop: _graph_while_loop,
    control_flow.fx_scan: _graph_scan,
    control_flow.fx_map: _graph_map,
}


@overrides(*_GRAPH_STAND_INS)
def _call_in_graph(trace: Trace, operator: Any, *args: Any) -> Any:
    with Recording(trace):
        return _GRAPH_STAND_INS[operator](*args)
