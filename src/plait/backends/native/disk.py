"""Compiled kernels on disk. Any failure here only means that a kernel is compiled again."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

MOST_BYTES = 256 * 2**20
MOST_ENTRIES = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return platformdirs.user_cache_path("plait") / "kernels"


def _is_private(status: os.stat_result) -> bool:
    """The entries are machine code, so nobody else may have been able to write them."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    try:
        path = folder() / key
        if not (_is_private(path.parent.stat()) and _is_private(path.stat())):
            return None
        data = path.read_bytes()
    except (OSError, RuntimeError, KeyError):  # the last two if there is no home directory
        return None
    digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != _digest(key, content):
        return None
    with contextlib.suppress(OSError):
        path.touch(0o600)  # eviction goes by this time
    return content


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError, KeyError):
        directory = folder()
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            return
        # Another process sees the whole entry or none of it.
        descriptor, draft = tempfile.mkstemp(dir=directory, prefix="draft")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(draft, directory / key)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(directory)


def _evict(directory: Path) -> None:
    """Remove the entries that have gone unused the longest, until the rest are within bounds."""
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > MOST_BYTES or count > MOST_ENTRIES:
            Path(path).unlink(missing_ok=True)
