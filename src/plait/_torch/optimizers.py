"""What PyTorch's optimizers call, and finding out that one starts a step."""

import sys
from typing import Any

import torch

# The operator that opens a range of the profiler. Each optimizer's `step` calls it first.
enter_profiler_range: Any = torch.ops.profiler._record_function_enter_new
_WRAPPER: Any = torch.optim.Optimizer.profile_hook_step(lambda: None)


def foreach_in_place(name: str) -> Any:
    """Return the function that applies the in-place method `name` to each tensor of a list."""
    return getattr(torch, f"_foreach_{name}")


def stepping_optimizer(name: str) -> torch.optim.Optimizer | None:
    """Return the optimizer whose `step` is opening the profiler's range `name`, if any."""
    frame: Any = sys._getframe() if name.startswith("Optimizer.step#") else None
    while frame is not None and frame.f_code is not _WRAPPER.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]
