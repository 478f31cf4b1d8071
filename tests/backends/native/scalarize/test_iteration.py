"""The loop in each lane, tried on Euclid's algorithm, whose steps differ from lane to lane."""

import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten, graph_of, is_one_kernel

from plait.backends.native.scalarize import rules
from plait.backends.native.scalarize.iteration import iterate
from plait.backends.native.scalarize.opcodes import FLOOR
from plait.ops import pointwise as p

pytestmark = pytest.mark.usefixtures("always_fuse")
LIMIT = 6


def in_lanes(a, b):
    def step(state):
        a, b, count = state
        return [b, a - (a / b).apply(FLOOR) * b, count + 1]

    divisor, _, count = iterate([a, b, a.like(0)], step, lambda state: state[1] > 0, LIMIT)
    return divisor * 100 + count


def on_tensors(a, b):
    count = torch.zeros_like(a)
    for _ in range(LIMIT):
        a, b, count = torch.where(b > 0, b, a), torch.where(b > 0, a % b, b), count + (b > 0)
    return a * 100 + count


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("shape", [(), (37,), (37, 2)], ids=str)
def test_each_lane_stops_by_itself(monkeypatch, shape, target):
    monkeypatch.setitem(rules._FUNCTIONS, "euclid", in_lanes)
    monkeypatch.setitem(rules.elementary.GENERAL, "euclid", in_lanes)
    a, b = torch.randint(300, (2, *shape)).double()
    graph = graph_of(p.Pointwise("euclid", on_tensors), a, b)
    assert is_one_kernel(graph)
    assert_matches_aten(graph, [a, b], target)
