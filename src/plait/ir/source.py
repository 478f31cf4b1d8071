"""The line of the user's program that a node, an error or a warning belongs to."""

import contextlib
import linecache
import os
import sys
import warnings
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

import torch

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<plait",
    contextlib.__file__,  # its frames lie between a `with` and the code of the context manager
)


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


@lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Return whether `file` is part of PyTorch or of plait, or is code that plait generated."""
    return file.startswith(_LIBRARIES)


def user_source() -> Source | None:
    """Return the innermost line on the stack that is outside PyTorch and plait, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_library_file(file):
            return Source(file, frame.f_lineno)
        frame = frame.f_back
    return None


def located(problem: str, advice: str = "", source: Source | None = None) -> str:
    """Format a message: the problem, the source line (`user_source()` by default), the advice."""
    source = source or user_source()
    return "\n".join(part for part in (problem, source and f"  {source}", advice) if part)


@lru_cache(maxsize=4096)
def warn_once(problem: str, advice: str, source: Source | None) -> None:
    """Warn of a slow fallback, once for each message and source line."""
    file, line = source or user_source() or ("<plait>", 0)
    warnings.warn_explicit(located(problem, advice, source), UserWarning, file, line)
