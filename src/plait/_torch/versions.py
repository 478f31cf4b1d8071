"""The operators and derivatives that differ between versions of PyTorch, found by trying them.

A difference in a private name is handled in the file that uses the name.
"""

from typing import Any

import torch

from plait._torch.modes import no_dispatch, without_torch_function

# Operators that plait has rules for, and that the installed version lacks.
ABSENT_OPERATORS = tuple(
    name
    for name in ("cholesky", "linalg_matrix_sqrth", "linalg_polar")
    if not hasattr(torch.ops.aten, name)
)
# Operators that plait can differentiate, and the installed version cannot.
ABSENT_DERIVATIVES = frozenset(
    getattr(torch.ops.aten, f"grid_sampler_{rank}d_backward").default
    for rank in "23"
    if not hasattr(torch._C._functions, f"GridSampler{rank}DBackwardBackward0")
) | {torch.ops.aten._ctc_loss_backward.default}


def _slope_of_clamp_at_bound() -> float:
    with no_dispatch(), without_torch_function(), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        # A backward pass would start autograd's threads, after which a forked child cannot run one.
        node: Any = x.clamp(min=1).grad_fn
        return node(x.detach()).item()


# Where the input of `clamp` equals a bound, PyTorch up to 2.13 gives the input the whole
# derivative. 2.14 gives it none if the bound is a number, and half if the bound is a tensor.
CLAMP_PASSES_DERIVATIVE_AT_BOUND = _slope_of_clamp_at_bound() == 1
