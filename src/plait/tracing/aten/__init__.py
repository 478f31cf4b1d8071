"""Turning a PyTorch call into primitives."""
