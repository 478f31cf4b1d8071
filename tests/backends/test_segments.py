"""How the Inductor back end cuts a graph. The FX modules stand in for Inductor's kernels."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop

import plait
from plait import _torch


class Aborted(BaseException):
    """An error in a parallel loop of Inductor's, which would have ended the process."""


@pytest.fixture(autouse=True)
def segments(monkeypatch):
    """The inputs of each segment that has been compiled."""
    found = []

    def compile_module(module, inputs):
        def run(*tensors):
            try:
                return module(*tensors)
            except (IndexError, RuntimeError) as error:
                raise Aborted from error

        found.append([tuple(x.shape) for x in inputs])
        return run

    monkeypatch.setattr(_torch, "compile_with_inductor", compile_module)
    return found


@pytest.mark.filterwarnings("ignore:compile. Python reads a value")
def test_no_kernel_runs_ahead_of_its_guard():
    table, good = torch.randn(5), torch.zeros(7, dtype=torch.int64)
    look_up = plait.compile(lambda i: table[i].sin() if i.max() < 5 else i * 0.0, "inductor")
    for _ in range(2):
        check(look_up(good), table[good].sin())
    assert not look_up(good + 7).any()


MISTAKES = {
    "given_index": (lambda x, i: x.cos()[i].sin(), IndexError),
    "computed_index": (lambda x, i: x.cos()[i * 2 - 3].sin(), IndexError),
    "negative_index": (lambda x, i: F.embedding(i - 5, x[:, None]).sin(), IndexError),
    "scatter": (lambda x, i: x.index_add(0, i + 1, x[:2]).sin(), IndexError),
    "division": (lambda x, i: (i // (i - 4)).sin(), RuntimeError),
}


@pytest.mark.parametrize(("mistake", "error"), MISTAKES.values(), ids=MISTAKES)
def test_a_bad_value_raises_before_it_reaches_a_kernel(mistake, error):
    with pytest.raises(error):
        plait.compile(mistake, "inductor")(torch.randn(4), torch.tensor([1, 4]))


def test_checks_that_protect_nothing_split_no_segment(segments):
    def checked(x, i):
        y = x.exp()
        torch._assert_async(y.sum() > 0)
        return (y * 3).tanh(), y.cumsum(0)

    def looked_up(x, i):
        return x.cosh()[i].sum() * 7

    x, i = torch.randn(4), torch.tensor([1, -2])
    for count, fn in enumerate([checked, looked_up], 1):
        check(plait.compile(fn, "inductor")(x, i), fn(x, i))
        assert len(segments) == count


def test_a_broadcast_is_not_passed_from_one_segment_to_the_next(segments):
    def twice(x, w):
        first = (x[:, None] * w).sum(1)
        i = first.argmax(0, keepdim=True)
        return (x[:, None] + w * first[i]).tanh().sum(0)

    xs, w = torch.randn(2, 5), torch.randn(6)
    gradient = plait.vmap(plait.grad(lambda x: twice(x, w).sum()))
    check(
        plait.compile(gradient, "inductor")(xs), loop(derivative(lambda x: twice(x, w).sum()), xs)
    )
    assert len(segments) > 1
    assert all(len(shape) < 3 for inputs in segments for shape in inputs)


def test_code_is_compiled_again_for_deterministic_algorithms(segments):
    add = plait.compile(lambda x, i: x.index_add(0, i, x * 5), "inductor")
    x, i = torch.randn(3), torch.tensor([0, 0, 2])
    add(x, i), add(x, i)
    assert len(segments) == 1
    torch.use_deterministic_algorithms(True)
    try:
        check(add(x, i), x.index_add(0, i, x * 5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(segments) == 2
