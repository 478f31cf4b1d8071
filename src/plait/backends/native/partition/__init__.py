"""Cutting a graph into kernels, and fallback segments that run on ATen."""
