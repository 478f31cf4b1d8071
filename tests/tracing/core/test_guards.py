"""A compiled function follows every change to the Python state that it reads, and no other."""

import contextlib
import importlib
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import plait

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
@pytest.mark.parametrize("calls", [1, 4])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, calls, scope):
    setup, expression, change = CHANGES[name]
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
