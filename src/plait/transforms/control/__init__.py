"""Branches and loops as ops that nest graphs."""
