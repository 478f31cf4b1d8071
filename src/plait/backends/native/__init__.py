"""The back end that compiles a graph to SIMD kernels, with one example in each lane.

`backend` is its entry. A graph goes through `partition`, `scalarize`, `schedule`, `llvm` and `cpu`.
"""
