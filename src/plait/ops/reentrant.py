"""Gradients on real tensors, through Functions that start a backward pass of their own.

A reversible layer, for example, is not given its weights as inputs. Its `backward` runs the layer
again and calls `Tensor.backward`, which adds to the weights' `.grad`. `autograd.grad` alone would
miss that gradient.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from plait import _torch
from plait.ir import located


def gradients(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    create_graph: bool,
    edges: Sequence[GradientEdge] = (),
) -> list[Tensor]:
    """Like `autograd.grad`, but with dense results, and zeros where there is no gradient.

    The results include what nested backward passes add to the `.grad` of `xs`. The pass also goes
    to `edges`, so that a Function above one runs even if none of its inputs depends on `xs`.
    """
    live = [y.requires_grad for y in ys]
    if not any(live):
        return [torch.zeros_like(x) for x in xs]
    ys, seeds, targets = list(compress(ys, live)), list(compress(seeds, live)), [*xs, *edges]
    # The user's backward code may call plait, whose state belongs to this thread.
    with _NestedPasses(xs) as nested, torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(ys, targets, seeds, True, create_graph, allow_unused=True)  # type: ignore[arg-type]
    added = {
        x: _Undifferentiable.apply(g, x) if create_graph and not g.requires_grad else g
        for x, g in nested.added.items()
        if g is not None
    }
    parts = [[g for g in (own, added.get(x)) if g is not None] for x, own in zip(xs, found)]
    return [_total(x, terms) for x, terms in zip(xs, parts)]


def _total(x: Tensor, terms: list[Tensor]) -> Tensor:
    dense = [g.to_dense() for g in terms]
    return sum(dense[1:], dense[0]) if dense else torch.zeros_like(x)


class _Undifferentiable(torch.autograd.Function):
    """Returns a gradient of `x` that has no history, and raises if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, x: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        problem = (
            "trying to differentiate twice a function whose backward calls backward() without "
            "create_graph=True."
        )
        raise RuntimeError(located(problem, "Call the layer directly, without that Function."))


class _NestedPasses(TorchFunctionMode):
    """Stops each nested `backward` at `xs`, and collects in `added` what it adds to their `.grad`.

    The `.grad` of other parameters is left alone, unless this is part of the user's own backward
    pass, for which they may have no other way to get a gradient.
    """

    def __init__(self, xs: Sequence[Tensor]) -> None:
        self.xs = xs
        self.writes_parameters = _torch.backward_pass_number() >= 0
        self.added: dict[Tensor, Tensor | None] = {}

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for x in self.added:
            self.added[x], x.grad = x.grad, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func is Tensor.backward:
            return self._backward(args, grad_tensors=options.pop("gradient", None), **options)
        if func is torch.autograd.backward:
            return self._backward(*args, **options)
        if func is torch.autograd.grad:
            return self._watched(func, *args, **options)
        return func(*args, **options)

    def _watched(self, func: Any, *args: Any, **options: Any) -> Any:
        """Call `func` with this mode on again, since it runs the user's backward code."""
        _torch.push_function_mode(self)
        try:
            return _torch.call_past_overrides(func, args, options)
        finally:
            _torch.pop_function_mode()

    def _backward(self, ys: Any, **options: Any) -> None:
        own, others = self._leaves(ys)
        if (inputs := options["inputs"]) is not None:
            chosen = [inputs] if isinstance(inputs, Tensor) else list(inputs)
            own = [x for x in own if any(x is each for each in chosen)]
            others = [x for x in chosen if not any(x is each for each in own)]
        kept = [x for x in others if self.writes_parameters or not isinstance(x, nn.Parameter)]
        if not own and len(kept) == len(others):
            return self._watched(torch.autograd.backward, ys, **options)
        if not (targets := own + kept):
            return
        settings = {"retain_graph": True, "create_graph": options["create_graph"]}
        seeds = options["grad_tensors"]
        found = self._watched(
            torch.autograd.grad, ys, targets, seeds, allow_unused=True, **settings
        )
        for x, g in zip(own, found):
            if g is not None:
                # Reading the `.grad` of a tensor that has none, and is no leaf, would warn.
                x.grad = g.clone() if x not in self.added or x.grad is None else x.grad + g
                self.added[x] = None
        for x, g in zip(kept, found[len(own) :]):
            if g is not None:
                x.grad = g.clone() if x.grad is None else x.grad + g

    def _leaves(self, ys: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return those of `xs` that `ys` depend on, and the other leaves that they depend on."""
        stops = {get_gradient_edge(x).node: x for x in self.xs}
        todo: list[Any] = [get_gradient_edge(y).node for y in ys]
        seen: dict[Any, Tensor | None] = {}
        while todo:
            if (node := todo.pop()) is not None and node not in seen:
                seen[node] = getattr(node, "variable", None)
                todo += [] if node in stops else [edge for edge, _ in node.next_functions]
        own = [x for node, x in stops.items() if node in seen]
        return own, [x for node, x in seen.items() if x is not None and node not in stops]
