"""A stand-in for the CUDA driver, which runs plait's lane kernels on the CPU.

It has the functions of `cuda.bindings.driver` that plait calls. For a module of PTX it compiles the
LLVM IR that the PTX was made from, after the same optimisation, and `grid.c` runs that for each
thread. So all is exercised but LLVM's last step, from IR to PTX, and the GPU itself.
"""

import contextlib
import ctypes
import enum
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

from plait._torch import kernels as private
from plait.backends.native.cuda import compiled, driver
from plait.backends.native.llvm import binding
from plait.backends.native.target import host

Status = enum.IntEnum(
    "Status",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_INVALID_VALUE": 1,
        "CUDA_ERROR_INVALID_CONTEXT": 201,
        "CUDA_ERROR_INVALID_PTX": 218,
        "CUDA_ERROR_NOT_FOUND": 500,
        "CUDA_ERROR_LAUNCH_FAILED": 719,
    },
)
OK = Status.CUDA_SUCCESS
STREAM = 0x5EED
_INTRINSICS = {
    r"read\.ptx\.sreg\.(\w+)\.x": r"\1",
    r"bar\.warp\.sync": "sync_warp",
    r"barrier0|barrier\.cta\.sync\.aligned\.all": "sync_block",
}
_optimized = {}  # the LLVM IR of each module of PTX
_grid_lock = threading.Lock()


@functools.cache
def _grid():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("grid.c"), f"{folder}/grid.so"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _recorded(to_ptx, text, target):
    """Do what `to_ptx` does, and keep the IR as it is after the passes."""
    seen, optimized = [], compiled.optimized

    def spy(*args):
        seen.append(str(module := optimized(*args)))
        return module

    with mock.patch.object(compiled, "optimized", spy):
        ptx = to_ptx(text, target)
    _optimized[ptx] = seen[0]
    return ptx


@functools.lru_cache(64)
def _engine(ptx):
    """Compile a module for the host. Each entry gets a function of an array of its parameters."""
    text = re.sub(r"(?m)^target .*$", "", _optimized[ptx]).replace(" immarg", "")
    for pattern, name in _INTRINSICS.items():
        text = re.sub(rf"@llvm\.nvvm\.(?:{pattern})\(", f"@stand_in_{name}(", text)
    for name, listed in re.findall(r"ptx_kernel void @(\w+)\((.*)\) .*{", text):
        kinds = re.findall(r"(?:^|, )(ptr|i64) [^%]*%", listed)
        text += f"\ndefine void @start_{name}(ptr %all) {{\n"
        for i, kind in enumerate(kinds):
            text += f"%at{i} = getelementptr ptr, ptr %all, i64 {i}\n"
            text += f"%p{i} = load ptr, ptr %at{i}\n%x{i} = load {kind}, ptr %p{i}\n"
        arguments = ", ".join(f"{kind} %x{i}" for i, kind in enumerate(kinds))
        text += f"call void @{name}({arguments}) noinline\nret void\n}}"
    _grid()
    with binding.lock:
        machine = (
            binding.llvm()
            .Target.from_triple(host().triple)
            .create_target_machine(host().cpu, host().features, opt=0, jit=True)
        )
        module = binding.parsed(text.replace("ptx_kernel ", ""), host(), machine)
        engine = binding.llvm().create_mcjit_compiler(module, machine, use_lmm=False)
        engine.finalize_object()
    return engine


def _in_context(method):
    @functools.wraps(method)
    def checked(self, *args):
        if not self.contexts():
            return (Status.CUDA_ERROR_INVALID_CONTEXT,)
        return method(self, *args)

    return checked


class Driver:
    """Records each launch as `(entry, blocks, threads)`, and counts the waits."""

    CU_MEMHOSTALLOC_DEVICEMAP = 2
    _host_memory = []  # noqa: RUF012 (flags are read until the process ends)

    def __init__(self, on_wait):
        self._on_wait = on_wait
        self.launches, self.modules, self.waits, self._local = [], [], 0, threading.local()

    def contexts(self):
        return vars(self._local).setdefault("stack", [])

    def cuDeviceGet(self, index):
        return OK, index

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, f"context {device}"

    def cuCtxPushCurrent(self, context):
        self.contexts().append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts().pop()

    @_in_context
    def cuModuleLoadData(self, image):
        ptx = image[: image.index(0)].decode()
        self.modules.append(ptx)
        return OK, _engine(ptx)

    @_in_context
    def cuModuleGetFunction(self, engine, name):
        address = engine.get_function_address(f"start_{name.decode()}")
        return (OK, (name.decode(), address, engine)) if address else (Status.CUDA_ERROR_NOT_FOUND,)

    @_in_context
    def cuLaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, stream, at, extra):
        is_plain = (y, z, ty, tz, shared, extra, stream) == (1, 1, 1, 1, 0, 0, STREAM)
        if not is_plain or not 0 < blocks < 2**31 or threads not in (32, 64, 96, 128):
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        self.launches.append((function[0], blocks, threads))
        with _grid_lock:
            hangs = _grid().run_grid(*map(ctypes.c_void_p, (function[1], at)), blocks, threads)
        return (Status.CUDA_ERROR_LAUNCH_FAILED if hangs else OK,)

    @_in_context
    def cuStreamSynchronize(self, stream):
        self.waits += 1
        self._on_wait()
        return (OK,)

    @_in_context
    def cuMemHostAlloc(self, size, flags):
        self._host_memory.append(ctypes.create_string_buffer(b"\xff" * size))
        return OK, ctypes.addressof(self._host_memory[-1])

    @_in_context
    def cuMemHostGetDevicePointer(self, address, flags):
        return OK, address


@contextlib.contextmanager
def installed(on_wait=lambda: None):
    """Give plait a new stand-in for the block, and yield it."""
    stand_in = Driver(on_wait)
    with (
        # It could not run PTX that another process has stored.
        mock.patch.object(compiled, "disk", mock.Mock(read=lambda key: None)),
        mock.patch.object(driver, "bindings", lambda: stand_in),
        mock.patch.object(driver, "context_of", functools.cache(driver.PrimaryContext)),
        mock.patch.object(private, "current_stream", lambda device: STREAM),
        mock.patch.object(compiled, "to_ptx", functools.partial(_recorded, compiled.to_ptx)),
    ):
        yield stand_in
