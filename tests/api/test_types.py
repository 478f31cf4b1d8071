"""What a type checker accepts and rejects in a program that uses plait."""

import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args

import torch

import plait
from plait import backends
from plait.api.compiling import BackendName

PROGRAM = Path(__file__).with_name("typed_program.py")
SOURCE = Path(plait.__file__).parents[1]
# mypy reads only the modules that the public signatures need. All of PyTorch is much slower.
CONFIG = f"""
[mypy]
mypy_path = {SOURCE}
follow_imports = silent
warn_unused_ignores = True

[mypy-torch.*,numpy.*,plait.jit.*,plait.tracing.*,plait.backends.*,plait.transforms.*,plait.ops.*]
follow_imports = skip
follow_imports_for_stubs = True

[mypy-torch,torch._tensor,torch._C,torch._C._VariableFunctions,torch.return_types]
follow_imports = silent

[mypy-torch.nn,torch.nn.modules,torch.nn.modules.module,torch.fx,torch.fx.graph_module]
follow_imports = silent
"""


def test_mypy_accepts_valid_calls_and_rejects_the_others(tmp_path):
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", PROGRAM]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_accepted_calls_are_valid():
    accepted = runpy.run_path(str(PROGRAM))["accepted"]
    torch.testing.assert_close(accepted(torch.zeros(2), torch.zeros(3, 2)), torch.zeros(3))


def test_the_type_of_backend_lists_every_backend():
    assert get_args(BackendName) == backends.NAMES


def test_the_package_is_marked_as_typed():
    assert Path(plait.__file__).with_name("py.typed").exists()
