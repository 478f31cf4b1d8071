"""What calling a kernel needs on any device."""

import operator
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._torch import kernels as private
from plait.backends import aten
from plait.backends.native.partition.plan import Kernel
from plait.ir import Graph, Source, Type
from plait.ir.sizes import code_of, hint, is_symbolic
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
        return (
            torch.tensor([number, 0], dtype=torch.float64, device="cpu")
            .to(dtype)
            .numpy()
            .tobytes()[:8]
        )


class LayoutCheck:
    """Checks that a kernel's inputs are contiguous memory of the expected types."""

    def __init__(self, types: Sequence[Type]) -> None:
        self.types = types
        # A quick test that inputs are laid out like the latest ones that needed no copy. It ignores
        # symbolic sizes.
        self.matches: Callable[..., bool] = lambda *inputs: not inputs

    def size_tests(self, names: Sequence[str]) -> list[str]:
        """Return the Python conditions on the inputs that `matches` leaves out."""
        tests = []
        for x, type in zip(names, self.types):
            dims = [dim for dim, n in enumerate(type.shape) if is_symbolic(n)]
            tests += [f"{x}.shape[{dim}] == {code_of(type.shape[dim])}" for dim in dims]
            tests += [f"{x}.is_contiguous()"] * any(dims)  # a stride depends on a later size
        return tests

    def in_plain_memory(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the inputs as contiguous memory, or None if a kernel cannot take them."""
        plain = []
        for x, (shape, dtype, device) in zip(inputs, self.types, strict=True):
            if x.shape != tuple(map(hint, shape)) or x.dtype is not dtype or x.device != device:
                return None
            plain.append(
                x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous()
            )
            try:
                plain[-1].data_ptr()
            except RuntimeError:  # it has no storage, as under `is_grads_batched`
                return None
        if all(map(operator.is_, plain, inputs)) and len(set(map(id, plain))) == len(plain):
            varying = [list(map(is_symbolic, type.shape)) for type in self.types]
            self.matches = private.layout_test(plain, varying) or self.matches
        return plain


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
