"""Running a `scan` or `while_loop` without returning to Python, if its whole step is kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plait.backends.calls import AnySize
from plait.backends.native.cpu import memory
from plait.backends.native.cpu.loop_driver import LoopDriver, MovingAddress
from plait.backends.native.partition.plan import CostAnalysis, Kernel, scalar_kernel
from plait.backends.native.stencil_ir import StencilIR
from plait.backends.native.target import Target
from plait.ir import Graph, Type, Value
from plait.ir.sizes import hint
from plait.ops.base import Backend
from plait.transforms.control.scan import Recurrence, Scan, own_copies
from plait.transforms.control.switch import without_small_branches
from plait.transforms.inputs_outputs import with_own_outputs

_SMALLEST_SHARED_ROW = 4096  # bytes. Copying a shorter row in each step costs next to nothing.


# Returns a graph with the same results, and its parts.
Planner = Callable[[Graph, Target], tuple[Graph, list[Any]]]


def with_native_loops(
    graph: Graph, target: Target, analyse: CostAnalysis, planned: Planner
) -> Graph:
    """Return `graph` with each scan and while loop wrapped so that it runs natively if it can."""
    nodes = [
        node._replace(op=_NativeLoop(node.op, target, analyse, planned))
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
    planned: Planner

    @property
    def has_effects(self) -> bool:
        return self.loop.has_effects

    def infer(self, *inputs: Type) -> Any:
        return self.loop.infer(*inputs)

    def bind(self, backend: Backend) -> Callable[..., Sequence[Tensor]]:
        once, step = self.loop.hoist_invariants()
        layout = _CarryLayout(self.loop, without_small_branches(step))
        layout.step, parts = self.planned(layout.step, self.target)
        kernels = self._kernels(layout.step, parts)
        if not kernels:
            return self.loop.bind(backend)
        layout.find_overwritten(kernels)
        prepare, driver = backend(once), LoopDriver(kernels, self.target)
        in_python = cache(lambda: self.loop.bind(backend))

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            carries, slices, constants = self.loop.grouped(inputs)
            # The first carry of a while loop is its condition, for each example.
            if not isinstance(self.loop, Scan) and not carries[0].any():
                return own_copies(carries)
            operands = [*carries, *slices, *prepare(*constants)]
            return _run_loop(self.loop, layout, driver, operands) or in_python()(*inputs)

        return run

    def _kernels(self, step: Graph, parts: Sequence[Any]) -> list[Kernel]:
        """Return a kernel for each part of the step, or an empty list if some part has none."""
        is_empty = isinstance(self.loop, Scan) and self.loop.length == 0
        if is_empty or not step.outputs:
            return []
        kernels = []
        for part in parts:
            kernel = (
                part
                if isinstance(part, Kernel)
                else scalar_kernel(part.graph, self.target, self.analyse)
            )
            if kernel is None:
                return []
            kernels.append(kernel)
        return kernels


class _CarryLayout:
    """Which outputs of a step need no copy, since a buffer can change its role between steps.

    A carry that is the last step's value of another takes over that one's buffer. A carry whose
    history is stacked is computed in the stack's next row. `step` returns only the other outputs,
    which have the positions `kept` among all.
    """

    def __init__(self, loop: Recurrence, step: Graph) -> None:
        self.count = count = loop.carries
        self.in_place: set[int] = set()
        positions = {x: i for i, x in enumerate(step.inputs[:count])}
        self.heirs: dict[int, int] = {}  # for a carry, the one that has its value in the next step
        for i, y in enumerate(step.outputs[:count]):
            if y in positions:
                self.heirs.setdefault(positions[y], i)
        self.histories: dict[int, int] = {}  # for a carry, its position among the outputs
        for i, y in enumerate(step.outputs[count:], count):
            is_large = hint(y.type.size) * y.dtype.itemsize >= _SMALLEST_SHARED_ROW
            if is_large and y in positions and positions[y] not in self.heirs.values():
                self.histories.setdefault(positions[y], i)
        spared = {*self.heirs.values(), *self.histories.values()}
        self.kept = kept = [i for i in range(len(step.outputs)) if i not in spared]
        self.step = with_own_outputs(
            Graph(step.inputs, step.nodes, [step.outputs[i] for i in kept])
        )

    def find_overwritten(self, kernels: Sequence[Kernel]) -> None:
        """Note the carries that can be computed in the buffer that their oldest value is in."""
        for i, y in zip(self.kept, self.step.outputs):
            if i < self.count and i not in self.histories:
                x = self.step.inputs[self.last_heir(i)]
                users = [k for k in kernels if x in k.graph.inputs or y in k.graph.outputs]
                graph, stencil = users[-1].graph, users[-1].kernel_ir
                if (
                    isinstance(stencil, StencilIR)
                    and [k for k in users if y in k.graph.outputs] == users[-1:]
                    and x in graph.inputs
                    and stencil.may_overwrite(graph.inputs.index(x), graph.outputs.index(y))
                ):
                    self.in_place.add(i)

    def last_heir(self, carry: int) -> int:
        """Return the last carry to hold a value that is computed as `carry`."""
        while carry in self.heirs:
            carry = self.heirs[carry]
        return carry


def _run_loop(
    loop: Recurrence, layout: _CarryLayout, driver: LoopDriver, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Allocate every value of the step, run the loop, and return the carries and the stacks.

    Return None if an operand is not plain memory, if a tensor is empty, or if a kernel bails out.
    """
    count, is_scan, step = loop.carries, isinstance(loop, Scan), layout.step
    length, is_reversed = (
        (hint(loop.length), loop.reverse) if isinstance(loop, Scan) else (0, False)
    )
    first, slices, constants = loop.grouped(operands)
    slices, constants = ([x.resolve_neg().contiguous() for x in xs] for xs in (slices, constants))
    types = [(x.dtype, x.device) for x in operands]
    if types != [x.type[1:] for x in step.inputs] or not all(x.data_ptr() for x in operands):
        return None
    made = dict.fromkeys(y for kernel in driver.kernels for y in kernel.graph.outputs)
    if (is_scan and not length) or not all(hint(x.type.size) for x in (*step.inputs, *made)):
        return None

    def row_by_row(x: Value, stack: Tensor, skipped: int = 0) -> MovingAddress:
        row = stack.nbytes // len(stack)
        if is_reversed:
            return MovingAddress(stack.data_ptr() + stack.nbytes - (1 + skipped) * row, x, -row)
        return MovingAddress(stack.data_ptr() + skipped * row, x, row)

    def stack_of(type: Type, rows: int) -> Tensor:
        return memory.empty(type.with_shape((rows, *type.shape)))

    carries, rows, shared = loop.grouped(step.inputs)
    buffers = [memory.empty(x.type).copy_(tensor) for x, tensor in zip(carries, first)]
    written = dict(zip(layout.kept, step.outputs))
    sources = {i: carries[j] for j, i in layout.heirs.items()} | written
    moving = {x: MovingAddress(buffers[i].data_ptr(), sources[i]) for i, x in enumerate(carries)}
    moving.update((x, row_by_row(x, stack)) for x, stack in zip(rows, slices))
    stacks: dict[int, Tensor] = {}
    histories = []
    for i, y in written.items():
        if i >= count:
            stacks[i] = stack_of(y.type, length)
            moving[y] = row_by_row(y, stacks[i])
        elif i in layout.histories:
            histories.append(history := stack_of(y.type, length + 1))
            history[-is_reversed] = buffers[i]
            own = history.numpy()[is_reversed:][:length]  # a tensor from this is not a view
            stacks[layout.histories[i]] = torch.from_numpy(own)
            moving[y] = row_by_row(y, history, 1)
        elif i in layout.in_place:
            moving[y] = moving[carries[layout.last_heir(i)]]
        else:
            buffers.append(memory.empty(y.type))
            moving[y] = MovingAddress(buffers[-1].data_ptr(), carries[layout.last_heir(i)])
    fixed = {y: memory.empty(y.type) for y in made if y not in moving}
    fixed.update(zip(shared, constants))

    steps, flags = (length, 0) if is_scan else (math.inf, buffers[0].numel())
    found = driver.run({x: tensor.data_ptr() for x, tensor in fixed.items()}, moving, steps, flags)
    if found is None:
        return None

    def last_value(x: Value) -> Tensor:
        for history in histories:
            if 0 <= (offset := found[x] - history.data_ptr()) < history.nbytes:
                return memory.empty(x.type).copy_(history[offset * (length + 1) // history.nbytes])
        return next(buffer for buffer in buffers if buffer.data_ptr() == found[x])

    return [*map(last_value, carries), *[stacks[i] for i in sorted(stacks)]]
