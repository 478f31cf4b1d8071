"""Python numbers that change between calls of a compiled function.

While the function is traced, it holds a stand-in for each such number, which records an expression.
`history` decides which numbers get one, `operators` passes them to PyTorch, `state` finds what the
function does with them, and `replay` repeats that on later calls.
"""
