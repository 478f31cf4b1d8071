"""Tracing one call of a Python function into a graph."""
