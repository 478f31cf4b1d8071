"""Assembling PTX with the `ptxas` of NVIDIA's wheel, which needs no GPU."""

import functools
import importlib.metadata
import os
import re
import subprocess
from typing import NamedTuple

ARCHITECTURES = ("sm_80", "sm_90")


class Usage(NamedTuple):
    """The most that one of a module's functions needs for a thread."""

    registers: int
    spilled_bytes: int
    stack_bytes: int  # spills, and arrays that are not in registers


@functools.cache
def _ptxas():
    files = importlib.metadata.files("nvidia-cuda-nvcc")
    return next(file.locate() for file in files if file.name == "ptxas")


def assemble(ptx, architecture):
    """Return the module's `Usage`. Fail if ptxas refuses it or warns."""
    # Assembling does not show it, but a load of 16 bytes from a table would be misaligned.
    assert not re.search(r"(?m)^\.global \.align [1248] ", ptx)
    command = [_ptxas(), "-v", "-Werror", "-arch", architecture, "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame"
    return Usage(*(max(map(int, re.findall(pattern, done.stderr))) for pattern in patterns))
