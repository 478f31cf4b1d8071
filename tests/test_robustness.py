"""What a long job meets: threads, forks, Ctrl-C, pickles, many calls and very long graphs."""

import copy
import gc
import inspect
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.data import DataLoader

import plait
from plait import _torch, _versions
from plait.ir import threads


def energy(x, scale=2.0):
    """A docstring to keep."""
    return (scale * x).sin().square().sum()


def slopes(xs, scale=2.0):
    return scale * (2 * scale * xs).sin()


def run_python(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done


# Names and pickles

TRANSFORMS = {
    "vmap": (partial(plait.vmap, in_dims=0), lambda x: torch.stack([energy(row) for row in x])),
    "chunk_vmap": (plait.chunk_vmap, lambda x: torch.stack([energy(row) for row in x])),
    "distributed": (plait.distributed.vmap, lambda x: torch.stack([energy(row) for row in x])),
    "grad": (plait.grad, slopes),
    "grad_and_value": (plait.grad_and_value, lambda x: (slopes(x), energy(x))),
    "jacrev": (plait.jacrev, slopes),
    "jacfwd": (plait.jacfwd, slopes),
    "hessian": (plait.hessian, partial(hessian, energy)),
    "laplacian": (plait.laplacian, lambda x: hessian(energy, x).trace()),
    "hessdiag": (plait.hessdiag, lambda x: hessian(energy, x).diagonal()),
    "functionalize": (plait.functionalize, energy),
    "compile": (plait.compile, energy),
    "nest": (lambda f: plait.vmap(plait.compile(plait.grad(f), "aten")), slopes),
}


@pytest.mark.parametrize(("transform", "expected"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transformed_function_keeps_its_name_and_pickles(transform, expected):
    function, x = transform(energy), torch.randn(3)
    assert (function.__name__, function.__doc__) == ("energy", energy.__doc__)
    assert function.__module__ == energy.__module__
    assert inspect.signature(function) == inspect.signature(energy)
    assert_close(function(x), expected(x))
    for twin in pickle.loads(pickle.dumps(function)), copy.deepcopy(function):
        assert twin.__name__ == "energy"
        assert_close(twin(x), expected(x))


@plait.compile
@plait.vmap
def decorated(x):
    return x.sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))
        self.slope = plait.compile(plait.grad(self.forward), "aten")

    def forward(self, x):
        return (self.weight * x).sum()

    @plait.compile
    def doubled(self, x):
        return 2 * self.weight * x


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("wrap", [lambda m: m, plait.compile], ids=["plain", "compiled"])
def test_a_copied_module_uses_its_own_parameters(clone, wrap):
    model, x = wrap(Model()), torch.randn(3)
    model(x), model.slope(x), model.doubled(x)
    twin = clone(model)
    with torch.no_grad():
        twin.weight += 1
    assert_close(twin.weight, model.weight + 1)
    assert_close(twin(x), twin.weight @ x)
    assert_close(twin.slope(x), twin.weight)
    assert_close(clone(twin.doubled)(x), 2 * twin.weight * x)


def test_what_cannot_be_pickled_says_so_as_before():
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(plait.vmap(lambda x: x))


# Threads and processes

PER_EXAMPLE = {
    "eager": plait.vmap(plait.grad(energy)),
    "aten": plait.compile(plait.vmap(plait.grad(energy)), "aten"),
    "native": plait.compile(plait.vmap(plait.grad(energy)), "native"),
}


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("function", PER_EXAMPLE.values(), ids=PER_EXAMPLE)
def test_threads_share_one_function(function, frequent_switches):
    def job(i):
        xs = torch.linspace(0, i, 3 * (40 + i % 3)).view(-1, 3).requires_grad_(i % 2 == 0)
        scale = 1.0 + i % 4
        got = function(xs, scale=scale)
        assert_close(got, slopes(xs, scale))
        if xs.requires_grad:
            assert_close(*[torch.autograd.grad(y.sum(), xs) for y in (got, slopes(xs, scale))])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(48)))


def test_a_trace_is_invisible_to_other_threads():
    with ThreadPoolExecutor(1) as pool:

        def f(x):
            return x * pool.submit(lambda: torch.ones(3).sum().item()).result()

        assert_close(plait.vmap(f)(torch.ones(2)), torch.full((2,), 3.0))


def test_a_thread_may_outlive_the_main_one():
    program = (
        "import threading, torch, plait\n"
        "def late():\n"
        "    threading.main_thread().join()\n"
        "    print(plait.grad(torch.square)(torch.tensor(3.0)).item())\n"
        "threading.Thread(target=late).start()"
    )
    assert run_python(program).stdout.strip() == "6.0"


needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")


def succeeds_in_a_fork(job):
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@needs_fork
def test_a_forked_child_runs_a_kernel_that_used_threads():
    previous, xs = torch.get_num_threads(), torch.randn(100_000, 3)
    torch.set_num_threads(2)
    try:
        want = PER_EXAMPLE["native"](xs).numpy()
        assert succeeds_in_a_fork(
            lambda: sys.exit(int((PER_EXAMPLE["native"](xs).numpy() != want).any()))
        )
    finally:
        torch.set_num_threads(previous)
    assert_close(torch.from_numpy(want), slopes(xs))


@needs_fork
@pytest.mark.parametrize("in_parent", ["import plait", ""], ids=["compiles", "imports"])
def test_a_forked_child_that_is_the_first_to_use_plait(in_parent):
    program = f"""
import os, signal, torch
{in_parent}
torch.set_num_threads(2)
torch.randn(1_000_000).sin()  # starts OpenMP's threads
xs = torch.randn(30_000, 4)
if (child := os.fork()) == 0:
    signal.alarm(60)
    import plait
    plait.compile(plait.vmap(lambda x: x.sin().exp().cos().tanh().erf().sum()), "native")(xs)
    os._exit(0)
raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@needs_fork
def test_a_fork_while_another_thread_holds_every_lock():
    function, xs = plait.compile(plait.vmap(plait.grad(energy)), "aten"), torch.randn(5, 3)
    function(xs)
    is_holding, may_finish = threading.Event(), threading.Event()

    def hold():
        from plait.backends.native.cpu import jit

        locks = [reference() for reference in list(threads._locks)]
        held = [lock for lock in locks if lock and lock is not jit.lock]
        for lock in held:
            lock.acquire()
        is_holding.set()
        may_finish.wait()
        for lock in held:
            lock.release()

    def child():
        for batch in xs, xs[:4]:
            assert_close(function(batch, scale=3.0), slopes(batch, 3.0))

    holder = threading.Thread(target=hold)
    holder.start()
    try:
        assert is_holding.wait(60)
        assert succeeds_in_a_fork(child)
    finally:
        may_finish.set()
        holder.join()


@needs_fork
@pytest.mark.parametrize("function", PER_EXAMPLE.values(), ids=PER_EXAMPLE)
def test_data_loader_workers(function):
    # A result this large is lent from a pool, and must survive its way to the main process.
    batches = list(torch.randn(4, 6000, 3))
    function(batches[0][:50])
    loader = DataLoader(
        batches,
        None,
        collate_fn=function,
        num_workers=2,
        timeout=120,
        multiprocessing_context="fork",
    )
    assert_close(list(loader), [slopes(xs) for xs in batches])


# Ctrl-C


def settings():
    return repr(_torch.thread_state()), sys.gettrace(), torch.is_inference_mode_enabled()


def interrupt_at(moment, is_counted, job):
    """Raise where Python would deliver a signal. Returns whether the job got that far."""
    moments = itertools.count()

    def profile(frame, event, arg):
        if event in ("call", "c_return") and is_counted(frame) and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        job()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(moments) > moment  # a destructor swallows what it raises


def switches_something(frame):
    """Whether the frame is that of a context manager, or of what one calls."""
    callers = [frame, frame.f_back, frame.f_back and frame.f_back.f_back]
    return any(f and f.f_code.co_name in ("__enter__", "__exit__") for f in callers)


def branching(x):
    return energy(x) if x.abs().sum() >= 0 else x.sum()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("backend", "is_counted", "step"),
    [
        (None, switches_something, 1),
        ("aten", switches_something, 1),
        ("native", lambda frame: True, 997),
    ],
)
def test_ctrl_c_at_any_moment_leaves_pytorch_usable(backend, is_counted, step, monkeypatch):
    monkeypatch.setattr("plait.jit.loops._MOST_DROPPED", 10**9)  # each job must really compile
    before, sizes = settings(), itertools.count(17)

    def job():
        function = plait.vmap(plait.grad(branching))
        xs = torch.randn(next(sizes) if backend == "native" else 4, 3)
        assert_close((plait.compile(function, backend) if backend else function)(xs), slopes(xs))

    job()
    moment = 0
    while interrupt_at(moment, is_counted, job):
        assert settings() == before, moment
        moment += step
    assert moment > 10 * step
    gc.collect()
    assert settings() == before
    job()
    x = torch.randn(3)
    assert_close(jacobian(energy, x), slopes(x))


def freed_under_ctrl_c(held):
    interrupt_at(0, lambda frame: "plait" in frame.f_globals["__name__"], held.clear)


def freed_at_the_recursion_limit(held):
    try:
        freed_at_the_recursion_limit(held)
    except RecursionError:
        del held[:]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("free", [freed_under_ctrl_c, freed_at_the_recursion_limit])
def test_a_tensor_at_the_address_of_a_freed_tracer_is_not_taken_for_it(free):
    constants = []

    def function(x):
        held = [x * k for k in range(50)]
        addresses = set(map(id, held))
        free(held)
        with ThreadPoolExecutor(1) as pool:  # which makes real tensors
            made = pool.submit(lambda: [torch.ones(3) for _ in range(2000)]).result()
        constants[:] = [y for y in made if id(y) in addresses]
        return sum(constants, x)

    xs = torch.randn(4, 3)
    ys = plait.vmap(function)(xs)
    if not constants:
        pytest.skip("the allocator reused no address")
    assert_close(ys, xs + len(constants))
    assert_close(nn.Parameter(constants[0]), torch.ones(3))


# Memory


def objects_after(calls, job):
    for i in calls:
        job(i)
    gc.collect()
    return len(gc.get_objects())


@pytest.mark.parametrize("function", PER_EXAMPLE.values(), ids=PER_EXAMPLE)
def test_calls_leave_nothing_behind(function):
    def job(i):
        xs = torch.randn(20, 3, requires_grad=True)
        function(xs, scale=1.0 + i % 2).sum().backward()

    before = objects_after(range(10), job)
    assert objects_after(range(300), job) - before < 100


def test_graphs_of_old_shapes_are_let_go(monkeypatch):
    monkeypatch.setattr("plait.ir.memo._MOST_NODES", 1000)
    monkeypatch.setattr("plait.ir.memo._LEAST_GRAPHS", 0)

    def chain(x):
        for _ in range(20):
            x = x.sin()
        return x.sum()

    def job(size):
        xs = torch.rand(size, 3)
        assert_close(plait.grad(lambda xs: plait.vmap(chain)(xs).sum())(xs), jacobian(chain, xs))

    before = objects_after(range(1, 3), job)
    assert objects_after(range(3, 40), job) - before < 15_000


@pytest.mark.parametrize("function", PER_EXAMPLE.values(), ids=PER_EXAMPLE)
def test_arguments_and_results_are_freed_without_the_collector(function):
    xs = torch.randn(21, 3)
    gc.disable()
    try:
        for _ in range(2):
            given = xs.clone()
            references = [weakref.ref(given), weakref.ref(function(given))]
            del given
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


# Long graphs


@pytest.mark.parametrize("finish", [lambda f: f, plait.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("step", [torch.sin, lambda x: x.flip(0)], ids=["arithmetic", "layout"])
def test_a_chain_deeper_than_pythons_stack(finish, step):
    def chain(x):
        for _ in range(251):
            x = step(x)
        return x.square().sum()

    xs, limit = torch.rand(2, 3), sys.getrecursionlimit()
    want = torch.stack([jacobian(chain, x) for x in xs])
    finish(plait.vmap(plait.grad(energy)))(xs)  # imports go deep
    sys.setrecursionlimit(len(inspect.stack(0)) + 200)
    try:
        got = finish(plait.vmap(plait.grad(chain)))(xs)
    finally:
        sys.setrecursionlimit(limit)
    assert_close(got, want)


LONG_TAPES = """
import threading, torch, plait

def chain(x, steps=1500):
    for _ in range(steps):
        x = x + 1e-5 * torch.sin(x * x)
    return x.sum()

def main():
    x = torch.rand(2, requires_grad=True)
    plait.compile(chain, "aten")(x)
    plait.compile(lambda: chain(x).backward(), "aten")()
    for steps in 1, 2, 1500:
        plait.grad(chain)(x.detach(), steps)
    print("done")

threading.stack_size(256 * 1024)
threading.Thread(target=main).start()
"""


def test_freeing_a_long_tape_does_not_overflow_the_stack():
    done = subprocess.run([sys.executable, "-c", LONG_TAPES], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


def writes_to_its_argument(x, steps):
    for _ in range(steps):
        x.add_(torch.tensor(0.5))
    return x


def reads_values_and_keeps_all(x, steps):
    path = [x]
    while len(path) < steps and path[-1].sum() < 100:
        path.append(path[-1].sin())
    return path[-1]


def reads_a_stack_by_rows(x, steps):
    return sum(torch.stack([x := x.sin() for _ in range(steps)]).unbind())


@pytest.mark.parametrize(
    "program", [writes_to_its_argument, reads_values_and_keeps_all, reads_a_stack_by_rows]
)
def test_each_further_step_runs_as_many_lines_of_python(program):
    def lines_for(steps):
        def count(frame, event, arg):
            next(lines)
            return count

        lines, previous = itertools.count(), sys.gettrace()
        sys.settrace(count)
        try:
            plait.vmap(program)(torch.rand(2, 3), steps=steps)
        finally:
            sys.settrace(previous)
        return next(lines)

    _, short, middle, long = map(lines_for, (5, 40, 80, 120))
    assert long - middle < 1.005 * (middle - short)


def test_a_graph_too_long_for_a_kernel_runs_on_aten(monkeypatch):
    monkeypatch.setattr(plait.backends, "_MOST_NATIVE_NODES", 2)
    monkeypatch.setattr("plait.backends.native.backend.build", None)
    xs = torch.randn(1001, 3)
    assert_close(plait.compile(plait.vmap(plait.grad(energy)))(xs), slopes(xs))


# Versions and optional parts


def test_the_declared_version_of_pytorch_is_the_oldest_tested_one():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert f"torch>={_versions.OLDEST}" in project["dependencies"]


@pytest.mark.parametrize("version", ["1.13.1", "2.2.0", "2.10.0+cu128"])
def test_an_older_pytorch_is_refused(version):
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.11 or newer, but \S+ is installed"):
        _versions.check_torch(version)


@pytest.mark.parametrize("version", ["2.15.0", "2.130.0", "3.0.0a0+git1234"])
def test_a_newer_pytorch_gets_a_warning(version):
    with pytest.warns(UserWarning, match="untested with PyTorch"):
        _versions.check_torch(version)


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.11.0a0+eb65b36.nv26.02", "2.14.1"])
def test_a_tested_pytorch_gets_no_warning(version, recwarn):
    _versions.check_torch(version)
    assert not recwarn


@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['llvmlite'] = None",
        "import llvmlite.binding as b; del b.create_mcjit_compiler",
    ],
    ids=["missing", "unusable"],
)
def test_without_llvmlite_compile_warns_once_and_works(damage):
    program = (
        f"import sys, warnings; {damage}\n"
        "import torch, plait\n"
        "warnings.simplefilter('always')\n"
        "xs = torch.rand(5000, 3)\n"
        "for f, slope in (torch.sin, torch.cos), (torch.exp, torch.exp):\n"
        "    got = plait.compile(plait.vmap(plait.grad(lambda x: f(x).sum())))(xs)\n"
        "    torch.testing.assert_close(got, slope(xs))\n"
        "plait.explain(plait.vmap(torch.sin), xs)"
    )
    assert run_python(program).stderr.count("so it runs on ATen") == 1


def test_each_missing_dependency_is_named_and_no_other():
    program = """if True:
        import sys, warnings, pytest, torch
        warnings.filterwarnings("error", ".*llvmlite")

        def train():
            import plait
            xs = torch.rand(5000, 3, requires_grad=True)
            plait.compile(plait.vmap(lambda x: x.sin().cos() * x))(xs).sum().backward()

        for name in "numpy", "networkx":  # in the order of their first use
            with pytest.MonkeyPatch.context() as patch, pytest.raises(ImportError, match=name):
                patch.setitem(sys.modules, name, None)
                train()
            for module in [x for x in sys.modules if x.startswith("plait") and name == "numpy"]:
                del sys.modules[module]  # the import has failed half way
        sys.modules["platformdirs"] = None
        with pytest.warns(UserWarning, match="no kernels on disk.*platformdirs"):
            import plait
            plait.compile(torch.nn.functional.gelu)(torch.rand(5000).exp()), train()
    """
    run_python(program)
