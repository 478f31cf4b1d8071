"""A traced `backward()` that must not run all of autograd's nodes.

It must stop at an argument whose history differs from call to call, and it must not wake the
reducer of `DistributedDataParallel`. So it takes the gradients and accumulates them itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch import autograd
from plait.tracing.core import gradients
from plait.tracing.core.modes import Recording
from plait.tracing.core.real_tensors import NeedsRealTensors


def arguments_to_stop_at(recorder: gradients.GradRecorder, nodes: Sequence[Any]) -> list[int]:
    """Return the arguments into whose histories a pass goes, if each call can do that afterwards.

    It can if the function has nothing to do with the leaves there. That is usual for points that
    were scaled or indexed after they required grad, and unusual for parameters.
    """
    tensors, reached = [x.tensor for x in recorder.trace.bindings.operands], set(nodes)
    found = [i for i, x in enumerate(tensors) if x.grad_fn in reached]
    if not found or found[-1] >= len(recorder.arguments) or not gradients.is_apart(tensors, found):
        return []
    tracers = [recorder.arguments[i] for i in found]
    if any(x.retains_grad or _torch.tensor_hooks(x) or _torch.version_of(x) for x in tracers):
        return []
    leaves = gradients.leaves_of([tensors[i] for i in found])
    return [] if any(isinstance(x, torch.nn.Parameter) for x in leaves) else found


def accumulate_directly(
    recorder: gradients.GradRecorder,
    tensors: Sequence[Tensor],
    leaves: Sequence[Tensor],
    stops: Sequence[int],
    options: dict[str, Any],
) -> list[Tensor]:
    """Do what `backward` does without the leaves' nodes, on which a reducer has its C++ hooks.

    The pass `stops` at the arguments at these positions. Returns the leaves that got a gradient.
    """
    leaves, reached = list({id(x): x for x in leaves}.values()), []
    seeds, is_tracked = options.get("grad_tensors"), bool(options.get("create_graph"))
    inputs, retains = (
        [*leaves, *(recorder.arguments[i] for i in stops)],
        options.get("retain_graph"),
    )
    with Recording(recorder.trace):
        grads = torch.autograd.grad(tensors, inputs, seeds, retains, is_tracked, allow_unused=True)
        if left := {i: x.clone() for i, x in zip(stops, grads[len(leaves) :]) if x is not None}:
            recorder.continuations.append(
                gradients.Continuation(tuple(left), tuple(left.values()), bool(retains))
            )
        with torch.set_grad_enabled(is_tracked):
            for leaf, grad in zip(leaves, grads):
                if grad is None:
                    continue
                if grad.layout is not torch.strided:
                    raise NeedsRealTensors("A sparse gradient")
                if leaf.grad is None:
                    leaf.grad = torch.empty_like(leaf).copy_(grad)
                else:
                    leaf.grad = leaf.grad + grad if is_tracked else leaf.grad.add_(grad)
                reached.append(leaf)
                for hook in list(autograd.accumulation_hooks(leaf).values()):
                    hook(leaf)
    return reached
