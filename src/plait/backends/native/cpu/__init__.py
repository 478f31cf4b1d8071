"""CPU code generation and runtime: SIMD tiles, threads and the JIT.

`codegen` writes a kernel's LLVM module, `compiled` caches its machine code, and `launch` calls it.
"""
