"""The back end that compiles a flat graph with Inductor, PyTorch's code generator."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import aten
from plait.backends.export import example_inputs, to_fx
from plait.backends.specialization import with_frequent_sizes
from plait.ir import Graph, Node, Type, located
from plait.ir.sizes import resolved
from plait.ir.substitution import env_of, map_numbers
from plait.ir.threads import new_lock
from plait.ops.base import Backend, Primitive, Runner
from plait.ops.checks import Check
from plait.ops.cofactors import Cofactors
from plait.ops.convergence import Solved
from plait.ops.linalg import MatrixOp
from plait.ops.opaque import Aten
from plait.ops.pointwise import Pointwise
from plait.transforms.control.base import Control

# Below this many elements, launching a GPU kernel takes longer than running it.
_LAUNCH_BOUND_ELEMENTS = 1 << 20


def build(graph: Graph) -> Runner:
    """Return a function that runs `graph` with Inductor, and its unsupported nodes on ATen.

    With symbolic sizes, it compiles for the first few that recur, and runs the others on ATen.
    """
    graph = map_numbers(graph, resolved)
    if env_of(graph):
        return with_frequent_sizes(graph, aten.build(graph), build, calls=2)
    return aten.build(_with_segments(graph), build)


def _with_segments(graph: Graph) -> Graph:
    """Return `graph` with each run of consecutive supported nodes replaced by a `Segment`."""
    # Checks have no results, so they can move to the end, where they split no segment. They stay
    # in place if there is control flow, since a loop may not end on values that a check rejects.
    can_defer_checks = not any(isinstance(node.op, Control) for node in graph.nodes)
    nodes = sorted(graph.nodes, key=lambda node: can_defer_checks and isinstance(node.op, Check))
    runs = [(supported, list(run)) for supported, run in itertools.groupby(nodes, _is_supported)]
    needed, grouped = set(graph.outputs), []
    for supported, run in reversed(runs):
        defined = dict.fromkeys(y for node in run for y in node.outputs)
        read = dict.fromkeys(x for node in run for x in node.inputs)
        inputs = tuple(x for x in read if x not in defined) if supported else ()
        if inputs:
            outputs = tuple(y for y in defined if y in needed)
            run = [Node(Segment(Graph(inputs, run, outputs)), inputs, outputs, run[0].source)]
        needed.update(read)
        grouped += reversed(run)
    return Graph(graph.inputs, reversed(grouped), graph.outputs)


def _is_supported(node: Node) -> bool:
    """Return whether the op is a fixed sequence of ATen calls, with no Python that reads values."""
    if node.op.has_effects or isinstance(node.op, Cofactors | Solved):
        return False
    return _is_traceable(node.op, tuple(x.type for x in node.inputs))


@lru_cache(maxsize=4096)
def _is_traceable(op: Primitive, types: tuple[Type, ...]) -> bool:
    """Return whether `op` can run on `meta` tensors of these types, which have no data."""
    if op.subgraphs:  # a loop or a branch
        return False
    if not types or isinstance(op, Pointwise):
        return True
    try:
        op.run(*[torch.empty(t.shape, dtype=t.dtype, device="meta") for t in types])
    except Exception:  # it needs real data
        return False
    return True


@dataclass(frozen=True)
class Segment(Primitive):
    """A subgraph that Inductor compiles as one unit. If that fails, it warns and runs on ATen."""

    body: Graph

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: Type) -> list[Type]:
        return self.body.output_types

    def bind(self, backend: Backend) -> Runner:
        try:
            code = _torch.compile_with_inductor(to_fx(self.body), example_inputs(self.body))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            problem = f"Inductor could not compile this, so it runs on ATen: {reason}"
            warnings.warn(located(problem, source=self.body.nodes[0].source), stacklevel=2)
            return aten.build(self.body)

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(code(*[x.resolve_conj().resolve_neg().contiguous() for x in inputs]))

        return _CudaGraphRunner(run, self.body) if _is_launch_bound(self.body) else run


def _is_launch_bound(graph: Graph) -> bool:
    """Return whether capturing `graph` as a CUDA graph is both safe and worthwhile."""
    # A Python float that varies between calls is a CPU input, whose value a CUDA graph would fix.
    defined = [y for node in graph.nodes for y in node.outputs]
    values = [*graph.inputs, *graph.outputs, *(y for y in defined if y.ndim)]
    devices = {x.type.device for x in values}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return False
    # These may synchronise with the device, which would make the capture fail.
    if any(isinstance(node.op, Aten | MatrixOp) for node in graph.nodes):
        return False
    return all(x.type.size < _LAUNCH_BOUND_ELEMENTS for x in values)


class _CudaGraphRunner:
    """Captures `run` as a CUDA graph on the first call, and then replays it.

    The CUDA graph has static buffers, so each call copies its inputs in and its results out.
    """

    def __init__(self, run: Runner, graph: Graph) -> None:
        self.run, self.lock = run, new_lock()
        self.inputs = example_inputs(graph)
        self.recording: Any = None  # the CUDA graph: None until captured, False if that failed
        self.stream: Any = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with self.lock, torch.cuda.device(self.inputs[0].device):
            stream = torch.cuda.current_stream()
            # Captures cannot nest, and calls on different streams would race for the buffers.
            may_race = self.stream is not None and stream != self.stream
            if self.recording is False or may_race or torch.cuda.is_current_stream_capturing():
                return self.run(*inputs)
            self.stream = stream
            for buffer, x in zip(self.inputs, inputs):
                buffer.copy_(x)
            if self.recording is None:
                self.recording = self.record()
            if self.recording is False:
                return self.run(*inputs)
            self.recording.replay()
            return tuple(y.clone() for y in self.outputs)

    def record(self) -> Any:
        self.run(*self.inputs)  # warm up, so that lazy initialisation is not captured
        recording = torch.cuda.CUDAGraph()
        # Use a new stream, because PyTorch's default capture stream belongs to the device that
        # first used it. Without "thread_local", a CUDA call from another thread, such as a data
        # loader's, would make the capture fail.
        capture = torch.cuda.graph(
            recording, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
        )
        try:
            with capture:
                self.outputs: Sequence[Tensor] = self.run(*self.inputs)
        except RuntimeError:  # some kernel synchronised with the device
            torch.cuda.set_stream(self.stream)  # a failed capture leaves the side stream current
            return False
        return recording
