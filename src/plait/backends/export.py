"""Exporting a flat graph as a `torch.fx` graph of ATen operators, for external compilers."""

import torch
from torch import Tensor
from torch.fx import GraphModule

from plait import _torch
from plait.backends import aten
from plait.ir import Graph


def example_inputs(graph: Graph) -> list[Tensor]:
    """Return a tensor of zeros for each input of `graph`."""
    return [torch.zeros(t.shape, dtype=t.dtype, device=t.device) for t in graph.input_types]


def to_fx(graph: Graph) -> GraphModule:
    """Return `graph` as an FX module, which expects contiguous inputs and returns a tuple."""
    module = _torch.trace_to_fx(aten.build(graph), example_inputs(graph), None)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module
