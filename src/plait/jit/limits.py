"""What keeps a trace from being reused, or what its reuse will miss, and the warnings of both."""

import re
from collections import deque
from typing import NamedTuple

from torch import Tensor

from plait import _torch
from plait.ir import user_source, warn_once
from plait.jit.entry import CacheEntry
from plait.jit.reasons import Cause, Reason
from plait.tracing.capture import Traced
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.guards.code_watcher import Reads
from plait.tracing.guards.snapshot import CallFindings
from plait.tracing.rng.draws import may_reseed

_UNGUARDED = (
    "compile: the function reads {}. No guard can see that change, so later calls reuse what this "
    "call read.",
    "If the result depends on it, read it outside the function and pass the value in.",
)
_SLOW_GUARD = (
    "compile: the function reads `{}`, which is so large that checking it slows each call.",
    "Keep it in a tensor, or pass in the part that the function needs.",
)
_KEPT_TENSOR = (
    "compile: the function stores a tensor outside itself, which later calls will not do.",
    "That tensor will keep this call's value. If you read it, return it or use copy_() instead.",
)
_REPORTING = re.compile(r"tqdm\.(update|set_|write)|Progress\.(update|advance)")


class Obstacle(NamedTuple):
    """Why a trace is valid for one call only."""

    problem: str
    cure: str = ""  # if there is none, the warning waits until tracing has stopped paying
    patience: int = 1  # how many traces in a row must meet it before the warning

    def reason(self) -> Reason:
        """Return the reason for the next call's trace."""
        return Reason(Cause.SINGLE_USE if self.cure else Cause.FALLBACK, self.problem, self.problem)

    def warning(self) -> tuple[str, str]:
        problem = f"compile: {self.problem}, so each call needs its own trace."
        return problem, f"The answer is right, but slow. {self.cure}"


# A function may change its state on its first calls, to set it up.
SETTLING_CALLS = 3


def obstacle_to_reuse(traced: Traced, found: CallFindings, codes: Reads) -> Obstacle | None:
    """Return why `traced`, which ran `codes`, is valid for this call only. None if it is not."""
    # A later call could not put its results into an object that is not a known container.
    if traced.escaped and (holder := traced.static.opaque_leaf()) is not None:
        problem = f"the function returns tensors inside a {type(holder).__name__}"
        return Obstacle(problem, "Return them in a tuple, a dict or a dataclass.")
    if _torch.has_user_function_mode():
        problem = "a TorchFunctionMode must see every call"
        return Obstacle(problem, "Enter the mode inside the compiled function.")
    # A trace that changed what it read is wrong for the new state. For the old state, it would not
    # repeat the change.
    if (change := found.change) is not None:
        if traced.has_guards and any(code.co_qualname == "LBFGS.step" for code in codes):
            problem = "LBFGS branches on the values of tensors, and changes its state"
            return Obstacle(
                problem, "Compile only the loss that its closure calls.", SETTLING_CALLS
            )
        if traced.escaped and isinstance(change.new, Tensor | list | deque):
            problem = "the function replaces a tensor that it reads, or adds to a list of them"
            cure = "Update the tensor in place, or pass it in and return it."
        else:
            problem = "the function changes Python state that it reads"
            cure = "Make the change outside the function, or keep it in a tensor."
        return Obstacle(f"{problem} (`{change.name}`)", cure, SETTLING_CALLS)
    if any(x.is_random for x in traced.draws.values()) and may_reseed(codes):
        return Obstacle("the function may seed a random generator")
    if traced.is_single_use or not found.is_repeatable:
        return Obstacle("each of its traces is valid for one call only")
    return None


def obstacle_in_operands(traced: Traced, entry: CacheEntry) -> Obstacle | None:
    """Return why the tensors that `traced` reads keep it from being cached, or None."""
    if any(isinstance(x, Tracer) for x in entry.captured):
        return Obstacle("it captures a tensor of the uncompiled transform around it")
    # Only an outermost trace is sure to have its guards in its graph.
    if traced.has_guards and tracing.trace is not None:
        return Obstacle("Python reads a tensor's value, inside an uncompiled transform")
    if not entry.knows_its_aliases:
        return Obstacle("it writes to a tensor that shares memory with another one that it reads")
    return None


def warn_of_limits(found: CallFindings, traced: Traced, reports: set[str]) -> None:
    """Warn of what later calls that reuse this trace will miss, or will be slow to check.

    `reports` has the functions of loggers and progress bars that ran.
    """
    if name := next(filter(_REPORTING.match, sorted(reports)), None):
        problem = f"compile: the function calls {name}, which it does only when it is traced."
        warn_once(problem, "Call it outside the function, or use plait.debug.print.", user_source())
    if found.stored(found.unrepeated(traced.escaped)):
        warn_once(*_KEPT_TENSOR, user_source())
    for (problem, advice), names in (_UNGUARDED, found.unguarded), (_SLOW_GUARD, found.slow):
        for name in names:
            warn_once(problem.format(name), advice, user_source())
