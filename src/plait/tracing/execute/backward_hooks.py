"""Checking backward hooks when PyTorch's autograd takes a second derivative of a transform.

Such a backward pass may reach one call twice: through its results, and through the gradients of an
earlier pass. A hook inside the call then sees two parts of a gradient, where in eager code it would
see their sum. That is right only if the hook is linear.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, located
from plait.ir.memo import memoised
from plait.transforms.custom import Custom
from plait.transforms.simplify import simplify

# The name of the custom rules that replay autograd's own backward pass. See `interop.tape`.
TAPE = "autograd"


@memoised
def has_hooks(graph: Graph) -> bool:
    """Return whether the graph's derivative replays autograd's backward pass, and so its hooks."""
    ops = [node.op for node in simplify(graph).nodes]
    if any(isinstance(op, Custom) and op.rules.name == TAPE for op in ops):
        return True
    return any(has_hooks(subgraph) for op in ops for subgraph in op.subgraphs)


class GradientWatcher:
    """Detects a backward pass that has gone through the gradients of a call."""

    latest: int | None = None

    def watch(self, gradients: Sequence[Tensor]) -> None:
        """Record from here on each backward pass that goes through one of `gradients`."""
        for node in filter(None, (g.grad_fn for g in gradients)):
            node.register_prehook(self._note)

    def _note(self, cotangents: Any) -> None:
        self.latest = _torch.backward_pass_number()

    def saw_this_pass(self) -> bool:
        """Return whether the running backward pass has gone through them."""
        return self.latest == _torch.backward_pass_number()


def require_linear(vjp: Callable[..., Sequence[Tensor]], seeds: Sequence[Any]) -> None:
    """Raise unless scaling the seeds of `vjp` scales its results alike.

    The factor is a power of two, which scales a linear map exactly. It is large and negative, so
    that any clipping shows.
    """
    scale = -16 if any(seed.dtype == torch.float16 for seed in seeds) else -1024
    with torch.no_grad():
        probes = [seed + (seed == 0) for seed in seeds]
        pairs = zip(vjp(*probes), vjp(*[scale * probe for probe in probes]))
        if all(torch.allclose(scale * a, b, equal_nan=True) for a, b in pairs):
            return
    problem = (
        "torch.autograd cannot take this second derivative through a non-linear backward hook."
    )
    advice = "Take the first derivative with plait.grad or grad_and_value, inside the transform."
    raise NotImplementedError(located(problem, advice))
