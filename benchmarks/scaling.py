"""Check that ten times the batch, or the edges, takes `plait.compile` at most 12 times as long.

    python benchmarks/scaling.py
    python benchmarks/scaling.py message mesh --float64

It times the workloads of `compare.py`, and fails if one takes longer.
"""

import inspect
import sys
from functools import partial

from compare import chosen_jobs, isolated, job_parser

FACTOR, LIMIT = 10, 12
# Its result has an entry for each pair of examples.
QUADRATIC = {"tangent kernel"}


def main():
    options = job_parser(__doc__).parse_args()
    too_slow = []
    for name, job in chosen_jobs(options).items():
        if name in QUADRATIC:
            continue
        batch = inspect.signature(job).parameters["batch"].default
        small, large = (
            isolated(partial(job, batch=n), "plait.compile", options.dtype, options.seconds)[1]
            for n in (batch, FACTOR * batch)
        )
        ratio = large.milliseconds / small.milliseconds
        times = f"{small.milliseconds:9.3f} ms {large.milliseconds:9.3f} ms"
        print(f"{name:32}{times}{ratio:7.1f}x", flush=True)
        too_slow += [name] * (ratio > LIMIT)
    if too_slow:
        sys.exit(f"More than {LIMIT} times as long: {', '.join(too_slow)}")


if __name__ == "__main__":
    main()
