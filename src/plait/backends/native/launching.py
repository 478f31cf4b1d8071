"""What calling a kernel needs on any device."""

import struct
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from plait.backends import aten
from plait.backends.native.partition.plan import Kernel
from plait.ir import Graph, Source
from plait.ops.base import Runner

_FORMATS = {
    torch.float32: "f4x",
    torch.float64: "d",
    torch.int32: "i4x",
    torch.int64: "q",
    torch.bool: "?7x",
}


def packed_number(number: Any, dtype: torch.dtype) -> bytes:
    """Return 8 bytes that start with `number` in `dtype`, as a kernel reads a 0-d input."""
    try:
        return struct.pack(_FORMATS[dtype], number if dtype.is_floating_point else int(number))
    except (OverflowError, struct.error):  # it is out of range
        return torch.tensor([number, 0], dtype=torch.float64).to(dtype).numpy().tobytes()[:8]


def as_plain_memory(x: Tensor) -> Tensor | None:
    """Return `x` or a copy of it whose elements are adjacent at its address, if it has one."""
    x = x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous()
    try:
        return x if x.data_ptr() else None
    except RuntimeError:  # it has no storage, as under `is_grads_batched`
        return None


def on_aten(kernel: Kernel) -> Runner:
    """Return a function that runs a kernel's graph on ATen.

    A kernel may take one value twice, or both take and compute it, with the lanes along different
    axes. A graph must define each value once, so the repeats are dropped.
    """
    graph, inputs = kernel.graph, dict.fromkeys(kernel.graph.inputs)
    nodes = [node for node in graph.nodes if inputs.keys().isdisjoint(node.outputs)]
    run = aten.build(Graph(inputs, nodes, graph.outputs))
    return lambda *tensors: tuple(y.contiguous() for y in run(*tensors))


def main_source(kernel: Kernel) -> Source | None:
    """Return the user's line that most of the kernel's nodes come from."""
    lines = Counter(node.source for node in kernel.graph.nodes if node.source)
    return lines.most_common(1)[0][0] if lines else None


def event_name(kernel: Kernel) -> str:
    """Return the kernel's name in `torch.profiler`."""
    source = main_source(kernel)
    return f"plait kernel: {source}" if source else "plait kernel"
