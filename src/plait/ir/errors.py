"""The exception types by which one part of plait tells another to take a fallback."""


class ConcretizationError(Exception):
    """Python asked for the value of a placeholder, which stands for any tensor of its type."""
