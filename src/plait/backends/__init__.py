"""Choosing a back end, which turns a flat graph (one of primitives only) into a callable."""

import functools
import warnings
from typing import Protocol

from plait import _torch
from plait.backends import aten
from plait.ir import Flags, Graph
from plait.ops.base import Runner
from plait.transforms.analysis import devices_of
from plait.transforms.chains import reorder_chains
from plait.transforms.control.base import simplify_control_flow
from plait.transforms.control.checkpointing import with_checkpoints
from plait.transforms.derivatives import vjp_graph
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.recomputation import split_for_training
from plait.transforms.reordering import reorder_sums
from plait.transforms.simplify import drop_markers
from plait.transforms.size_stages import binds_sizes, build_in_stages
from plait.transforms.spectra import contains, is_factorisation
from plait.transforms.ties import with_stable_ties

NAMES = ("auto", "native", "inductor", "aten")
# The values of `functionalize(remove=...)`. Each selects the ATen back end, but under a dispatch
# mode it replaces in-place operators (and views) with their functional variants.
FUNCTIONALIZING = ("mutations", "mutations_and_views")
# ATen, with the native back end's signs of eigenvectors and its choices among ties. One pass of a
# compiled call may run there, and the other in kernels.
LIKE_NATIVE = "aten, like native"
# The choices that run only ATen calls. A dispatch mode, such as that of `make_fx`, cannot see
# inside compiled code, and would record its results as constants.
VISIBLE_TO_DISPATCH_MODES = (None, "aten", LIKE_NATIVE, *FUNCTIONALIZING)
# A longer graph is far too large for a kernel, and finding that out would take minutes.
_MOST_NATIVE_NODES = 50_000


class UserCompiler(Protocol):
    """A compiler that the user supplies, through `plait.aot`."""

    def __hash__(self) -> int: ...

    def build(self, graph: Graph) -> Runner: ...

    def build_pair(
        self, joint: Graph, is_cotangent: Flags, results: int
    ) -> tuple[Runner, Runner]: ...


# One of `NAMES` or `FUNCTIONALIZING`, or the user's compiler. None is for uncompiled code: it runs
# on ATen without `optimize`, so that autograd can record the calls.
Choice = str | UserCompiler | None


def build(graph: Graph, backend: Choice) -> Runner:
    """Return a function that runs a flat graph. Its results alias no input, nor each other."""
    if binds_sizes(graph):
        return build_in_stages(graph, functools.partial(build, backend=backend))
    if backend is None:
        return _on_aten(with_own_outputs(simplify_control_flow(graph)))
    graph = optimize(graph)
    # LLVM and Inductor are slow to import, so each is imported on first use.
    match resolve(graph, backend):
        case "native":
            from plait.backends.native import backend as native

            return native.build(graph)
        case "inductor":
            from plait.backends import inductor

            return inductor.build(graph)
        case str() if backend in FUNCTIONALIZING:
            run = aten.build(graph)
            pure = functools.partial(
                _torch.without_mutation, run, keeps_views=backend == "mutations"
            )
            return lambda *inputs: pure(inputs) if _torch.dispatch_mode_count() else run(*inputs)
        case str() if backend in ("auto", "native", LIKE_NATIVE):
            return _on_aten(_with_native_choices(graph))
        case str():
            return _on_aten(graph)
        case custom:
            return custom.build(graph)


def _with_native_choices(graph: Graph) -> Graph:
    """Return a graph for ATen that agrees with kernels where PyTorch leaves results unspecified."""
    if any(contains(node.op, is_factorisation) for node in graph.nodes) and _has_llvm():
        from plait.backends.native.spectra import with_jacobi

        graph = with_jacobi(graph, signs_only=True)
    return with_stable_ties(graph)


def _on_aten(graph: Graph) -> Runner:
    """Build a graph for ATen, with checkpoints in it and in its subgraphs."""
    return aten.build(with_checkpoints(graph), _on_aten)


def build_pair(
    graph: Graph, wrt: Flags, of: Flags, backend: str | UserCompiler
) -> tuple[Runner, Runner]:
    """Compile a forward and a backward pass of `graph`.

    The forward pass is `inputs -> (*outputs, *saved)`, and the backward pass is
    `(*inputs, *saved, *cotangents) -> gradients`. `wrt` flags the inputs that get a gradient, and
    `of` the outputs that have a cotangent.
    """
    if not isinstance(backend, str):
        return backend.build_pair(*_joint_graph(graph, wrt, of))
    forward, backward = training_graphs(graph, wrt, of)
    return build(forward, backend), build(backward, backend)


def training_graphs(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Graph]:
    """Return the forward and backward graphs that `build_pair` compiles for a built-in back end."""
    return split_for_training(*_joint_graph(graph, wrt, of))


def _joint_graph(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Flags, int]:
    """Return the VJP graph, flags for its cotangent inputs, and its number of primal outputs."""
    joint = with_checkpoints(drop_markers(vjp_graph(graph, wrt, of)))
    return joint, (False,) * len(wrt) + (True,) * sum(of), len(of)


def optimize(graph: Graph) -> Graph:
    """Run the passes that precede code generation. They preserve values, but not derivatives."""
    graph = simplify_control_flow(reorder_chains(reorder_sums(drop_markers(graph))))
    return with_own_outputs(with_checkpoints(graph))


def resolve(graph: Graph, backend: str | UserCompiler) -> str | UserCompiler:
    """Return the back end that will run `graph`.

    "auto" is resolved by the graph's devices. "native" falls back on "aten" if the graph is too
    long or LLVM is unavailable.
    """
    if backend == "auto":
        devices = {device.type for device in devices_of(graph)}
        backend = "inductor" if "cuda" in devices else "native" if devices <= {"cpu"} else "aten"
    if backend == "native" and (len(graph.nodes) > _MOST_NATIVE_NODES or not _has_llvm()):
        return "aten"
    return backend


@functools.cache
def _has_llvm() -> bool:
    from plait.backends.native.cpu import jit  # which imports llvmlite only on first use

    try:
        jit.try_out()
    except Exception as error:  # not installed, too old, or executable memory is denied
        warnings.warn(
            f"plait.compile cannot use llvmlite ({error}), so it runs on ATen, which is slower. "
            "Native kernels need llvmlite 0.45 or newer: pip install --upgrade llvmlite",
            stacklevel=2,
        )
        return False
    return True
