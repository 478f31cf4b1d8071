"""The cache of compiled kernels on disk. Any failure here only means compiling again.

An entry is one file, named by its key, that holds a checksum and then the content.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from plait.ir.source import warn_once

MOST_BYTES = 256 * 2**20
MOST_ENTRIES = 4096
_UNAVAILABLE = OSError, ImportError, RuntimeError, KeyError  # the last two with no home directory
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """Return the cache's folder, which may not exist yet."""
    try:
        import platformdirs
    except ImportError:
        warn_once("plait keeps no kernels on disk, since platformdirs is not installed.", "", None)
        raise
    return platformdirs.user_cache_path("plait") / "kernels"


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user has access, which matters as entries are machine code."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """Return the entry's content, or None if it is missing, damaged or open to other users."""
    try:
        path = folder() / key
        if not (_is_private(path.parent.stat()) and _is_private(path.stat())):
            return None
        data = path.read_bytes()
    except _UNAVAILABLE:
        return None
    digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != _digest(key, content):
        return None
    with contextlib.suppress(OSError):
        path.touch(0o600)  # eviction goes by this time
    return content


def write(key: str, content: bytes) -> None:
    """Store an entry if the folder allows it, and evict old ones."""
    with contextlib.suppress(*_UNAVAILABLE):
        directory = folder()
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            return
        # The rename is atomic, so another process sees the whole entry or none of it.
        descriptor, draft = tempfile.mkstemp(dir=directory, prefix="draft")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(draft, directory / key)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(directory)


def _evict(directory: Path) -> None:
    """Remove the least recently used entries until the rest are within the limits."""
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > MOST_BYTES or count > MOST_ENTRIES:
            Path(path).unlink(missing_ok=True)
