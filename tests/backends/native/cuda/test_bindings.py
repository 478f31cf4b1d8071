"""plait's calls pass through the real `cuda.bindings`, to a library that prints its arguments."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import ctypes, runpy, sys
ctypes.CDLL(sys.argv[1])  # the loader then takes it for the driver
driver = runpy.run_path(sys.argv[2])
context = driver["context_of"](1)
words = (ctypes.c_uint64 * 2)(11, 22)
pointers = (ctypes.c_uint64 * 2)(ctypes.addressof(words), ctypes.addressof(words) + 8)
with context:
    flags, address = context.host_memory(3)
    assert list(flags) == [0, 0, 0] and address == ctypes.addressof(flags) + 1
    function = context.function("some PTX", "entry")
    context.launch(function, 5, 128, 2**40, ctypes.addressof(pointers))
    context.wait_for(0)
    try:
        context.function("other PTX", "entry")
    except driver["DriverError"] as error:
        print(error, file=sys.stderr)
"""
CALLS = """\
init 0
retain 101
push 0xc0
allocate 3 2
load some PTX
function 0xd0 entry
launch 0xf0 grid 5 1 1 block 128 1 1 shared 0 stream 0x10000000000 parameters 11 22 extra 0
wait 0
load other PTX
pop
"""


def test_the_driver_gets_the_right_arguments(tmp_path):
    from plait.backends.native.cuda import driver

    source, library = Path(__file__).with_name("printing_driver.c"), tmp_path / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    command = [sys.executable, "-c", PROGRAM, library, driver.__file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, CALLS), done.stderr
    assert "cuModuleLoadData gave CUDA_ERROR_INVALID_PTX" in done.stderr
