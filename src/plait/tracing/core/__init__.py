"""Tracers, traces, and the PyTorch modes that send operations to a trace."""
