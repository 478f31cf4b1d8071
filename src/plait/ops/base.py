"""The base classes of primitives, and the traits and rules that a primitive declares.

A primitive is a frozen dataclass whose fields are its static attributes. Its base class depends on
how its derivative is given:

- `LinearOp`, for a linear function of one operand, needs `transpose`.
- `VjpOp`, for an op of which only the reverse-mode derivative is known, needs `vjp`.
- Any other `Primitive` needs `jvp`, unless none of its results is floating or complex. Reverse mode
  transposes the JVP, as in JAX, so an op that a JVP applies to tangents also needs
  `transpose_rule`.

Each also needs `infer` (see `ir.Op`) and `run`, and should have `batch`. Everything else has a
default. `Cumsum` in `reductions.py` is a short, complete example. An elementwise function is one
`Pointwise` in `pointwise.py`.

The methods work at three levels. `infer` and the traits get each operand's `Type`. `run` gets
tensors. The other rules get `Value`s, and emit nodes into the current graph by calling ops, as in
`Cumsum(0)(x)` or `x * y`. `infer`, `run`, `batch`, `batch_some`, `decompose`, `jvp` and `linearize`
return one item for an op with one result, and otherwise a sequence with an item for each result.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from plait.ir import Graph, Node, Op, Type, Value
from plait.ops.axes import AxisLabels

# A tangent or cotangent. None is a symbolic zero, for which no node is emitted.
Tangent = Value | None
# Groups of operands. Each group is a tuple of operand positions.
Groups = tuple[tuple[int, ...], ...]
# A graph made callable: it takes a tensor for each input, and returns one for each output.
Runner = Callable[..., tuple[Tensor, ...]]
# A function that compiles a graph, such as `backends.aten.build`.
Backend = Callable[[Graph], Runner]


class Primitive(Op):
    """An op that back ends can run, and that passes can batch and differentiate.

    *Traits* state facts about the op, so that passes need not test for its class. They are of two
    kinds:

    - The defaults of `moves_data`, `axes`, `linear_in`, `may_raise` and `flops` are safe for any
      op. A more exact answer enables optimisations. `tests/ops/test_traits.py` checks them against
      `run`.
    - The defaults of `is_view`, `autograd_agrees` and `modes_agree` suit most ops, and an op that
      they do not describe must override them. The same goes for `subgraphs`, `has_effects` and
      `is_awaited`, which are declared in `ir.Op`.

    *Rules* run the op, batch it and differentiate it.

    A method that is declared with `*inputs` gets one positional argument for each operand. The
    unused `**_` lets an override name its operands, as in `def run(self, a, b)`, and still
    type-check.
    """

    # Traits

    # Whether `run` may return its first operand or a view of it. An op that can must say so, or a
    # graph's output could share memory with the caller's input.
    is_view = False
    # Whether each element of the result is an operand's element or a structural zero, at a
    # position that does not depend on any values. Sparsity detection then follows single elements
    # through the op. `DataMovement` sets this, together with the traits that it implies.
    moves_data = False

    def axes(self, *inputs: Any, **_: Any) -> AxisLabels | None:
        """Given the operands' types, return an einsum label for each axis of operands and results.

        The labels tell passes along which axes the op treats positions independently: see
        `AxisLabels`. The default, None, means that any result element may depend on any operand
        element.
        """
        return None

    def linear_in(self, *inputs: Any, **_: Any) -> Groups:
        """Given the operands' types, return the groups of operands in which the op is linear.

        With the other operands held fixed, the differentiable results must be jointly linear in
        each group: `add` returns `((0, 1),)` and `mul` returns `((0,), (1,))`. Linear means over
        the real numbers, and that the derivative with respect to the group is the op itself. So
        `conj` is linear, and `Detach` is not. Passes use this to fold structural zeros and to skip
        second derivatives. The default is no group.
        """
        return ()

    def may_raise(self, *inputs: Any, **_: Any) -> bool:
        """Given the operands' types, return whether some values make the op raise or never end.

        Under `vmap`, a branch whose ops all return False may run on rows that do not take it. The
        default is True.
        """
        return True

    def flops(self, *inputs: Any, **_: Any) -> int | None:
        """Given the operands' types, estimate the number of arithmetic operations.

        A multiply-add counts as two. The backward pass may recompute a cheap op, and saves the
        results of any other. The default is 0 if the op `moves_data`, and otherwise None, which
        means unknown and counts as expensive.
        """
        return 0 if self.moves_data else None

    @property
    def autograd_agrees(self) -> bool:
        """Whether autograd, applied to `run`, gets the same derivatives as the op's rules.

        This must hold at every order. An uncompiled graph in which it holds for every op runs
        directly under PyTorch's autograd. For any other graph, plait supplies the backward pass.
        The default is True.
        """
        return True

    @property
    def modes_agree(self) -> bool:
        """Whether forward and reverse mode give the same derivatives, not counting subgraphs.

        Only then may a pass use one mode in place of the other. The default is True, unless the
        class overrides `linearize`.
        """
        return type(self).linearize is Primitive.linearize

    # Rules

    def run(self, *inputs: Any, **_: Any) -> Any:
        """Given the operands as tensors, compute the results with ATen.

        The operands may have any strides and must not be written to. The results must have the
        types that `infer` gives. There is no default: an op needs either `run` or its own `bind`.
        """
        raise NotImplementedError

    def bind(self, backend: Backend) -> Callable[..., Any]:
        """Return the function, with the signature of `run`, that a back end calls for this op.

        `bind` is called when a back end compiles the graph, not each time the graph runs. An op
        with subgraphs overrides it, and compiles them with `backend(subgraph)`. The default returns
        `run`.
        """
        return self.run

    def batch(self, *inputs: Any, **_: Any) -> Any:
        """Given operands that all have a batch axis at position 0, return results that have it too.

        Unbatched operands are broadcast along that axis first. The default, `NotImplemented`, makes
        `vmap` warn and run the op in a loop over the rows.
        """
        return NotImplemented

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        """Like `batch`, for an op that is cheaper if its unbatched operands are not broadcast.

        `inputs[i]` has a batch axis of length `size` at position 0 if `batched[i]`, which is true
        of at least one operand. Every result must have that axis. This rule is tried first, and the
        default, `NotImplemented`, falls back on `batch`.
        """
        return NotImplemented

    def decompose(self, *inputs: Any) -> Any:
        """Given the operands, return the same results computed by simpler primitives.

        The native back end uses this for an op that it cannot put in a kernel as it is. The simpler
        ops may be slower on ATen, and they are never differentiated. The default, `NotImplemented`,
        keeps the op.
        """
        return NotImplemented

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """Given the primal operands and results, and the operands' tangents, return the results'.

        `tangents` has an item for each operand. It is None where the tangent is zero, and always
        for an integer or Boolean operand, but at least one is not None. A returned tangent may be
        None too.

        Reverse mode transposes the nodes that this rule emits, so each op that it applies to a
        tangent must be linear in it and have a transpose rule. The default raises
        `NotImplementedError`.
        """
        raise NotImplementedError(f"{self.name} has no derivative")

    def linearize(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """Like `jvp`, but return the tangents that reverse mode transposes.

        The default is `jvp`. Override it only where the two modes must differ, as for
        `torch.no_grad()`, which stops reverse mode alone.
        """
        return self.jvp(inputs, outputs, tangents)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        """Given the results' cotangents, return the cotangents of the linear operands.

        `inputs` has an item for each operand. Those with respect to which the op is transposed are
        given as a `Type`, since they have no value (see `is_linear`), and the others as a `Value`.
        `cotangents` has an item for each result, of which at least one is not None.

        The returned sequence has an item for each operand. None is a zero, and the items for
        `Value` operands are ignored. The transpose is taken under the real inner product, so
        complex coefficients are conjugated, as in PyTorch. The default raises
        `NotImplementedError`.
        """
        raise NotImplementedError(f"{self.name} is not linear")


class LinearOp(Primitive):
    """A linear function of one operand, with one result.

    A subclass defines `transpose`. Its JVP is the op itself, applied to the tangent.
    """

    def linear_in(self, x: Type) -> Groups:
        return ((0,),)

    def transpose(self, cotangent: Value, x: Type) -> Value:
        """Given the result's cotangent and the operand's type, return the operand's cotangent."""
        raise NotImplementedError

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        return self(*tangents)

    def transpose_rule(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Tangent]:
        return [self.transpose(cotangents[0], inputs[0])]


class DataMovement(Primitive):
    """An op that only copies its operands' elements to fixed positions, and fills in zeros.

    This class sets the traits that follow from that, and gives no rules. With one operand, inherit
    from `LinearOp` as well.
    """

    moves_data = True

    def linear_in(self, *inputs: Type) -> Groups:
        return (tuple(range(len(inputs))),)

    def may_raise(self, *inputs: Type) -> bool:
        return False


class VjpOp(Primitive):
    """An op whose derivative is given by a VJP rule, such as a PyTorch backward formula.

    Reverse mode calls `vjp`, and never `linearize`. Forward mode calls `jvp`, which is optional.
    """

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
        """Given the primal operands and results, and the results' cotangents, return the operands'.

        `cotangents` has an item for each result. None is a zero, but at least one is not None.
        `wanted` flags the operands whose cotangents are needed. The returned sequence has an item
        for each operand, which may be None if it is zero or not wanted. There is no default.
        """
        raise NotImplementedError

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        """As `Primitive.jvp`, but it need not be transposable.

        The default, `NotImplemented`, makes forward mode derive the JVP by transposing `vjp`.
        """
        return NotImplemented


def is_linear_in(node: Node, operands: Collection[int]) -> bool:
    """Return whether the node's op is jointly linear in exactly the operands at these positions."""
    return any(set(group) == set(operands) for group in node.op.linear_in(*node.input_types))


def is_linear(operand: Value | Type) -> bool:
    """In `transpose_rule`, return whether the op is transposed with respect to this operand.

    It corresponds to JAX's `is_undefined_primal`.
    """
    return isinstance(operand, Type)


def type_of(operand: Value | Type) -> Type:
    """In `transpose_rule`, return the type of an operand, whether or not it is linear."""
    return operand if isinstance(operand, Type) else operand.type


def shifted(dims: Sequence[int]) -> tuple[int, ...]:
    """Return the positions of the axes `dims` after a batch axis is inserted at position 0."""
    return tuple(dim + 1 for dim in dims)


def as_sequence(results: Any) -> Sequence[Any]:
    """Return the results of a rule as a sequence, wrapping a single one in a tuple."""
    return results if isinstance(results, tuple | list) else (results,)
