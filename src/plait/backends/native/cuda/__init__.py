"""CUDA code generation and runtime, with one example in each thread.

`codegen` writes a kernel's LLVM module, `compiled` caches its PTX, and `launch` calls it.
"""
