"""Turning a kernel's tensor instructions into scalar expressions."""
