"""`compile(check=True)`: comparing a new trace with the cached one."""

from torch import Tensor

from plait.ir import located
from plait.jit.entry import CacheEntry, captured_by
from plait.tracing.capture import Traced
from plait.tracing.core.tracer import Tracer
from plait.transforms.inputs_outputs import with_outputs


def check_unchanged(entry: CacheEntry, traced: Traced, arguments: int) -> None:
    """Raise if a new trace differs from the cached one, though that one's guards held."""
    if entry.has_guards or traced.has_guards:
        return  # different concretized values may rightly give a different graph
    kept = traced.output_flags([True] * (traced.num_results + len(traced.written)))
    captured = captured_by(traced, arguments)
    if with_outputs(traced.graph, kept) != entry.program.graph:
        change = "the operations that it performs"
    elif repr(traced.floats) != repr(entry.program.floats):
        change = "a Python float"
    elif traced.draws != entry.draws:
        change = "the distribution of a random number"
    elif not all(a is b or _are_equal(a, b) for a, b in zip(captured, entry.captured)):
        change = "a tensor that it reads"
    else:
        return
    raise RuntimeError(
        located(
            f"compile(check=True): the function has changed in a way that no guard saw: {change}.",
            "Pass what changes as an argument, or keep it in a variable or attribute.",
        )
    )


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return not isinstance(a, Tracer) and bool(((a == b) | ((a != a) & (b != b))).all())
