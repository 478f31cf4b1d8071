"""The rules that a primitive declares, and the three ways to give its derivative."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from plait.ir import Graph, Node, Op, Type, Value
from plait.ops.axes import AxisLabels

# A tangent or cotangent. None is a zero that is never computed.
Tangent = Value | None
# Groups of operands, by their positions.
Groups = tuple[tuple[int, ...], ...]
Runner = Callable[..., tuple[Tensor, ...]]
Backend = Callable[[Graph], Runner]


class Primitive(Op):
    """An op that back ends run and passes transform.

    Its *traits* describe it, so that passes need not know its class. Each has a default that is
    safe for any op, and a better answer only makes the code faster. Its *rules* run it, batch it
    and differentiate it. A rule returns one item for an op with one result, and a sequence
    otherwise.
    """

    # Whether `run` may return a view of its first input.
    is_view = False
    # Whether each element of the result is an operand's element or a structural zero, at a
    # position that does not depend on any values.
    moves_data = False

    def axes(self, *inputs: Any, **_: Any) -> AxisLabels | None:
        """Label the axes of operands of these types, and of the results. None mixes all axes."""
        return None

    def linear_in(self, *inputs: Any, **_: Any) -> Groups:
        """Return the groups of operands in which the differentiable results are jointly linear.

        `add` has `((0, 1),)` and `mul` has `((0,), (1,))`. Linear means over the real numbers, and
        that the derivative with respect to the group is the op itself.
        """
        return ()

    def may_raise(self, *inputs: Any, **_: Any) -> bool:
        """Whether some values of these types make the op raise, or never end."""
        return True

    def flops(self, *inputs: Any, **_: Any) -> int | None:
        """Estimate the arithmetic operations for operands of these types, or return None."""
        return 0 if self.moves_data else None

    @property
    def autograd_agrees(self) -> bool:
        """Whether PyTorch's autograd, watching `run`, finds this op's derivatives at all orders."""
        return True

    @property
    def modes_agree(self) -> bool:
        """Whether forward and reverse mode give the same derivatives, subgraphs aside."""
        return type(self).linearize is Primitive.linearize

    def run(self, *inputs: Any, **_: Any) -> Any:
        """Compute the result with ATen. Inputs may have any strides, and are never written."""
        raise NotImplementedError

    def bind(self, backend: Backend) -> Callable[..., Any]:
        """The function that a back end calls. An op that nests graphs builds them here."""
        return self.run

    def batch(self, *inputs: Any, **_: Any) -> Any:
        """The op over inputs that all have a mapped axis in front, as the results will.

        `NotImplemented` makes the batching pass loop over the examples.
        """
        return NotImplemented

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        """Like `batch`, for an op that gains from knowing which inputs all examples share."""
        return NotImplemented

    def decompose(self, *inputs: Any) -> Any:
        """The same values by simpler ops, which are slower on ATen but which a kernel can fuse."""
        return NotImplemented

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """The tangents of `outputs`, built from ops that are linear in `tangents`.

        At least one tangent is not None, and only differentiable inputs have one.
        """
        raise NotImplementedError(f"{self.name} has no derivative")

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """The linear map that reverse mode transposes. It is the `jvp` for nearly every op."""
        return self.jvp(inputs, outputs, tangents)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        """The transpose: a cotangent for each input that the op is being linear in.

        Those inputs are given as a `Type`, and the others as a `Value`. The transpose is taken
        under the real inner product, so complex factors are conjugated, as in PyTorch.
        """
        raise NotImplementedError(f"{self.name} is not linear")


class LinearOp(Primitive):
    """A linear function of one input. It is its own JVP."""

    def linear_in(self, x: Type) -> Groups:
        return ((0,),)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        raise NotImplementedError

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return self(*tangents)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [self.transpose(cotangents[0], inputs[0])]


class DataMovement(Primitive):
    """An op that only copies its operands' elements to fixed positions, and fills in zeros."""

    moves_data = True

    def linear_in(self, *inputs: Type) -> Groups:
        return (tuple(range(len(inputs))),)

    def may_raise(self, *inputs: Type) -> bool:
        return False


class VjpOp(Primitive):
    """An op that is known by its reverse-mode derivative. Forward mode is derived from that."""

    @property
    def modes_agree(self) -> bool:
        return False  # a user's `backward` need not be the true derivative

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        """One cotangent for each input. Those that are not `wanted` may be None."""
        raise NotImplementedError

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return NotImplemented


def is_linear_in(node: Node, operands: Collection[int]) -> bool:
    """Whether the node's op is jointly linear in exactly the operands at these positions."""
    return any(set(group) == set(operands) for group in node.op.linear_in(*node.input_types))


def is_linear(operand: Value | Type) -> bool:
    """In `pull`, whether the op is being transposed with respect to this operand."""
    return isinstance(operand, Type)


def type_of(operand: Value | Type) -> Type:
    return operand if isinstance(operand, Type) else operand.type


def shifted(dims: Sequence[int]) -> tuple[int, ...]:
    """The same axes, once a mapped axis stands in front."""
    return tuple(dim + 1 for dim in dims)


def as_sequence(results: Any) -> Sequence[Any]:
    """What a rule or `run` returned, as a sequence."""
    return results if isinstance(results, tuple | list) else (results,)
