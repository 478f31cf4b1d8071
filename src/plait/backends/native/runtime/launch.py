"""Calling a kernel on tensors, on PyTorch's threads."""

import ctypes
import operator
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import aten
from plait.backends.native.codegen.frame import Field
from plait.backends.native.codegen.kernel import Needs
from plait.backends.native.planning.cost import INSTRUCTION
from plait.backends.native.planning.plan import Kernel
from plait.backends.native.runtime import memory
from plait.backends.native.runtime.compiled import Compiled
from plait.backends.native.runtime.crowding import Crowding
from plait.ir import Graph
from plait.ops.base import Runner

_INSTRUCTIONS_PER_THREAD = 60_000  # below this, waking a thread costs more than it saves
_SLICES_PER_THREAD = 8
_MOST_SPLIT_SUM_BYTES = 4096  # larger sums are costly to clear and add, so they get fewer slices
_LONGEST_SUM = 1024  # blocks in one running sum, whose rounding error grows with its length
_MOST_PARTIAL_BYTES = 32 * 2**20
_address = Tensor.data_ptr

# OpenMP's threads do not survive a fork, and the child would wait for them for ever.
_was_forked: list[bool] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _was_forked.append(True))


@cache
def _parallel_entry() -> int:
    """The address of `GOMP_parallel` in PyTorch's own OpenMP runtime, or 0 if it has none."""
    try:
        library = ctypes.CDLL(_torch.extension_file)
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@cache
def _library_functions() -> tuple[int | None, ...]:
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    names = [entry.name.lower() for entry in Field if entry > Field.FAULT]
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value for name in names)


def _division(needs: Needs, batch: int, available: int) -> tuple[int, int, int]:
    """How many slices and threads to use, and how many bytes of scratch that takes."""
    blocks = -(-batch // needs.width)
    worthwhile = blocks * needs.per_block // _INSTRUCTIONS_PER_THREAD
    threads = max(1, min(available, blocks, worthwhile)) if _parallel_entry() else 1
    is_split = threads > 1 and needs.slice_bytes <= _MOST_SPLIT_SUM_BYTES
    slices = threads * _SLICES_PER_THREAD if is_split else threads
    if needs.slice_bytes:
        for_accuracy = min(blocks // _LONGEST_SUM, _MOST_PARTIAL_BYTES // needs.slice_bytes)
        slices = max(slices, for_accuracy // threads * threads)
    slices = min(slices, blocks)
    size = needs.shared_bytes + threads * needs.worker_bytes + slices * needs.slice_bytes
    return slices, threads, size


def table_head(kernel: Kernel, code: Compiled) -> tuple[list[Any], object]:
    """A table's entries before the tensors' addresses, and what must be held while it is used."""
    available = 1 if _was_forked else torch.get_num_threads()
    slices, threads, size = _division(code.needs, kernel.batch, available)
    scratch, holder = memory.scratch(size)
    head = [kernel.batch, slices, threads, _parallel_entry(), scratch, 0, 0, 0]
    return [*head, *_library_functions()], holder


def _on_aten(graph: Graph) -> Runner:
    """A kernel may take a value twice, or take it and also compute it, with other lanes."""
    positions = {x: i for i, x in enumerate(graph.inputs)}
    nodes = [node for node in graph.nodes if positions.keys().isdisjoint(node.outputs)]
    run = aten.build(Graph(positions, nodes, graph.outputs))
    return lambda *inputs: tuple(
        y.contiguous() for y in run(*[inputs[i] for i in positions.values()])
    )


def launcher(kernel: Kernel, code: Compiled) -> Runner:
    graph, batch, function = kernel.graph, kernel.batch, code.function
    expected = [(torch.Size(x.shape), x.dtype) for x in graph.inputs]
    allocators = [memory.allocator(y.type) for y in graph.outputs]
    pack = struct.Struct(f"{len(Field) + len(expected) + len(allocators)}Q").pack
    parallel, library = _parallel_entry(), _library_functions()
    division = cache(lambda available: _division(code.needs, batch, available))
    instructions = code.needs.once + batch / code.needs.width * code.needs.per_block
    crowding = Crowding(instructions * INSTRUCTION * 1e-9)
    # ATen takes over on tensors that are not plain memory, and raises when a kernel's check fails.
    fallback = cache(lambda: _on_aten(graph))
    is_known: Callable[..., bool] | None = None  # knows the latest inputs that needed no copy

    def in_plain_memory(inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        nonlocal is_known
        plain = []
        for x, (shape, dtype) in zip(inputs, expected, strict=True):
            if x.shape != shape or x.dtype is not dtype or not x.is_cpu:
                return None
            plain.append(
                x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous()
            )
            try:
                plain[-1].data_ptr()
            except RuntimeError:  # it has no storage, as under `is_grads_batched`
                return None
        if all(map(operator.is_, plain, inputs)) and len(set(map(id, plain))) == len(plain):
            is_known = _torch.likeness_test(plain)
        return plain

    def launch(*inputs: Any) -> tuple[Tensor, ...]:
        knows = is_known
        plain = inputs if knows and knows(*inputs) else in_plain_memory(inputs)
        if plain is None:
            return fallback()(*inputs)
        outputs = tuple(map(operator.call, allocators))
        addresses = [*map(_address, plain), *map(_address, outputs)]
        if 0 in addresses:
            return fallback()(*inputs)
        slices, threads, size = division(1 if _was_forked else torch.get_num_threads())
        scratch, _holder = memory.scratch(size)
        if threads == 1:
            fault = function(
                pack(batch, slices, 1, parallel, scratch, 0, 0, 0, *library, *addresses)
            )
        else:
            rest = parallel, scratch, 0, 0, 0, *library, *addresses
            fault = crowding.call(lambda team: function(pack(batch, slices, team, *rest)), threads)
        return fallback()(*inputs) if fault else outputs

    return launch
