"""What `vjp` and `linearize` keep for the linear function that they return."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, located
from plait.tracing.capture import Traced
from plait.tracing.execute.program import Program
from plait.transforms.inputs_outputs import with_outputs


def run_first_half(
    traced: Traced, forward: Graph, linear: Graph
) -> tuple[Sequence[Tensor], Callable[[Sequence[Tensor]], Sequence[Tensor]]]:
    """The function's results, and `linear` with the residuals of `forward` as its last inputs."""
    own = len(traced.graph.outputs)
    # An operand that is needed as it is, such as a weight, is held and not copied.
    operands = zip(forward.inputs[len(traced.floats) :], traced.operands)
    intact = {value: x for i, (value, x) in enumerate(operands) if i not in traced.written}
    held = [intact.get(value) for value in forward.outputs[own:]]
    forward = with_outputs(forward, (True,) * own + tuple(x is None for x in held))
    results, computed = _run_with_history(traced, forward)
    rest = iter(computed)
    residuals = [next(rest) if x is None else x for x in held]
    versions = [(x, _torch.version_of(x)) for x in held if x is not None]
    program = Program(linear, (), traced.backend)

    def apply(seeds: Sequence[Tensor]) -> Sequence[Tensor]:
        if any(_torch.version_of(x) != version for x, version in versions):
            problem = (
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation since the function was called."
            )
            raise RuntimeError(located(problem, "Pass a clone of it, or change it afterwards."))
        return program(*seeds, *residuals)

    return results, apply


def _run_with_history(traced: Traced, forward: Graph) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Under `no_grad` the residuals still get a history, since a later call may record."""
    is_paused = not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    if not is_paused or not any(x.requires_grad for x in traced.operands):
        return traced.run(forward)
    with torch.enable_grad():
        results, residuals = traced.run(forward)
    return [y.clone() for y in results], residuals
