"""The identity of a random generator."""

from typing import Any


def generator_id(generator: Any) -> int:
    """Return a key for a live generator. A dispatch mode gets a new Python object on each call."""
    return generator._cdata
