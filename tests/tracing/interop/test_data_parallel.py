"""Compiled steps under `DistributedDataParallel`. Two processes run `data_parallel_cases.py`."""

import json
import os
import subprocess
import sys

import pytest
from tracing.interop import data_parallel_cases


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each rank: its cases' tracebacks, and what it wrote to stderr."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = []
    for rank in "01":
        command = [sys.executable, data_parallel_cases.__file__, rank, folder / "store"]
        with open(folder / f"out{rank}", "w") as out, open(folder / f"err{rank}", "w") as err:
            processes.append(subprocess.Popen(command, stdout=out, stderr=err, env=environment))
    try:
        for process in processes:
            process.wait(600)
    finally:
        for process in processes:
            process.kill()

    def outcomes(rank):
        lines = (folder / f"out{rank}").read_text().splitlines()
        return dict(json.loads(line) for line in lines if line.startswith('["'))

    return [(outcomes(rank), (folder / f"err{rank}").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", data_parallel_cases.CASES)
def test_on_two_ranks(ranks, name):
    for outcomes, errors in ranks:
        assert name in outcomes, errors
        assert outcomes[name] is None, outcomes[name]
