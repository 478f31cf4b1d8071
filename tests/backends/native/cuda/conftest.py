import pytest
import stand_in_driver
import torch
from backends.native.harness import clear_launchers

from plait.backends.native import backend as native
from plait.backends.native.target import gpu


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """Compile graphs of CPU tensors for CUDA, and run them on the stand-in, which this yields."""
    monkeypatch.setattr(native, "target_of", lambda graph: gpu(torch.device("cpu")))
    clear_launchers()
    with stand_in_driver.installed() as stand_in:
        yield stand_in
    clear_launchers()
