"""Every back end builds a graph with symbolic sizes once, and runs it for any sizes."""

import pytest
import torch

import plait
from plait import backends
from plait.backends import inductor
from plait.backends.native import backend as native
from plait.backends.native.partition.plan import Kernel
from plait.ir import Type
from plait.ir.sizes import ShapeEnv
from plait.ir.substitution import binder, env_of, substitute
from plait.ops import pointwise as p
from plait.ops.constants import full, positions
from plait.ops.contraction import matmul
from plait.ops.indexing import Gather, ScatterAdd
from plait.ops.layout import Flip, broadcast_new_dims, expand, matrix_transpose, reduce_sum, reshape
from plait.ops.slicing import Slice
from plait.transforms.control.scan import Scan
from plait.transforms.simplify import build_flat

CPU = torch.device("cpu")
SIZES = [(100, 300), (7, 2), (2, 33), (129, 1000)]


def floats(*shape):
    return Type(shape, torch.float64, CPU)


def sample(type, sizes):
    shape = substitute(type, sizes).shape
    if type.dtype == torch.int64:
        return torch.randint(-sizes[0], sizes[0], shape)
    return torch.randn(shape, dtype=type.dtype)


def mean_of_layer(n, m):
    def graph(x, w):
        y = p.tanh(matmul(x, w))
        return [y, reduce_sum(y * y, [0]) / full(floats(5), n)]

    def eager(x, w):
        y = (x @ w).tanh()
        return y, y.square().mean(0)

    return graph, eager, [floats(n, 3), floats(3, 5)]


def pairs(n, m):
    def graph(x, y):
        gaps = matrix_transpose(expand(x, (m, n))) - expand(y, (n, m))
        return [reshape(p.exp(gaps), (n * m,)), reduce_sum(p.sin(gaps), [1])]

    def eager(x, y):
        return (x[:, None] - y).exp().flatten(), (x[:, None] - y).sin().sum(1)

    return graph, eager, [floats(n), floats(m)]


def messages(n, m):
    def graph(h, senders, receivers):
        sent = p.tanh(Gather(0)(h, senders)) * Gather(0)(h, receivers)
        return [p.sin(ScatterAdd(0, h.shape)(sent, receivers)) * h + h]

    def eager(h, senders, receivers):
        sent = h[senders].tanh() * h[receivers]
        return (torch.zeros_like(h).index_put((receivers,), sent, accumulate=True).sin() * h + h,)

    index = Type((m,), torch.int64, CPU)
    return graph, eager, [floats(n, 4), index, index]


def ramp(n, m):
    def graph(x):
        return [p.cos(x * p.cast(positions(x.type, 0), x.dtype) * full(x.type, 1 / n))]

    def eager(x):
        return ((x * torch.arange(len(x))[:, None] * (1 / len(x))).cos(),)

    return graph, eager, [floats(n, 2)]


def tokens(n, m):
    def graph(x):
        y = p.exp(x)
        return [p.tanh(y / broadcast_new_dims(reduce_sum(y, [2]), x.shape, (2,)))]

    return graph, lambda x: (x.softmax(2).tanh(),), [floats(n, m, 3)]


def recurrence(n, m):
    def graph(h, xs):
        def step(h, x):
            new = p.tanh(h * x + full(h.type, 1 / n))
            return [new, reduce_sum(new)]

        return Scan(build_flat(step, [h.type, h.type]), 1, 1, m).emit(h, xs)

    def eager(h, xs):
        sums = [(h := (h * x + 1 / len(h)).tanh()).sum() for x in xs]
        return h, torch.stack(sums)

    return graph, eager, [floats(n, 3), floats(m, n, 3)]


def gaps(n, m):
    """For the smallest size, a tensor is empty."""

    def graph(x):
        inner = p.tanh(Slice(0, 2, n)(x) - Slice(0, 0, n - 2)(x))
        return [inner, reduce_sum(p.sin(inner) * inner, [0])]

    def eager(x):
        inner = (x[2:] - x[:-2]).tanh()
        return inner, (inner.sin() * inner).sum(0)

    return graph, eager, [floats(n, 3)]


def mirrored(n, m):
    """Positions interact along both symbolic axes."""

    def graph(x):
        for dim in 0, 1, 1, 1:
            x = p.tanh(Flip((dim,))(x) * x + 1)
        return [x]

    def eager(x):
        for dim in 0, 1, 1, 1:
            x = (x.flip(dim) * x + 1).tanh()
        return (x,)

    return graph, eager, [floats(n, m)]


class Program:
    def __init__(self, program):
        self.env = ShapeEnv()
        function, self.eager, self.types = program(*map(self.env.symbol, SIZES[0]))
        self.graph, self.bind = build_flat(function, self.types), binder(self.env, self.types)

    def inputs(self, sizes):
        self.bind(inputs := [sample(type, sizes) for type in self.types])
        return inputs

    def check(self, run, sizes):
        inputs = self.inputs(sizes)
        torch.testing.assert_close(tuple(run(*inputs)), self.eager(*inputs))


@pytest.mark.parametrize("backend", ["aten", "native"])
@pytest.mark.parametrize("make", [mean_of_layer, pairs, messages, ramp, tokens, recurrence, gaps])
def test_one_runner_serves_all_sizes_and_adds_no_guard(make, backend):
    program = Program(make)
    guards = list(program.env.guards)
    run = backends.build(program.graph, backend)
    for sizes in SIZES:
        program.check(run, sizes)
    assert list(program.env.guards) == guards


@pytest.mark.parametrize("make", [mean_of_layer, messages, ramp, tokens])
def test_symbolic_axes_lie_along_the_lanes(make):
    parts = native.parts(Program(make).graph)
    assert all(isinstance(part, Kernel) or not part.reasons for part in parts)


@pytest.fixture
def plans(monkeypatch):
    graphs, planned = [], native.planned
    monkeypatch.setattr(native, "planned", lambda *args: graphs.append(args[0]) or planned(*args))
    return graphs


def test_only_distant_sizes_are_planned_again(plans):
    program = Program(ramp)
    run = native.build(program.graph)
    for sizes, count in [(30, 1), (700, 1), (5000, 2), (3, 3), (9000, 3), (100, 3)]:
        program.check(run, [sizes, 2])
        assert len(plans) == count


@pytest.mark.parametrize(("make", "gains"), [(mirrored, True), (ramp, False)])
def test_frequent_sizes_get_their_own_plan_if_symbols_keep_work_on_aten(make, gains, plans):
    program = Program(make)
    run = native.build(program.graph)
    for i in range(20):
        program.check(run, [100 + i, 300])
    assert len(plans) == 1
    for _ in range(25):
        program.check(run, [90, 300])
    assert any(env_of(graph) is None for graph in plans) == gains


def test_inductor_compiles_only_for_a_few_sizes_that_recur(monkeypatch):
    compiled = []
    monkeypatch.setattr(inductor, "_with_segments", lambda graph: compiled.append(graph) or graph)
    program = Program(ramp)
    run = inductor.build(program.graph)
    for size in [*range(10, 50), *sorted([*range(60, 70)] * 3)]:
        program.check(run, [size, 2])
    assert [graph.inputs[0].shape[0] for graph in compiled] == [60, 61, 62, 63]


@pytest.mark.parametrize("position", [1, 2])
@pytest.mark.parametrize("bad", [50, -51])
def test_an_index_is_checked_against_the_length_of_this_call(bad, position):
    program = Program(messages)
    run = native.build(program.graph)
    inputs = program.inputs([50, 300])
    inputs[position][7] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        run(*inputs)


def test_each_kernel_is_an_event_of_the_profiler_with_the_users_line():
    def shifted(x):
        return (x - x.tanh().mean(0)).sin() * x

    compiled, x = plait.compile(shifted), torch.randn(500, 5)
    for _ in range(3):
        compiled(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(x), shifted(x))
    names = [event.name for event in profile.events() if event.name.startswith("plait kernel")]
    assert names and all("x.tanh().mean(0)" in name for name in names)
