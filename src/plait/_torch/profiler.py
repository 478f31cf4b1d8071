"""Events for `torch.profiler`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_C: Any = torch._C

is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
# Unlike `record_function`, this calls no operator, so a dispatch mode does not see it.
profiler_event: Callable[[str], AbstractContextManager[Any]] = _C._profiler._RecordFunctionFast
