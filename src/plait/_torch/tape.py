"""The nodes of autograd's graph, and the tensors that they save for the backward pass."""

import contextlib
import functools
from typing import Any

import torch

_autograd: Any = torch._C._autograd
_unsafe_view = torch.ops.aten._unsafe_view.default


def alias_with_node(x: torch.Tensor) -> torch.Tensor:
    """Return an alias of `x` with a node of its own. Autograd does not treat it as a view."""
    return _unsafe_view(x, x.shape)


def has_saved_tensor_hooks() -> bool:
    """Return whether hooks, such as those of `save_on_cpu`, see what autograd saves."""
    return _autograd._top_saved_tensors_default_hooks(False) is not None


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    """Return whether a backward pass that reaches `leaf` calls a hook of the user's."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """Return what `node` has saved and not yet freed, without unpacking it."""
    found = []
    kind: Any = type(node)
    for name in _saved_attributes(kind):
        with contextlib.suppress(RuntimeError):  # a list that was freed
            saved = getattr(node, name)
            found += [x.data for x in (saved if isinstance(saved, tuple) else [saved]) if x]
    return [x for x in found if isinstance(x, torch.Tensor)]


@functools.lru_cache(maxsize=1024)
def _saved_attributes(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def can_unpack_saved_tensors(node: Any) -> bool:
    """Return whether nothing that `node` saved has been freed, or modified in place since."""
    kind: Any = type(node)
    try:
        for name in _saved_attributes(kind):
            # A Python Function has `saved_tensors`, and a built-in node `_saved_self` and the like.
            getattr(node, name.removeprefix("_raw_" if name == "_raw_saved_tensors" else "_raw"))
    except RuntimeError:
        return False
    return True


def function_of(node_class: Any) -> type:
    """Return the `autograd.Function` whose nodes have this class."""
    return node_class._forward_cls
