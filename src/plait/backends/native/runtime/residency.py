"""Handing back the pages of a library that only its loading needed. It works on Linux alone.

LLVM's static initialisers touch 35 MB of its file, and a compilation never reads most of that.
A page that is read again comes back from the system's file cache.
"""

import contextlib
import ctypes
import itertools
import mmap
import re
import sys
from pathlib import Path

_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) (\S+) (.*)\n((?:[A-Z].*\n)*)", re.MULTILINE)


def release(name: str) -> None:
    """Unmap the unchanged, read-only pages of the loaded library whose file is called `name`."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        text = Path("/proc/self/smaps").read_text(errors="replace")
        own = [found for found in _MAPPING.findall(text) if found[3].endswith(f"/{name}")]
        # The mapping before the writable one holds relocations, though it is read-only by now.
        for (start, end, mode, _, sizes), following in itertools.pairwise(own):
            is_unchanged = len(re.findall(r"^(?:Anonymous|Swap): +0 kB", sizes, re.MULTILINE)) == 2
            if is_unchanged and "w" not in mode + following[2]:
                address, size = int(start, 16), int(end, 16) - int(start, 16)
                ctypes.CDLL(None).madvise(
                    ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED
                )
