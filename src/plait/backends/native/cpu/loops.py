"""Running a `scan` or `while_loop` without returning to Python, if its whole step is kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from plait.backends.calls import AnySize
from plait.backends.native.cpu import memory
from plait.backends.native.cpu.loop_driver import LoopDriver, MovingAddress
from plait.backends.native.partition.plan import CostAnalysis, Kernel, plan, scalar_kernel
from plait.backends.native.target import Target
from plait.ir import Graph, Type
from plait.ir.sizes import hint
from plait.ops.base import Backend
from plait.transforms.control.scan import Recurrence, Scan, own_copies
from plait.transforms.control.switch import without_small_branches
from plait.transforms.inputs_outputs import with_own_outputs


def with_native_loops(graph: Graph, target: Target, analyse: CostAnalysis) -> Graph:
    """Return `graph` with each scan and while loop wrapped so that it runs natively if it can."""
    nodes = [
        node._replace(op=_NativeLoop(node.op, target, analyse))
        if isinstance(node.op, Recurrence)
        else node
        for node in graph.nodes
    ]
    return Graph(graph.inputs, nodes, graph.outputs)


@dataclass(frozen=True)
class _NativeLoop(AnySize):
    """A scan or a while loop that `LoopDriver` runs.

    If its step needs ATen, or a kernel bails out, the wrapped loop runs from the start in Python.
    """

    loop: Recurrence
    target: Target
    analyse: CostAnalysis

    @property
    def has_effects(self) -> bool:
        return self.loop.has_effects

    def infer(self, *inputs: Type) -> Any:
        return self.loop.infer(*inputs)

    def bind(self, backend: Backend) -> Callable[..., Sequence[Tensor]]:
        once, step = self.loop.hoist_invariants()
        step = with_own_outputs(without_small_branches(step))
        kernels = self._kernels(step)
        if not kernels:
            return self.loop.bind(backend)
        prepare, driver = backend(once), LoopDriver(kernels, self.target)
        in_python = cache(lambda: self.loop.bind(backend))

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            carries, slices, constants = self.loop.grouped(inputs)
            # The first carry of a while loop is its condition, for each example.
            if not isinstance(self.loop, Scan) and not carries[0].any():
                return own_copies(carries)
            operands = [*carries, *slices, *prepare(*constants)]
            return _run_loop(self.loop, step, driver, operands) or in_python()(*inputs)

        return run

    def _kernels(self, step: Graph) -> list[Kernel]:
        """Return a kernel for each part of the step, or an empty list if some part has none."""
        is_empty = isinstance(self.loop, Scan) and self.loop.length == 0
        if is_empty or not step.outputs:
            return []
        kernels = []
        for part in plan(step, self.target, self.analyse):
            kernel = (
                part
                if isinstance(part, Kernel)
                else scalar_kernel(part.graph, self.target, self.analyse)
            )
            if kernel is None:
                return []
            kernels.append(kernel)
        return kernels


def _run_loop(
    loop: Recurrence, step: Graph, driver: LoopDriver, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Allocate every value of `step`, run the loop, and return the carries and the stacks.

    Return None if an operand is not plain memory, if a tensor is empty, or if a kernel bails out.
    """
    count, is_scan = loop.carries, isinstance(loop, Scan)
    length, is_reversed = (
        (hint(loop.length), loop.reverse) if isinstance(loop, Scan) else (0, False)
    )
    first, slices, constants = loop.grouped([x.resolve_neg().contiguous() for x in operands])
    types = [(x.dtype, x.device) for x in operands]
    if types != [x.type[1:] for x in step.inputs] or not all(x.data_ptr() for x in operands):
        return None
    made = dict.fromkeys(y for kernel in driver.kernels for y in kernel.graph.outputs)
    if (is_scan and not length) or not all(hint(x.type.size) for x in (*step.inputs, *made)):
        return None

    def row_by_row(stack: Tensor) -> MovingAddress:
        row = stack.nbytes // length
        if is_reversed:
            return MovingAddress(stack.data_ptr() + stack.nbytes - row, stride=-row)
        return MovingAddress(stack.data_ptr(), stride=row)

    def double_buffered(now: Tensor, then: Tensor) -> MovingAddress:
        return MovingAddress(now.data_ptr(), flip=now.data_ptr() ^ then.data_ptr())

    old, new = own_copies(first), [memory.empty(y.type) for y in step.outputs[:count]]
    stacks = [memory.empty(y.type.with_shape((length, *y.shape))) for y in step.outputs[count:]]
    fixed = {y: memory.empty(y.type) for y in made if y not in step.outputs}
    fixed.update(zip(loop.grouped(step.inputs)[2], constants))
    addresses = {x: MovingAddress(tensor.data_ptr()) for x, tensor in fixed.items()}
    addresses.update(zip(step.inputs, [*map(double_buffered, old, new), *map(row_by_row, slices)]))
    addresses.update(zip(step.outputs, [*map(double_buffered, new, old), *map(row_by_row, stacks)]))

    steps, flags = (length, 0) if is_scan else (math.inf, old[0].numel())
    found = driver.run(addresses, step.inputs[:count], steps, flags)
    if found is None:
        return None
    return [a if a.data_ptr() == at else b for a, b, at in zip(old, new, found)] + stacks
