"""ATen operators that plait has no primitive for, run as they are."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait._torch import OpOverload
from plait.ir import Graph, Type, Value, inline
from plait.ops.base import Tangent, VjpOp
from plait.ops.constants import zeros
from plait.ops.pointwise import Elementwise, add_all, cast

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


@dataclass(frozen=True)
class Aten(VjpOp):
    """One call of `operator`. Its derivative is PyTorch's backward formula, traced."""

    operator: OpOverload = field(repr=False)
    # The arguments that are not tensors, which tell one call from another.
    settings: Hashable = field(repr=False)
    results: tuple[Type, ...] = field(repr=False)
    # Takes the tensor arguments and returns the tensor results.
    call: Callable[..., Sequence[Tensor]] = field(compare=False, repr=False)
    # `(op, input types, wanted inputs, outputs with a cotangent)` to the graph of the formula.
    trace_backward: Callable[..., Graph] = field(compare=False, repr=False)
    # `(op, input types with a mapped axis)` to the graph for all examples, or None.
    trace_batched: Callable[..., Graph | None] = field(compare=False, repr=False)
    # `(op, inputs)` to what `spelled_out` returns.
    decomposition: Callable[..., Any] = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return str(self.operator)

    @property
    def has_effects(self) -> bool:
        return not self.results  # an assertion

    @property
    def modes_agree(self) -> bool:
        return True

    def infer(self, *inputs: Type) -> list[Type]:
        return list(self.results)

    def run(self, *inputs: Tensor) -> Any:
        return self.call(*inputs)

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
    """A pointwise operator on operands of one shape. Its `results` have no shape of their own."""

    def infer(self, *inputs: Type) -> list[Type]:
        assert all(x.shape == inputs[0].shape for x in inputs), (self.name, inputs)
        return [type.with_shape(inputs[0].shape) for type in self.results]

    def may_raise(self, *inputs: Type) -> bool:
        name = self.operator.overloadpacket.__name__
        if name in _DIVISIONS:  # by an integer zero. Floats give inf or NaN.
            return not self.results[0].is_differentiable
        return name == "binary_cross_entropy"  # on a probability outside [0, 1]

    def flops(self, *inputs: Type) -> None:
        return None  # a special function may sum a long series

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """A real diagonal Jacobian is its own transpose, so the formula serves as it stands.

        Transposing it would multiply by the NaN in a branch that it masks out afterwards.
        """
        if len(outputs) > 1 or any(x.dtype.is_complex for x in inputs):
            return NotImplemented
        (y,), count = outputs, len(inputs)
        shares = [
            self.vjp(inputs, outputs, [cast(t, y.dtype)], [j == i for j in range(count)])[i]
            for i, t in enumerate(tangents)
            if t is not None
        ]
        return add_all(share and cast(share, y.dtype) for share in shares)
