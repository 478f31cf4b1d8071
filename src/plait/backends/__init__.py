"""Graph in, callable out."""
