"""The table that says which primitives a kernel can compute, and by which scalarization rule."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from plait.ir import Node
from plait.ops.base import Primitive

Function = TypeVar("Function", bound=Callable[..., Any])


class SizeLimit(NamedTuple):
    """A node whose `size` is above `most` runs on ATen, and `explain` prints the `reason`."""

    size: Callable[[Node], int]
    most: int
    reason: str


class ScalarizationRule(NamedTuple):
    """The arguments of `scalarizes`, with the function that it decorated."""

    function: Callable[..., Any]
    attributes: Callable[[Any], tuple[Any, ...]]
    applies: Callable[[Node], bool]
    limit: SizeLimit | None


SCALARIZATION_RULES: dict[type, ScalarizationRule] = {}


def scalarizes(
    *classes: type[Primitive],
    attributes: Callable[[Any], tuple[Any, ...]] = lambda op: (),
    applies: Callable[[Node], bool] = lambda node: True,
    limit: SizeLimit | None = None,
) -> Callable[[Function], Function]:
    """Register `rule(space, instruction, *operands)` for primitives of exactly these classes.

    The rule takes the `IndexSpace`, the `Instruction`, and a `ScalarizedTensor` for each operand.
    For each result it returns either an array of expressions along the result's axes, or a
    `ScalarizedTensor` along any axes, which the caller reshapes. Several results go in a tuple.

    The rule does not see the op. `attributes(op)` gives what it needs, as `instruction.attributes`.
    They are part of the kernel cache's key, so they must not hold the batch size, and must have the
    same `repr` in every process. Nodes for which `applies(node)` is false run on ATen.
    """

    def register(function: Function) -> Function:
        rule = ScalarizationRule(function, attributes, applies, limit)
        SCALARIZATION_RULES.update(dict.fromkeys(classes, rule))
        return function

    return register
