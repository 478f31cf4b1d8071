"""Writing LLVM IR for a scheduled kernel, for any target."""
