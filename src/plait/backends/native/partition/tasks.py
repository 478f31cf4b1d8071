"""`Task`: a node of the graph, with what partitioning needs to know about it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from plait.backends.calls import has_symbols
from plait.backends.native.kernel_ir import ELEMENT_TYPES, Axes
from plait.backends.native.scalarize import indexing  # noqa: F401 (it registers rules)
from plait.backends.native.scalarize.lengths import run_time_lengths
from plait.backends.native.scalarize.loops import LoopEnd
from plait.backends.native.scalarize.registry import SCALARIZATION_RULES, ScalarizationRule
from plait.backends.native.scalarize.rules import is_host_scalar
from plait.backends.native.scalarize.scalarizer import rule_for
from plait.ir import Node, Value
from plait.ir.sizes import hint, is_symbolic
from plait.ir.threads import cached_property
from plait.ops.axes import AxisLabels
from plait.ops.constants import Literal, Nullary, Size
from plait.ops.contraction import Contract
from plait.ops.indexing import Gather, ScatterAdd
from plait.transforms.control.base import Control

_FEWEST_PICKS = 32  # of a scatter whose indices may lie along the lanes
# Each thread that scatters from the lanes clears a table of its own, and these are then added up.
# That pays for a table of up to this many times the elements that are added to it. The limit is
# higher where the alternative is ATen, and not a `RowScatter`.
_LARGEST_TABLE_RATIO, _LARGEST_TABLE_RATIO_OVER_ATEN = 2, 32


@dataclass(eq=False)
class Task:
    """A node, and the axis class of each dimension of its operands and results.

    `axes.tasks_of` fills in the classes. A task with no `rule` has none, and runs on ATen.
    """

    node: Node
    original: Node  # the graph's node, if `node` is a private copy of it, or else `node`
    rule: ScalarizationRule | None = None
    reason: str = ""  # why it runs on ATen, unless that is only because ATen is faster
    operands: list[Axes] = field(default_factory=list)
    results: list[Axes] = field(default_factory=list)
    lengths: dict[int, int] = field(default_factory=dict)  # of each class, for the bound sizes
    symbolic: dict[int, Any] = field(default_factory=dict)  # the lengths that differ between calls
    mixed: frozenset[int] = frozenset()  # the classes whose positions interact: never lanes

    @staticmethod
    def of(node: Node) -> "Task":
        """Return the task for a node, with its rule or the reason why it has none."""
        if isinstance(node.op, Size) and node.op.dtype != torch.bool and not _unsupported(node):
            return Task(node, node, SCALARIZATION_RULES[Literal])  # `outline` makes it an input
        found = _unsupported(node) or _needs_fixed_size(node) or rule_for(node)
        if isinstance(found, str):
            return Task(node, node, reason=found)
        return Task(node, node, found)

    def is_a(self, *classes: type) -> bool:
        """Return whether a kernel can compute the node, and its op is of one of these classes."""
        return self.rule is not None and isinstance(self.node.op, classes)

    def labels(self) -> AxisLabels | None:
        """Return the op's `axes` trait, as it holds in a kernel."""
        return _labels(self.node)

    def hide_table_lengths(self) -> None:
        """Give the length 1 to those axes of a table whose lengths the kernel takes at run time."""
        if self.is_a(Gather, ScatterAdd):
            table = self.operands[0] if self.is_a(Gather) else self.results[0]
            for axis in table[: len(run_time_lengths(self.node))]:
                self.lengths[axis] = 1
                self.symbolic.pop(axis, None)

    def scatters_across(self, lanes: frozenset[int]) -> bool:
        """Return whether it adds to one table from all examples, with these classes as lanes."""
        is_scatter = self.is_a(ScatterAdd) and lanes.isdisjoint(self.results[0])
        return is_scatter and not lanes.isdisjoint(self.operands[0])

    def allows(self, lanes: frozenset[int]) -> bool:
        """Return whether a kernel can compute it with these classes along the lanes.

        The length of every other axis is part of the kernel's code, so it must not be symbolic.
        """
        if self.rule is None or not lanes.isdisjoint(self.mixed) or self.symbolic.keys() - lanes:
            return False
        # A table of symbolic length can be an output, but cannot be held in scratch.
        is_symbolic_table = self.is_a(ScatterAdd) and run_time_lengths(self.node)
        return not is_symbolic_table or self.scatters_across(lanes)

    @property
    def is_copy(self) -> bool:
        return self.node is not self.original

    @property
    def is_constant(self) -> bool:
        """Whether a kernel can compute it from nothing, as it does a literal."""
        return self.is_a(Nullary)

    @property
    def is_view(self) -> bool:
        """Whether it only changes how elements are addressed, in a kernel and on ATen alike."""
        return self.rule is not None and self.node.op.is_view and self.node.op.moves_data

    @cached_property
    def may_raise(self) -> bool:
        """Whether it must run after earlier checks. Any task with no rule counts as raising."""
        return self.rule is None or self.node.op.may_raise(*self.node.input_types)

    @cached_property
    def volume(self) -> int:
        """The size of the node's iteration space."""
        node = self.node
        if self.is_a(Contract):
            return math.prod(self.lengths.values())
        # An op with no arithmetic, such as a slice or a gather, reads only what it returns.
        only_reads = node.op.flops(*node.input_types) == 0
        visited = node.outputs if only_reads else node.inputs + node.outputs
        return max(map(size_of, visited), default=0)


def size_of(value: Value) -> int:
    """Return the number of elements of a value for the bound sizes, or 1 if it has none."""
    return max(1, math.prod(map(hint, value.shape)))


def is_on(node: Node, device: torch.device) -> bool:
    """Return whether a kernel on `device` can reach the node's operands and results.

    It gets scalars from the host as arguments, but could not return one without a wait.
    """
    results = () if isinstance(node.op, Nullary | Size) else node.outputs
    return all(y.type.device == device for y in results) and all(
        x.type.device == device or is_host_scalar(x.type) for x in node.inputs + node.outputs
    )


def indices_of(node: Node) -> list[Value]:
    """Return the integer operands of a node that may raise, as for an index out of range."""
    integers = [x for x in node.inputs if x.dtype in (torch.int32, torch.int64)]
    return integers if integers and node.op.may_raise(*node.input_types) else []


def is_row_scatter(node: Node) -> bool:
    """Return whether the node adds rows of a fixed length into a table, as `RowScatter` does."""
    op = node.op
    if (
        not isinstance(op, ScatterAdd)
        or op.batch_rank
        or len(node.inputs) > 2
        or _unsupported(node)
    ):
        return False
    return node.inputs[0].dtype != torch.bool and not has_symbols(op.shape[1:])


def _labels(node: Node) -> AxisLabels | None:
    op = node.op
    labels = op.axes(*node.input_types)
    if labels is None or not isinstance(op, Gather | ScatterAdd):
        return labels
    mixed = set(labels.mixed)
    if isinstance(op, ScatterAdd) and _may_scatter_from_lanes(node):
        mixed -= set(labels.operands[1])
    if run_time_lengths(node):
        mixed |= set(_table_labels(node, labels))
    return labels._replace(mixed=mixed)


def _table_labels(node: Node, labels: AxisLabels) -> list[Hashable]:
    return list(labels.operands[0] if isinstance(node.op, Gather) else labels.results[0])


def _may_scatter_from_lanes(node: Node) -> bool:
    """Return whether a `ScatterAdd` has enough indices for the size of its table."""
    picked, index = node.inputs[:2]
    picks = math.prod(index.shape[node.op.batch_rank :])
    ratio = _LARGEST_TABLE_RATIO if is_row_scatter(node) else _LARGEST_TABLE_RATIO_OVER_ATEN
    is_long = is_symbolic(picks) or picks >= _FEWEST_PICKS
    return is_long and size_of(node.outputs[0]) <= ratio * size_of(picked)


def _needs_fixed_size(node: Node) -> str:
    """Return why the node's symbolic sizes keep it out of any kernel, or an empty string."""
    # Whether a loop mixes an axis depends on its body, so `LoopTask.allows` decides that.
    if (rule := SCALARIZATION_RULES.get(type(node.op))) is None or isinstance(node.op, LoopEnd):
        return ""
    shapes = [value.shape for value in node.inputs + node.outputs]
    if not any(is_symbolic(n) for shape in shapes for n in shape):
        # Kernels are cached by their attributes, so one that read a symbol's value would be reused.
        return "its position changes between calls" if has_symbols(rule.attributes(node.op)) else ""
    if labels := _labels(node):
        axes = dict(zip(sum(map(tuple, (*labels.operands, *labels.results)), ()), sum(shapes, ())))
        if isinstance(node.op, Gather | ScatterAdd):
            for label in _table_labels(node, labels)[: len(run_time_lengths(node))]:
                del axes[label]
        mixed = [n for label, n in axes.items() if label in labels.mixed]
        if not has_symbols([mixed, rule.attributes(node.op)]):
            return ""
    return "it mixes positions along an axis whose length changes"


def _unsupported(node: Node) -> str:
    """Return why no rule could apply to the node, or an empty string."""
    if isinstance(node.op, Control):
        return "it calls the kernels of its own graphs"
    for value in node.inputs + node.outputs:
        if value.type.device.type not in ("cpu", "cuda"):
            return f"kernels do not run on {value.type.device}"
        if value.dtype not in ELEMENT_TYPES:
            return f"kernels do not compute in {value.dtype}"
        if value.type.size == 0:
            return "a tensor is empty"
    return ""
