"""The back end that compiles a graph to SIMD kernels, with one example of the batch in each lane.

`backend` is its entry. A graph goes through these packages in turn:

    partition   cuts it into kernels (`KernelIR`), and fallback segments that run on ATen
    scalarize   turns a kernel's tensor instructions into scalar expressions
    schedule    orders the expressions into stages: loop nests, matmuls and routines
    llvm        assigns buffers, and writes loop nests and routines as LLVM IR
    cpu         adds matmul tiles, transposes and threading, and compiles and calls the result
    cuda        does so for a GPU, where each thread is one lane

A value is *varying* if it differs between examples, and *uniform* otherwise. A *block* is as many
examples as there are lanes. Varying work runs once for each block, and uniform work once per call.
"""
