"""Two gloo processes against one. Both run `distributed_cases.py`, once for all these tests."""

import json
import os
import subprocess
import sys

import pytest
import torch
from api import distributed_cases
from torch.testing import assert_close

from plait.distributed import vmap


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """For each rank: its exit code, its cases' tracebacks, and what it wrote to stderr."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = []
    for rank in "01":
        command = [sys.executable, distributed_cases.__file__, rank, folder / "store"]
        with open(folder / f"out{rank}", "w") as out, open(folder / f"err{rank}", "w") as err:
            processes.append(
                subprocess.Popen(command, stdout=out, stderr=err, env=os.environ | loopback)
            )
    try:
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()

    def outcomes(rank):
        lines = (folder / f"out{rank}").read_text().splitlines()
        return dict(json.loads(line) for line in lines if line.startswith('["'))

    return [(code, outcomes(i), (folder / f"err{i}").read_text()) for i, code in enumerate(codes)]


@pytest.mark.parametrize("name", distributed_cases.CASES)
def test_on_two_ranks(ranks, name):
    for _, outcomes, errors in ranks:
        assert name in outcomes, errors
        assert outcomes[name] is None, outcomes[name]


def test_a_rank_that_ends_makes_the_other_raise(ranks):
    code, _, errors = ranks[0]
    assert code != 0
    assert "RuntimeError" in errors
    assert "Timed out" not in errors


@pytest.mark.parametrize("reduce", distributed_cases.REDUCTIONS)
def test_without_a_process_group(reduce):
    w, xs = torch.randn(2, 3), torch.randn(5, 3)
    got = vmap(distributed_cases.model, (None, 0), reduce=reduce)(w, xs)
    assert_close(got, distributed_cases.REDUCTIONS[reduce](distributed_cases.looped(w, xs)))


def test_an_unknown_reduction_is_refused():
    with pytest.raises(ValueError, match="'sum' or 'mean'"):
        vmap(torch.sin, reduce="max")
