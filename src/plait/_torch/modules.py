"""The ways in which PyTorch computes a module's weight from other tensors."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds the module's children. Changing it changes the module."""
    return module._modules


def hooks_that_set(module: nn.Module, name: str) -> list[tuple[dict[Any, Any], Any]]:
    """Return the table and the key of each hook that computes the attribute `name` before a call.

    Pruning, `nn.utils.weight_norm` and `nn.utils.spectral_norm` work by such hooks.
    """
    hooks = module._forward_pre_hooks
    return [
        (hooks, key)
        for key, hook in hooks.items()
        if name in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None))
    ]


def weight_caches(module: nn.Module) -> list[tuple[dict[str, Any], str, list[Any]]]:
    """Return the table, the key and a copy of each list in which a recurrent layer keeps weights.

    The layer makes new lists when it finds other weights, and on CUDA moves those into one buffer.
    """
    table = vars(module)
    keys = ("_flat_weights", "_flat_weight_refs") if isinstance(module, nn.RNNBase) else ()
    return [(table, key, list(table[key])) for key in keys if key in table]


def parametrization_cache() -> tuple[dict[Any, Any], str] | None:
    """Return the table and the key of the cache of `parametrize.cached()`, or None outside it."""
    return (vars(parametrize), "_cache") if parametrize._cache_enabled else None


# The code that is on the stack while a lazy module initialises its weights.
LAZY_INITIALISATION = nn.modules.lazy.LazyModuleMixin._infer_parameters.__code__
