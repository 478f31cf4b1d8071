"""Backward hooks in a second derivative that PyTorch's autograd takes from outside.

Such a pass may come back to one call twice, through its results and through its gradients. A hook
then sees two parts where the loop shows it their sum, which is right only if the hook is linear.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, located
from plait.ir.memo import memoised
from plait.transforms.batching import Loop
from plait.transforms.custom import Custom
from plait.transforms.simplify import simplify

# The name of the rules that replay autograd's own backward pass.
TAPE = "autograd"


@memoised
def has_hooks(graph: Graph) -> bool:
    ops = [node.op for node in simplify(graph).nodes]
    if any(isinstance(op, Custom) and op.rules.name == TAPE for op in ops):
        return True
    return any(has_hooks(op.body) for op in ops if isinstance(op, Loop))


class Revisits:
    """Remembers the latest backward pass that went through a call's gradients."""

    latest: int | None = None

    def watch(self, gradients: Sequence[Tensor]) -> None:
        for node in filter(None, (g.grad_fn for g in gradients)):
            node.register_prehook(self._note)

    def _note(self, cotangents: Any) -> None:
        self.latest = _torch.backward_pass_number()

    def is_now(self) -> bool:
        return self.latest == _torch.backward_pass_number()


def require_linear(pullback: Callable[..., Sequence[Tensor]], seeds: Sequence[Any]) -> None:
    """A power of two scales a linear map exactly, and a large negative one meets any clipping."""
    scale = -16 if any(seed.dtype == torch.float16 for seed in seeds) else -1024
    with torch.no_grad():
        probes = [seed + (seed == 0) for seed in seeds]
        pairs = zip(pullback(*probes), pullback(*[scale * probe for probe in probes]))
        if all(torch.allclose(scale * a, b, equal_nan=True) for a, b in pairs):
            return
    problem = (
        "torch.autograd cannot take this second derivative through a non-linear backward hook."
    )
    advice = "Take the first derivative with plait.grad or grad_and_value, inside the transform."
    raise NotImplementedError(located(problem, advice))
