"""Pretend GPUs, `cuda:0` and `cuda:1`, for a CPU build of PyTorch.

    pytest -p pretend_cuda.plugin tests/cuda

`install()` changes PyTorch for the rest of the process. Importing this package changes nothing.

Their memory is the host's, so `data_ptr()` can be read and written, and their kernels are the
CPU's. In these ways they act as CUDA does:

- Composite operators and autocast take their CUDA branches, and backward passes run on
  autograd's worker threads.
- Operands must share a device, apart from the CPU scalars and indices that CUDA accepts. There
  are no integer matrix products.
- Each has a generator of its own, and `torch.Generator("cuda")` makes more.
- The child of a fork cannot use them, if the parent has.
- `counts()` tells how often the host waited, and `torch.cuda.set_sync_debug_mode` forbids it.
- A bad index or a failed assertion in a kernel is a device-side assert. It is counted and raised
  at once, and the device stays usable.

They have no cuDNN, fused attention, TF32, Triton, `torch.cuda.Stream` or CUDA graphs.
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from pretend_cuda import cells

DEVICES = 2
# Python kernels for the device. Tests may add theirs: `kernels.impl(name, fn, "CUDA")`.
kernels = torch.library.Library("aten", "IMPL")


class Counts(NamedTuple):
    synchronisations: int  # reads of the device's data by the host
    uploads: int  # copies from the host. All but the non-blocking ones also wait for the device.
    asserts: int
    kernels: int


def obstacle():
    """Return why the pretend device cannot work here, or None if it can."""
    if torch.backends.cuda.is_built() or torch.accelerator.current_accelerator() is not None:
        return "the pretend device needs a CPU build of PyTorch"
    if not (shutil.which("c++") and shutil.which("ninja")):
        return "the pretend device needs a C++ compiler and ninja"
    return None


def is_installed():
    return _library.cache_info().currsize > 0


@functools.cache
def _library():
    from torch.utils import cpp_extension

    name = re.sub(r"\W", "_", f"pretend_cuda_{torch.__version__}")
    source = str(Path(__file__).with_name("device.cpp"))
    path = cpp_extension.load(name, [source], extra_cflags=["-std=c++20"], is_python_module=False)
    return ctypes.CDLL(path)


def _variable(name):
    return ctypes.c_long.in_dll(_library(), name)


def counts():
    """Return what the devices have done since they were installed."""
    return Counts(*(_variable(name).value for name in Counts._fields))


@contextlib.contextmanager
def capturing():
    """Refuse what a CUDA graph's capture refuses: waiting, and access to a generator's state.

    Kernels still run, and nothing is recorded.
    """
    _variable("is_capturing").value = True
    try:
        yield
    finally:
        _variable("is_capturing").value = False


def _new_storage(kind, *args, device=None, **kwargs):
    """Make an `UntypedStorage`, as `copy.deepcopy` does. A CPU build's own knows no CUDA."""
    if device is None or torch.device(device).type != "cuda":
        options = kwargs if device is None else kwargs | {"device": device}
        return torch._C.StorageBase.__new__(kind, *args, **options)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()


def install():
    """Give PyTorch the devices. The first call on a machine compiles them."""
    if is_installed():
        return
    if problem := obstacle():
        raise RuntimeError(problem)
    library = _library()
    library.install()
    for name, kernel in cells.KERNELS.items():
        kernels.impl(name, kernel, "CUDA")
    for name in torch._C._dispatch_get_all_op_names():
        if re.match(r"aten::_use_(cudnn|miopen)_ctc_loss", name):
            kernels.impl(name, lambda *_: False, "CUDA")
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    forbids_waiting = _variable("forbids_waiting")

    forks = []
    os.register_at_fork(after_in_child=lambda: forks.append(torch.cuda._initialized))

    def unless_forked(function):
        def call(*args):
            if any(forks):
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
            return function(*args)

        return call

    # What a CUDA build has below `torch.cuda`, which then initialises itself on first use.
    vars(torch._C).update(
        _cuda_init=lambda: setattr(torch.cuda, "default_generators", generators),
        _cuda_getDeviceCount=lambda: DEVICES,
        _cuda_getDevice=unless_forked(lambda: library.exchange_device(-1)),
        _cuda_setDevice=lambda index: library.exchange_device(index),
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_synchronize=lambda: torch.zeros((), device="cuda").item(),
        _cuda_get_sync_debug_mode=lambda: 2 * forbids_waiting.value,
        _cuda_set_sync_debug_mode=lambda mode: setattr(forbids_waiting, "value", mode == 2),
    )
    vars(torch.cuda).update(
        _cudart=library,
        _is_in_bad_fork=lambda: any(forks),
        _exchange_device=lambda index: library.exchange_device(index),
        _maybe_exchange_device=lambda index: library.exchange_device(index),
        _device_count_nvml=lambda: DEVICES,
        is_bf16_supported=lambda including_emulation=True: True,
    )
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = unless_forked(
        lambda: bool(_variable("is_capturing").value)
    )
