"""Structured control flow: conditionals and loops, as ops with subgraphs."""
