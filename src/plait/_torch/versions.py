"""What differs between the supported versions of PyTorch, 2.13 and 2.14."""

import torch

_IS_2_13 = torch.__version__.startswith("2.13.")

# Operators that only the other supported version has.
ABSENT_OPERATORS = ("linalg_matrix_sqrth", "linalg_polar") if _IS_2_13 else ("cholesky",)
# Where the input of `clamp` equals a bound, 2.13 gives the input the whole derivative. 2.14 gives
# it none if the bound is a number, and half if the bound is a tensor.
CLAMP_PASSES_DERIVATIVE_AT_BOUND = _IS_2_13
FLEX_ATTENTION_LOADS_SYMPY = not _IS_2_13
