"""The op for code that cannot be traced, which is called with real tensors when the graph runs.

A `Foreign` op holds a `Callback`. Its transforms wrap that in other callbacks: batching in a loop
over the rows, and differentiation in a call of PyTorch's autograd.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from plait import _torch
from plait.ir import Type, Value
from plait.ops.base import Tangent, VjpOp
from plait.ops.callback_derivatives import Derivative, Jvp, Vjp
from plait.ops.callbacks import Callback, Looped, changing_shape_error, history, tracked
from plait.ops.layout import repeat_in_front

__all__ = ["Callback", "Foreign", "history", "tracked"]


@dataclass(frozen=True)
class Foreign(VjpOp):
    """One call of `callback`. Each of its derivatives calls it again, under autograd."""

    callback: Callback = field(repr=False)
    results: tuple[Type, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.callback.name

    @property
    def has_effects(self) -> bool:
        return not self.results

    @property
    def autograd_agrees(self) -> bool:
        # Only a callback that replays a recorded call runs under autograd. The history of any other
        # would lead to the temporary tensors that its derivatives create, so `run` detaches it.
        return bool(self.callback.recorded_inputs)

    def infer(self, *inputs: Type) -> list[Type]:
        return list(self.results)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        if self.results and all(type.size == 0 for type in self.results):
            return [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in self.results]
        callback = self.callback
        is_recorded = torch.is_grad_enabled() and bool(callback.recorded_inputs)
        is_recorded = is_recorded and (
            callback.has_other_leaves or any(x.requires_grad for x in inputs)
        )
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(is_recorded),
            _torch.user_function_modes_on(),
        ):
            results = callback(*inputs)
        if tuple(map(Type.of, results)) != self.results:
            raise changing_shape_error(callback)
        if is_recorded:
            return results
        keeps_tangents = callback.recorded_inputs and _torch.has_dual_level()
        return list(map(_without_history if keeps_tangents else Tensor.detach, results))

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        callback = self.callback
        results = tuple(type.with_shape((size, *type.shape)) for type in self.results)
        if isinstance(callback, Derivative) and not any(batched[: len(callback.wrt)]):
            count = len(callback.wrt)
            # Only the seeds are batched, so all rows can share one run of the callback.
            seeds = [x if b else repeat_in_front(x, size) for x, b in zip(inputs, batched)][count:]
            stacked = replace(callback, leading=(size, *callback.leading))
            return Foreign(stacked, results).emit(*inputs[:count], *seeds)
        return Foreign(Looped(callback, tuple(batched)), results).emit(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt = tuple(t is not None for t in tangents)
        of = tuple(type.is_differentiable for type in self.results)
        op = Foreign(Jvp(self.callback, wrt, of), tuple(compress(self.results, of)))
        found = iter(op.emit(*inputs, *compress(tangents, wrt)))
        return [next(found) if flag else None for flag in of]

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        of = tuple(c is not None for c in cotangents)
        types = tuple(x.type for x in compress(inputs, wanted))
        op = Foreign(Vjp(self.callback, tuple(wanted), of), types)
        found = iter(op.emit(*inputs, *filter(None, cotangents)))
        return [next(found) if flag else None for flag in wanted]


def _without_history(y: Tensor) -> Tensor:
    """Like `detach`, but keep the tangent of PyTorch's forward mode."""
    primal, tangent = forward_ad.unpack_dual(y)
    if tangent is None:
        return primal.detach()
    return forward_ad.make_dual(primal.detach(), tangent.detach())
