"""The calls into PyTorch's own graph tools."""

import sys
import warnings
from types import SimpleNamespace

import pytest

from plait import _torch


@pytest.mark.filterwarnings("error")
def test_inductors_advice_on_tf32_does_not_end_a_compilation(monkeypatch):
    def compile_module(message, inputs):
        warnings.warn(message, stacklevel=1)
        return inputs

    monkeypatch.setitem(sys.modules, "torch._inductor", SimpleNamespace(compile=compile_module))
    assert _torch.compile_with_inductor("TensorFloat32 tensor cores for float32", [1]) == [1]
    with pytest.raises(UserWarning, match="anything else"):
        _torch.compile_with_inductor("anything else", [])
