import pytest

from plait.backends.native.planning import cost
from plait.backends.native.runtime import disk


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path):
    folder = tmp_path / "kernels"
    monkeypatch.setattr(disk, "folder", lambda: folder)
    return folder


@pytest.fixture
def always_fuse(monkeypatch):
    """Make ATen look slow, so that even tiny graphs become kernels."""
    monkeypatch.setattr(cost, "ATEN_CALL", 1e9)
