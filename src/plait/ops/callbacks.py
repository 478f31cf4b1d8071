"""Functions of real tensors that a `Foreign` op calls, and the loop that batches one."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from plait import _torch
from plait.ir import Flags, Source, located, warn_once
from plait.ir.errors import UntraceableError
from plait.ir.threads import Local


class Callback:
    """A function from real tensors to a list of real tensors, which autograd can differentiate."""

    name: str
    source: Source | None = None
    # Whether it has a forward-mode rule of its own.
    has_jvp = False
    # For a callback that replays a call made earlier: that call's inputs. The autograd history of
    # its results leads to these very tensors, so they replace its first inputs.
    recorded_inputs: tuple[Tensor, ...] = ()
    # Whether its results have gradients with respect to tensors that are not among its inputs.
    # Autograd must then record it, even if no input requires grad.
    has_other_leaves = False
    # For a callback that replays a call: the inputs of the Functions in it, as autograd's edges.
    function_inputs: tuple[GradientEdge, ...] = ()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        raise NotImplementedError


class Derived(Callback):
    """A callback that wraps another, and copies its attributes."""

    callback: Callback

    def __post_init__(self) -> None:
        for name in "name", "source", "recorded_inputs", "has_other_leaves", "function_inputs":
            object.__setattr__(self, name, getattr(self.callback, name))


@dataclass(frozen=True)
class Looped(Derived):
    """Calls `callback` for each row of the `batched` inputs, and stacks the results."""

    callback: Callback
    batched: Flags

    @property
    def has_jvp(self) -> bool:  # type: ignore[override]
        return self.callback.has_jvp

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        size = len(inputs[self.batched.index(True)])
        if size > 1 and not self.recorded_inputs:
            _warn_of_callback_loop(self.name, self.source)
        columns = [x.unbind() if flag else [x] * size for x, flag in zip(inputs, self.batched)]
        results = [self.callback(*row) for row in zip(*columns)]
        try:
            return [torch.stack(column) for column in zip(*results)]
        except RuntimeError as error:
            raise changing_shape_error(self) from error


def _warn_of_callback_loop(name: str, source: Source | None) -> None:
    problem = f"plait cannot look inside {name}, so it runs once for each example."
    advice = "The answer is right, but slow. A vmap rule for it would keep the batch whole."
    warn_once(problem, advice, source)


def changing_shape_error(callback: Callback) -> UntraceableError:
    problem = (
        f"dynamic shape: {callback.name} returns shapes that depend on the values it is given."
    )
    return UntraceableError(located(problem, "Pad its results to a fixed size.", callback.source))


class _Walks(Local):
    nodes: dict[Any, int] | None = None  # that `history` has met, with their numbers, while kept


_walks = _Walks()


@contextlib.contextmanager
def keeping_walked_nodes() -> Iterator[None]:
    """Keep the nodes that `history` yields in a block, and then drop them from the newest on.

    PyTorch frees nodes that Python has seen recursively, so a long tape would overflow the stack.
    """
    outer, numbers = _walks.nodes, dict[Any, int]()
    try:
        _walks.nodes = numbers
        yield
    finally:
        _walks.nodes = outer
        # In PyTorch 2.11 a Function's node dies with its results, and then has no number.
        nodes = sorted(numbers, key=numbers.__getitem__)
        numbers.clear()
        while nodes:
            nodes.pop()


def history(tensors: Iterable[Tensor], since: int = 0) -> Iterator[Any]:
    """Yield the autograd nodes that lead to `tensors`, from node number `since` on."""
    todo, seen = [x.grad_fn for x in tensors], set[Any]()
    kept = {} if _walks.nodes is None else _walks.nodes
    while todo:
        node = todo.pop()
        if node is not None and node not in seen and (number := _torch.node_number(node)) >= since:
            seen.add(node)
            kept[node] = number
            yield node
            todo += [edge for edge, _ in node.next_functions]


def tracked(x: Tensor) -> Tensor:
    """Return a new tensor equal to `x` that requires grad, and keeps any history of `x`."""
    return x.view_as(x) if x.requires_grad else x.clone().requires_grad_()
