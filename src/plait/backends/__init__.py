"""Graph in, callable out."""

import functools
import warnings
from typing import Protocol

from plait import _torch
from plait.backends import aten
from plait.ir import Graph
from plait.ops.base import Runner
from plait.transforms.analysis import Flags
from plait.transforms.control.base import simplify_control_flow
from plait.transforms.derivatives import vjp_graph
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.recomputation import split_for_training
from plait.transforms.reordering import reorder_sums
from plait.transforms.simplify import drop_markers

NAMES = ("auto", "native", "inductor", "aten")
# ATen too, for `functionalize`: a dispatch mode that watches sees none of these.
REMOVING = ("mutations", "mutations_and_views")
# A dispatch mode, such as that of `make_fx`, would take other back ends' results for constants.
VISIBLE = (None, "aten", *REMOVING)
# A longer graph is far too large for a kernel, and finding that out would take minutes.
_MOST_NATIVE_NODES = 50_000


class UserCompiler(Protocol):
    """A compiler that the user supplies."""

    def __hash__(self) -> int: ...

    def build(self, graph: Graph) -> Runner: ...

    def build_pair(
        self, joint: Graph, is_cotangent: Flags, results: int
    ) -> tuple[Runner, Runner]: ...


# One of `NAMES`, or the user's own. None runs on ATen where autograd may watch, like eager code.
Choice = str | UserCompiler | None


def build(graph: Graph, backend: Choice) -> Runner:
    """A function that runs a flat graph, and whose results share memory with nothing."""
    if backend is None:
        return aten.build(with_own_outputs(simplify_control_flow(graph)))
    graph = for_values(graph)
    # LLVM and Inductor are slow to load, so only those who use them wait.
    match resolve(graph, backend):
        case "native":
            from plait.backends.native import backend as native

            return native.build(graph)
        case "inductor":
            from plait.backends import inductor

            return inductor.build(graph)
        case str() if backend in REMOVING:
            run = aten.build(graph)
            pure = functools.partial(
                _torch.without_mutation, run, keeps_views=backend == "mutations"
            )
            return lambda *inputs: pure(inputs) if _torch.dispatch_mode_count() else run(*inputs)
        case str():
            return aten.build(graph)
        case custom:
            return custom.build(graph)


def build_pair(
    graph: Graph, wrt: Flags, of: Flags, backend: str | UserCompiler
) -> tuple[Runner, Runner]:
    """`inputs -> (*outputs, *saved)` and `(*inputs, *saved, *cotangents) -> gradients`."""
    if not isinstance(backend, str):
        return backend.build_pair(*_joint(graph, wrt, of))
    forward, backward = passes(graph, wrt, of)
    return build(forward, backend), build(backward, backend)


def passes(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Graph]:
    """The two graphs that `build_pair` compiles for plait's own back ends."""
    return split_for_training(*_joint(graph, wrt, of))


def _joint(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Flags, int]:
    joint = drop_markers(vjp_graph(graph, wrt, of))
    return joint, (False,) * len(wrt) + (True,) * sum(of), len(of)


def for_values(graph: Graph) -> Graph:
    """The graph that a compiler gets. Nothing will differentiate it."""
    return with_own_outputs(simplify_control_flow(reorder_sums(drop_markers(graph))))


def resolve(graph: Graph, backend: str | UserCompiler) -> str | UserCompiler:
    """The back end that will really run `graph`."""
    if backend == "auto":
        devices = {y.type.device.type for y in (*graph.inputs, *graph.outputs)}
        backend = "inductor" if "cuda" in devices else "native" if devices <= {"cpu"} else "aten"
    if backend == "native" and (len(graph.nodes) > _MOST_NATIVE_NODES or not _has_llvm()):
        return "aten"
    return backend


@functools.cache
def _has_llvm() -> bool:
    try:
        from plait.backends.native.cpu import jit

        jit.try_out()
    except Exception as error:  # missing, of another version, or forbidden executable memory
        warnings.warn(
            f"plait.compile cannot use llvmlite ({error}), so it runs on ATen, which is slower. "
            "Reinstall llvmlite to get native kernels.",
            stacklevel=2,
        )
        return False
    return True
