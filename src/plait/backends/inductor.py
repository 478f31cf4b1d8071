"""The back end that compiles a flat graph with Inductor, PyTorch's code generator."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from plait import _torch
from plait.backends import aten
from plait.backends.cuda_graphs import Replayer
from plait.backends.export import example_inputs, to_fx
from plait.backends.segments import with_segments
from plait.backends.specialization import with_frequent_sizes
from plait.ir import Graph, Node, Type, Value, build_graph, interpret, located
from plait.ir.sizes import resolved
from plait.ir.substitution import env_of, map_numbers
from plait.ops.base import Backend, Primitive, Runner
from plait.ops.checks import Assertion, Require, is_device_assertion
from plait.ops.cofactors import Cofactors
from plait.ops.contraction import Contract, is_low_precision, is_tiny_product
from plait.ops.convergence import Solved
from plait.ops.exponential import MatrixExp
from plait.ops.foreign import Foreign
from plait.ops.layout import broadcast_in_dim, reduce_sum
from plait.ops.linalg import MatrixOp
from plait.ops.opaque import Aten, ElementwiseAten
from plait.ops.pointwise import Pointwise, ToDevice
from plait.ops.precision import FULL, ReadsFlags, current_flags
from plait.ops.qr import Qr
from plait.transforms.analysis import is_free
from plait.transforms.precision import flags_read

# Below this many elements, launching a GPU kernel takes longer than running it.
_LAUNCH_BOUND_ELEMENTS = 1 << 20
_MOST_FLOPS_PER_ELEMENT = 16  # up to which memory, and not arithmetic, limits a product


def build(graph: Graph) -> Runner:
    """Return a function that runs `graph` with Inductor, and its unsupported nodes on ATen.

    With symbolic sizes, it compiles for the first few that recur, and runs the others on ATen.
    """
    graph = map_numbers(graph, resolved)
    if env_of(graph):
        return with_frequent_sizes(graph, aten.build(graph), build, calls=2)
    # Which nodes must set the precision flags, and so stay out of the segments, depends on them.
    if not (names := flags_read(graph)):
        return aten.build(_with_segments(graph), build)
    runners = {current_flags(names): aten.build(_with_segments(graph), build)}

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        if (runner := runners.get(flags := current_flags(names))) is None:
            with _torch.pristine_dispatcher(), torch.no_grad():
                runner = runners[flags] = aten.build(_with_segments(graph), build)
        return runner(*inputs)

    return run


def _with_segments(graph: Graph) -> Graph:
    """Return `graph` with the nodes that Inductor should compile gathered into `Segment`s."""
    uses_gpu = any(y.type.device.type == "cuda" for node in graph.nodes for y in node.outputs)
    if uses_gpu:
        graph = build_graph(lambda *xs: interpret(graph, xs, _fusible_form), graph.input_types)

    def is_supported(node: Node) -> bool:
        # Beside a GPU the host computes little but scalars, such as a learning rate. Outside the
        # segments those need no C++ compiler, and a CUDA graph cannot fix their values.
        is_on_host = any(x.type.device.type == "cpu" for x in (*node.inputs, *node.outputs))
        return not (uses_gpu and is_on_host) and _is_supported(node)

    return with_segments(graph, is_supported, Segment)


def _fusible_form(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """Emit a node, in a form that Inductor can fuse with its neighbours on a GPU if it has one."""
    op = node.op
    if isinstance(op, Assertion) and is_device_assertion(node):
        return Require(op.problem, waits=False).emit(_AllHold(op)(*inputs))
    if isinstance(op, Contract) and (
        _is_stack_of_tiny_products(op, *node.input_types)
        or _is_thin_and_exact(op, *node.input_types)
    ):
        labels, lengths = (*op.result, *op.summed), op.lengths(inputs[0].shape, inputs[1].shape)
        a, b = (
            broadcast_in_dim(x, [lengths[i] for i in labels], [labels.index(i) for i in own])
            for x, own in zip(inputs, (op.left, op.right))
        )
        return [reduce_sum(a * b, range(len(op.result), len(labels)))]
    return op.emit(*inputs)


def _is_thin_and_exact(op: Contract, a: Type, b: Type) -> bool:
    """Return whether `op` must avoid the TF32 in force, and uses each element only a few times."""
    moved = a.size + b.size + op.infer(a, b).size
    return FULL[0] in op.overrides(a, b) and op.flops(a, b) <= _MOST_FLOPS_PER_ELEMENT * moved


def _is_stack_of_tiny_products(op: Contract, a: Type, b: Type) -> bool:
    """Return whether each product would fill only a corner of one of cuBLAS's tiles."""
    lengths = op.lengths(a.shape, b.shape)
    stack = {label for label in op.result if label in op.left and label in op.right}
    terms = math.prod(n for label, n in lengths.items() if label not in stack)
    is_plain = a.dtype.is_floating_point and not is_low_precision(a.dtype)
    return bool(stack) and is_plain and is_tiny_product(1, terms, 1)


@dataclass(frozen=True)
class _AllHold(Primitive):
    """Whether `assertion` holds for all elements of the operand."""

    assertion: Assertion

    def infer(self, x: Type) -> Type:
        return Type((), torch.bool, x.device)

    def may_raise(self, x: Type) -> bool:
        return False

    def run(self, x: Tensor) -> Tensor:
        return self.assertion.holds(x).all()


def _is_supported(node: Node) -> bool:
    """Return whether the op is a fixed sequence of ATen calls, with no Python that reads values."""
    op = node.op
    if op.has_effects or isinstance(op, Cofactors | Solved | Foreign | ToDevice):
        return False
    # An error in one of Inductor's parallel loops, such as a division by zero, aborts the process.
    if isinstance(op, ElementwiseAten) and op.may_raise(*node.input_types):
        return False
    if isinstance(op, ReadsFlags) and op.overrides(*node.input_types):
        return False
    return _is_traceable(op, tuple(node.input_types))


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
        if not self.body.inputs or all(map(is_free, self.body.nodes)):  # it has nothing to fuse
            return aten.build(self.body)
        # Inductor's scatters use atomic additions, unless it compiles for deterministic algorithms.
        is_deterministic = torch.are_deterministic_algorithms_enabled
        compiled = {} if _torch.is_capturing() else {is_deterministic(): _compiled(self.body)}

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            if (code := compiled.get(is_deterministic())) is None:
                # Compiling and autotuning wait for the device, which would fail a capture.
                if _torch.is_capturing():
                    return aten.build(self.body)(*inputs)
                with _torch.pristine_dispatcher(), torch.no_grad():
                    code = compiled[is_deterministic()] = _compiled(self.body)
            return code(*inputs)

        return run


def _compiled(graph: Graph) -> Runner:
    try:
        code = _torch.compile_with_inductor(to_fx(graph), example_inputs(graph))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        problem = f"Inductor could not compile this, so it runs on ATen: {reason}"
        warnings.warn(located(problem, source=graph.nodes[-1].source), stacklevel=2)
        return aten.build(graph)

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(code(*[x.resolve_conj().resolve_neg().contiguous() for x in inputs]))

    return Replayer(run, graph) if _is_launch_bound(graph) else run


def _is_launch_bound(graph: Graph) -> bool:
    """Return whether capturing `graph` as a CUDA graph is both safe and worthwhile."""
    values = [*graph.inputs, *(y for node in graph.nodes for y in node.outputs)]
    devices = {x.type.device for x in values}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return False
    for node in graph.nodes:  # these may wait for the device, which would make the capture fail
        is_opaque = isinstance(node.op, Aten) and not isinstance(node.op, ElementwiseAten)
        if is_opaque or isinstance(node.op, MatrixOp | MatrixExp | Qr):
            return False
    # A replay copies every input and output.
    copied = sum(x.type.size for x in (*graph.inputs, *graph.outputs))
    largest = max(x.type.size for x in values)
    return largest < _LAUNCH_BOUND_ELEMENTS and copied < 8 * _LAUNCH_BOUND_ELEMENTS
