"""Views, writes, closed-over tensors and failures, under the tracer."""

import functools
import gc
import threading
import warnings
import weakref

import pytest
import torch
from oracles import check, derivative, loop

import plait
from plait.ir import warn_once


def write_through_a_view(x):
    y = x * 2
    y[0].mul_(3)
    return y


def stale_view(x):
    y = x.clone()
    column = y[:, 1]
    y += x.sin()
    return column * 2


def write_through_a_chain(x):
    y = x.clone()
    y.T[1:].unsqueeze(0)[..., 0] = x[0, 1:].exp()
    y.view(-1)[::4] += 1
    return y


def write_to_a_diagonal(x):
    y = torch.ones(3, 3)
    y.diagonal(1).copy_(x[0, :2])
    return y @ x


def write_to_one_row_of_an_expand(x):
    y = x[0].clone()
    y.expand(3, 3)[1].add_(x[1].cos())
    return y


def write_through_split(x):
    y = x.clone()
    y.detach().split(2)[1].zero_()
    return y * x


def reshape_that_copies(x):
    y = x.clone()
    y.T.reshape(-1).zero_()
    return y


def hidden_write(x):
    y = x.sin()
    with torch.no_grad():
        y[0] = 5.0
    return y * x


def write_through_data(x):
    y = x + 1
    y.data.clamp_(max=0.5)
    return y * y


def layout_in_place(x):
    y = x * 2
    y.t_().unsqueeze_(0)
    y[0, 0] *= 3
    return y.squeeze_(0)


def masked_write(x):
    y = x.clone()
    y[x > 0] = 0.25
    return y * x


def write_to_a_real_part(x):
    z = torch.complex(x, x.cos())
    z.real[0] = x[1] ** 2
    return (z * z.conj().exp()).imag


def strided_window(x):
    y = x.sin()
    y.as_strided((2, 2), (3, 1), 1).mul_(2)
    return y + y.as_strided((3,), (4,))


def indexed_by_a_tensor(x):
    y, at = x.clone(), x[0].argmax()
    y[at, 1:] = x[..., at][:2].exp()
    return y


def tensor_of_tensors(x):
    return x * torch.tensor([x[0, 0], 2.0, x[1, 1]])


WRITES = [
    write_through_a_view,
    stale_view,
    write_through_a_chain,
    write_to_a_diagonal,
    write_to_one_row_of_an_expand,
    write_through_split,
    reshape_that_copies,
    hidden_write,
    write_through_data,
    layout_in_place,
    masked_write,
    write_to_a_real_part,
    strided_window,
    indexed_by_a_tensor,
    tensor_of_tensors,
]


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("fn", WRITES, ids=lambda fn: fn.__name__)
def test_views_and_writes_match_a_loop(fn, wrap):
    xs = torch.randn(4, 3, 3)
    check(wrap(plait.vmap(fn))(xs), loop(fn, xs))
    check(wrap(plait.vmap(plait.jacrev(fn)))(xs), loop(derivative(fn), xs))


@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile], ids=["plain", "compiled"])
def test_a_write_reaches_arguments_and_their_aliases(wrap):
    def shift(a, b):
        a += 1
        return b * 2

    mapped = wrap(plait.vmap(shift))
    for overlap in (False, True, False):
        got, want = torch.zeros(3, 4), torch.zeros(3, 4)
        second = slice(1, 3) if overlap else slice(2, 4)
        check(mapped(got[:, :2], got[:, second]), loop(shift, want[:, :2], want[:, second]))
        check(got, want)


def test_a_write_reaches_a_closed_over_tensor_and_leaves_it_no_history():
    total = torch.zeros(2)

    def fn(x):
        total.add_(x)
        return (total * x).sum()

    check(plait.grad(fn)(torch.ones(2)), torch.full((2,), 2.0))
    check(total, torch.ones(2))
    assert not total.requires_grad


def test_a_numpy_buffer_is_read_when_the_function_reads_it():
    buffer = torch.ones(2).numpy()

    def fn(x):
        first = x * torch.from_numpy(buffer)
        buffer[:] += 1
        return (first + x * torch.from_numpy(buffer)).sum()

    check(plait.grad(fn)(torch.zeros(2)), torch.full((2,), 3.0))


def test_a_tensor_cached_during_a_trace_is_usable_afterwards():
    mask = functools.cache(lambda n: torch.ones(n, n).triu())
    xs = torch.randn(3, 2)
    for _ in range(2):
        check(plait.vmap(plait.grad(lambda x: x @ mask(2) @ x))(xs), xs @ (mask(2) + mask(2).T))
    assert type(mask(2)) is torch.Tensor


@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile], ids=["plain", "compiled"])
def test_results_share_memory_with_nothing(wrap):
    fn = wrap(plait.vmap(lambda x: (x * 1, x.sin(), x.sin(), torch.ones(2), x.sum().expand(2) + 0)))
    xs = torch.randn(3, 2)
    original, results = xs.clone(), fn(xs)
    want = [y.clone() for y in results]
    for y in results:
        y[0, 0] += 1
    check([y.sum() - 1 for y in results], [y.sum() for y in want])
    check((xs, list(fn(xs))), (original, want))


@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile], ids=["plain", "compiled"])
def test_arguments_are_freed_without_the_collector(wrap):
    fn = wrap(plait.vmap(plait.grad(lambda x: x.sin().sum())))
    fn(torch.ones(3, 2))
    gc.disable()
    try:
        xs = torch.ones(3, 2)
        alive = weakref.ref(xs)
        fn(xs)
        del xs
        assert alive() is None
    finally:
        gc.enable()


def pytorch_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
        torch._C._is_multithreading_enabled(),
    )


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_exception_leaves_no_mode_on(error, mode):
    net = torch.nn.Linear(2, 2)

    def fails(params, x):
        net.forward = lambda x: (_ for _ in ()).throw(error)
        return plait.functional_call(net, params, x.sin())

    weight = net.weight
    with mode():
        before = pytorch_state()
        with pytest.raises(error):
            plait.compile(plait.vmap(plait.grad(fails)))(
                {"weight": torch.ones(3, 2, 2)}, torch.ones(3)
            )
        assert pytorch_state() == before
        assert type(torch.ones(2).sin()) is torch.Tensor and net.weight is weight


def test_threads_trace_side_by_side():
    inside, results = threading.Barrier(2), {}

    def work(power):
        def fn(x):
            inside.wait()
            return (x**power).sum()

        results[power] = plait.vmap(plait.grad(fn))(torch.full((3, 1), 2.0))

    threads = [threading.Thread(target=work, args=(power,)) for power in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    check(results, {2: torch.full((3, 1), 4.0), 3: torch.full((3, 1), 12.0)})


def test_a_zero_that_the_user_wrote_is_not_structural():
    xs = torch.tensor([[1.0, torch.inf], [torch.nan, 2.0]]).repeat(9, 1)

    def fn(x):
        return torch.stack(
            [x * 0, x - x, x @ torch.eye(2), (x[1] * torch.tensor([2.0, -1])).sum() + x]
        )

    check(plait.compile(plait.vmap(fn))(xs), loop(fn, xs))


@pytest.mark.parametrize("inner", [lambda fn: fn, plait.grad])
def test_a_fixed_storage_offset_into_an_example_warns(inner):
    warn_once.cache_clear()
    batch = torch.randn(3, 4)
    with pytest.warns(UserWarning, match="storage_offset within each example"):
        fixed = plait.vmap(inner(lambda x: x.as_strided((2,), (1,), 1).sum()))(batch)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        window = inner(lambda x: x.as_strided((2,), (1,), x.storage_offset() + 1).sum())
        torch.testing.assert_close(plait.vmap(window)(batch), fixed)
        copied = plait.vmap(inner(lambda x: x.clone().as_strided((2,), (1,), 1).sum()))(batch)
    torch.testing.assert_close(copied, fixed)
