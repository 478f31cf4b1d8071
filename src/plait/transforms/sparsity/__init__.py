"""Sparse Jacobians: sparsity detection, graph colouring, and one JVP or VJP for each colour."""
