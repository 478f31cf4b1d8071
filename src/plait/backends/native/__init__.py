"""The back end that compiles a graph to SIMD kernels, with one example in each lane.

`planning` cuts the graph into kernels and stretches of ATen, `lowering` turns a kernel into
expressions, `codegen` turns those into LLVM IR, and `runtime` compiles, caches and calls it.
"""

from plait.backends.native.backend import build, parts
from plait.backends.native.planning.plan import Kernel, Stretch

__all__ = ["Kernel", "Stretch", "build", "parts"]
