"""Looking inside transformed and compiled functions."""

from contextlib import AbstractContextManager
from typing import Any

from plait import _torch
from plait.ir import located
from plait.jit import monitor
from plait.tracing.printing import print_line

__all__ = ["eager", "print"]


@_torch.hidden_from_dynamo
def print(format: str, /, *values: Any, **named: Any) -> None:
    """Print `format.format(*values, **named)` on every call and for every example, in order.

    It works under every transform, compiled or not. In a branch or a loop, only the examples that
    get there print. A tensor with one element is formatted as a number.

    Example:
        >>> def double(x):
        ...     plait.debug.print("x is {:.1f}", x)
        ...     return 2 * x
        >>> doubled = plait.compile(plait.vmap(double))(torch.tensor([1.0, 2.0]))
        x is 1.0
        x is 2.0
    """
    if not isinstance(format, str):
        problem = f"debug.print: expected a format string, got {type(format).__name__}."
        raise TypeError(located(problem, 'Write debug.print("{}", x).'))
    print_line(format, values, named)


def eager() -> AbstractContextManager[None]:
    """Return a context in which compiled functions run their Python, as if they were not compiled.

    It holds for the current thread. `PLAIT_COMPILE=0` does the same for a whole process.

    Example:
        >>> @plait.compile
        ... def double(x):
        ...     print("running")
        ...     return 2 * x
        >>> with plait.debug.eager():
        ...     results = [double(torch.ones(2)) for _ in range(2)]
        running
        running
    """
    return monitor.eager()
