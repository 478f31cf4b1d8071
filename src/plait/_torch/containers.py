"""PyTorch's pytree registry, and the tables in which a module keeps its state."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree

pytree_nodes: dict[Any, Any] = torch.utils._pytree.SUPPORTED_NODES
pytree_node_type: Callable[[Any], Any] = torch.utils._pytree._get_node_type
register_pytree_node = torch.utils._pytree.register_pytree_node
flatten_tree = torch.utils._pytree.tree_flatten
broadcast_over_tree = torch.utils._pytree._broadcast_to_and_flatten


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict that holds the module's own parameters. Changing it changes the module."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dict that holds the module's own buffers. Changing it changes the module."""
    return module._buffers


def share_state(module: torch.nn.Module, source: torch.nn.Module) -> None:
    """Make `module` use the same tables of parameters, buffers and children as `source`."""
    for table in "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules":
        vars(module)[table] = getattr(source, table)


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Return whether `module` is any of PyTorch's batch norms."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
