import gc
import itertools
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from plait.jit import loops

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# With PyTorch's catalogue of operators and transformers loaded, a full collection takes a second.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded_float64():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    loops._loops.clear()  # a new test's frame may have the address of the last one's
    yield
    torch.set_default_dtype(previous)


@pytest.fixture(autouse=True)
def settable_flags():
    """Importing PyTorch's catalogue of operators freezes `torch.backends` for the process."""
    with torch.backends.__allow_nonbracketed_mutation():
        yield


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of the sweeps")


def pytest_collection_modifyitems(config, items):
    if config.getoption("exhaustive"):
        return
    sweeps = [item for item in items if item.get_closest_marker("sweep")]
    left_out = set()
    for name, group in itertools.groupby(sweeps, lambda item: item.originalname):
        cases = list(group)
        left_out.update(random.Random(name).sample(cases, len(cases) * 2 // 3))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    # A test that fell back on the uncompiled function would compare eager code with itself.
    for text in "was traced .* times in", "is compiled anew":
        config.addinivalue_line("filterwarnings", f"error:compile.*{text}")
    config.addinivalue_line("filterwarnings", "error:A CUDA kernel of plait's")
    for marker in (
        "sweep: only a seeded third of its cases run, unless --exhaustive is given",
        "real_gpu: needs a real GPU",
        "pretend_gpu: needs the pretend CUDA device",
        "two_gpus: needs two CUDA devices, real or pretend",
        "device_side_assert: provokes one, so it needs the pretend CUDA device",
    ):
        config.addinivalue_line("markers", marker)
