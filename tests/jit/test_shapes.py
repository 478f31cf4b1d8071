"""Compiled functions whose arguments change size, against eager code."""

import builtins
import copy
import math
import queue
import threading
import warnings

import numpy as np
import pytest
import torch
from size_programs import PROGRAMS, Counted, slope
from torch import nn
from torch.testing import assert_close

import plait

SIZES = [(7, 19), (9, 21), (11, 18), (13, 17), (5, 14)]
# Those that take long to compile to kernels. `tests/backends` has their ops with symbolic sizes.
ON_ATEN = {"convolutions", "transformer", "recurrences", "sequences", "message_passing", "slices"}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_one_symbolic_trace_serves_every_size(name):
    fn, eager, arguments = PROGRAMS[name]()
    counted = Counted(fn)
    compiled = plait.compile(counted, "aten" if name in ON_ATEN else "auto")
    for seed, sizes in enumerate(SIZES):
        given = arguments(*sizes)
        torch.manual_seed(seed)
        got = compiled(*given)
        torch.manual_seed(seed)
        assert_close(got, (eager or fn)(*given))
    assert counted.runs() == 2


@pytest.mark.parametrize(("dynamic", "traces"), [(None, 2), (True, 1), (False, 3)])
def test_dynamic_says_when_a_size_becomes_symbolic(dynamic, traces):
    counted = Counted(lambda x: x.mean(0))
    compiled = plait.compile(counted, dynamic=dynamic)
    for n in 4, 5, 6, 5:
        assert_close(compiled(x := torch.randn(n, 3)), x.mean(0))
    assert counted.runs() == traces


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum() if x.shape[0] > 6 else x.prod(),
        lambda x: x * sum(range(x.shape[0])),
        lambda x: x * {n: n * n for n in range(20)}[x.shape[0]],
        lambda x: x / math.sqrt(x.shape[0]) + np.log(x.shape[0]).item() + np.prod(x.shape).item(),
        lambda x: x * len(f"{x.shape[0] * 2}") + len([0] * x.shape[0]),
        lambda x: x * (x.shape[0] & 1) + x.shape[0].bit_length() + round(x.shape[0] / 3),
        lambda x: x * divmod(x.shape[0], 3)[1] + math.ceil(x.shape[0] / 4) + 2 ** -x.shape[0],
        lambda x: x * copy.deepcopy(x.shape[0]) * (x.shape[0] in (3, 8)) * (x.shape == (8,)),
        lambda x: x[:4].sum() + x[-5:].sum() + x[3:-2].sum() + x[1:].squeeze().ndim,
        lambda x: torch.stack([part.sum() for part in x.split(3)]),
        lambda x: torch.arange(0, 40, x.shape[0]) ** x.shape[0] + torch.tensor(x.shape),
        lambda x: x.as_strided((x.shape[0] - 1, 2), (1, 1)),
        lambda x: x.new_tensor(x.tolist()[::-1]),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_whatever_python_does_with_a_size_is_guarded(fn):
    compiled = plait.compile(fn, "aten")
    for n in 9, 8, 3, 2, 4, 7, 8:
        assert_close(compiled(x := torch.randn(n)), fn(x))


def test_sizes_of_0_and_1_keep_their_meaning():
    def fn(a, b):
        return (a + b).squeeze(), a.sum() / max(a.shape[0], 1)

    compiled = plait.compile(fn, dynamic=True)
    for n, m in (4, 4), (1, 5), (5, 1), (1, 1), (0, 1), (6, 6):
        a, b = torch.randn(n), torch.randn(m)
        assert_close(compiled(a, b), fn(a, b))


@pytest.mark.parametrize("fn", [torch.mul, torch.dot, lambda a, b: torch.stack([a, b])])
def test_symbolic_sizes_that_do_not_match_raise_pytorchs_error(fn):
    counted = Counted(fn)
    compiled = plait.compile(counted, dynamic=True)
    compiled(torch.ones(4), torch.ones(4))
    with pytest.raises(RuntimeError) as eager:
        fn(torch.ones(5), torch.ones(6))
    with pytest.raises(RuntimeError) as ours:
        compiled(torch.ones(5), torch.ones(6))
    assert str(ours.value).startswith(str(eager.value))
    assert_close(compiled(torch.ones(7), torch.ones(7)), fn(torch.ones(7), torch.ones(7)))
    assert counted.runs() == 2


@pytest.mark.parametrize("shape", [(3, 3), (3, 7), (2, 6)])
def test_a_new_diagonal_must_have_the_size_of_the_old_one(shape):
    counted = Counted(lambda x, new: x.diagonal_scatter(new, 1, 1, 2))
    compiled = plait.compile(counted, dynamic=True)
    for n in 9, 7:
        x, new = torch.randn(n - 4, n, n), torch.randn(n - 4, n - 1)
        assert_close(compiled(x, new), x.diagonal_scatter(new, 1, 1, 2))
    assert counted.runs() == 1
    with pytest.raises(RuntimeError, match="expected src to have a size equal to the slice"):
        compiled(x, torch.randn(shape))


def test_an_index_is_checked_against_the_size_of_its_call():
    compiled = plait.compile(lambda x, index: x[index].exp() + x[4], dynamic=True)
    compiled(torch.ones(9), torch.tensor([7, 8]))
    for n, index in (6, [0, 7]), (4, [0, 1]):
        with pytest.raises(IndexError):
            compiled(torch.ones(n), torch.tensor(index))


def test_code_that_refuses_a_symbolic_size_is_traced_with_fixed_ones():
    def fn(x):
        assert type(x.shape[0]) is int
        return x * x.shape[0]

    compiled = plait.compile(fn)
    for n in 3, 4, 5:
        assert_close(compiled(x := torch.randn(n)), x * n)


def test_a_loop_over_a_size_that_keeps_changing_warns_with_its_line():
    def fn(x):
        return sum(x[i] for i in range(x.shape[0]))

    compiled = plait.compile(fn, "aten")
    with pytest.warns(UserWarning, match=r"range\(x.shape\[0\]\)\) needs a fixed size") as caught:
        for n in range(3, 20):
            assert_close(compiled(x := torch.randn(n)), x.sum())
    assert len(caught) == 1


class _ScaledSine(torch.autograd.Function):
    """It runs on real tensors, since it calls NumPy."""

    @staticmethod
    def forward(ctx, x, count):
        ctx.save_for_backward(x)
        ctx.count = count
        return torch.from_numpy(np.sin(x.detach().numpy()))[1:] / count

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].cos() * torch.cat([g[:1] * 0, g]) / ctx.count, None


class _ScaledSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.save_for_backward(x)
        ctx.count = count
        return x * x / count

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0] / ctx.count, None


@pytest.mark.parametrize("function", [_ScaledSine, _ScaledSquare])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_function_may_be_given_a_size(function):
    def fn(x):
        return function.apply(x, x.shape[0]).cos()

    compiled = plait.compile(fn, "aten")
    for n in 4, 6, 5:
        x = torch.randn(n, requires_grad=True)
        assert_close(*[(y := f(x), slope(y, x)) for f in (compiled, fn)])


def test_a_size_that_outlives_its_trace_is_a_number_to_real_tensors():
    sizes = queue.SimpleQueue()  # no guard can look inside it
    compiled = plait.compile(lambda x: (sizes.put(x.shape[0]), x.sum())[1], dynamic=True)
    with warnings.catch_warnings(action="ignore"):
        compiled(torch.ones(5))
    assert_close(torch.ones(2) / sizes.get(), torch.full((2,), 0.2))


def test_len_is_the_builtin_again_after_a_trace_that_raises():
    def fn(x):
        if len(x) > 5:
            raise KeyError
        return x / len(x)

    compiled = plait.compile(fn)
    compiled(torch.ones(3)), compiled(torch.ones(4))
    with pytest.raises(KeyError):
        compiled(torch.ones(6))
    assert len is builtins.len


def test_autograd_differentiates_calls_of_several_sizes_together():
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def fn(x):
        return net(x[2:]).sum() * net(x[:3]).mean() + net(x[-4:]).square().sum()

    def gradients(fn):
        torch.manual_seed(1)
        xs = [torch.randn(n, 3, requires_grad=True) for n in (20, 21, 6, 5, 30)]
        values = [fn(x) for x in xs]
        total = sum(slope(y, x).square().sum() for y, x in zip(values, xs)) + sum(values)
        return torch.autograd.grad(total, [*xs, *net.parameters()])

    assert_close(gradients(plait.compile(fn, "aten")), gradients(fn))


def test_a_symbolic_call_can_be_pulled_back_under_vmap():
    compiled = plait.compile(lambda x: x.cumsum(0).sin(), dynamic=True)
    xs = [torch.randn(n, requires_grad=True) for n in (4, 6)]
    for x, y in [(x, compiled(x)) for x in xs]:
        rows = plait.vmap(lambda v, x=x, y=y: torch.autograd.grad(y, x, v)[0])(torch.eye(len(x)))
        assert_close(rows, torch.autograd.functional.jacobian(lambda x: x.cumsum(0).sin(), x))


def test_threads_call_one_trace_with_their_own_sizes():
    compiled, wrong = plait.compile(lambda x: x.cumsum(0).sort()[0] / len(x), dynamic=True), []

    def work(n):
        for _ in range(100):
            if not torch.allclose(compiled(torch.ones(n)), torch.arange(1, n + 1) / n):
                wrong.append(n)

    work(9), work(10)
    threads = [threading.Thread(target=work, args=(n,)) for n in (3, 50, 400)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_masked_copy_needs_no_size():
    def fn(x, y, accept):
        x[accept] = y[accept]
        y[~accept] = x[~accept]
        return x * y

    counted = Counted(fn)
    compiled = plait.compile(counted)
    for count in 3, 0, 1, 6, 2:
        given = torch.randn(6, 2), torch.randn(6, 2), torch.randperm(6) < count
        copies = [x.clone() for x in given]
        assert_close((compiled(*given), given), (fn(*copies), copies))
    assert counted.runs() <= 2


def _kept(x, y, mask):
    picked = y[mask]
    x[mask] = picked
    return x, picked.sum()


def _counted(x, y, mask):
    picked = y[mask]
    x[mask] = picked
    return x * (len(picked) > 2)


def _changed_between(x, y, mask):
    picked = y[mask]
    y += 1
    x[mask] = picked
    return x


def _another_mask(x, y, mask):
    x[mask.flip(0)] = y[mask]
    return x


def _differentiated(x, y, mask):
    source = y.detach().requires_grad_()
    x[mask] = source[mask]
    return slope(x.square(), source).detach()


@pytest.mark.parametrize("fn", [_kept, _counted, _changed_between, _another_mask, _differentiated])
def test_a_selection_that_is_more_than_copied_keeps_its_size(fn):
    compiled = plait.compile(lambda x, y, mask: fn(x.clone(), y.clone(), mask), "aten")
    for count in 3, 4, 0, 1, 6, 2:
        x, y, mask = torch.randn(6, 2), torch.randn(6, 2), torch.randperm(6) < count
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert_close(compiled(x, y, mask), fn(x.clone(), y.clone(), mask))


def test_gradients_of_results_whose_size_a_mask_decides():
    def fn(x):
        return x[x > 0].sqrt() * x.sum()

    counted = Counted(fn)
    compiled = plait.compile(counted)
    xs = [(torch.randperm(12) - k + 0.5).requires_grad_() for k in (3, 5, 8, 2, 6)]
    got, want = ([f(x) for x in xs] for f in (compiled, fn))
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(torch.cat(ys).square().sum(), xs) for ys in (got, want)])
    assert counted.runs() == 2


def test_a_kernel_does_not_keep_the_first_value_of_an_index():
    def fn(x, k):
        y = x * k + x[k]
        y[k] = 0
        return y + x[k : k + 2].sum()

    compiled = plait.compile(fn, "native")
    for k in 2, 3, 4, 5:
        x = torch.randn(8)
        torch.testing.assert_close(compiled(x, k), fn(x, k))
