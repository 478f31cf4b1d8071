"""The back end that hands a transformed graph to Inductor, PyTorch's code generator."""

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
from plait.ir import Graph, Node, Type, located
from plait.ir.threads import new_lock
from plait.ops.base import Backend, Primitive, Runner
from plait.ops.checks import Check
from plait.ops.cofactors import Cofactors
from plait.ops.linalg import MatrixOp
from plait.ops.opaque import Aten
from plait.ops.pointwise import Pointwise
from plait.transforms.control.base import Control

# Under this many elements a GPU kernel is over sooner than it can be launched.
_LAUNCH_BOUND_ELEMENTS = 1 << 20


def build(graph: Graph) -> Runner:
    """Compile each run of nodes that Inductor can take. The others run on ATen between them."""
    return aten.build(segmented(graph), build)


def segmented(graph: Graph) -> Graph:
    # Checks have no results, so they can wait until the end and cut nothing in two.
    # But a loop may end only for the values that a guard lets through.
    may_wait = not any(isinstance(node.op, Control) for node in graph.nodes)
    nodes = sorted(graph.nodes, key=lambda node: may_wait and isinstance(node.op, Check))
    runs = [(fits, list(run)) for fits, run in itertools.groupby(nodes, _fits)]
    needed, grouped = set(graph.outputs), []
    for fits, run in reversed(runs):
        made = dict.fromkeys(y for node in run for y in node.outputs)
        read = dict.fromkeys(x for node in run for x in node.inputs)
        inputs = tuple(x for x in read if x not in made) if fits else ()
        if inputs:
            outputs = tuple(y for y in made if y in needed)
            run = [Node(Segment(Graph(inputs, run, outputs)), inputs, outputs, run[0].source)]
        needed.update(read)
        grouped += reversed(run)
    return Graph(graph.inputs, reversed(grouped), graph.outputs)


def _fits(node: Node) -> bool:
    """Whether the op is a fixed sequence of ATen calls: no Python that looks at values."""
    if node.op.has_effects or isinstance(node.op, Cofactors):
        return False
    return _traces(node.op, tuple(x.type for x in node.inputs))


@lru_cache(maxsize=4096)
def _traces(op: Primitive, types: tuple[Type, ...]) -> bool:
    if type(op).bind is not Primitive.bind:
        return isinstance(op, Pointwise)  # the others are loops and branches
    if not types:
        return True
    try:
        op.run(*[torch.empty(t.shape, dtype=t.dtype, device="meta") for t in types])
    except Exception:  # it needs real data
        return False
    return True


@dataclass(frozen=True)
class Segment(Primitive):
    """A graph that is one call of Inductor's code."""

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

        return _Replayed(run, self.body) if _is_launch_bound(self.body) else run


def _is_launch_bound(graph: Graph) -> bool:
    """Whether to record the graph's launches. It must be safe to, as well as worthwhile."""
    # A float that changes is an input on the CPU, which a recording would freeze.
    made = [y for node in graph.nodes for y in node.outputs]
    placed = [*graph.inputs, *graph.outputs, *(y for y in made if y.ndim)]
    devices = {x.type.device for x in placed}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return False
    # These may wait for the device, which would spoil a recording.
    if any(isinstance(node.op, Aten | MatrixOp) for node in graph.nodes):
        return False
    return all(x.type.size < _LAUNCH_BOUND_ELEMENTS for x in placed)


class _Replayed:
    """Launches recorded as a CUDA graph, which reads and writes buffers of its own."""

    def __init__(self, run: Runner, graph: Graph) -> None:
        self.run, self.lock = run, new_lock()
        self.inputs = example_inputs(graph)
        self.recording: Any = None  # False if it cannot be made
        self.stream: Any = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with self.lock, torch.cuda.device(self.inputs[0].device):
            stream = torch.cuda.current_stream()
            # Recordings do not nest, and only one stream's order keeps calls off the buffers.
            is_foreign = self.stream is not None and stream != self.stream
            if self.recording is False or is_foreign or torch.cuda.is_current_stream_capturing():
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
        self.run(*self.inputs)  # libraries set themselves up on their first call
        recording = torch.cuda.CUDAGraph()
        # PyTorch's own side stream belongs to the device that first used it. By default a call
        # from any other thread, such as a data loader's, would spoil the recording.
        capture = torch.cuda.graph(
            recording, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
        )
        try:
            with capture:
                self.outputs: Sequence[Tensor] = self.run(*self.inputs)
        except RuntimeError:  # some kernel waits for the device
            torch.cuda.set_stream(self.stream)  # a failed capture leaves the side stream current
            return False
        return recording
