import pytest

from plait.backends.native import backend as native
from plait.backends.native import disk
from plait.backends.native.partition import cost


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path):
    folder = tmp_path / "kernels"
    monkeypatch.setattr(disk, "folder", lambda: folder)
    return folder


@pytest.fixture
def always_fuse(monkeypatch):
    """Make ATen look slow, so that even tiny graphs become kernels."""
    monkeypatch.setattr(cost, "ATEN_CALL", 1e9)


@pytest.fixture
def built(monkeypatch):
    """Each graph that the back end builds, with the inputs of its latest call."""
    calls, build = {}, native.build

    def recording(graph):
        run = build(graph)

        def recorded(*inputs):
            calls[graph] = inputs
            return run(*inputs)

        return recorded

    monkeypatch.setattr(
        native,
        "build",
        lambda graph, target=None: build(graph, target) if target else recording(graph),
    )
    return calls
