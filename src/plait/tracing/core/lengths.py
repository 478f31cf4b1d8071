"""Letting `len(x)` be a symbolic size.

Python's `len` returns a plain int whatever `__len__` does, which would fix the size. So a trace
notes which modules call it on a tensor, and for the time of a later trace, they get a global `len`.
"""

import builtins
import operator
import sys
from types import FrameType, FunctionType
from typing import Any

from plait.ir.source import is_library_file

Scopes = dict[int, dict[str, Any]]  # the globals of modules, by their `id`


def symbolic_len(x: Any, /) -> Any:
    """Like `len`, but the result for a tracer may be symbolic."""
    method = getattr(type(x), "__len__", None)
    if type(method) is not FunctionType:
        return builtins.len(x)
    size = method(x)  # that of a tensor, or of a batch that holds one
    return size if isinstance(size, int) else operator.index(size)


def note_caller(scopes: Scopes) -> None:
    """Add the globals of the code that has called `Tensor.__len__`, if it named `len`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is not None and "len" in frame.f_code.co_names:
        scopes[id(frame.f_globals)] = frame.f_globals


def shadow_len(scopes: Scopes) -> list[dict[str, Any]]:
    """Give `symbolic_len` to each scope that has no `len` of its own, and return those."""
    changed = [scope for scope in scopes.values() if "len" not in scope]
    for scope in changed:
        scope["len"] = symbolic_len
    return changed


def restore_len(changed: list[dict[str, Any]]) -> None:
    """Undo `shadow_len`, given its result."""
    for scope in changed:
        if scope.get("len") is symbolic_len:
            del scope["len"]
