"""The last fallback: running the whole function eagerly, on real tensors.

For example, a C++ function that Python calls directly is invisible to plait until it fails on a
tracer. By then the call cannot be isolated as a foreign node.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from plait import _torch
from plait.ir import Source, Type, build_graph, user_source, warn_once
from plait.ir.source import is_library_file
from plait.ops.foreign import Callback, Foreign, history, tracked
from plait.tracing.core.real_tensors import NeedsRealTensors, needs_real_tensors
from plait.tracing.core.trace import Traceable, tracing
from plait.tracing.execute.program import Program
from plait.tracing.interop.eager_calls import recorded_functions
from plait.tracing.rng.eager_draws import DrawWatcher


def should_run_eagerly(error: Exception) -> bool:
    """Return whether to run the function eagerly after `error`, and if so warn.

    That is so if it needs real tensors, and neither plait nor `make_fx` is tracing around it.
    """
    if tracing.trace is not None or not needs_real_tensors(error) or _torch.is_making_fx():
        return False
    source, step = user_source(), error.__traceback__
    while step is not None:
        if not is_library_file(file := step.tb_frame.f_code.co_filename):
            source = Source(file, step.tb_lineno)
        step = step.tb_next
    _warn_of_real_run(
        source, str(error).partition("\n")[0] if type(error) is NeedsRealTensors else ""
    )
    return True


def _warn_of_real_run(source: Source | None, reason: str) -> None:
    problem = "This needs real tensors, so the whole function runs as eager code, in a loop."
    advice = "The answer is right, but slow. In an autograd.Function only that part would loop."
    warn_once(f"{problem} {reason}".strip(), advice, source)


class _RecordedCall(Callback):
    """Returns the results of a call that was made already, with their autograd history."""

    name = "the function"

    def __init__(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], edges: Sequence[GradientEdge]
    ) -> None:
        self.recorded_inputs, self.results = tuple(inputs), list(results)
        self.function_inputs = tuple(edges)
        leaves = [node.variable for node in history(results) if hasattr(node, "variable")]
        leaves += [y for y in results if y.is_leaf and y.requires_grad]
        self.has_other_leaves = bool({*map(id, leaves)} - {*map(id, inputs)})

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self.results


def replayed(
    body: Traceable,
    arguments: Sequence[Tensor],
    is_differentiated: bool,
    forbids_draws: bool = False,
) -> Traceable:
    """Run `body` now on real tensors, and return a body that replays that run in a trace."""
    with DrawWatcher("jacfwd").watching() if forbids_draws else contextlib.nullcontext():
        if not is_differentiated:
            results, static = body(*arguments)
        else:
            with torch.inference_mode(False), torch.enable_grad(), recorded_functions() as edges:
                inputs = [tracked(x) if Type.of(x).is_differentiable else x for x in arguments]
                with torch.autograd.set_multithreading_enabled(False):  # `edges` is this thread's
                    results, static = body(*inputs)
        _torch.make_twice_differentiable(history(results))

    def stand_in(*tracers: Tensor) -> tuple[Sequence[Tensor], Any]:
        assert tracing.trace is not None
        tracing.trace.mark_single_use()
        if not is_differentiated:
            return results, static
        op = Foreign(_RecordedCall(inputs, results, edges), tuple(map(Type.of, results)))
        return Program(build_graph(op.emit, map(Type.of, tracers)), (), None)(*tracers), static

    return stand_in


def run_in_loop(
    body: Traceable, batches: Sequence[Tensor], randomness: str
) -> list[tuple[Sequence[Tensor], Any]]:
    """Run `body` on each row of `batches`, and return what each call returned."""
    watcher, outcomes = DrawWatcher("vmap" if randomness == "error" else None), []
    for i in range(len(batches[0])):
        watcher.starts.rewind()
        with contextlib.nullcontext() if randomness == "different" else watcher.watching():
            outcomes.append(body(*[x[i] for x in batches]))
    return outcomes
