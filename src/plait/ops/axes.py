"""How the axes of an op's operands correspond to those of its results, written as in an einsum."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

Label = Hashable
Labels = Sequence[Label]


class AxisLabels(NamedTuple):
    """A label for each axis of each operand and result. Axes with the same label have equal length.

    The op treats the positions along a label independently, unless the label is in `mixed`. If the
    results have the label, position `i` of a result reads only position `i` of the operands that
    have it. If they do not, the result is a sum over the label. So `a @ b` is
    `AxisLabels(["ik", "kj"], ["ij"])`, and a softmax of each row is
    `AxisLabels(["ij"], ["ij"], "j")`.

    `shifts` says more about a mixed label of an operand, as for a slice or a concatenation. With
    `shifts[label] == (other, offset)`, position `i` along `label` affects only position
    `i + offset` along the results' label `other`.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    mixed: Collection[Label] = ()
    shifts: Mapping[Label, tuple[Label, int]] = MappingProxyType({})

    def preserved(self, operand: int) -> dict[int, tuple[int, int]]:
        """Return `{axis: (result axis, offset)}` for the operand at position `operand`.

        Position `i` along such an axis affects only position `i + offset` along the result axis,
        which is the same in all results. Axes that are summed over, or mixed without a shift, are
        left out.
        """
        found = {}
        for dim, label in enumerate(self.operands[operand]):
            if label in self.shifts or label not in self.mixed:
                target, offset = self.shifts.get(label, (label, 0))
                if all(target in labels for labels in self.results):
                    found[dim] = list(self.results[0]).index(target), offset
        return found


def relabelled(labels: Labels, dim: int, label: Label) -> Labels:
    """Return `labels` with the one at `dim` replaced."""
    return [*labels[:dim], label, *labels[dim + 1 :]]
