"""What autograd's anomaly mode knows of the node that it is running."""

import re
from typing import Any

import torch

_C: Any = torch._C
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


def forward_stack() -> list[tuple[str, int]] | None:
    """Return the files and lines that made the running backward node, innermost first.

    Returns None outside a backward pass.
    """
    if (node := _C._current_autograd_node()) is None:
        return None
    frames = filter(None, map(_FRAME.match, reversed(node.metadata.get("traceback_", ()))))
    return [(frame[1], int(frame[2])) for frame in frames]
