"""Batching a graph once for all batch sizes, for an outermost `vmap` whose size keeps changing.

The mapped function never sees the size, so its graph is the same. A symbolic size then saves the
batching pass, and the back end's work, on each call.
"""

import contextlib
from typing import Any

from plait import _torch
from plait.ir import Flags, Graph
from plait.ir.memo import memoised
from plait.ir.sizes import SMALLEST, ShapeEnv
from plait.ir.substitution import env_of
from plait.ir.threads import new_lock
from plait.ops.foreign import Foreign
from plait.transforms.laplacian.hessian_traces import deferred_batch_graph
from plait.transforms.simplify import simplify

_FIXED_SIZES = 2  # as in an epoch with a shorter last batch
# A pass may guard on the size. After this many symbolic graphs, each further size gets its own.
_MOST_VARIANTS = 4


class _Batcher:
    """The batched forms of one graph."""

    def __init__(self, graph: Graph, batched: Flags, unbatched_outputs: Flags) -> None:
        self.graph, self.batched, self.unbatched_outputs = graph, batched, unbatched_outputs
        self.sizes: set[int] = set()
        self.variants: list[tuple[ShapeEnv, Graph]] = []
        self.attempts = 0
        self.lock = new_lock()

    def symbolic(self, size: int) -> Graph | None:
        """Return a symbolic graph that is valid for `size` and bound to it, if one is due."""
        with self.lock:
            if len(self.sizes) < _FIXED_SIZES:
                self.sizes.add(size)
            if size in self.sizes:
                return None
            for env, graph in self.variants:
                if env.holds([size]):
                    env.bound.values = [size]
                    return graph
            self.attempts += 1
            if self.attempts > _MOST_VARIANTS or env_of(self.graph) or _calls_python(self.graph):
                return None
        env = ShapeEnv()
        # An operator's rule may need an int. Any other error recurs with the fixed size.
        with contextlib.suppress(Exception):
            length: Any = env.symbol(size)
            graph = deferred_batch_graph(
                self.graph, self.batched, length, self.unbatched_outputs, None
            )
            self.variants.append((env, graph))
            return graph
        return None


_batcher = memoised(_Batcher)


def any_size_graph(
    graph: Graph, batched: Flags, size: int, unbatched_outputs: Flags
) -> Graph | None:
    """Like `batch_graph`, but with a symbolic size, for a call outside any trace that follows now.

    Returns None until the graph has been batched for several sizes.
    """
    if size < SMALLEST or not any(batched) or _torch.dispatch_mode_count():
        return None
    return _batcher(graph, batched, unbatched_outputs).symbolic(size)


@memoised
def _calls_python(graph: Graph) -> bool:
    """Return whether running `graph` calls the user's code, which could bind the size anew."""
    ops = [node.op for node in simplify(graph).nodes]
    return any(isinstance(op, Foreign) or any(map(_calls_python, op.subgraphs)) for op in ops)
