"""The calling convention inside a kernel, and between a kernel and Python.

A kernel takes one argument, a table of 64-bit entries (`TableEntry`). Each stage is a function of
`PARAMETERS`:

    %scratch   this worker's memory, for varying values
    %shared    the call's memory for uniform values, which all workers read
    %table     the table
    %partial   the partial sums of the slice of the batch that is running
    %first     the first example of the block
    %count     how many examples the block has, which is less than the width only in the last
"""

import enum

from plait.backends.native.llvm.text import FunctionBody

PARAMETERS = "ptr noalias %scratch, ptr %shared, ptr %table, ptr %partial, i64 %first, i64 %count"


class TableEntry(enum.IntEnum):
    """The positions in the table. The inputs' addresses follow, and then the outputs'."""

    BATCH = 0  # the number of examples
    SLICES = 1  # how many ranges of blocks the batch is cut into
    THREADS = 2
    MEMORY = 3  # the address of the shared memory, each worker's scratch, and the partial sums
    BAILOUT = 4  # starts as 0, and is set if ATen must compute the results instead
    TEAM = 5  # the address of the threads' shared state (`cpu/team.py`), or 0 for one thread
    # The addresses of functions in libm, so that object code has no external symbols.
    SIN = 6
    COS = 7
    POW = 8
    FMOD = 9


class WorkerVariable(enum.IntEnum):
    """A worker's own 64-bit variables, as byte offsets from its `%scratch`."""

    SLICE_START = -8  # the first example of its slice
    SLICE_STOP = -16  # the end of the slice's last block
    FUSED_INDEX = -24  # the index of the fused loop that is running
    CLAIMED = -32  # how many of the jobs in its share have been claimed, by any worker
    TABLES = -56  # the address of its slice's copies of the scattered outputs, or 0 in the first


def worker_variable(code: FunctionBody, which: WorkerVariable, scratch: str = "%scratch") -> str:
    """Return the address of a variable of the worker that owns `scratch`."""
    return code.gep(scratch, int(which))


def load_entry(code: FunctionBody, number: int, kind: str = "i64") -> str:
    """Load entry `number` of the table, as the LLVM type `kind`."""
    return code.assign(f"load {kind}, ptr {code.gep('%table', int(number), 8)}, align 8")
