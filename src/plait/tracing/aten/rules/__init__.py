"""The lowering rules of ATen operators, one family to a module."""
