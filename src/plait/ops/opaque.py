"""An ATen operator that plait has no rules for, run as it is."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait._torch import OpOverload
from plait.ir import Graph, Type, Value, inline
from plait.ops.base import PullbackOp, Tangent


@dataclass(frozen=True)
class Aten(PullbackOp):
    """One call of `operator`. Its derivative is PyTorch's backward formula, traced."""

    operator: OpOverload = field(repr=False)
    # The arguments that are not tensors, which tell one call from another.
    settings: Hashable = field(repr=False)
    results: tuple[Type, ...] = field(repr=False)
    # Takes the tensor arguments and returns the tensor results.
    call: Callable[..., Sequence[Tensor]] = field(compare=False, repr=False)
    # `(op, input types, wanted inputs, outputs with a cotangent)` to the graph of the formula.
    trace_backward: Callable[..., Graph] = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return str(self.operator)

    @property
    def has_effects(self) -> bool:
        return not self.results  # an assertion

    def infer(self, *inputs: Type) -> list[Type]:
        return list(self.results)

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.call(*inputs)

    def batch(self, *inputs: Value) -> Any:
        if torch.Tag.pointwise not in self.operator.tags:
            return NotImplemented
        shape = inputs[0].shape
        if any(x.shape != shape for x in inputs):
            return NotImplemented
        results = tuple(type.with_shape(shape) for type in self.results)
        batched = Aten(self.operator, self.settings, results, self.call, self.trace_backward)
        return batched.emit(*inputs)

    def pullback(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        given = tuple(c is not None for c in cotangents)
        formula = self.trace_backward(self, tuple(x.type for x in inputs), tuple(wanted), given)
        found = iter(inline(formula, [*inputs, *filter(None, cotangents)]))
        return [next(found) if flag else None for flag in wanted]
