"""Running a `scan` or `while_loop` without returning to Python, if its whole step is kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from plait.backends.calls import AnySize, has_symbols
from plait.backends.native.cpu import memory
from plait.backends.native.cpu.carries import CarryLayout, LoopMemory
from plait.backends.native.cpu.loop_driver import LoopDriver
from plait.backends.native.cpu.threads import available_threads
from plait.backends.native.partition.elements import is_shift
from plait.backends.native.partition.plan import CostAnalysis, Kernel, scalar_kernel
from plait.backends.native.target import Target
from plait.backends.specialization import with_frequent_sizes
from plait.ir import Graph, Type, build_graph
from plait.ir.sizes import hint
from plait.ir.substitution import env_of, substitute
from plait.ops.base import Backend, Runner
from plait.transforms.control.scan import Recurrence, Scan, own_copies
from plait.transforms.control.switch import without_small_branches

_PREPARED_CALLS = 64
# Symbolic sizes that come this often get a loop of their own, if it takes this share of the time.
_FREQUENT_CALLS, _WORTHWHILE_SHARE = 3, 0.75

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
        layout = CarryLayout(self.loop, without_small_branches(step))
        step, parts = self.planned(layout.step, self.target)
        kernels = self._kernels(step, parts)
        in_python = cache(partial(self.loop.bind, backend))
        general = (
            self._native(backend(once), layout, step, kernels, in_python)
            if kernels
            else in_python()
        )
        if not any(is_shift(node) and has_symbols(node.input_types) for node in step.nodes):
            return general

        # A stencil's kernels are for fixed sizes, and a loop repays their compilation soon.
        def if_faster(fixed: Graph) -> Runner | None:
            own = self.planned(substitute(step, env_of(step).bound.values), self.target)[1]  # type: ignore[union-attr]
            times = [sum(part.time for part in each) for each in (own, parts)]
            return backend(fixed) if times[0] < _WORTHWHILE_SHARE * times[1] else None

        carries, rows, constants = self.loop.grouped(self.loop.body.input_types)
        stacks = [x.with_shape((self.loop.length, *x.shape)) for x in rows]  # type: ignore[attr-defined]
        graph = build_graph(self.loop.emit, [*carries, *stacks, *constants])
        return with_frequent_sizes(graph, general, if_faster, _FREQUENT_CALLS if kernels else 1)

    def _native(
        self,
        prepare: Runner,
        layout: CarryLayout,
        step: Graph,
        kernels: Sequence[Kernel],
        in_python: Callable[[], Runner],
    ) -> Runner:
        """Return a function that runs the loop by its kernels if it can, and else in Python."""
        loop, env = self.loop, env_of(self.loop)
        types = [x.type[1:] for x in step.inputs]

        @lru_cache(_PREPARED_CALLS)
        def prepared(threads: int, *sizes: int) -> tuple[LoopMemory, LoopDriver] | None:
            found = layout.memory(step, kernels)
            if found is None or not all(hint(kernel.batch) for kernel in kernels):
                return None
            return found, LoopDriver(kernels, found.addresses, threads, self.target)

        def run(*inputs: Tensor) -> Any:
            carries, slices, constants = loop.grouped(inputs)
            # The first carry of a while loop is its condition, for each example.
            if not isinstance(loop, Scan) and not carries[0].any():
                return own_copies(carries)
            operands = [*carries, *slices, *prepare(*constants)]
            call = prepared(available_threads(), *env.bound.values if env else ())
            is_plain = types == [(x.dtype, x.device) for x in operands]
            if call and is_plain and all(x.data_ptr() for x in operands):
                return _run_loop(loop, *call, operands) or in_python()(*inputs)
            return in_python()(*inputs)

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


def _run_loop(
    loop: Recurrence, layout: LoopMemory, driver: LoopDriver, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Run the loop, and return the carries and the stacks, or None if a kernel bails out."""
    count, tensors = loop.carries, [memory.allocate(*type) for type in layout.allocated]
    for buffer, given in zip(tensors, operands[:count]):
        buffer.copy_(given)
    tensors += [x.resolve_neg().contiguous() for x in operands[count:]]
    addresses = [x.data_ptr() for x in tensors]
    steps, flags = (
        (hint(loop.length), 0) if isinstance(loop, Scan) else (math.inf, tensors[0].numel())
    )
    found = driver.run(addresses, steps, flags)
    if found is None:
        return None
    own = dict(zip(addresses, tensors))
    last: list[Any] = [own.get(address) for address in found[:count].tolist()]
    for number, carry in layout.histories.items():
        rows, first = tensors[number].numpy(), int(loop.reverse)  # type: ignore[attr-defined]
        rows[-first] = tensors[carry].numpy()
        for i, address in enumerate(found[:count].tolist()):
            if 0 <= (offset := address - addresses[number]) < rows.nbytes:
                last[i] = memory.allocate(*layout.allocated[i])
                last[i].numpy()[...] = rows[offset // rows.strides[0]]
        tensors[number] = torch.from_numpy(rows[first : first + steps])  # which is not a view
    return last + [tensors[number] for number in layout.stacks]
