"""The derivative of a gamma-distributed sample with respect to its shape parameter.

Figurnov, Mohamed and Mnih, "Implicit Reparameterization Gradients" (2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait import _torch
from plait.ir import Type, Value
from plait.ops.base import Tangent
from plait.ops.pointwise import Elementwise


@dataclass(frozen=True)
class GammaSample(Elementwise):
    """An already drawn `sample`, made differentiable with respect to `concentration`."""

    is_view = True

    @property
    def autograd_agrees(self) -> bool:
        return False

    def infer(self, sample: Type, concentration: Type) -> Type:
        return sample

    def run(self, sample: Tensor, concentration: Tensor) -> Tensor:
        return sample

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Tangent:
        return tangents[1] and tangents[1] * GammaSlope()(inputs[1], outputs[0])


@dataclass(frozen=True)
class GammaSlope(Elementwise):
    """The derivative of `GammaSample`. As in PyTorch, it cannot be differentiated again."""

    def infer(self, concentration: Type, sample: Type) -> Type:
        return sample

    def run(self, concentration: Tensor, sample: Tensor) -> Tensor:
        return _torch.aten_operator("_standard_gamma_grad")(concentration, sample)
