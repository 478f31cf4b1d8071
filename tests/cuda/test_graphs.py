"""Compiled code in CUDA graphs: the user's own, and those that the Inductor back end replays."""

import contextlib
import sys
import weakref

import pretend_cuda
import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop
from torch import nn

import plait
from plait import _torch
from plait.backends import cuda_graphs, inductor
from plait.ir import Type, build_graph


class PretendStream:
    device = torch.device("cuda", 0)

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class PretendGraph:
    """Replays a function by calling it again, and writing to the tensors that it first returned."""

    def __init__(self, function):
        self.function = function
        with pretend_cuda.capturing():
            self.results = function()

    def replay(self):
        for old, new in zip(self.results, self.function(), strict=True):
            old.copy_(new)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that were replayed. The pretend device gets FX modules for Triton's kernels."""
    found, kind = [], torch.cuda.CUDAGraph
    if pretend_cuda.is_installed():
        kind, stream = PretendGraph, PretendStream()
        plugin = sys.modules["pretend_cuda.plugin"]
        monkeypatch.setattr(inductor, "build", plugin.build_with_inductor)
        monkeypatch.setattr(_torch, "compile_with_inductor", lambda module, inputs: module)
        monkeypatch.setattr(_torch, "capture_cuda_graph", lambda f: ((g := kind(f)), g.results))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(cuda_graphs, "_capture_stream_for", PretendStream)
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: found.append(graph) or replay(graph))
    return found


def test_a_changing_float_neither_waits_nor_stops_the_replay(replays, no_synchronisation):
    def scaled(x, scale):
        return (x.exp() * scale).sin() + scale / 3

    compiled, x = plait.compile(scaled, "inductor"), torch.randn(7, device="cuda")
    scales = 0.5, 0.4, 0.3, 0.2, 0.1
    got = [compiled(x, scale) for scale in scales[:3]]
    replays.clear()
    with no_synchronisation():
        got += [compiled(x, scale) for scale in scales[3:]]
    check(got, [scaled(x, scale) for scale in scales])
    assert len(replays) == 2


def loss(table, tokens, label):
    return F.cross_entropy(F.embedding(tokens, table).tanh().sum(0), label)


def test_an_embedding_and_a_loss_are_one_replay(replays, no_synchronisation):
    gradients = plait.compile(plait.vmap(plait.grad(loss), in_dims=(None, 0, 0)), "inductor")
    table = torch.randn(6, 4, device="cuda")
    tokens, labels = torch.randint(6, (5, 3), device="cuda"), torch.randint(4, (5,), device="cuda")
    gradients(table, tokens * 0, labels)
    with no_synchronisation():
        got = gradients(table, tokens, labels)
    check(got, loop(lambda *xs: derivative(lambda w: loss(w, *xs))(table), tokens, labels))
    assert len(replays) == 2 and replays[0] is replays[1]


@pytest.mark.device_side_assert
def test_a_fused_check_rejects_a_negative_index(replays):
    table, tokens = torch.randn(3, 2, device="cuda"), torch.tensor([0, -1], device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert"):
        plait.compile(lambda i: F.embedding(i, table).asinh(), "inductor")(tokens)


def test_tiny_products_are_fused_into_one_replay(replays):
    def chain(a):
        return ((a @ a.T).sin() @ a[:, 0]).cos()

    matrices = torch.randn(9, 3, 2, device="cuda")
    check(plait.compile(plait.vmap(chain), "inductor")(matrices), loop(chain, matrices))
    assert len(replays) == 1


def test_a_recording_holds_only_under_its_precision_flags(replays):
    product = plait.compile(lambda a: (a @ a).exp2(), "inductor")
    a, matmul = torch.rand(32, 32, device="cuda", dtype=torch.float32), torch.backends.cuda.matmul
    product(a)
    matmul.allow_tf32 = True
    try:
        product(a)
    finally:
        matmul.allow_tf32 = False
    check(product(a), (a @ a).exp2(), tol=1e-4)
    assert replays[0] is replays[2] is not replays[1]


def test_a_first_call_in_inference_mode_does_not_spoil_later_ones(replays):
    compiled, x = plait.compile(lambda x: x.erf() * x, "inductor"), torch.randn(4, device="cuda")
    with torch.inference_mode():
        compiled(x)
    check(compiled(x * 2), (x * 2).erf() * x * 2)
    assert len(replays) == 2


# The user's own capture


def captured(step):
    """Return a function that repeats `step`, after capturing it. The pretend device runs it."""
    if pretend_cuda.is_installed():

        def replay():
            with pretend_cuda.capturing():
                step()

        return replay
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@contextlib.contextmanager
def warming_up():
    """PyTorch asks for the calls before a capture to run on a stream other than the default one."""
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if not pretend_cuda.is_installed():
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        yield
    torch.cuda.synchronize()


def classifier():
    layers = nn.Embedding(5, 2), nn.Flatten(), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3)
    return nn.Sequential(*layers).cuda()


def batch():
    return torch.randint(5, (4, 3), device="cuda"), torch.randint(3, (4,), device="cuda")


@pytest.mark.parametrize("backend", ["aten", "inductor"])
def test_a_compiled_training_step_can_be_captured(backend, replays):
    def trainer(net):
        optimizer = torch.optim.AdamW(net.parameters(), rate, eps=1e-3, capturable=True)

        def step(tokens, labels):
            optimizer.zero_grad()
            F.cross_entropy(net(tokens), labels).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()

        return step

    net, rate, static = classifier(), torch.tensor(0.1, device="cuda"), batch()
    reference = classifier()
    reference.load_state_dict(net.state_dict())
    compiled, eager = plait.compile(trainer(net), backend), trainer(reference)
    with warming_up():
        for _ in range(3):
            compiled(*static), eager(*static)
    replay = captured(lambda: compiled(*static))
    for _ in range(2):
        torch._foreach_copy_(static, batch())
        rate.mul_(0.5)
        replay(), eager(*static)
    check(net.state_dict(), reference.state_dict(), tol=1e-5)


def test_a_backward_pass_that_is_first_built_during_a_capture(replays):
    net, (tokens, labels) = classifier(), batch()
    compiled, weight = plait.compile(net, "inductor"), net[0].weight
    result = torch.empty_like(weight)

    def step(model=compiled):
        return result.copy_(torch.autograd.grad(F.cross_entropy(model(tokens), labels), weight)[0])

    with warming_up():
        want = step(net).clone()
        step()
    for run in captured(step), step:
        result.zero_()
        run()
        check(result, want)


def test_no_recording_is_destroyed_during_a_capture(replays):
    x = torch.ones(3, device="cuda")
    graph = build_graph(lambda x: [x], [Type.of(x)])
    replayers = [cuda_graphs.Replayer(lambda x: (x.sin(),), graph) for _ in range(2)]
    replayers[0](x)
    recording = weakref.ref(replays.pop())

    def step():
        del replayers[:-1]
        return x.cos()

    captured(step)()
    assert recording() is not None
    replayers.clear()
    assert recording() is None


@pytest.mark.filterwarnings("ignore:compile. Python reads a value")
def test_dropout_behind_a_guard_on_the_cpu_can_be_captured():
    x, is_on = torch.ones(256, device="cuda"), torch.tensor(True)
    result = torch.empty_like(x)
    dropped = plait.compile(lambda x: F.dropout(x) if is_on else x, "aten")
    with warming_up():
        dropped(x), dropped(x)
    replay = captured(lambda: result.copy_(dropped(x)))
    replay()
    first = result.clone()
    replay()
    assert first.unique().tolist() == [0, 2] and not torch.equal(first, result)


def test_numbers_and_asynchronous_uploads_do_not_wait(no_synchronisation):
    def mixed(x, host, scalar):
        y = x.clamp(-1, 1) + host.to("cuda", non_blocking=True) * scalar
        y[0] = 1.5
        return torch.where(y > 0, y, -2.0).prod()

    x, host = torch.randn(4, 3, device="cuda"), (torch.randn(3), torch.tensor(2.0))
    gradients = plait.vmap(plait.grad(mixed), in_dims=(0, None, None))
    gradients(x, *host)
    with no_synchronisation():
        got = gradients(x, *host)
    check(got, loop(derivative(lambda x: mixed(x, *host)), x))


@pytest.mark.real_gpu
def test_random_numbers_survive_a_failed_capture():
    x = torch.ones(2, device="cuda")
    with warming_up():
        assert _torch.capture_cuda_graph(lambda: x.sum().item()) is None
    assert torch.rand(2, device="cuda").lt(1).all()
    torch.cuda.empty_cache()


@pytest.mark.real_gpu
def test_each_stream_replays_its_own_recording(replays):
    compiled, x = plait.compile(lambda x: x.atan() * x, "inductor"), torch.randn(4, device="cuda")
    compiled(x)
    with warming_up():
        got = compiled(x)
    check(got, x.atan() * x)
    assert len(replays) == 2 and replays[0] is not replays[1]
