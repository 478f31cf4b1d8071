"""These tests use the device "cuda": a GPU, or the pretend one (see `tests/pretend_cuda`).

With neither they are skipped, and `tests/test_pretend_cuda.py` runs them in another process.
"""

import contextlib
import warnings

import pretend_cuda
import pytest
import torch

# For each marker, what the test needs, and whether that is here.
NEEDS = {
    "real_gpu": ("a real GPU", lambda: not pretend_cuda.is_installed()),
    "pretend_gpu": ("the pretend device", pretend_cuda.is_installed),
    "device_side_assert": ("a device that survives one", pretend_cuda.is_installed),
    "two_gpus": ("two devices", lambda: torch.cuda.device_count() > 1),
}


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or -p pretend_cuda.plugin")
    for marker, (need, is_met) in NEEDS.items():
        if item.get_closest_marker(marker) and not is_met():
            pytest.skip(f"needs {need}")


@pytest.fixture(autouse=True, scope="session")
def backward_thread_has_a_context():
    """If cuBLAS is the first to run on autograd's thread, PyTorch warns, and that fails a test."""
    torch.ones(2, device="cuda", requires_grad=True).sin().sum().backward()


@pytest.fixture(autouse=True)
def no_device_side_assert(request):
    """Fail a test in which a kernel asserts, even if the error was caught."""
    if not pretend_cuda.is_installed():
        yield
        torch.cuda.synchronize()  # raises after an assert
        return
    before = pretend_cuda.counts().asserts
    yield
    is_expected = request.node.get_closest_marker("device_side_assert") is not None
    assert (pretend_cuda.counts().asserts > before) == is_expected, "device-side asserts"


@pytest.fixture
def no_synchronisation():
    """A context manager in which waiting for the device raises. A blocking upload waits too."""

    @contextlib.contextmanager
    def forbidden():
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbidden
