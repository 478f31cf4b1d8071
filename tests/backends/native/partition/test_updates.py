"""The updates of many tensors share one kernel, and run in one native call."""

import pytest
import torch
from backends.native.harness import assert_matches_aten, graph_of

from plait.backends.native import backend as native
from plait.backends.native import devices
from plait.backends.native.partition.plan import Kernel
from plait.ops import pointwise as p
from plait.ops.layout import expand, matrix_transpose, reduce_sum, reshape
from plait.ops.slicing import stack

SHAPES = [(5, 7), (7,), (1,), (3, 2, 40), (1, 33), (130,)]


def norm(x):
    return p.sqrt(reduce_sum(x * x))


def scaled(x, factor):
    return x * expand(factor, x.shape)


def momentum(weights, gradients, counts):
    """Each tensor has a chain of scalars of its own."""
    counts = [count + 1 for count in counts]
    steps = [scaled(p.tanh(g), 1 / p.sqrt(count)) for g, count in zip(gradients, counts)]
    return [*(w - step for w, step in zip(weights, steps)), *counts]


def clipped(weights, gradients, counts):
    total = norm(stack(list(map(norm, gradients)), 0))
    kept = [scaled(g, 1 / (1 + total)) for g in gradients]
    return [*(w - g for w, g in zip(weights, kept)), *kept, total, reshape(total * 2, (1,))]


def trust_ratios(weights, gradients, counts):
    """Each update reads sums of itself."""
    steps = [g + w * 0.1 for w, g in zip(weights, gradients)]
    return [w - scaled(step, norm(w) / norm(step)) for w, step in zip(weights, steps)]


def read_again(weights, gradients, counts):
    """A node that is no update reads one, so that one must come before it."""
    new = [w * 0.5 + g for w, g in zip(weights, gradients)]
    return [*new, p.sin(matrix_transpose(new[0]))]


def built(rule, shapes):
    count = len(shapes)
    tensors = [torch.randn(shape) for shape in shapes * 2] + [torch.rand(()) for _ in shapes]
    return graph_of(lambda *xs: rule(xs[:count], xs[count:-count], xs[-count:]), *tensors), tensors


@pytest.mark.parametrize("rule", [momentum, clipped, trust_ratios, read_again])
def test_updates_match_aten(rule):
    assert_matches_aten(*built(rule, SHAPES))


@pytest.mark.parametrize("rule", [momentum, clipped, trust_ratios])
def test_more_tensors_need_no_more_code_and_no_more_calls(rule, monkeypatch):
    few, many = (native.parts(built(rule, SHAPES * n)[0]) for n in (1, 8))
    assert all(isinstance(part, Kernel) for part in many)
    assert len({part.kernel_ir for part in many}) <= len({part.kernel_ir for part in few}) + 1
    calls, launcher = [], devices.launcher
    monkeypatch.setattr(devices, "launcher", lambda *args: calls.append(args) or launcher(*args))
    assert_matches_aten(*built(rule, SHAPES * 8))
    assert len(calls) == 1


def test_updates_along_one_batch_stay_in_its_kernel():
    def step(*xs):
        force = p.tanh(sum(reduce_sum(x, [1]) for x in xs))
        return [x + matrix_transpose(expand(force, x.shape[::-1])) for x in xs]

    parts = native.parts(graph_of(step, *[torch.empty(500, n) for n in (2, 3, 4)]))
    assert [part.batch for part in parts if isinstance(part, Kernel)] == [500]
