"""Opaque calls of the ATen operators that plait has no primitive for, like XLA's `custom_call`."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait._torch import OpOverload
from plait._torch.versions import ABSENT_DERIVATIVES
from plait.ir import Graph, Type, Value, inline
from plait.ir.threads import cached_property
from plait.ops.base import Tangent, VjpOp
from plait.ops.constants import zeros
from plait.ops.pointwise import Elementwise, add_all, cast
from plait.ops.precision import (
    AMBIENT,
    FlagValues,
    ReadsFlags,
    layer_flags,
    product_flags,
    with_flags,
)

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
# The names of the operators that call cuDNN or oneDNN, and of others with matrix products inside.
_LAYERS, _PRODUCTS = (
    re.compile("conv(?!ert)|rnn|lstm"),
    re.compile(r"attention|cdist|linear\b|mm\b"),
)
# The elementwise operators that return for any operands, in bounded time. Others may reject a
# value, or loop up to one, as the orthogonal polynomials do.
_TOTAL = frozenset(
    """
    acos acosh angle asin asinh atan atan2 atanh copysign digamma erfc erfinv fmax fmin frexp
    heaviside hypot i0 igamma igammac isneginf isposinf ldexp lgamma logaddexp2 logit nextafter
    polygamma round signbit sinc xlogy __lshift__ __rshift__ bitwise_left_shift bitwise_right_shift
    gelu_backward hardshrink_backward logit_backward native_dropout_backward softshrink_backward
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1 i1e log_ndtr ndtri xlog1py
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 spherical_bessel_j0
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 zeta nan_to_num mvlgamma
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Aten(VjpOp, ReadsFlags):
    """One call of `operator`. Its VJP is a trace of PyTorch's backward formula.

    The tracer supplies the four callables, because `ops` cannot import it.
    """

    operator: OpOverload = field(repr=False)
    # The arguments that are not tensors, in hashable form, so that different calls compare unequal.
    settings: Hashable = field(repr=False)
    results: tuple[Type, ...] = field(repr=False)
    # `settings -> function`, which takes the tensor arguments and returns the tensor results
    kernel: Callable[[Any], Callable[..., Sequence[Tensor]]] = field(compare=False, repr=False)
    # `(op, input types, wanted inputs, outputs with a cotangent) -> graph of the backward formula`
    trace_backward: Callable[..., Graph] = field(compare=False, repr=False)
    # `(op, input types with a batch axis) -> graph for the whole batch`, or None if there is none
    trace_batched: Callable[..., Graph | None] = field(compare=False, repr=False)
    # `(op, inputs) -> results`, or `NotImplemented`, as for `decompose`
    decomposition: Callable[..., Any] = field(compare=False, repr=False)
    precision: FlagValues = field(default=AMBIENT, repr=False)

    @property
    def name(self) -> str:
        return str(self.operator)

    @cached_property
    def call(self) -> Callable[..., Sequence[Tensor]]:
        return self.kernel(self.settings)

    @property
    def has_effects(self) -> bool:
        return not self.results  # an assertion

    @property
    def autograd_agrees(self) -> bool:
        return self.operator not in ABSENT_DERIVATIVES

    @property
    def modes_agree(self) -> bool:
        return True

    def infer(self, *inputs: Type) -> list[Type]:
        return list(self.results)

    def flags(self, *inputs: Type) -> tuple[str, ...]:
        if inputs and _LAYERS.search(self.name):
            return layer_flags(inputs[0])
        return product_flags(inputs[0]) if inputs and _PRODUCTS.search(self.name) else ()

    def run(self, *inputs: Tensor) -> Any:
        return with_flags(self.overrides(*inputs), self.call, *inputs)

    def batch(self, *inputs: Value) -> Any:
        if inputs[0].shape[0] == 0:  # few kernels accept an empty batch
            return [zeros(type.with_shape((0, *type.shape))) for type in self.results]
        graph = self.trace_batched(self, tuple(x.type for x in inputs))
        return NotImplemented if graph is None else inline(graph, inputs)

    def decompose(self, *inputs: Value) -> Any:
        return self.decomposition(self, inputs)

    def vjp(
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


class ElementwiseAten(Elementwise, Aten):
    """An elementwise ATen operator on operands of equal shape.

    The shapes in `results` are ignored, so the same op applies to operands of any shape.
    """

    def infer(self, *inputs: Type) -> list[Type]:
        assert all(x.shape == inputs[0].shape for x in inputs), (self.name, inputs)
        return [type.with_shape(inputs[0].shape) for type in self.results]

    def may_raise(self, *inputs: Type) -> bool:
        name = self.operator.overloadpacket.__name__
        if name in _DIVISIONS:  # by an integer zero. Floats give inf or NaN.
            return not self.results[0].is_differentiable
        return name.removeprefix("special_") not in _TOTAL

    def flops(self, *inputs: Type) -> None:
        return None  # unknown: a special function may sum a long series

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """Apply the backward formula to the tangents, since a real diagonal Jacobian is symmetric.

        The default, which transposes the formula, would reverse the order of its masks and
        products, and so let through a NaN that the formula masks out.
        """
        if len(outputs) > 1 or any(x.dtype.is_complex for x in inputs):
            return NotImplemented
        (y,), count = outputs, len(inputs)
        terms = [
            self.vjp(inputs, outputs, [cast(t, y.dtype)], [j == i for j in range(count)])[i]
            for i, t in enumerate(tangents)
            if t is not None
        ]
        return add_all(term and cast(term, y.dtype) for term in terms)
