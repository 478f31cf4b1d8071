"""Formatting a line of `debug.print`, and adding it to the current trace."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.ir import user_source
from plait.ops.printing import LineFormat, Print, write
from plait.tracing.core import trees
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import tracing
from plait.tracing.positions import example_positions

_GAP = "\0plait\0"


class _Gap:
    """Stands for a tensor in a container that is being formatted."""

    def __repr__(self) -> str:
        return _GAP


class _Formatter(string.Formatter):
    """Formats all but the tensors, for which it leaves gaps."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.specs: list[str] = []

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return value, f"!{conversion}" if conversion else ""

    def format_field(self, value: Any, format_spec: str) -> str:
        value, conversion = value
        spec = f"{{{conversion}:{format_spec}}}"
        leaves, structure = trees.flatten_to_arrays(value)
        leaves = [_symbol_as_tensor(leaf) for leaf in leaves]
        if not (tensors := [leaf for leaf in leaves if isinstance(leaf, Tensor)]):
            return spec.format(value)
        self.tensors += tensors
        if structure is None:
            self.specs.append(spec)
            return _GAP
        self.specs += ["{!r}"] * len(tensors)
        gaps = [_Gap() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        filled = trees.unflatten(structure, gaps)
        return spec.format(f"torch.Size({[*filled]})" if type(value) is torch.Size else filled)


def _symbol_as_tensor(leaf: Any) -> Any:
    """Return a symbolic size or number as a tensor, since formatting it would fix its value."""
    if isinstance(leaf, torch.SymInt):
        return torch.full((), leaf, dtype=torch.int64, device="cpu")  # type: ignore[call-overload]
    if isinstance(leaf, int | float) and not issubclass(type(leaf), int | float):
        return torch.full(
            (), leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.int64, device="cpu"
        )
    return leaf


def print_line(format: str, values: Sequence[Any], named: Mapping[str, Any]) -> None:
    """Print the formatted line, or inside a trace make the graph print it."""
    formatter = _Formatter()
    template = LineFormat(
        tuple(formatter.vformat(format, values, named).split(_GAP)), tuple(formatter.specs)
    )
    if (trace := tracing.trace) is None:
        return write([template.fill(formatter.tensors)])
    with untraced():  # a bad format should raise here, at the user's line
        template.fill(
            [torch.zeros(1 if x.numel() == 1 else 2, dtype=x.dtype) for x in formatter.tensors]
        )
    levels = [*trace.lineage()][::-1]
    operands = [trace.view_of(x).read() for x in (*formatter.tensors, *example_positions(trace))]
    trace.source = user_source()
    serial = tuple([len(level.nodes) for level in levels])
    is_in_rule = any(level.options.order < 0 for level in levels)
    trace.emit(Print(template, serial, is_in_rule), tuple(operands))
