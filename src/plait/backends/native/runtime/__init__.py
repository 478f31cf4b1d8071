"""Compiling, caching and calling kernels."""
