"""The tensors that a node of autograd's graph has saved for its backward pass."""

import contextlib
import functools
from typing import Any

import torch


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
