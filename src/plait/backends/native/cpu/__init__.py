"""CPU code generation and runtime: SIMD tiles, threads and the JIT."""
