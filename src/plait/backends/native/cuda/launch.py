"""Launching a kernel on tensors, on PyTorch's current stream."""

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait._torch import kernels as private
from plait._torch.profiler import profiler_event
from plait.backends.calls import symbols_of
from plait.backends.native.cuda import driver
from plait.backends.native.cuda.codegen import EXAMPLES, FIXED_PARAMETERS, SUMS, UNIFORM
from plait.backends.native.cuda.compiled import compiled
from plait.backends.native.cuda.failures import FailureFlags
from plait.backends.native.cuda.outputs import PARTIAL_BYTES
from plait.backends.native.cuda.threads import BLOCK, WARP
from plait.backends.native.cuda.verification import difference
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.launching import (
    as_plain_memory,
    event_name,
    main_source,
    on_aten,
    packed_number,
)
from plait.backends.native.llvm.buffer_assignment import rounded_up
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import code_of, tuple_code
from plait.ir.sizes import compiled as function_of
from plait.ir.source import warn_once
from plait.ir.substitution import env_of
from plait.ir.threads import cached_property, new_lock
from plait.ops.base import Runner

_MOST_SCRATCH_BYTES = 2**29  # a batch that needs more takes several launches
_LARGEST_SPREAD_BATCH = 8192  # up to which each warp is a block, so that more cores have work
_PREPARED_CALLS = 1024
_WORD = struct.Struct("Q")


class _PreparedLaunch(NamedTuple):
    """All of a call that depends only on the sizes."""

    inputs: list[tuple[int, ...]]  # their shapes
    outputs: list[tuple[int, ...]]
    batch: int
    numbers: list[int]  # the bits of each
    threads: int  # in a block
    chunk: int  # the examples in one launch
    offsets: tuple[int, int]  # of scratch and of the partial sums, after the uniform values
    memory_bytes: int


class Launcher:
    """A function from the tensors for `inputs` to new contiguous ones for `outputs`.

    Its first results are compared with ATen's. If they differ, or if the driver fails, it warns
    and runs on ATen from then on.
    """

    def __init__(
        self, kernel: Kernel, inputs: Sequence[Value], outputs: Sequence[Value], target: Target
    ) -> None:
        assert isinstance(kernel.kernel_ir, KernelIR)
        graph, kernel_ir = kernel.graph, kernel.kernel_ir
        self._kernel, self._device, self._code = kernel, target.device, compiled(kernel_ir)
        self._types = [x.type for x in inputs]
        self._operands = [
            (inputs.index(x), i in kernel_ir.by_value) for i, x in enumerate(graph.inputs)
        ]
        self._distinct = [inputs.index(x) for x in dict.fromkeys(graph.inputs)]
        self._kept = [graph.outputs.index(y) for y in outputs]
        self._scatters = bool(kernel_ir.scattered)
        self._allocators = [
            (torch.zeros if i in dict(kernel_ir.scattered) else torch.empty, y.dtype)
            for i, y in enumerate(graph.outputs)
        ]
        sizes = [self._types, graph.output_types, kernel.batch, kernel.numbers]
        self._env, self._symbols = env_of(sizes), symbols_of(sizes)
        shapes = [", ".join(tuple_code(x.shape) for x in side) for side in (inputs, graph.outputs)]
        numbers = ", ".join(code_of(number) for number, _ in kernel.numbers)
        self._evaluate = function_of(
            f"([{shapes[0]}], [{shapes[1]}], {code_of(kernel.batch)}, [{numbers}])"
        )
        self._prepared = lru_cache(_PREPARED_CALLS)(self._prepare)
        count = FIXED_PARAMETERS + len(kernel_ir.inputs) + len(kernel_ir.outputs)
        self._words = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        self._lock = new_lock()  # for the parameters and the flags
        self._functions: dict[str, Any] = {}
        self._failures: FailureFlags | None = None
        self._is_verified = self._is_broken = False

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if getattr(private.profiler_state, private.IS_PROFILING):
            with profiler_event(event_name(self._kernel)):
                results = self._run(tensors)
        else:
            results = self._run(tensors)
        return tuple([results[i] for i in self._kept])

    def _run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        values = self._env.bound.values if self._env else ()
        call = self._prepared(*[values[i] for i in self._symbols])
        if (
            call
            and self._is_allowed()
            and (plain := self._in_plain_memory(tensors, call)) is not None
        ):
            try:
                with self._lock:
                    if (results := self._run_kernel(plain, call)) is not None:
                        return results
            except driver.DriverError as error:
                self._give_up(str(error))
        return self._on_aten(*[tensors[i] for i in self._distinct])

    def _is_allowed(self) -> bool:
        if self._is_broken or (self._scatters and torch.are_deterministic_algorithms_enabled()):
            return False
        waits = not self._is_verified or (self._failures is not None and self._failures.waits)
        return not (waits and _torch.is_capturing())

    def _run_kernel(self, tensors: list[Tensor], call: _PreparedLaunch) -> list[Tensor] | None:
        """Return the results, or None if ATen must compute them."""
        context = driver.context_of(self._device.index or 0)
        stream = private.current_stream(self._device)
        with context:
            if not self._functions:
                self._load(context)
            failures = self._failures
            if failures and failures.flags[0] and not _torch.is_capturing():
                context.wait_for(stream)
                failures.take(is_late=True)
            results = self._launch(context, stream, tensors, call)
            if not self._is_verified or (failures and failures.waits):
                context.wait_for(stream)
                if failures and failures.flags[0] and failures.take(is_late=False):
                    return None
        return results if self._is_verified or self._verify(results, tensors) else None

    def _load(self, context: driver.PrimaryContext) -> None:
        info = self._code.info
        if info.checks:
            self._failures = FailureFlags(context, info.checks, self._kernel)
        self._functions = {name: context.function(self._code.ptx, name) for name in info.entries}

    def _launch(
        self,
        context: driver.PrimaryContext,
        stream: int,
        tensors: list[Tensor],
        call: _PreparedLaunch,
    ) -> list[Tensor]:
        device, functions, words = self._device, self._functions, self._words
        results = [
            allocate(shape, dtype=dtype, device=device)
            for (allocate, dtype), shape in zip(self._allocators, call.outputs)
        ]
        shared = 0
        if call.memory_bytes:  # only later work on this stream can be given it again
            memory = torch.empty(call.memory_bytes, dtype=torch.uint8, device=device)
            shared = memory.data_ptr()
        words[:] = [
            0,
            call.batch,
            shared,
            *[shared + offset for offset in call.offsets],
            self._failures.address if self._failures else 0,
            *[
                _bits(tensors[i].item(), tensors[i].dtype) if by_value else tensors[i].data_ptr()
                for i, by_value in self._operands
            ],
            *call.numbers,
            *[y.data_ptr() for y in results],
        ]
        pointers = ctypes.addressof(self._pointers)
        if UNIFORM in functions:
            context.launch(functions[UNIFORM], 1, BLOCK, stream, pointers)
        for start in range(0, call.batch * (EXAMPLES in functions), call.chunk):
            words[0], count = start, min(call.chunk, call.batch - start)
            blocks = -(-count // call.threads)
            context.launch(functions[EXAMPLES], blocks, call.threads, stream, pointers)
        if SUMS in functions:
            context.launch(
                functions[SUMS], self._code.info.summed_elements, BLOCK, stream, pointers
            )
        return results

    def _prepare(self, *values: int) -> _PreparedLaunch | None:
        """Return the launch for the bound sizes, or None if a tensor is empty."""
        inputs, outputs, batch, numbers = self._evaluate(
            self._env.bound.values if self._env else ()
        )
        if not all(map(math.prod, [(batch,), *inputs, *outputs])):
            return None
        info, warps = self._code.info, -(-batch // WARP)
        blocks = max(1, _MOST_SCRATCH_BYTES * WARP // BLOCK // max(1, info.scratch_bytes))
        scratch = rounded_up(info.shared_bytes, 128) * (UNIFORM in info.entries)
        partial = scratch + min(warps, blocks * BLOCK // WARP) * info.scratch_bytes
        return _PreparedLaunch(
            inputs,
            outputs,
            batch,
            [_bits(number, dtype) for number, (_, dtype) in zip(numbers, self._kernel.numbers)],
            WARP if batch <= _LARGEST_SPREAD_BATCH else BLOCK,
            blocks * BLOCK,
            (scratch, partial),
            partial + warps * info.summed_elements * PARTIAL_BYTES,
        )

    def _in_plain_memory(
        self, tensors: Sequence[Tensor], call: _PreparedLaunch
    ) -> list[Tensor] | None:
        """Return the inputs as contiguous memory, or None if a kernel cannot take them."""
        plain = []
        for x, shape, (_, dtype, device) in zip(tensors, call.inputs, self._types, strict=True):
            if x.shape != shape or x.dtype is not dtype or x.device != device:
                return None
            if (dense := as_plain_memory(x)) is None:
                return None
            plain.append(dense)
        return plain

    @cached_property
    def _on_aten(self) -> Runner:
        with _torch.pristine_dispatcher():
            return on_aten(self._kernel)

    def _verify(self, results: list[Tensor], tensors: list[Tensor]) -> bool:
        """Compare a launch's results with ATen's, and return whether to trust the kernel."""
        graph = self._kernel.graph
        values = (x for node in graph.nodes for x in node.inputs + node.outputs)
        tolerance = 2**-8 if any(x.dtype == torch.float32 for x in values) else 2**-24
        try:
            inputs = [tensors[i] for i in self._distinct]
            if problem := difference(results, self._on_aten, inputs, tolerance):
                self._give_up(problem)
                return False
        except torch.OutOfMemoryError:
            warn_once(
                "A CUDA kernel of plait's was not compared with ATen, which ran out of memory.",
                "To have it compared, call the function on a smaller batch.",
                main_source(self._kernel),
            )
        self._is_verified = True
        return True

    def _give_up(self, reason: str) -> None:
        self._is_broken = True
        warn_once(
            f"A CUDA kernel of plait's gives way to ATen, which is slower: {reason}.",
            'Pass backend="inductor" to plait.compile, to fuse it in another way.',
            main_source(self._kernel),
        )


def _bits(number: Any, dtype: torch.dtype) -> int:
    return _WORD.unpack(packed_number(number, dtype))[0]
