"""Graph in, callable out."""

import functools
import warnings

from plait import _torch
from plait.backends import aten
from plait.ir import Graph
from plait.ops.base import Runner
from plait.transforms.finishing import with_own_outputs
from plait.transforms.simplify import drop_markers

NAMES = ("auto", "native", "aten")
# ATen too, for `functionalize`: a dispatch mode that watches sees none of these.
REMOVING = ("mutations", "mutations_and_views")
# A dispatch mode, such as that of `make_fx`, would take other back ends' results for constants.
VISIBLE = (None, "aten", *REMOVING)


def build(graph: Graph, backend: str | None) -> Runner:
    """A function that runs a flat graph, and whose results share memory with nothing.

    With no `backend` it runs on ATen and autograd may watch. Compiled code has only values.
    """
    if backend is None:
        return aten.build(with_own_outputs(graph))
    graph = with_own_outputs(drop_markers(graph))
    if backend in REMOVING:
        run = aten.build(graph)
        pure = functools.partial(_torch.without_mutation, run, keeps_views=backend == "mutations")
        return lambda *inputs: pure(inputs) if _torch.dispatch_mode_count() else run(*inputs)
    if backend == "aten" or not _has_llvm():
        return aten.build(graph)
    from plait.backends import native  # LLVM loads only for those who compile

    return native.build(graph)


@functools.cache
def _has_llvm() -> bool:
    try:
        import llvmlite.binding  # noqa: F401
    except (ImportError, OSError) as error:
        warnings.warn(
            f"plait.compile cannot load llvmlite ({error}), so it runs on ATen, which is slower. "
            "Reinstall llvmlite to get native kernels.",
            stacklevel=2,
        )
        return False
    return True
