"""Launching a kernel on tensors, on PyTorch's current stream."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch import kernels as private
from plait._torch.profiler import profiler_event
from plait.backends.native.cuda import driver
from plait.backends.native.cuda.compiled import compiled
from plait.backends.native.cuda.failures import Alarm, FailureFlags, alarm_of
from plait.backends.native.cuda.grids import enqueuer
from plait.backends.native.cuda.verification import difference_from_aten
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.launching import event_name, main_source, on_aten
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.source import warn_once
from plait.ir.threads import cached_property, new_lock
from plait.ops.base import Runner


class Launcher:
    """A function from the tensors for `inputs` to new contiguous ones for `outputs`.

    Its first results are compared with ATen's. If they differ, or if the driver fails, it warns
    and runs on ATen from then on.
    """

    def __init__(
        self, kernel: Kernel, inputs: Sequence[Value], outputs: Sequence[Value], target: Target
    ) -> None:
        assert isinstance(kernel.kernel_ir, KernelIR)
        self._kernel, self._device, self._code = kernel, target.device, compiled(kernel.kernel_ir)
        self._enqueue = enqueuer(kernel, self._code.info, inputs, target.device)
        self._distinct = [inputs.index(x) for x in dict.fromkeys(kernel.graph.inputs)]
        self._kept = [kernel.graph.outputs.index(y) for y in outputs]
        self._scatters = bool(kernel.kernel_ir.scattered)
        self._lock = new_lock()  # for the parameters, the stream and the flags
        self._loaded: tuple[driver.PrimaryContext, Alarm] | None = None
        self._functions: dict[str, Any] = {}
        self._failures: FailureFlags | None = None
        self._stream = 0
        self._is_verified = self._is_broken = False

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if getattr(private.profiler_state, private.IS_PROFILING):
            with profiler_event(event_name(self._kernel)):
                results = self._run(tensors)
        else:
            results = self._run(tensors)
        return tuple(map(results.__getitem__, self._kept))

    def _run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        waits = not self._is_verified or (self._failures is not None and self._failures.waits)
        if not (
            self._is_broken
            or (waits and _torch.is_capturing())
            or (self._scatters and torch.are_deterministic_algorithms_enabled())
        ):
            try:
                with self._lock:
                    if (results := self._run_kernel(tensors, waits)) is not None:
                        return results
            except driver.DriverError as error:
                self._give_up(str(error))
        return self._on_aten(*[tensors[i] for i in self._distinct])

    def _run_kernel(self, tensors: Sequence[Tensor], waits: bool) -> Sequence[Tensor] | None:
        """Return the results, or None if ATen must compute them."""
        context, alarm = self._loaded or self._load()
        failures, self._stream = self._failures, private.current_stream(self._device)
        flags = (0, 0)
        if failures:
            flags = failures.address, failures.spare_byte if waits else alarm.address
        with context:
            if alarm.flag[0] and not _torch.is_capturing():
                context.wait_for(self._stream)  # or the failed kernel might set its flag again
                alarm.raise_failure()
            results = self._enqueue(self._start, flags, *tensors)
            if results is None or not waits:
                return results
            context.wait_for(self._stream)
        if failures and failures.take(is_late=False):
            return None
        if not self._is_verified:
            if not self._verify(results, tensors):
                return None
            self._is_verified = True
            if failures and not failures.waits:
                alarm.watched.append(failures)
        return results

    def _load(self) -> tuple[driver.PrimaryContext, Alarm]:
        context, info = driver.context_of(self._device.index or 0), self._code.info
        with context:
            self._functions = {x: context.function(self._code.ptx, x) for x in info.entries}
            if info.checks:
                self._failures = FailureFlags(context, info.checks, self._kernel)
            self._loaded = context, alarm_of(context)
        return self._loaded

    def _start(self, name: str, blocks: int, threads: int, pointers: int) -> None:
        assert self._loaded is not None
        self._loaded[0].launch(self._functions[name], blocks, threads, self._stream, pointers)

    @cached_property
    def _on_aten(self) -> Runner:
        with _torch.pristine_dispatcher():
            return on_aten(self._kernel)

    def _verify(self, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
        """Compare a launch's results with ATen's, and return whether to trust the kernel."""
        try:
            inputs = [tensors[i] for i in self._distinct]
            if problem := difference_from_aten(self._kernel, results, inputs):
                self._give_up(problem)
                return False
        except torch.OutOfMemoryError:
            warn_once(
                "A CUDA kernel of plait's was not compared with ATen, which ran out of memory.",
                "To have it compared, call the function on a smaller batch.",
                main_source(self._kernel),
            )
        return True

    def _give_up(self, reason: str) -> None:
        self._is_broken = True
        warn_once(
            f"A CUDA kernel of plait's gives way to ATen, which is slower: {reason}.",
            'Pass backend="inductor" to plait.compile, to fuse it in another way.',
            main_source(self._kernel),
        )
