"""The calls of the CUDA driver, through `cuda.bindings`, in the context that PyTorch uses."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any


class DriverError(Exception):
    """The driver is missing, or one of its calls failed."""


@cache
def bindings() -> Any:
    """Return `cuda.bindings.driver`, with the driver initialised."""
    try:
        from cuda.bindings import driver

        _checked("cuInit", driver.cuInit(0))
    except ImportError as error:
        raise DriverError(f"the package cuda-bindings cannot be imported: {error}") from error
    except RuntimeError as error:  # it found no driver to load
        raise DriverError(str(error)) from error
    return driver


def _checked(name: str, returned: Sequence[Any]) -> Any:
    """Return a call's result, which follows its status."""
    if returned[0]:
        raise DriverError(f"{name} gave {returned[0].name}")
    return returned[-1]


class PrimaryContext:
    """The primary context of one GPU. The other methods must be called within `with context`.

    PyTorch makes it current only once it needs to, so a new thread may have none, or another GPU's.
    """

    def __init__(self, index: int) -> None:
        self._api = bindings()
        self._handle = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", index))
        self._modules: dict[str, Any] = {}  # never unloaded, as a CUDA graph may still run them

    def __enter__(self) -> None:
        _checked("cuCtxPushCurrent", self._api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        self._api.cuCtxPopCurrent()

    def function(self, ptx: str, name: str) -> Any:
        """Return the entry of this name. The driver compiles the PTX, and caches the result."""
        if ptx not in self._modules:
            self._modules[ptx] = self._call("cuModuleLoadData", ptx.encode() + b"\0")
        return self._call("cuModuleGetFunction", self._modules[ptx], name.encode())

    def launch(self, function: Any, blocks: int, threads: int, stream: int, pointers: int) -> None:
        """Start an entry. `pointers` is the address of an array of its parameters' addresses."""
        status = self._api.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, 0
        )
        _checked("cuLaunchKernel", status)

    def wait_for(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def host_memory(self, size: int) -> tuple["ctypes.Array[ctypes.c_uint8]", int]:
        """Return zeroed bytes of the host's that a kernel can write, and their address for it.

        They are never freed, since a launch may outlive its launcher.
        """
        address = int(self._call("cuMemHostAlloc", size, self._api.CU_MEMHOSTALLOC_DEVICEMAP))
        ctypes.memset(address, 0, size)
        on_device = int(self._call("cuMemHostGetDevicePointer", address, 0))
        return (ctypes.c_uint8 * size).from_address(address), on_device

    def _call(self, name: str, *args: Any) -> Any:
        return _checked(name, getattr(self._api, name)(*args))


context_of = cache(PrimaryContext)
