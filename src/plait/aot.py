"""Pass the forward and backward graphs of a function to compilers of your own.

The names are those of `functorch.compile`. A compiler takes a `torch.fx.GraphModule` of ATen
operators and example inputs, and returns a function that computes the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from torch import Tensor, nn
from torch.fx import GraphModule

from plait import _torch
from plait.api.compiling import Compiled, CompiledModule, memory_efficient_fusion
from plait.api.wrapper import F, transform
from plait.backends import aten
from plait.backends.export import example_inputs, to_fx
from plait.ir import Flags, Graph, Type, Value, prune
from plait.ops.base import Runner, as_sequence
from plait.tracing.aten.lowering import trace_definition
from plait.tracing.core.tracer import Layout
from plait.transforms.analysis import pick
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.recomputation import all_residuals, cheapest_to_save, split_at
from plait.transforms.simplify import drop_markers

__all__ = [
    "aot_function",
    "aot_module",
    "default_partition",
    "make_boxed_func",
    "memory_efficient_fusion",
    "min_cut_rematerialization_partition",
    "nop",
]

Compiler = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]
Partitioner = Callable[..., tuple[GraphModule, GraphModule]]
_M = TypeVar("_M", bound=nn.Module)


def nop(graph: GraphModule, example_inputs: Any) -> GraphModule:
    """A compiler that returns the graph unchanged."""
    return graph


def make_boxed_func(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `f` so that it takes its arguments as one list. A compiler may return either form."""

    def boxed(args: Sequence[Any]) -> Any:
        return f(*args)

    vars(boxed)["_boxed_call"] = True
    return boxed


def default_partition(
    joint_module: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int
) -> tuple[GraphModule, GraphModule]:
    """Split a joint graph into `(forward, backward)` so that the backward pass recomputes nothing.

    `joint_inputs` is `(primals, cotangents)`. The forward graph returns its outputs, then the
    residuals. The backward graph takes the residuals, then the cotangents.
    """
    return _partition(joint_module, joint_inputs, num_fwd_outputs, all_residuals)


def min_cut_rematerialization_partition(
    joint_module: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int
) -> tuple[GraphModule, GraphModule]:
    """Like `default_partition`, but save the fewest bytes by recomputing cheap operators."""
    return _partition(joint_module, joint_inputs, num_fwd_outputs, cheapest_to_save)


def _partition(
    module: GraphModule, inputs: Any, results: int, choose: Callable[..., list[Value]]
) -> tuple[GraphModule, GraphModule]:
    """Split a joint graph whose first `results` outputs are the forward pass's.

    `choose` selects the residuals.
    """
    primals, cotangents = inputs
    layouts = [Layout.contiguous(Type.of(x)) for x in (*primals, *cotangents)]
    joint = drop_markers(trace_definition(module, layouts))
    cut = joint, (False,) * len(primals) + (True,) * len(cotangents), results
    saved = choose(*cut)
    forward, backward = split_at(*cut, saved)
    read = {x for node in backward.nodes for x in node.inputs}.union(backward.outputs)
    kept = [x for x in forward.inputs if x in read] + saved
    forward = with_own_outputs(Graph(forward.inputs, forward.nodes, forward.outputs[:results]))
    forward = Graph(forward.inputs, forward.nodes, [*forward.outputs, *kept])
    backward = Graph([*kept, *joint.inputs[len(primals) :]], backward.nodes, backward.outputs)
    return to_fx(forward), to_fx(with_own_outputs(backward))


@overload
def aot_function(
    fn: nn.Module,
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = ...,
    partition_fn: Partitioner = ...,
    decompositions: dict[Any, Callable[..., Any]] | None = ...,
) -> Callable[..., Any]: ...
@overload
def aot_function(
    fn: F,
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = ...,
    partition_fn: Partitioner = ...,
    decompositions: dict[Any, Callable[..., Any]] | None = ...,
) -> F: ...
@transform
def aot_function(
    fn: Callable[..., Any],
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner = default_partition,
    decompositions: dict[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Like `plait.compile`, with your compilers as the back end.

    A compiler takes a `torch.fx.GraphModule` of ATen operators and example inputs, and returns a
    function that computes the same.

    Args:
        fw_compiler: Compiles the forward graph, and every graph that a transform or a second
            derivative makes of the function.
        bw_compiler: Compiles the backward graph when it is first needed. By default,
            `fw_compiler`.
        partition_fn: Splits the joint graph in two, like `default_partition`.
        decompositions: A dict from ATen operators to functions that are traced in their place.

    Example:
        >>> def show(module, example_inputs):
        ...     print([str(n.target) for n in module.graph.nodes if n.op == "call_function"])
        ...     return module
        >>> plait.aot.aot_function(torch.sin, show)(torch.zeros(2))
        ['aten.sin.default']
        tensor([0., 0.])
    """
    compilers = _Compilers(fw_compiler, bw_compiler or fw_compiler, partition_fn, decompositions)
    return Compiled(fn, compilers, check=False)


def aot_module(mod: _M, *args: Any, **kwargs: Any) -> _M:
    """Like `aot_function`, for a module. The result is a module that shares its parameters."""
    compiled = aot_function(mod, *args, **kwargs)
    assert isinstance(compiled, Compiled)
    return cast(_M, CompiledModule(mod, compiled))


@dataclass(frozen=True, eq=False)
class _Compilers:
    """The user's compilers and partitioner, as a `backends.UserCompiler`."""

    forward: Compiler
    backward: Compiler
    partition: Partitioner
    decompositions: Any

    def build(self, graph: Graph) -> Runner:
        module = to_fx(prune(graph, effects=False))
        return _after_checks(graph, _runner(self.forward, module, self.decompositions))

    def build_pair(self, joint: Graph, is_cotangent: Flags, results: int) -> tuple[Runner, Runner]:
        examples, count = example_inputs(joint), is_cotangent.count(False)
        halves = self.partition(
            to_fx(prune(joint, effects=False)),
            (examples[:count], examples[count:]),
            num_fwd_outputs=results,
        )
        forward = _runner(self.forward, halves[0], self.decompositions)
        backward = _runner(self.backward, halves[1], self.decompositions)
        checks = Graph(pick(joint.inputs, [not flag for flag in is_cotangent]), joint.nodes, ())
        return _after_checks(checks, forward), lambda *inputs: backward(*inputs[count:])


def _runner(compiler: Compiler, module: GraphModule, decompositions: Any) -> Runner:
    """Return a runner that compiles `module` on its first call, with those inputs as examples."""

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        dense = [x.contiguous() for x in inputs]
        if not code:
            lowered = (
                _torch.trace_to_fx(module, dense, decompositions) if decompositions else module
            )
            code.append(compiler(lowered, dense))
        is_boxed = getattr(code[0], "_boxed_call", False)
        return tuple(as_sequence(code[0](dense) if is_boxed else code[0](*dense)))

    code: list[Callable[..., Any]] = []
    return run


def _after_checks(graph: Graph, run: Runner) -> Runner:
    """Return a runner that runs the guards and assertions of `graph`, and then `run`.

    They are not ATen operators, so the user's compiler cannot be given them.
    """
    if not graph.has_effects:
        return run
    check = aten.build(prune(graph, ()))
    return lambda *inputs: check(*inputs) + run(*inputs)
