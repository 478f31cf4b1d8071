"""Scalarizing a whole kernel, by applying the rule for each instruction in turn."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from plait.backends.native.kernel_ir import Instruction, KernelIR, ValueRef
from plait.backends.native.scalarize import (  # noqa: F401 (they register rules)
    exponential,
    linalg,
    order,
    qr,
    random,
)
from plait.backends.native.scalarize.accesses import load
from plait.backends.native.scalarize.expr import Expr, ExprBuilder, TooLarge
from plait.backends.native.scalarize.loops import LoopEnd, LoopStart, effects_of
from plait.backends.native.scalarize.opcodes import INPUT, InputData
from plait.backends.native.scalarize.outputs import output_expressions
from plait.backends.native.scalarize.registry import SCALARIZATION_RULES, ScalarizationRule
from plait.backends.native.scalarize.rules import fusing_sum, shared_division
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor
from plait.backends.native.scalarize.unrolling import loop_choices
from plait.ir import Node
from plait.ir.sizes import hint
from plait.ops.constants import Basis
from plait.ops.pointwise import Pointwise


def rule_for(node: Node) -> ScalarizationRule | str:
    """Return the rule by which a kernel computes the node, or the reason why there is none."""
    rule = SCALARIZATION_RULES.get(type(node.op))
    if rule is None or not rule.applies(node):
        return f"{node.op.name} has no native form"
    if rule.limit and hint(rule.limit.size(node)) > rule.limit.most:
        return rule.limit.reason
    return rule


def scalarize(kernel_ir: KernelIR, for_gpu: bool = False) -> list[Expr]:
    """Return the root expressions of a kernel: those that write outputs, and the bailouts.

    It starts again with more looped axes while there are too many expressions, and raises
    `TooLarge` if no choice is left.
    """
    for looped, limit in loop_choices(kernel_ir):
        builder = ExprBuilder(kernel_ir.lengths, limit, for_gpu)
        try:
            return _scalarize(kernel_ir, IndexSpace(builder, looped))
        except TooLarge:
            continue
    raise TooLarge


def _scalarize(kernel_ir: KernelIR, space: IndexSpace) -> list[Expr]:
    builder = space.builder
    values: dict[int, ScalarizedTensor] = {}

    def fetch(ref: ValueRef) -> ScalarizedTensor:
        return space.reshaped(values[ref.value], ref.axes)

    for number, ref in enumerate(kernel_ir.inputs):
        data = InputData(number, space.size(ref.axes))
        buffer = builder.create(INPUT, (), data, ref.dtype, 0, kernel_ir.has_lanes(ref))
        values[ref.value] = space.read(functools.partial(load, buffer), ref.axes, ref.dtype)
    for position, rule in enumerate(_rules(kernel_ir.instructions)):
        instruction, earlier = kernel_ir.instructions[position], len(builder.bailouts)
        results = rule(space, instruction, *map(fetch, instruction.operands))
        for condition in builder.bailouts[earlier:]:
            builder.origins.setdefault(condition, position)
        results = results if type(results) is tuple else (results,)
        for ref, x in zip(instruction.results, results):
            x = ScalarizedTensor(x, ref.axes, ref.dtype) if isinstance(x, np.ndarray) else x
            values[ref.value] = space.reshaped(x, ref.axes)

    builder.limit = math.inf
    roots: list[Expr] = []
    for number, ref in enumerate(kernel_ir.outputs):
        is_summed = ref.value in kernel_ir.summed
        varying = is_summed or kernel_ir.has_lanes(ref)
        is_contiguous = is_summed or kernel_ir.around_lanes(ref)[0] == 1
        is_contiguous &= ref.value not in kernel_ir.blocked
        roots += output_expressions(
            space.contents(fetch(ref)), number, varying, is_summed, is_contiguous
        )
    for bailout in dict.fromkeys(builder.bailouts):
        if not bailout.is_constant or bailout.data:
            roots.append(builder.bail_out(bailout))
    return roots + effects_of(builder)


def _rules(instructions: Sequence[Instruction]) -> Iterator[Callable[..., Any]]:
    """Yield each instruction's rule, or for arithmetic on a Jacobian's rows a faster one.

    The rows may be multiplied by one reciprocal. Other quotients stay correctly rounded, since
    `floor` would turn an error in the last place into an error of 1. Sums and differences of rows
    may always become FMAs. A product of two rows, as in a determinant, is not a row.
    """
    rows: set[int] = set()
    for kind, attributes, operands, results in instructions:
        are_rows = [ref.value in rows for ref in operands]
        name = attributes[0] if kind is Pointwise else None
        if kind is LoopStart or kind is LoopEnd:
            rows.update(ref.value for ref, is_row in zip(results, are_rows) if is_row)
        elif kind is Basis or (any(are_rows) and not (name == "mul" and all(are_rows))):
            rows.update(ref.value for ref in results)
        if name == "div" and are_rows == [True, False]:
            yield shared_division
        elif name in ("add", "sub") and all(are_rows):
            yield fusing_sum
        else:
            yield SCALARIZATION_RULES[kind].function
