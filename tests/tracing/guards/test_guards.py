"""A compiled function follows every change to the Python state that it reads, and no other."""

import contextlib
import functools
import gc
import importlib
import re
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import plait
from plait.tracing.guards import state_walk
from plait.tracing.guards.snapshot import WatchedCall

X = torch.arange(1.0, 4.0, dtype=torch.float64)
_HEAD, *_CASES = Path(__file__).with_name("state_changes.txt").read_text().split("\n== ")
_PRELUDE = compile(_HEAD, "<prelude>", "exec")
CHANGES = {
    name: parts
    for case in _CASES
    for name, *parts in [re.fullmatch(r"(\w+)(.*)\n\? (.*)\n! (.*)", case, re.S).groups()]
}


@pytest.fixture
def scope(monkeypatch, tmp_path):
    """The globals of a case, with helpers whose changes to global state are undone afterwards."""

    def module(source):
        (tmp_path / "settings.py").write_text(source)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.syspath_prepend(tmp_path)
        known = sys.modules.get("settings")
        return importlib.reload(known) if known else importlib.import_module("settings")

    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.pop, "settings", None)
        names = {"__name__": "case", "patch": monkeypatch, "undo": stack.callback, "module": module}
        exec(_PRELUDE, names)
        yield names


class Counting:
    """A compiled function that knows how often it was traced."""

    def __init__(self, fn):
        self.traces = traces = []
        self.compiled = plait.compile(lambda *args: traces.append(None) or fn(*args), "aten")

    def __call__(self, *args):
        return self.compiled(*args)


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile:")
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, scope):
    setup, expression, change = CHANGES[name]
    calls = 3  # the third takes the fast path
    exec(f"{setup}\ndef f(x): return x * ({expression})", scope)
    f, compiled = scope["f"], Counting(scope["f"])
    with no_warnings() if name != "tensor_item" else contextlib.nullcontext():
        results = [compiled(X) for _ in range(calls)]
    assert_close(results, [before := f(X)] * calls)
    assert len(compiled.traces) <= 2
    exec(change, scope)
    got, want = compiled(X), f(X)
    assert not torch.equal(want, before)
    assert_close(got, want)


def define(scope, source):
    exec(source, scope)
    return scope["f"]


@pytest.mark.parametrize("order", [1, 2])
def test_a_later_backward_pass_follows_the_state_that_a_rule_reads(order, scope):
    source = """class C(torch.autograd.Function):
 forward = staticmethod(lambda ctx, y: y + 0)
 backward = staticmethod(lambda ctx, c: c * b.k)
def f(x): return C.apply(x).sin()"""
    compiled = Counting(f := define(scope, source))

    def derivative(fn):
        y = fn(x := X.clone().requires_grad_())
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    for scope["b"].k in 2.0, 2.0, 2.0, 3.0:
        assert_close(derivative(compiled), derivative(f))


# State that the function changes


SELF_CHANGING = {
    "flag": "def f(x):\n first, b.k = b.k == 2, 0\n return x * first",
    "counter": "def f(x):\n b.k += 1\n return x * b.k",
    "counter_spelled_out": "def f(x):\n b.k = b.k + 1\n return x * b.k",
    "global_as_an_attribute": "m = types.ModuleType('m'); m.n = 0\n"
    "exec('def get(): return n', vars(m))\ndef f(x):\n m.n += 1\n return x * m.get()",
    "deleted": "def f(x):\n try: del b.k\n except AttributeError: return -x\n return x",
    "deleted_item": "d = {'k': 0}\n"
    "def f(x):\n try: del d['k']\n except KeyError: return -x\n return x",
    "global": "n = 0\ndef f(x):\n global n\n n += 1\n return x * n",
    "closure": "def make(n):\n def f(x):\n  nonlocal n\n  n += 1\n  return x * n\n return f\n"
    "f = make(0)",
    "item": "d = {'n': 0}\ndef f(x):\n d['n'] += 1\n return x * d['n']",
    "inner_list": "d = {'v': []}\ndef f(x):\n d['v'].append(0)\n return x * len(d['v'])",
    "length": "v = []\ndef f(x):\n v.append(0)\n return x * len(v)",
    "replaced_list_with_an_alias": "b.v = v = []\n"
    "def f(x):\n b.v.append(0)\n n, b.v = len(b.v), []\n return x * (n + len(v) + len(b.v))",
    "helper_that_reads": "v = []\ndef note(to):\n to.append(0)\n return len(to)\n"
    "def f(x): return x * note(v)",
    "helper_with_keywords": "v = []\ndef note(to, of): return to.append(0) or len(of)\n"
    "def f(x): return v.append(0) or x * note(of=v, to=[])",
    "second_helper_on_a_line": "v = []\ndef run(g): return g(v)\n"
    "def f(x): return run(lambda to: to.append(0)) or x * run(len)",
    "grown_and_copied": "b.v = collections.deque()\n"
    "def f(x):\n b.v.append(0)\n b.v = collections.deque(list(b.v))\n return x * len(b.v)",
    "popped": "v = [*range(20)]\ndef f(x): return x * v.pop()",
    "rotated": "v = collections.deque([1, 2, 3])\ndef f(x):\n v.rotate()\n return x * v[0]",
    "moved": "d = collections.OrderedDict(a=1, b=2)\n"
    "def f(x):\n d.move_to_end(n := next(iter(d)))\n return x * d[n]",
    "added": "def f(x):\n seen, b.j = hasattr(b, 'j'), 0\n return x * seen",
    "helper": "def step(): b.k *= 2\ndef f(x):\n step()\n return x * b.k",
    "by_setattr": "def f(x):\n setattr(b, 'k', b.k + 1)\n return x * b.k",
    "stored_on_one_path": "def f(x):\n if one is None: b.k = 0\n y = x * b.k\n b.k += 1\n return y",
    "slot": "c = Slots(); c.k = 0\ndef f(x):\n c.k += 1\n return x * c.k",
    "array": "v = np.zeros(1)\ndef f(x):\n v[0] += 1\n return x * float(v[0])",
    "array_of_a_tensor": "v = np.zeros(1); t = torch.from_numpy(v)\n"
    "def f(x):\n v[0] += 1\n return x * t",
    "swapped_layers": "b.p, b.q = nn.Tanh(), nn.Sigmoid()\n"
    "def f(x):\n b.p, b.q = b.q, b.p\n return b.p(x)",
    "swapped_tensors": "b.p, b.q = one, -one\ndef f(x):\n b.p, b.q = b.q, b.p\n return x * b.p",
    "tensor_by_an_alias": "b.y = one.double()\n"
    "def f(x):\n y = x * nn.Parameter(b.y, False)\n b.y = y + 1\n return y",
    "running_sum": "def f(x):\n b.k += x\n return b.k + 0",
    "python_iterator": "Box.__next__ = lambda s: setattr(s, 'k', s.k + 1) or s.k\n"
    "def f(x): return x * next(b)",
    "python_random": "import random; r = random.Random(0)\ndef f(x): return x * r.random()",
    "numpy_random": "r = np.random.default_rng(0)\ndef f(x): return x * r.random()",
    "numpy_global_random": "np.random.seed(0)\ndef f(x): return x * np.random.rand()",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", SELF_CHANGING.values(), ids=SELF_CHANGING)
def test_a_function_that_changes_what_it_reads_gives_eager_results(source, scope):
    def run(wrap):
        exec(_PRELUDE, scope)
        f = wrap(define(scope, source))
        results = [f(X) for _ in range(5)]
        scope["b"].k = 2.0  # a trace made for this state would not repeat its change
        return results + [f(X) for _ in range(3)]

    assert_close(run(Counting), run(lambda f: f))


def test_a_trace_on_every_call_warns_once_and_names_the_state(scope):
    compiled = Counting(define(scope, SELF_CHANGING["array"]))
    with pytest.warns(UserWarning, match=r"changes Python state that it reads \(`v`\)") as caught:
        for _ in range(6):
            compiled.compiled(X)  # a warning is given once for each calling line
    assert len(caught) == 1


# Each is the set-up, a statement of the function, and one that runs between calls.
HARMLESS = {
    "append": ("v = []", "v.append(None)", "v.clear()"),
    "append_by_alias": ("b.v = []", "v = b.v; v.append(0)", ""),
    "append_by_a_helper": ("v = []\ndef note(y, to): to.append(y)", "note(0, v)", ""),
    "append_by_a_method": (
        "b.d = {'a': []}; Box.note = lambda s, to, y: to.append(y)",
        "b.note(b.d['a'], 0)",
        "",
    ),
    "bound_append": ("note = [].append", "note(0)", ""),
    "counter": ("b.k = 0", "b.k += 1", "b.k = 0"),
    "counter_spelled_out": ("", "b.k = b.k + 1", ""),
    "counter_of_a_class": ("Box.n = 0", "Box.n += 1", ""),
    "global_counter": ("n = 0", "global n; n += 1", ""),
    "counter_in_a_list": ("v = [0]", "v[0] += 1", ""),
    "counter_in_a_dict": ("d = {'calls': 0}", "d['calls'] += 1", ""),
    "counter_by_shape": ("d = collections.Counter()", "d[x.shape] += 1", ""),
    "counter_beside_a_setting": ("d = {'n': 0, 'k': 2}", "d['n'] += 1; x = x * d['k']", ""),
    "lists_in_a_dict": ("d = collections.defaultdict(list)", "d['a'].append(1)", ""),
    "setdefault": ("d = {}", "d.setdefault('a', []).append(1)", ""),
    "stored_item": ("d = {}", "d['a'] = len(x)", "d.clear()"),
    "iterator": ("c = itertools.count()", "next(c)", "next(c)"),
    "stored_then_read": ("", "b.j = 2; x = x * b.j", "b.j = None"),
    "history": ("b.losses = []", "x = x * b.k", "b.losses.append(1.0)"),
    "other_item": ("d = {'k': 2, 'step': 0}", "x = x * d['k']", "d['step'] += 1"),
    "items_of_a_measured_list": ("v = [0, 1]", "x = x / len(v)", "v[0] += 1"),
    "equal_value": ("", "x = x * b.k", "b.k = float(str(b.k))"),
    "equal_tuple": ("b.j = (1, 2)", "x = x * sum(b.j)", "b.j = tuple(list(b.j))"),
    "line_that_does_not_run": ("b.j = 0", "x = x * b.k\n if x.ndim > 5:\n  print(b.j)", "b.j += 1"),
    "name_of_another_object": ("b.sum = 0", "x = b.k * x.sum()", "b.sum += 1"),
    "name_beside_a_method": (
        "b.sum = 0; Box.g = lambda s, x: s.k * x.sum()",
        "x = b.g(x)",
        "b.sum += 1",
    ),
    "beside_a_computed_name": ("b.j, n = 0, 'k'", "x = x * getattr(b, f'{n}')", "b.j += 1"),
    "other_global": ("step = 0", "x = x * b.k", "step += 1; globals()[f'v{step}'] = 0"),
    "logger": ("import logging; log = logging.getLogger('case')", "log.debug('x')", "log.info('')"),
    "pattern": ("import re; n = 0", "re.match('a', 'a')", "n += 1; re.compile(f'b{n}')"),
    "cache_filled_by_others": (
        "g = functools.lru_cache(lambda n: [n]); g(0); n = 0",
        "x = x + g(0)[0]",
        "n += 1; g(n)",
    ),
    "source_lookup": ("import traceback", "traceback.extract_stack(); inspect.stack()", ""),
    "print": ("", "print(end='', file=sys.stderr)", ""),
    "optimizer": (
        "net = nn.Linear(3, 3); o = torch.optim.Adam(net.parameters())",
        "x = net(x)",
        "o.zero_grad(); net(one).sum().backward(); o.step()",
    ),
}


@pytest.mark.parametrize(("setup", "inside", "between"), HARMLESS.values(), ids=HARMLESS)
def test_state_that_the_function_does_not_read_causes_no_trace(setup, inside, between, scope):
    f = define(scope, f"import itertools\n{setup}\ndef f(x):\n {inside}\n return x + 1")
    compiled = Counting(f)
    with no_warnings():
        for _ in range(6):
            compiled(X)
            exec(between, scope)
    assert len(compiled.traces) == 1
    assert_close(compiled(X), f(X))


SETTLING = {
    "cache": "d = {}\ndef f(x): return x * d.setdefault(x.shape, 2)",
    "lru_cache": "g = functools.lru_cache(lambda n: n + 1)\ndef f(x): return x * g(len(x))",
    "fresh_list": "def reset(): b.v = []\ndef f(x):\n reset(); b.v.append(2)\n return x * b.v[0]",
    "list_replaced_afterwards": "b.v = []\n"
    "def f(x):\n b.v.append(x.sin())\n taken, b.v = b.v, []\n return sum(taken)",
    "dict_replaced_afterwards": "b.d = {}\n"
    "def f(x):\n b.d[len(b.d)] = x.sin()\n y = sum(b.d.values())\n b.d = {}\n return y",
    "passed_tensor": "def put(x): b.y = x.sin()\ndef f(x):\n put(x)\n return b.y * 2",
    "passed_object": "def put(x): b.c = Box(y=x.sin())\ndef f(x):\n put(x)\n return b.c.y * 2",
    "features_in_a_dict": "d = {}; net = nn.Tanh()\n"
    "net.register_forward_hook(lambda m, a, y: d.update({m: y}))\n"
    "def f(x): return net(x) + sum(d.values())",
    "temporary_hook": "net = nn.Tanh()\n"
    "def f(x):\n with net.register_forward_hook(lambda m, a, y: -y): return net(x)",
    "weight_norm": "net = nn.utils.weight_norm(nn.Linear(3, 3))\ndef f(x): return net(x)",
    "recurrent_with_other_weights": "net = nn.GRU(3, 2); p = dict(net.named_parameters())\n"
    "def loss(p, x): return plait.functional_call(net, p, x[None])[0].sum()\n"
    "def f(x): return plait.grad(loss)(p, x)",
    "recurrent_with_weight_norm": "net = nn.utils.weight_norm(nn.GRU(3, 2), 'weight_hh_l0')\n"
    "def f(x): return net(x[None])[0]",
    "recurrent": "net = nn.GRU(3, 2)\ndef f(x): return net(x[None])[0]",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", SETTLING.values(), ids=SETTLING)
def test_state_that_the_function_renews_settles(source, scope):
    compiled = Counting(f := define(scope, source))
    xs = torch.randn(6, 3)
    got = [compiled(x) for x in xs]
    assert len(compiled.traces) <= 3
    assert_close(got, [f(x) for x in xs])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["passed_object", "weight_norm", "recurrent_with_other_weights"])
def test_state_that_other_runs_renew_causes_no_trace(name, scope):
    compiled = Counting(f := define(scope, SETTLING[name]))
    for x in torch.randn(5, 3):
        for y in x, x.repeat(2)[::2]:  # other strides, so another trace
            assert_close(compiled(y), f(y))
    assert len(compiled.traces) <= 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["passed_tensor", "passed_object", "features_in_a_dict"])
def test_a_tensor_that_is_assigned_before_it_is_read_may_change_its_shape(name, scope):
    compiled = Counting(f := define(scope, SETTLING[name]))
    for size in (2, 3) * 5:
        assert_close(compiled(x := torch.randn(size)), f(x))
    assert len(compiled.traces) <= 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "size", ["len(b.y)", "b.y.shape[0]", "torch.ones_like(input=b.y).sum()", "np.shape(b.y)[0]"]
)
def test_the_shape_of_a_tensor_that_is_read_before_it_is_assigned_is_guarded(size, scope):
    source = f"b.y = one\ndef f(x):\n n = {size}\n b.y = x.sin()\n return x * n"
    compiled, sizes = Counting(define(scope, source)), [3, 2, 2, 2, 3, 3, 3, 2, 3, 2, 2]
    assert [int(compiled(torch.ones(size))[0]) for size in sizes[1:]] == sizes[:-1]


@pytest.mark.filterwarnings("ignore")
def test_renewed_state_does_not_keep_its_neighbours_alive(scope):
    compiled = Counting(define(scope, SETTLING["weight_norm"]))
    reference = weakref.ref(scope.setdefault("unread", torch.ones(3)))
    for _ in range(3):
        compiled(torch.ones(3))
    del scope["unread"]
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("ignore")
def test_a_real_change_is_followed_beside_renewed_state(scope):
    compiled = Counting(f := define(scope, SETTLING["weight_norm"]))
    for x in torch.randn(3, 3):
        for _ in range(3):
            assert_close(compiled(x), f(x))
        scope["net"].weight_g = torch.nn.Parameter(torch.randn(3, 1))


# What cannot be guarded


UNGUARDED = {
    "`c`, an iterator of type count": ("import itertools; c = itertools.count(1)", "next(c)"),
    "`c`, an iterator of type generator": ("c = (n for n in range(1, 9))", "next(c)"),
    "`time.time`": ("import time", "time.time()"),
    "the clock": ("import datetime", "datetime.datetime.now().year"),
    "`open`": ("", "open(os.devnull).close() or 1"),
    "`c`, a file": ("import io; c = io.StringIO('1')", "len(c.read())"),
    "`c`, an object of the extension type": ("import hashlib; c = hashlib.md5()", "c.digest()[0]"),
    "another thread": ("", "threading.Thread(name='t').start() or 1"),
    "`v`, an array of": ("v = np.broadcast_to(1.0, 2**26); i = 0", "float(v[i])"),
}


@pytest.mark.parametrize("text", UNGUARDED)
def test_what_no_guard_can_see_is_named_once(text, scope):
    setup, expression = UNGUARDED[text]
    compiled = Counting(define(scope, f"{setup}\ndef f(x): return x * ({expression})"))
    with pytest.warns(UserWarning, match=re.escape(text)) as caught:
        for _ in range(3):
            compiled(X)
    assert (len(caught), len(compiled.traces)) == (1, 1)


def test_the_walk_stops_in_data_and_still_reaches_a_setting(scope, monkeypatch):
    monkeypatch.setattr(state_walk, "_MOST_DATA_OBJECTS", 100)
    source = "v, i = [[0] for _ in range(999)], 0; c = Box(c=Box(c=b))"
    compiled = Counting(define(scope, f"{source}\ndef f(x): return x * len(v[i]) * c.c.c.k"))
    with pytest.warns(UserWarning, match="the objects in `v`"):
        compiled(X)
    scope["b"].k = 5
    assert_close(compiled(X), 5 * X)


def test_data_that_the_function_does_not_read_is_not_walked():
    job = types.SimpleNamespace(rows=[[i] for i in range(10_000)], k=2.0)
    with WatchedCall([fn := lambda: job.k * len(job.rows) * job.rows[0][0]], {}) as call:
        fn()
    assert len(call.finish([], []).snapshot._conditions) < 20


# Other threads and tools


def test_each_thread_sees_its_own_local_state():
    local, compiled = threading.local(), plait.compile(lambda x: x * local.k, "aten")

    def run(k):
        local.k = k
        return [compiled(X) for _ in range(3)]

    for k in 2, 3:
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(run, k).result(), [k * X] * 3)


def test_a_debugger_still_gets_its_lines_and_guards_still_hold():
    box, lines = types.SimpleNamespace(k=2), []

    def fn(x):
        y = x * box.k
        return y + 1

    def hook(frame, event, arg):
        lines.extend([frame.f_lineno] * (frame.f_code is fn.__code__ and event == "line"))
        return hook if frame.f_code is fn.__code__ else None

    compiled, previous = plait.compile(fn, "aten"), sys.gettrace()
    sys.settrace(hook)
    try:
        compiled(X)
    finally:
        sys.settrace(previous)
    box.k = 3
    assert [line - fn.__code__.co_firstlineno for line in lines] == [1, 2]
    assert_close(compiled(X), 3 * X + 1)


def test_a_trace_that_a_debugger_interrupts_is_not_reused():
    box, previous = types.SimpleNamespace(k=2), sys.gettrace()

    def fn(x):
        sys.settrace(previous)
        return x * box.k

    compiled = plait.compile(fn, "aten")
    compiled(X)
    box.k = 3
    assert_close(compiled(X), 3 * X)


# A random path of holders, down to a random change


# How to put a value `v` in a holder, and how to get it out of the holder `h`.
HOLDERS = [
    ("Box(k=v)", "h.k"),
    ("Box(k=v)", "getattr(h, 'K'.lower())"),
    ("Box(k=v)", "vars(h)['k']"),
    ("Box(k=v)", "copy.copy(h).k"),
    ("types.SimpleNamespace(k=v)", "h.k"),
    ("Line(v)", "h.k"),
    ("(lambda s: setattr(s, 'k', v) or s)(Slots())", "h.k"),
    ("type('C', (), {'k': [v]})", "h.k[0]"),
    ("type('C', (), {'k': [v]})()", "h.k[0]"),
    ("type('C', (Box,), {'j': property(lambda s: s.k)})(k=v)", "h.j"),
    ("type('C', (Box,), {'g': lambda s: s.k})(k=v)", "h.g()"),
    ("type('C', (Box,), {'g': lambda s: s})(k=v)", "h.g().k"),
    ("type('C', (Box,), {'g': lambda s: [s.k for _ in 'a']})(k=v).g", "h()[0]"),
    ("type('C', (Box,), {'__getattr__': lambda s, n: s.k})(k=v)", "h.other"),
    ("[0, v]", "h[1]"),
    ("[0] * 300 + [v]", "h[len(h) - 1]"),
    ("(v,)", "h[0]"),
    ("{'k': v}", "h['k']"),
    ("{'k': v}", "h.get('k')"),
    ("{'k': v}", "[*h.values()][0]"),
    ("{Box(k=v): 0}", "[*h][0].k"),
    ("{Box(k=v)}", "[*h][0].k"),
    ("collections.deque([v])", "h[0]"),
    ("collections.OrderedDict(k=v)", "h['k']"),
    ("collections.ChainMap({}, {'k': v})", "h['k']"),
    ("types.MappingProxyType({'k': v})", "h['k']"),
    ("np.array([Box(k=v)])", "h[0].k"),
    ("lambda: v", "h()"),
    ("lambda k=v: k", "h()"),
    ("functools.partial(lambda k: k, k=v)", "h()"),
    ("(lambda g: (g, g())[0])(functools.cache(lambda: v))", "h()"),
    ("weakref.ref(keep(Box(k=v)))", "h().k"),
    ("weakref.proxy(keep(Box(k=v)))", "h.k"),
    ("(lambda s: setattr(s, 'k', v) or s)(threading.local())", "h.k"),
    ("(lambda s: setattr(s, 'k', v) or s)(nn.Identity())", "h.k"),
    ("(lambda s: setattr(s, 'k', v) or s)(torch.ones(1))", "h.k"),
    ("(lambda s: setattr(s, 'k', v) or s)(types.ModuleType('m'))", "h.k"),
    ("contextvars.ContextVar('c', default=v)", "h.get()"),
]
# An object, a number that is read from it, and a change to that number.
LEAVES = [
    ("Box(k=2)", "h.k", "h.k = 3"),
    ("Box(k=2)", "getattr(h, 'k', 1)", "del h.k"),
    ("Box()", "getattr(h, 'j', 1)", "h.j = 3"),
    ("type('C', (), {'k': 2})()", "h.k", "type(h).k = 3"),
    ("type('C', (), {'k': 2})()", "h.k", "h.__class__ = type('D', (), {'k': 3})"),
    ("[2]", "h[0]", "h[0] = 3"),
    ("[2]", "len(h)", "h.append(3)"),
    ("{}", "h.get('k', 1)", "h['k'] = 3"),
    ("{'a': 1, 'b': 2}", "[*h.values()][0]", "h['a'] = h.pop('a')"),
    ("{1}", "sum(h)", "h.add(2)"),
    ("bytearray([2])", "h[0]", "h[0] = 3"),
    ("np.ones(2)", "float(h.sum())", "h[1] = 3"),
    ("lambda: 2", "h()", "h.__code__ = (lambda: 3).__code__"),
    ("nn.Softplus()", "h(one)", "h.beta = 3"),
    ("torch.ones(2)", "len(h)", "h.data = torch.ones(3)"),
]


@settings(max_examples=150)
@given(
    path=st.lists(st.sampled_from(HOLDERS), max_size=4),
    leaf=st.sampled_from(LEAVES),
    root=st.sampled_from(["global", "closure", "argument"]),
    is_one_line=st.booleans(),
    calls=st.integers(1, 3),
)
def test_a_change_at_the_end_of_any_path_is_followed(path, leaf, root, is_one_line, calls):
    kept = []
    scope = {"__name__": "case", "keep": lambda x: kept.append(x) or x}
    exec(_PRELUDE, scope)
    value = inner = eval(leaf[0], scope)
    for make, _ in reversed(path):
        value = eval(f"lambda v: ({make})", scope)(value)
    steps = [get for _, get in path] + [leaf[1]]
    if is_one_line:
        steps = [functools.reduce(lambda a, b: re.sub(r"\bh\b", f"({a})", b), steps)]
    body = "".join(f"  h = {step}\n" for step in steps)
    start = "arguments[0].root" if root == "argument" else "root"
    source = f" def f(x, *arguments):\n  h = {start}\n{body}  return x * h\n return f"
    exec(f"def make({'root' if root == 'closure' else '_'}):\n{source}", scope)
    f, scope["root"] = scope["make"](value), value if root == "global" else None
    args = (X, scope["Box"](root=value)) if root == "argument" else (X,)
    compiled = Counting(f)
    with no_warnings():
        assert_close([compiled(*args) for _ in range(calls)], [before := f(*args)] * calls)
    assert len(compiled.traces) <= 2
    exec(leaf[2], {"h": inner, "torch": torch})
    assert not torch.equal(f(*args), before)
    assert_close(compiled(*args), f(*args))


@pytest.mark.filterwarnings("ignore")
def test_traces_that_cannot_be_kept_are_not_watched_until_one_can(scope):
    source = """watched, trains = [], True
def f(x):
 watched.append(sys.gettrace())
 if trains: torch.poisson(x)
 return x * b.k"""
    compiled = Counting(f := define(scope, source))
    for _ in range(3):
        compiled(X)
    scope["trains"] = False
    for scope["b"].k in 1.0, 2.0, 2.0, 2.0, 3.0, 3.0, 3.0:
        assert_close(compiled(X), f(X))
    is_watched = [hook is not sys.gettrace() for hook in scope["watched"]]
    assert is_watched[:4] == [True, True, True, False]
    assert len(compiled.traces) == 3 + 3
