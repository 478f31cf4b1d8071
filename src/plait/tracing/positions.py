"""The position of the current example in its batches, for prints and for error messages."""

import torch
from torch import Tensor

from plait.ir.sizes import hint
from plait.ops.constants import Iota
from plait.tracing.core.modes import untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer


def example_positions(trace: Trace) -> list[Tensor]:
    """Return a tracer for the example's position in each enclosing `vmap`, outermost first."""
    levels = [*trace.lineage()][::-1]
    return [_position_in(level) for level in levels if level.options.batch is not None]


def _position_in(level: Trace) -> Tensor:
    """Return a tracer for the example's position in the batch of `level`."""
    assert level.options.batch is not None
    size, parent = level.options.batch.size, level.parent
    if parent is None:
        with untraced():
            positions = torch.arange(hint(size), device="cpu")
    else:
        positions = parent.wrap(parent.emit(Iota(size, torch.device("cpu")), ())[0])
    return Tracer.of(level.add_operand(positions, is_batched=True))
