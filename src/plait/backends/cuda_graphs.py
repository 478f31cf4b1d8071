"""Replaying compiled code as a CUDA graph, which launches all of its kernels with one call."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait._torch.tensors import write_all
from plait.ir import Graph
from plait.ir.threads import new_lock
from plait.ops.base import Runner

_MOST_RECORDINGS = 4  # of one function. Each holds the memory of all its intermediate results.
_discarded: list[Any] = []  # recordings that wait to be destroyed


class _CapturedGraph(NamedTuple):
    """A `CUDAGraph`, and the static buffers that it reads and writes."""

    graph: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def replay(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        write_all(self.inputs, inputs)
        self.graph.replay()
        results = tuple(map(torch.empty_like, self.outputs))
        write_all(results, self.outputs)
        return results


class Replayer:
    """Captures `run`, the compiled form of `graph`, on the first call, and then replays it.

    Each stream has its own recording, since calls on two would race for the buffers. A recording
    fixes the precision flags, so the caller needs a `Replayer` for each setting of those.
    """

    def __init__(self, run: Runner, graph: Graph) -> None:
        self.run, self.types = run, graph.input_types
        self.recordings: dict[Any, _CapturedGraph | None] = {}  # None where the capture failed
        self.lock = new_lock()
        weakref.finalize(self, _discard, self.recordings).atexit = False

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.cuda.device(self.types[0].device):
            if not _torch.is_capturing():  # if it is, the kernels go into the user's own graph
                stream = torch.cuda.current_stream()
                with self.lock:
                    if stream not in self.recordings and len(self.recordings) < _MOST_RECORDINGS:
                        self.recordings[stream] = self._record(inputs, stream)
                    if (recording := self.recordings.get(stream)) is not None:
                        return recording.replay(inputs)
        return self.run(*inputs)

    def _record(self, inputs: Sequence[Tensor], stream: Any) -> _CapturedGraph | None:
        # Later calls could not write to tensors that were made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            buffers = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in self.types]
            write_all(buffers, inputs)
            side = _capture_stream_for(stream)
            side.wait_stream(stream)
            try:
                with torch.cuda.stream(side):
                    self.run(*buffers)  # autotuning and lazy initialisation cannot be captured
                    captured = _torch.capture_cuda_graph(functools.partial(self.run, *buffers))
            finally:
                stream.wait_stream(side)
        return captured and _CapturedGraph(captured[0], buffers, captured[1])


def _discard(recordings: Any) -> None:
    """Destroy `recordings`, but not during a capture, which that would invalidate.

    The garbage collector may free a `Replayer` at any time, also while the user is capturing.
    """
    _discarded.append(recordings)
    if not _torch.is_capturing():
        _discarded.clear()


@functools.cache
def _capture_stream_for(stream: Any) -> Any:
    """Return the stream on which to capture graphs that will be replayed on `stream`.

    cuBLAS keeps a workspace for each stream, which all graphs that were captured there share.
    """
    return torch.cuda.Stream(stream.device)
