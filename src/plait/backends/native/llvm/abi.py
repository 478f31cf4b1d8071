"""x"""

import enum

from plait.backends.native.llvm.text import FunctionBody

PARAMETERS = "ptr noalias %scratch, ptr %shared, ptr %table, ptr %partial, i64 %first, i64 %count"


class TableEntry(enum.IntEnum):
    """The table's 64-bit entries. The inputs' addresses follow, and then the outputs'."""

    BATCH = 0
    SLICES = 1
    THREADS = 2
    MEMORY = 3
    BAILOUT = 4
    # Functions of OpenMP and of the C library. With their addresses, object code needs no linking.
    PARALLEL = 5
    THREAD_NUMBER = 6
    SIN = 7
    COS = 8
    POW = 9
    FMOD = 10


class WorkerVariable(enum.IntEnum):
    """A worker's own 64-bit numbers, by their offsets from its scratch."""

    SLICE_START = -8  # the first example of its slice
    SLICE_STOP = -16  # the end of the slice's last block
    FUSED_INDEX = -24  # of the sweep that is running
    CLAIMED = -32  # how many of its jobs have been taken, by any worker


def worker_variable(code: FunctionBody, which: WorkerVariable, scratch: str = "%scratch") -> str:
    return code.gep(scratch, int(which))


def load_entry(code: FunctionBody, number: int, kind: str = "i64") -> str:
    return code.assign(f"load {kind}, ptr {code.gep('%table', int(number), 8)}, align 8")
