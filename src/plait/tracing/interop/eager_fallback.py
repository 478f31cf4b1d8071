"""The last resort: running the whole function on real tensors.

C++ that Python calls directly shows itself only by failing, somewhere inside the function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Source, Type, build_graph, user_source, warn_once
from plait.ir.source import is_library_file
from plait.ops.foreign import Callback, Foreign, history, tracked
from plait.tracing.core.real_tensors import needs_real_tensors
from plait.tracing.core.trace import tracing
from plait.tracing.execute.program import Program
from plait.tracing.rng.draws import refusal_to_draw

Body = Callable[..., tuple[Sequence[Tensor], Any]]


def should_run_eagerly(error: Exception) -> bool:
    """Whether tracing failed for want of storage, and no trace is left around this point."""
    if tracing.trace is not None or not needs_real_tensors(error) or _torch.is_making_fx():
        return False
    source, step = user_source(), error.__traceback__
    while step is not None:
        if not is_library_file(file := step.tb_frame.f_code.co_filename):
            source = Source(file, step.tb_lineno)
        step = step.tb_next
    _warn_of_real_run(source)
    return True


def _warn_of_real_run(source: Source | None) -> None:
    problem = "This needs real tensors, so the whole function runs as eager code, in a loop."
    advice = "The answer is right, but slow. In an autograd.Function only that part would loop."
    warn_once(problem, advice, source)


class _Recorded(Callback):
    """A call that has been made, with autograd's record of it."""

    name = "the function"

    def __init__(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.pinned, self.results = tuple(inputs), list(results)
        leaves = [node.variable for node in history(results) if hasattr(node, "variable")]
        leaves += [y for y in results if y.is_leaf and y.requires_grad]
        self.is_open = bool({*map(id, leaves)} - {*map(id, inputs)})

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self.results


def replayed(body: Body, arguments: Sequence[Tensor], is_differentiated: bool) -> Body:
    """Run `body` now, and return a body that stands for that run in a trace."""
    if not is_differentiated:
        results, static = body(*arguments)
    else:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [tracked(x) if Type.of(x).is_differentiable else x for x in arguments]
            results, static = body(*inputs)

    def stand_in(*tracers: Tensor) -> tuple[Sequence[Tensor], Any]:
        assert tracing.trace is not None
        tracing.trace.mark_single_use()
        if not is_differentiated:
            return results, static
        op = Foreign(_Recorded(inputs, results), tuple(map(Type.of, results)))
        return Program(build_graph(op.emit, map(Type.of, tracers)), (), None)(*tracers), static

    return stand_in


def run_in_loop(
    body: Body, batches: Sequence[Tensor], randomness: str
) -> list[tuple[Sequence[Tensor], Any]]:
    """`body` on each row of the `batches`. The first may always draw, as a lazy module does."""
    state, outcomes = torch.get_rng_state(), []
    for i in range(len(batches[0])):
        if randomness == "same":
            torch.set_rng_state(state)
        outcomes.append(body(*[x[i] for x in batches]))
        if randomness == "error" and not torch.equal(state, state := torch.get_rng_state()) and i:
            raise refusal_to_draw("vmap")
    return outcomes
