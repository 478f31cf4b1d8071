"""`backend="native"` on CUDA tensors, as a user meets it."""

import contextlib

import pretend_cuda
import pytest
import torch
from backends.native.harness import clear_launchers
from backends.native.random_threads import check_seed
from oracles import loop
from torch import nn

import plait
from plait.backends.native.cuda import driver, failures

BATCH = 300


def native(fn):
    return plait.compile(fn, "native")


def randn(*shape):
    return torch.randn(shape, device="cuda")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The number of blocks of each launch. Every test starts with new launchers."""
    clear_launchers()
    seen, launch = [], driver.PrimaryContext.launch

    def counted(self, function, blocks, *rest):
        seen.append(blocks)
        launch(self, function, blocks, *rest)

    monkeypatch.setattr(driver.PrimaryContext, "launch", counted)
    return seen


def pair_energy(x):
    return ((x[:, None] - x).square().sum(-1) + 1).pow(-3).sum()


def stretch_energy(a):
    u, s, vh = torch.linalg.svd(a)
    return (a - u @ vh).square().sum() + s.prod()


def by_autograd(fn):
    return lambda x: torch.autograd.functional.jacobian(fn, x, create_graph=True)


def recurrence(x):
    return plait.scan(lambda h, u: ((h.roll(1) * u).tanh() + h / 2, ()), x[0], x)[0].sum()


def unrolled_recurrence(x):
    h = x[0]
    for u in x:
        h = (h.roll(1) * u).tanh() + h / 2
    return h.sum()


def halving(x):
    return plait.while_loop(lambda y: y.norm() > 0.1, lambda y: (y.sin() / 2,), (x,))[0]


def plain_halving(x):
    while x.norm() > 0.1:
        x = x.sin() / 2
    return x


def ranked(x):
    return (x.sort().values.cumsum(0) * x).sum() + x[:9].view(3, 3).matrix_exp().trace()


def library_functions(x):
    huge = x * 2.0**70
    return x.abs() ** x + huge.sin() + huge.fmod(0.7)


CASES = {
    "hessian": (plait.hessian(pair_energy), by_autograd(by_autograd(pair_energy)), (3, 2)),
    "svd": (plait.grad(stretch_energy), by_autograd(stretch_energy), (3, 3)),
    "scan": (plait.grad(recurrence), by_autograd(unrolled_recurrence), (20, 3)),
    "while_loop": (halving, plain_halving, (3,)),
    "routines": (plait.grad(ranked), by_autograd(ranked), (20,)),
    "library_functions": (library_functions, library_functions, (3,)),
}


@pytest.mark.parametrize(("fn", "oracle", "shape"), CASES.values(), ids=CASES)
def test_a_mapped_function_is_one_kernel_and_matches_a_loop(launches, fn, oracle, shape):
    run = native(plait.vmap(fn))
    for _ in range(2):
        xs = randn(BATCH, *shape)
        torch.testing.assert_close(run(xs)[::23], loop(oracle, xs[::23]))
    assert launches
    report = plait.explain(run, xs)
    assert report.count("Native kernel") == 1 and "ATen:" not in report


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_random_graphs(seed):
    check_seed(seed, "cuda")


@pytest.mark.real_gpu
@pytest.mark.parametrize("seed", range(48))
def test_more_random_graphs(seed):
    check_seed(seed, "cuda")


def test_auto_leaves_cuda_to_inductor(launches):
    xs = randn(BATCH, 3, 2)
    got = plait.compile(plait.vmap(plait.grad(pair_energy)))(xs)
    torch.testing.assert_close(got[0], by_autograd(pair_energy)(xs[0]))
    assert not launches


def test_sums_over_the_batch_repeat_bit_for_bit(launches):
    def loss(w, xs):
        return plait.vmap(lambda x: (x @ w).tanh().sum().sin())(xs).mean()

    run, w, xs = native(plait.grad(loss)), randn(3, 5), randn(9001, 3)
    want = by_autograd(lambda w: (xs @ w).tanh().sum(1).sin().mean())(w)
    first, *others = [run(w, xs) for _ in range(3)]
    torch.testing.assert_close(first, want)
    assert all(torch.equal(first, each) for each in others) and launches[-1] == w.numel()


def test_wide_products_are_left_to_cublas():
    net = nn.Sequential(nn.Linear(3, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()).cuda()
    run, xs = native(plait.vmap(lambda x: net(x).sin().sum())), randn(BATCH, 3)
    with torch.no_grad():
        torch.testing.assert_close(run(xs), net(xs).sin().sum(1))
        report = plait.explain(run, xs)
    assert "Native kernel" in report and "Contract: ATen is faster" in report


def test_a_training_run_with_changing_sizes_and_rates(launches):
    def train(compile):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).cuda()
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

        @compile
        def step(points):
            optimizer.zero_grad()
            (plait.vmap(plait.laplacian(net))(points) - 1).square().mean().backward()
            optimizer.step()

        for i in range(8):
            optimizer.param_groups[0]["lr"] *= 0.9
            step(randn(100 + 7 * i, 2))
        return list(net.parameters())

    want = train(lambda step: step)
    torch.testing.assert_close(train(native), want)
    assert launches


def test_autograd_runs_a_backward_kernel_on_its_own_thread(launches):
    xs = randn(BATCH, 3, 2).requires_grad_()
    native(plait.vmap(pair_energy))(xs).sum().backward()
    torch.testing.assert_close(xs.grad[7], by_autograd(pair_energy)(xs[7]))
    assert len(launches) >= 2


def lookup(table, i, x, scale):
    return (table[i] * x * scale).sin().sum()


def lookups():
    run = native(plait.vmap(plait.grad(lookup, 2), (None, 0, 0, None)))
    table, xs, good = randn(7, 3), randn(BATCH, 3), torch.randint(-7, 7, (BATCH,), device="cuda")
    return (lambda indices, scale=1.5: run(table, indices, xs, scale)), good, (table, xs)


def test_indices_and_changing_numbers_need_no_wait(launches, no_synchronisation):
    run, good, (table, xs) = lookups()
    run(good, 0.1), run(good, 0.2), launches.clear()
    with no_synchronisation():
        got = run(good, 0.3)
    torch.testing.assert_close(got, (table[good] * xs * 0.3).cos() * table[good] * 0.3)
    assert launches


@pytest.mark.parametrize("index", [7, -8, 2**40, -(2**63)])
def test_a_bad_index_gives_nan_and_raises_at_the_next_call(index):
    run, good, _ = lookups()
    bad = good.index_fill(0, torch.tensor([41], device="cuda"), index)
    want = run(good)
    got = run(bad)
    assert got.isnan().all(1).nonzero().tolist() == [[41]]
    with pytest.raises(IndexError, match=r"(?s)out of bounds.*table\[i\].*earlier call"):
        run(good)
    torch.testing.assert_close(run(good), want)


def test_a_bad_index_is_raised_by_any_later_kernel():
    run, good, (_, xs) = lookups()
    other = native(lambda x: (x.sin() * x).exp())
    run(good), other(xs), run(good + 7).cpu()
    with pytest.raises(IndexError, match=r"table\[i\]"):
        other(xs)
    assert other(xs).isfinite().all() and run(good).isfinite().all()


@pytest.mark.filterwarnings("ignore:A CUDA kernel of plait's gives way")
def test_the_first_comparison_makes_no_index_of_its_own():
    def interpolated(table, x):
        place = x.log() * 100
        i = place.detach().floor().long()
        return torch.lerp(table.gather(0, i), table.gather(0, i + 1), place - i).sum()

    # Rounding decides on which side of a knot these lie, so the slopes may differ from ATen's.
    table, knots = randn(1002).float(), (torch.arange(1000, device="cuda") / 100).float().exp()
    slopes = native(plait.grad(interpolated, 1))(table, knots)
    torch.testing.assert_close(slopes[0], 100 * (table[1] - table[0]))


@pytest.mark.parametrize("case", ["scan", "while_loop"])
def test_a_loop_stays_in_its_kernel_when_the_batch_changes(launches, case):
    fn, oracle, shape = CASES[case]
    run = native(plait.vmap(fn))
    for batch in 300, 257, 412, 333:
        launches.clear()
        xs = randn(batch, *shape)
        torch.testing.assert_close(run(xs)[::67], loop(oracle, xs[::67]))
        assert launches == [-(-batch // 32)]


def test_a_bad_index_in_the_first_call_raises_at_once():
    run, good, _ = lookups()
    with pytest.raises(IndexError, match="out of bounds"):
        run(good + 7)
    assert run(good).isfinite().all()


def test_aten_never_gets_an_index_for_which_eager_code_raises():
    def fn(table, i, x):
        j = (x.sin().exp() * 0).long() + i
        return table[j] * x.half()  # no kernel takes halves

    run = native(plait.vmap(fn, (None, 0, 0)))
    table, i, x = randn(7, 3).half(), torch.randint(7, (BATCH,), device="cuda"), randn(BATCH)
    for _ in range(2):
        torch.testing.assert_close(run(table, i, x), table[i] * x.half()[:, None])
        with pytest.raises(IndexError, match="out of bounds"):
            run(table, i + 7, x)


def test_a_failure_that_no_call_sees_warns_at_exit():
    run, good, _ = lookups()
    run(good), run(good + 7).cpu()
    with pytest.warns(UserWarning, match="out of bounds"):
        failures.alarm_of(driver.context_of(0)).warn()


def test_a_bad_index_into_weights_spoils_every_example():
    run = native(lambda table, i, xs: (xs * table[i].exp()).sin().cumsum(1))
    table, xs, i = randn(7), randn(BATCH, 3), torch.tensor([1, 2, 6], device="cuda")
    run(table, i, xs)
    assert run(table, i + 1, xs).isnan().all()
    with pytest.raises(IndexError):
        run(table, i, xs)


@pytest.mark.filterwarnings("ignore:compile. Python reads a value")
def test_a_guard_is_checked_before_the_index_that_it_protects():
    table = randn(5)
    run = native(lambda i, x: (table[i] * x).sin() if (i < 5).all() else x * 0)
    i, x = torch.randint(5, (BATCH,), device="cuda"), randn(BATCH)
    for shift in 0, 0, 3, 0, 3:
        want = x * 0 if shift else (table[i] * x).sin()
        torch.testing.assert_close(run(i + shift, x), want)


def test_a_failed_factorisation_raises_in_its_own_call():
    run = native(
        plait.vmap(lambda a: torch.linalg.cholesky(a @ a.T + a[0, 0] * a.new_ones(2).diag()))
    )
    a = randn(BATCH, 2, 2).abs()
    run(a), run(a)
    a[5] = torch.tensor([[-0.5, 0], [0, 0]])
    with pytest.raises(torch.linalg.LinAlgError):
        run(a)


def test_scatters_follow_the_setting_for_deterministic_algorithms(launches):
    def messages(h, i, j):
        return torch.zeros_like(h).index_add(0, j, (h[i] - h[j]).tanh())

    h, (i, j) = randn(40, 3), torch.randint(40, (2, BATCH), device="cuda")
    run = native(messages)
    torch.testing.assert_close(run(h, i, j), messages(h, i, j))
    assert launches
    launches.clear()
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(run(h, i, j), messages(h, i, j))
    finally:
        torch.use_deterministic_algorithms(False)
    assert -(-BATCH // 32) not in launches


def test_work_on_the_cpu_stays_there(launches):
    def mixed(x, y, scale):
        return (x * scale).sin().exp() + y.cos().exp().cuda(), (y * scale).sin(), scale * 2

    args = randn(BATCH), torch.randn(BATCH), torch.tensor(0.5)
    torch.testing.assert_close(native(mixed)(*args), mixed(*args))
    assert launches


def test_tensors_on_two_devices_raise():
    with pytest.raises(RuntimeError, match="same device"):
        native(lambda x, y: (x * y).sin())(randn(BATCH), torch.randn(BATCH))


@pytest.mark.two_gpus
def test_a_kernel_runs_on_its_tensors_gpu(launches):
    xs = randn(BATCH, 3, 2)
    run = native(plait.vmap(plait.grad(pair_energy)))
    torch.testing.assert_close(run(xs.to("cuda:1")), run(xs).to("cuda:1"))
    assert len(launches) == 2


@pytest.mark.pretend_gpu
def test_a_capture_gets_a_kernel_only_once_that_has_been_compared(launches):
    run, xs = native(plait.vmap(lambda x: (x.sin() * x.sum()).exp())), randn(BATCH, 3)
    for context, count in (
        (pretend_cuda.capturing, 0),
        (contextlib.nullcontext, 1),
        (pretend_cuda.capturing, 2),
    ):
        with context():
            got = run(xs)
        torch.testing.assert_close(got, (xs.sin() * xs.sum(1, True)).exp())
        assert len(launches) == count


@pytest.mark.real_gpu
def test_a_cuda_graph_replays_kernels(launches):
    run = native(lambda xs: (y := plait.vmap(plait.grad(pair_energy))(xs), y.square().sum(0)))
    xs, graph = randn(BATCH, 3, 2), torch.cuda.CUDAGraph()
    run(xs), run(xs), launches.clear()
    with torch.cuda.graph(graph):
        got = run(xs)
    assert launches
    xs.normal_()
    graph.replay()
    torch.testing.assert_close(got, run(xs), rtol=0, atol=0)


@pytest.mark.real_gpu
def test_a_kernel_follows_earlier_work_on_the_current_stream():
    run, xs = native(plait.vmap(plait.grad(pair_energy))), randn(BATCH, 3, 2)
    want, late, slow = run(xs), torch.zeros_like(xs), randn(4096, 4096)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        slow @ slow
        got = run(late.copy_(xs))
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want, rtol=0, atol=0)
