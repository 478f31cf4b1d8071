"""Noticing that a compiled function prints or logs a value, which only its traces will do."""

import linecache
import re
import sys
import traceback

from plait.ir import Source, user_source, warn_once
from plait.ir.source import is_library_file
from plait.tracing.core.trace import Trace

TEXT_ADVICE = "plait.debug.print prints on every call. Or return the value, and log it outside."
_FROZEN = "compile: the function formats a tensor, which it does only on the calls that are traced."
_LOGGER = re.compile(r"[/\\](logging|loguru|tqdm|rich)[/\\]")
_FORMATTING = re.compile(
    r"""\b(print|format|set_postfix\w*|add_scalars?|log(ger|ging)?\.\w+)\(|\bf["']"""
)


def note_formatting(trace: Trace) -> None:
    """Warn, if later calls will reuse `trace` and so skip the line that is formatting a tensor."""
    if any(level.options.is_reused for level in trace.lineage()):
        warn_once(_FROZEN, TEXT_ADVICE, outside_loggers(user_source()))


def formats_text(source: Source | None) -> bool:
    """Return whether a line looks as if it prints or logs."""
    return source is not None and bool(
        _LOGGER.search(source.file) or _FORMATTING.search(linecache.getline(*source))
    )


def outside_loggers(source: Source | None) -> Source | None:
    """Return `source`, or if that is in a logging library, the user's innermost running line."""
    if source is None or not _LOGGER.search(source.file):
        return source
    lines = (
        Source(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
    )
    return next(
        (x for x in lines if not is_library_file(x.file) and not _LOGGER.search(x.file)), source
    )
