"""What a compiled function does to Python state, later calls do too."""

import copy
import math
import random
from types import SimpleNamespace

import pytest
import torch
from counting import Counting
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.testing import assert_close

import plait

PRELUDE = """import collections, math, queue, torch, types
class Box: pass
class Slots: __slots__ = ("n",)
b = Box()
def enter(): b.on = True
def last(): return b.y"""

# Each is the set-up, the body of `f(x)`, a statement between calls, and the state to compare.
REPEATED = {
    "counter": ("b.n = 0", "b.n += 1; x = x * b.n", "", "b.n"),
    "unread_counter": ("n = 0", "global n; n += 1", "", "n"),
    "read_first": ("b.n = 0", "x = x * b.n\n b.n += 1", "", "b.n"),
    "of_a_class": ("Box.n = 0", "b.n += 1", "", "b.n, Box.n"),
    "slot": ("c = Slots(); c.n = 1.0", "c.n *= 0.9; x = x * c.n", "", "c.n"),
    "new_key": ("d = collections.Counter()", "d['n'] += 1", "", "dict(d)"),
    "wraps": ("b.n = 0", "b.n += 1\n if b.n % 3 == 0: x = -x", "", "b.n"),
    "meter": ("b.total = 0", "b.total += x.sum().item() * 2", "if i == 5: b.total = 0", "b.total"),
    "accuracy": ("v = [0, 0]", "v[0] += (x > 0).sum().item(); v[1] += x.size(0)", "", "v"),
    "average": ("b.m = 0.0", "b.m = 0.9 * b.m + float(x.sum()); x = x - b.m", "", "b.m"),
    "new_meters": ("d = {'a': 0.0}", "d['a'] += x[0].item()", "d = {'a': d['a'] / 2}", "d"),
    "history": ("v = []", "v.append(x.sum().item())", "if i == 5: v = []", "v"),
    "records": ("d = {'v': []}", "d['v'].append({'loss': x[0].item(), 'k': 1})", "", "d"),
    "window": ("v = collections.deque(maxlen=3)", "v.append(x[0].item())", "", "list(v)"),
    "latest": ("b.last = None", "b.last = {'loss': x.sum().item()}", "", "b.last"),
    "size": ("", "b.n = x.shape[0]", "", "b.n"),
    "flag": (
        "b.t, b.warm = 0.0, False",
        "b.warm = b.t > 0.5",
        "b.t = i % 2 + i / 100",
        "b.warm",
    ),
    "reset": (
        "b.t, b.bad = 0.0, 0",
        "if b.t > 0.5: b.bad += 1\n else: b.bad = 0",
        "b.t = i % 3 + i / 100",
        "b.bad",
    ),
    "reset_to_same": ("b.n = 0", "b.n = 0", "if i > 2: b.n = i", "b.n"),
    "item_reset_first": (
        "b.t, d = 0.0, {'bad': 0}",
        "if b.t > 0.5: d['bad'] += 1\n else: d['bad'] = 0",
        "b.t = (i > 1 and i % 3) + i / 100",
        "d",
    ),
    "constant": ("v = []", "v.append(0.5); v.append(7)", "", "v"),
    "mode": ("b.on = True", "enter(); x = x * b.on", "b.on = i % 3 > 0", "b.on"),
    "best": ("b.best = 9.0", "b.best = min(b.best, x[0].item()); x = x * b.best", "", "b.best"),
    "tensors": ("v = []", "v.append(x.sum())", "", "v"),
    "last_tensor": ("", "b.y = x.sin(); b.d = {'y': x.cos(), 'k': x[0].item()}", "", "b.y, b.d"),
    "read_back": ("b.y = torch.ones(1)", "b.y = x.sin()\n x = x + last()", "", "b.y"),
    "one_tensor": ("v = []", "b.y = x * 2; v.append(b.y)", "b.y.add_(1)", "v"),
    "recurrent": ("b.h = torch.ones(())", "b.h = (b.h + x[0]).tanh(); x = x * b.h", "", "b.h"),
    "pair": ("b.h = torch.ones(()), torch.ones(())", "b.h = b.h[1] + x[0], b.h[0] * 2", "", "b.h"),
    "old_value": ("b.h = torch.ones(())", "x = x * b.h.item(); b.h = x[0].sin()", "", "b.h"),
    "previous": ("b.y = torch.ones(())", "b.z = b.y; b.y = x[0] * 2", "", "b.y, b.z"),
    "emptied": ("b.v = []", "b.v = []", "b.v.append(i)", "b.v"),
    "by_name": ("d = collections.defaultdict(list)", "d['v'].append(x * 2)", "", "dict(d)"),
    "rounded": ("v = []", "v.append(round(math.log10(x[0].item() ** 2), 3))", "", "v"),
    "named": ("v, R = [], collections.namedtuple('R', 'y')", "v.append(R(x * 2))", "", "v"),
    "ordered": ("", "b.d = collections.OrderedDict(y=x * 2)", "", "b.d"),
    "many_averages": (
        "d = {k: torch.zeros(()) for k in range(70)}",
        "for k in d: d[k] = 0.5 * d[k] + x[0]",
        "",
        "d",
    ),
    "returned": ("b.y = torch.ones(())", "y, b.y = b.y, x[0] * 2\n return y", "", "b.y"),
    "tensor_sum": ("b.total = 0.0", "b.total += x.sum()", "", "b.total"),
}
TRACED_AGAIN = {
    "object": ("b.v = []", "b.v.append(types.SimpleNamespace(a=x[0].item()))", "", "b.v[-1].a"),
    "bounded": ("v = []", "v.append(x.sum())\n if len(v) > 2: v.pop(0)", "", "v"),
    "archived": ("v, b.y = [], torch.ones(())", "v.append([b.y]); b.y = x[0] * 2", "", "v"),
    "rounded_factor": ("b.n = 0", "x = x * round(x[0].item(), 1)", "", "b.n"),
    "views": (
        "b.a = torch.ones(4); b.v = b.a[:2]",
        "b.v.add_(1); b.a = b.a * 2; b.v = b.a[:2]",
        "",
        "b.a",
    ),
    "as_gradient": (
        "b.p, b.y = torch.ones(()), torch.ones(())",
        "b.p.grad, b.y = b.y, x[0] * 2",
        "",
        "b.p.grad",
    ),
    "cleared": ("v = []", "v.clear(); v.append(x[0].item())", "", "v"),
    "text": ("v = []", "v.append(f'{x[0].item():.3f}')", "", "[*map(float, v)]"),
    "queue": ("q = queue.Queue()", "q.put(x[0].item())", "", "q.unfinished_tasks, q.queue[-1]"),
}


def history_of(case, wrap):
    setup, body, between, state = case
    exec(f"{PRELUDE}\n{setup}\ndef f(x):\n {body}\n return x + 1", scope := {"__name__": "case"})
    fn, history = wrap(scope["f"]), []
    torch.manual_seed(0)
    for scope["i"] in range(9):
        result = fn(torch.randn(3 + scope["i"] % 4))
        history.append((result, seen := copy.deepcopy(eval(state, scope))))
        kinds = {type(x) for x in torch.utils._pytree.tree_leaves(seen)} - {torch.Tensor}
        assert {kind.__module__ for kind in kinds} <= {"builtins"}
        exec(between, scope)
    return history, fn


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
@pytest.mark.parametrize("case", REPEATED.values(), ids=REPEATED)
def test_a_change_to_the_state_is_repeated(case):
    got, compiled = history_of(case, Counting)
    assert_close(got, history_of(case, lambda f: f)[0])
    assert compiled.runs() <= 4


@pytest.mark.filterwarnings("ignore:compile", "ignore:This needs real tensors")
@pytest.mark.parametrize("case", TRACED_AGAIN.values(), ids=TRACED_AGAIN)
def test_a_change_that_cannot_be_repeated_is_not_frozen(case):
    assert_close(history_of(case, Counting)[0], history_of(case, lambda f: f)[0])


def test_a_trace_leaves_no_substitutes_behind_if_it_raises():
    state = {"n": 0.5}

    def fail(x):
        state["n"] += math.cos(float(state["n"]))
        raise KeyError

    with pytest.raises(KeyError):
        Counting(fail)(torch.ones(2))
    assert state == {"n": 0.5}
    assert type(state["n"]) is float
    assert type(math.cos) is type(math.fsum)
    assert "float" not in globals()


def test_a_tensor_that_is_stored_in_a_new_object_warns():
    log = []
    compiled = Counting(lambda x: log.append(SimpleNamespace(losses=[x.sum()])))
    with pytest.warns(UserWarning, match="stores a tensor outside itself"):
        for x in torch.ones(2, 3):
            compiled(x)


def test_a_graph_that_raises_leaves_the_state_as_it_was():
    state = SimpleNamespace(n=0, h=torch.ones(2), log=[])

    def step(x):
        state.n, state.h = state.n + 1, state.h + 1
        state.log.append(x * 2)
        return torch.linalg.cholesky(x)

    compiled = Counting(step)
    for _ in range(3):
        with pytest.raises(torch.linalg.LinAlgError):
            compiled(-torch.eye(2))
        compiled(torch.eye(2))
    assert_close(vars(state), {"n": 3, "h": torch.full((2,), 4.0), "log": [2 * torch.eye(2)] * 3})


@pytest.mark.filterwarnings("ignore:This needs real tensors", "ignore:compile")
@pytest.mark.parametrize("draws", [False, True])
def test_the_eager_fallback_changes_the_state_once(draws):
    def history(wrap):
        table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
        state, generator = SimpleNamespace(n=0, log=[]), random.Random(0)

        def step(rows):
            state.n += 1
            state.log.append(generator.random() if draws else 0.5)
            (table(rows).sum() * state.n).backward()

        wrapped = wrap(step)
        for _ in range(8):
            wrapped(torch.tensor([1]))
        return vars(state), table.weight.grad.to_dense()

    assert_close(history(Counting), history(lambda f: f))


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
@pytest.mark.parametrize("kind", ["adafactor", "cumulative_average", "freezing"])
def test_a_step_settles(kind):
    def history(wrap):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(3, momentum=None if kind == "cumulative_average" else 0.1)
        net = nn.Sequential(nn.Linear(3, 3, bias=False), norm).double()
        make = torch.optim.Adafactor if kind == "adafactor" else torch.optim.SGD
        optimizer = make(net.parameters(), lr=0.5)

        def step(x, is_frozen):
            norm.requires_grad_(not is_frozen)
            optimizer.zero_grad()
            net(x).sin().sum().backward()
            optimizer.step()

        wrapped, flags = wrap(step), []
        for i in range(14):
            wrapped(torch.randn(4, 3, dtype=torch.float64), kind == "freezing" and i % 2 == 1)
            flags.append(norm.weight.requires_grad)
        return (net.state_dict(), flags), wrapped

    got, compiled = history(Counting)
    assert_close(got, history(lambda f: f)[0])
    assert compiled.runs() <= 5


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
def test_an_optimizers_count_needs_no_trace_where_nothing_is_dynamic():
    def history(wrap):
        weight, runs = nn.Parameter(torch.ones(3)), []
        optimizer = torch.optim.Adam([weight], lr=0.1)

        def step():
            runs.append(None)
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()

        wrapped = wrap(step)
        for _ in range(6):
            wrapped()
        return weight, len(runs)

    weight, runs = history(lambda f: plait.compile(f, "aten", dynamic=False))
    assert_close(weight, history(lambda f: f)[0])
    assert runs == 2


SCHEDULES = {
    "multi_step": lambda o: schedules.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: schedules.LambdaLR(o, lambda n: {3: 0.5}.get(n, 1 / (1 + n))),
    "one_cycle": lambda o: schedules.OneCycleLR(o, 0.1, 20),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1), schedules.CosineAnnealingLR(o, 9)], [3]
    ),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, "max", patience=1),
}


def train(make, wrap, reads_rate=False):
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight], lr=0.1)
    schedule = make(optimizer)
    is_plateau = isinstance(schedule, schedules.ReduceLROnPlateau)

    def step():
        optimizer.zero_grad()
        loss = weight.square().sum()
        loss.backward()
        optimizer.step()
        schedule.step(*[loss.detach()] * is_plateau)
        return loss.item(), schedule.get_last_lr() if reads_rate else None

    wrapped = wrap(step)
    history = [(wrapped(), schedule.get_last_lr(), schedule.last_epoch) for _ in range(10)]
    return (history, weight), wrapped


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_a_scheduler_steps_on_every_call(make):
    got, compiled = train(make, Counting)
    assert_close(got, train(make, lambda f: f)[0])
    assert compiled.runs() <= 3


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
def test_a_step_may_read_the_rate_that_its_scheduler_has_set():
    def make(optimizer):
        return schedules.CosineAnnealingLR(optimizer, 30)

    got, compiled = train(make, Counting, reads_rate=True)
    assert_close(got, train(make, lambda f: f, reads_rate=True)[0])
    assert compiled.runs() <= 4
