"""The key of the kernel cache on disk."""

import os
import subprocess
import sys
from pathlib import Path

import plait
from plait.backends.native.llvm import cache_keys


def test_the_key_covers_every_source_file_of_the_back_end(monkeypatch):
    sources = list((Path(plait.__file__).parent / "backends" / "native").rglob("*.py"))
    assert {"native", "cpu", "scalarize"} <= {path.parent.name for path in sources}
    read_bytes = Path.read_bytes

    def version_after_editing(edited):
        monkeypatch.setattr(Path, "read_bytes", lambda p: read_bytes(p) + b"#" * (p == edited))
        return cache_keys._compiler_version.__wrapped__()

    unedited = version_after_editing(None)
    assert [path for path in sources if version_after_editing(path) == unedited] == []


def test_another_process_finds_the_same_entry(tmp_path):
    program = (
        "import pathlib, sys, torch, plait\n"
        "from plait.backends.native import disk\n"
        "disk.folder = lambda: pathlib.Path(sys.argv[1])\n"
        "inverse = plait.vmap(lambda a: torch.linalg.inv(a.tanh()))\n"  # with a check of `info`
        "plait.compile(inverse, 'native')(torch.eye(3).repeat(500, 1, 1))\n"
    )
    folder, entries = tmp_path / "kernels", []
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", program, folder], env=environment, check=True)
        entries.append({path.name: path.stat().st_ino for path in folder.iterdir()})
    assert len(entries[0]) == 1 and entries[1] == entries[0]
