"""The parts of `flex_attention` that start Dynamo or `torch.vmap`, or that refuse gradients."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention.flex_attention

from plait._torch.patching import redirect, with_globals

_flex: Any = torch.nn.attention.flex_attention


class _TorchWith(types.SimpleNamespace):
    """The module `torch`, with some attributes replaced."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def intercept_flex_attention(
    applies: Callable[[], bool], attend: Any, create_mask: Any, vmap: Any
) -> None:
    """Patch `flex_attention` and its masks, so that they use these functions while `applies()`.

    `attend` takes the place of the operator. PyTorch's code still checks the arguments.
    """
    dynamo = types.SimpleNamespace(is_dynamo_supported=lambda: True)
    without_dynamo = with_globals(
        _flex.flex_attention,
        torch=_TorchWith(_dynamo=dynamo),
        flex_attention_hop=attend,
        setup_compilation_env=contextlib.nullcontext,
        _validate_device=lambda *tensors: None,
        _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
    )
    to_dense = with_globals(_flex._ordered_to_dense, torch=_TorchWith(vmap=vmap))
    redirect(_flex.flex_attention, applies, lambda _, *xs, **named: without_dynamo(*xs, **named))
    redirect(_flex._ordered_to_dense, applies, lambda _, *xs, **named: to_dense(*xs, **named))
    redirect(_flex.create_mask, applies, lambda _, *xs, **named: create_mask(*xs, **named))


def is_score_mod(function: Callable[..., Any]) -> bool:
    """Return whether `function` has the parameters of a `score_mod`, and not of a `mask_mod`."""
    return _flex._get_mod_type(function) == _flex._ModificationType.SCORE_MOD
