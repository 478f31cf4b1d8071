"""Measure the peak memory of a chunked Jacobian, as a multiple of the size of its result.

    python benchmarks/chunk_memory.py              # the result takes 3.5 GB
    python benchmarks/chunk_memory.py --side 72    # 0.2 GB

The function is `(x + y, x.sum(0))` of two square matrices, in 10 chunks. Each measurement runs in
its own process, and reports the growth of that process's peak resident memory. The exit status is 1
if plait exceeds `LIMIT` or gives a wrong answer.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import sys
import time

import torch

import plait

CHUNKS = 10
LIMIT = 1.25
LIBRARIES = {"plait": plait, "torch.func": torch.func}


def function(x, y):
    return x + y, x.sum(0)


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def is_right(jacobian, side):
    """Compare with the closed form, without allocating anything as large as the result."""
    (of_x, of_y), (sum_of_x, sum_of_y) = jacobian
    are_identities = all(
        block.diagonal(0, 0, 2).diagonal(0, 0, 1).eq(1).all() and block.count_nonzero() == side**2
        for block in (of_x, of_y)
    )
    columns = torch.eye(side)[:, None].expand(side, side, side)
    return are_identities and torch.equal(sum_of_x, columns) and not sum_of_y.any()


def measure(library, transform, side):
    def jacobian(side):
        chunk_size = -(-(side * side + side) // CHUNKS)
        chunked = getattr(LIBRARIES[library], transform)(function, (0, 1), chunk_size=chunk_size)
        return chunked(torch.randn(side, side), torch.randn(side, side))

    jacobian(4)  # warm up, so that code loaded on first use is not counted
    before, start = peak_bytes(), time.perf_counter()
    result = jacobian(side)
    seconds, grown = time.perf_counter() - start, peak_bytes() - before
    size = sum(block.nbytes for row in result for block in row)
    return size, grown / size, seconds, bool(is_right(result, side))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=144, help="the matrices' rows and columns")
    parser.add_argument("--peer", action="store_true", help="measure torch.func too")
    options = parser.parse_args()
    runs = [("plait", "jacrev"), ("plait", "jacfwd"), *[("torch.func", "jacrev")] * options.peer]
    holds = True
    for library, transform in runs:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
            measured = one.submit(measure, library, transform, options.side)
            size, ratio, seconds, right = measured.result()
        print(
            f"{library + '.' + transform:18} result {size / 1e9:.2f} GB   peak {ratio:.2f}x   "
            f"{seconds:.1f} s{'' if right else '   WRONG'}"
        )
        holds &= library != "plait" or (right and ratio <= LIMIT)
    sys.exit(not holds)


if __name__ == "__main__":
    main()
