"""Where a loop's values lie in memory in each step, so that few of them are ever copied.

A carry that is the last step's value of another takes over that one's buffer. A carry whose history
is stacked is computed in the stack's next row. One that a stencil reads only where it writes is
updated in place. Any other alternates between two buffers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from plait.backends.native.cpu.loop_driver import MovingAddress
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.stencil_ir import StencilIR
from plait.ir import Graph, Type, Value
from plait.ir.sizes import hint
from plait.transforms.control.scan import Recurrence, Scan
from plait.transforms.inputs_outputs import with_own_outputs

_SMALLEST_SHARED_ROW = 4096  # bytes. Copying a shorter row in each step costs next to nothing.


class LoopMemory(NamedTuple):
    """The tensors that one call of a loop allocates, and the addresses of its values in them.

    Tensors are numbered from 0: first those allocated, of which the first hold the initial carries,
    and then the loop's stacked and constant operands.
    """

    allocated: list[tuple[tuple[int, ...], torch.dtype]]
    addresses: dict[Value, MovingAddress]
    stacks: list[int]  # the tensor for each stacked result
    histories: dict[int, int]  # the carry of each stack that has one more row, for its last value


class CarryLayout:
    """Finds the outputs of a step that need no copy. `step` returns only the others."""

    def __init__(self, loop: Recurrence, step: Graph) -> None:
        self._loop, count = loop, loop.carries
        positions = {x: i for i, x in enumerate(step.inputs[:count])}
        self._heirs: dict[int, int] = {}  # for a carry, the one that has its value in the next step
        for i, y in enumerate(step.outputs[:count]):
            if y in positions:
                self._heirs.setdefault(positions[y], i)
        self._histories: dict[int, int] = {}  # for a carry, its position among the outputs
        for i, y in enumerate(step.outputs[count:], count):
            is_large = hint(y.type.size) * y.dtype.itemsize >= _SMALLEST_SHARED_ROW
            if is_large and y in positions and positions[y] not in self._heirs.values():
                self._histories.setdefault(positions[y], i)
        spared = {*self._heirs.values(), *self._histories.values()}
        self._kept = [i for i in range(len(step.outputs)) if i not in spared]
        outputs = [step.outputs[i] for i in self._kept]
        self.step = with_own_outputs(Graph(step.inputs, step.nodes, outputs))

    def _last_heir(self, carry: int) -> int:
        """Return the last carry to hold a value that is computed as `carry`."""
        while carry in self._heirs:
            carry = self._heirs[carry]
        return carry

    def memory(self, step: Graph, kernels: Sequence[Kernel]) -> LoopMemory | None:
        """Return the memory for the bound sizes, or None if a tensor is empty.

        `step` is `self.step` or a rewritten form of it, which the `kernels` compute.
        """
        loop: Any = self._loop
        length, is_reversed = (
            (hint(loop.length), loop.reverse) if isinstance(loop, Scan) else (1, 0)
        )
        made = dict.fromkeys(y for kernel in kernels for y in kernel.graph.outputs)
        if not length or not all(hint(x.type.size) for x in (*step.inputs, *made)):
            return None
        allocated: list[tuple[tuple[int, ...], torch.dtype]] = []

        def new(type: Type, *rows: int) -> int:
            allocated.append(((*rows, *map(hint, type.shape)), type.dtype))
            return len(allocated) - 1

        def row_by_row(x: Value, tensor: int, first: int) -> MovingAddress:
            size = hint(x.type.size) * x.dtype.itemsize
            return MovingAddress(tensor, first * size, x, -size if is_reversed else size)

        carries, rows, constants = loop.grouped(step.inputs)
        written, first_row = dict(zip(self._kept, step.outputs)), (length - 1) * is_reversed
        sources = {i: carries[j] for j, i in self._heirs.items()} | written
        addresses = {x: MovingAddress(new(x.type), 0, sources[i]) for i, x in enumerate(carries)}
        stacks, histories = dict[int, int](), dict[int, int]()
        for i, y in written.items():
            if i >= loop.carries:
                stacks[i] = new(y.type, length)
                addresses[y] = row_by_row(y, stacks[i], first_row)
            elif i in self._histories:
                stacks[self._histories[i]] = stack = new(y.type, length + 1)
                histories[stack] = i
                addresses[y] = row_by_row(y, stack, first_row if is_reversed else 1)
            elif _may_overwrite(kernels, oldest := carries[self._last_heir(i)], y):
                addresses[y] = addresses[oldest]
            else:
                addresses[y] = MovingAddress(new(y.type), 0, oldest)
        addresses.update((y, MovingAddress(new(y.type))) for y in made if y not in addresses)
        for i, x in enumerate((*rows, *constants), len(allocated)):
            addresses[x] = row_by_row(x, i, first_row) if x in rows else MovingAddress(i)
        return LoopMemory(allocated, addresses, [stacks[i] for i in sorted(stacks)], histories)


def _may_overwrite(kernels: Sequence[Kernel], old: Value, new: Value) -> bool:
    """Return whether the step is done with each element of `old` when it writes that of `new`."""
    *earlier, last = (k for k in kernels if old in k.graph.inputs or new in k.graph.outputs)
    graph, stencil = last.graph, last.kernel_ir
    return (
        isinstance(stencil, StencilIR)
        and old in graph.inputs
        and new in graph.outputs
        and not any(new in kernel.graph.outputs for kernel in earlier)
        and stencil.may_overwrite(graph.inputs.index(old), graph.outputs.index(new))
    )
