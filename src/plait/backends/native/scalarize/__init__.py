"""Turning a kernel's tensor instructions into scalar expressions.

`scalarizer` is the entry. `opcodes` and `expr` define the expressions, `tensors` holds a tensor as
an array of them, and `rules` and `linalg` enter a rule for each primitive in the `registry`.
"""
