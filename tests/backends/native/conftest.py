import pytest

from plait.backends.native import backend as native
from plait.backends.native import disk
from plait.backends.native.cpu import codegen
from plait.backends.native.partition import cost
from plait.backends.native.scalarize.checker import check_expressions
from plait.backends.native.schedule.loop_fusion import is_fused_loop


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path):
    folder = tmp_path / "kernels"
    monkeypatch.setattr(disk, "folder", lambda: folder)
    return folder


@pytest.fixture(autouse=True)
def checked_expressions(monkeypatch):
    """Check the expressions of every kernel that is generated, before and after loop fusion."""
    fuse_loops = codegen.fuse_loops

    def checked(roots, vector_bytes):
        check_expressions(roots)
        program = fuse_loops(roots, vector_bytes)
        in_fused_loop = {x for x, group in program.groups.items() if is_fused_loop(group)}
        check_expressions(program.roots, in_fused_loop, program.trip_count)
        return program

    monkeypatch.setattr(codegen, "fuse_loops", checked)


@pytest.fixture
def always_fuse(monkeypatch):
    """Make ATen look slow, so that even tiny graphs become kernels."""
    monkeypatch.setattr(cost, "ATEN_CALL", 1e9)


@pytest.fixture
def built(monkeypatch):
    """Record each graph that the back end builds, with the inputs of its latest call."""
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
