"""The residuals that `vjp` and `linearize` save for the linear function that they return."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, located
from plait.tracing.capture import Traced
from plait.tracing.execute.program import Program
from plait.transforms.inputs_outputs import with_outputs


def run_and_save_residuals(
    traced: Traced, forward: Graph, linear: Graph
) -> tuple[Sequence[Tensor], Callable[[Sequence[Tensor]], Sequence[Tensor]]]:
    """Run `forward`, and return the function's results and a function that runs `linear`.

    `forward` returns the results and then the residuals. `linear` takes tangents or cotangents and
    then the residuals.
    """
    own = len(traced.graph.outputs)
    # A residual that is an unmodified operand, such as a weight, is saved without a copy.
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
    """Run `forward` so that the residuals have an autograd history even under `no_grad`.

    The linear function may be called later with grad enabled.
    """
    is_paused = not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    if not is_paused or not any(x.requires_grad for x in traced.operands):
        return traced.run(forward)
    with torch.enable_grad():
        results, residuals = traced.run(forward)
    return [y.clone() for y in results], residuals
