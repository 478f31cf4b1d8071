"""The parts of `flex_attention` that start Dynamo or `torch.vmap`, or that refuse gradients."""

import contextlib
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from plait._torch.patching import TorchWith, redirect, with_globals

FLEX_ATTENTION = "torch.nn.attention.flex_attention"


def _loads_sympy(name: str) -> bool:
    """Return whether importing a module of PyTorch's imports the symbolic shapes, and so SymPy."""
    spec: Any = importlib.util.find_spec(name)
    return "\nfrom torch.fx.experimental.symbolic_shapes " in (spec.loader.get_source(name) or "")


# Where it is cheap, import it, so that it is patched even if only a traced function imports it.
if not _loads_sympy(FLEX_ATTENTION):
    importlib.import_module(FLEX_ATTENTION)


def intercept_flex_attention(
    applies: Callable[[], bool], attend: Any, create_mask: Any, vmap: Any
) -> None:
    """Patch `flex_attention` and its masks, so that they use these functions while `applies()`.

    `attend` takes the place of the operator. PyTorch's code still checks the arguments.
    """
    flex = sys.modules[FLEX_ATTENTION]
    dynamo = types.SimpleNamespace(is_dynamo_supported=lambda: True)
    without_dynamo = with_globals(
        flex.flex_attention,
        torch=TorchWith(_dynamo=dynamo),
        flex_attention_hop=attend,
        setup_compilation_env=contextlib.nullcontext,
        _validate_device=lambda *tensors: None,
        _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
    )
    to_dense = with_globals(flex._ordered_to_dense, torch=TorchWith(vmap=vmap))
    redirect(flex.flex_attention, applies, lambda _, *xs, **named: without_dynamo(*xs, **named))
    redirect(flex._ordered_to_dense, applies, lambda _, *xs, **named: to_dense(*xs, **named))
    redirect(flex.create_mask, applies, lambda _, *xs, **named: create_mask(*xs, **named))


def is_score_mod(function: Callable[..., Any]) -> bool:
    """Return whether `function` has the parameters of a `score_mod`, and not of a `mask_mod`."""
    flex = sys.modules[FLEX_ATTENTION]
    return flex._get_mod_type(function) == flex._ModificationType.SCORE_MOD
