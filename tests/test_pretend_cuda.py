"""Without a GPU, `tests/cuda` runs on the pretend device, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pretend_cuda
import pytest
import torch

TESTS = Path(__file__).parent


def test_the_cuda_tests_pass_on_the_pretend_device():
    if torch.cuda.is_available():
        pytest.skip("they run on the GPU")
    if obstacle := pretend_cuda.obstacle():
        pytest.skip(obstacle)
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pretend_cuda.plugin", TESTS / "cuda"]
    command += ["-n", "2"]  # this file has one test, so it runs last, while other workers are idle
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
    assert " passed" in done.stdout
