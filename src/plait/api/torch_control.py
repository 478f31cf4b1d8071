"""Redirect PyTorch's `cond`, `while_loop`, `scan` and `map` to plait's inside a transform."""

from collections.abc import Callable
from typing import Any

from plait import _torch
from plait.api.branches import cond
from plait.api.loops import scan, while_loop
from plait.ir import located
from plait.tracing.core.modes import before_first_trace
from plait.tracing.core.trace import tracing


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
