"""An argument may be a new object or array on every call."""

import collections
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from counting import Counting
from torch.testing import assert_close


class Batch:
    def __init__(self, n):
        self.x, self.graph = torch.randn(n, 3), torch.arange(n) % (n // 2)
        self.count, self.weight, self.file = n // 2, 1 / n, f"{n}.xyz"

    def pooled(self):
        return torch.zeros(self.count, 3).index_add(0, self.graph, self.x) * self.weight


class Slots:
    __slots__ = ("x",)

    def __init__(self, n):
        self.x = torch.randn(n)


class Fields(dict):
    __getattr__ = dict.__getitem__


class Encoding(collections.UserDict):
    pass


class Data:
    """Keeps its fields in a store that refers back to it, as PyTorch Geometric's class does."""

    def __init__(self, n):
        vars(self)["store"] = SimpleNamespace(fields={"x": torch.randn(n)}, owner=weakref.ref(self))

    def __getattr__(self, name):
        return self.store.owner().store.fields[name]

    def __setattr__(self, name, value):
        self.store.fields[name] = value


def array(n):
    return torch.randn(n, 3).numpy()


def compare(make, fn, state=lambda item: None):
    compiled = Counting(fn)
    for n in range(4, 11):
        ours, theirs = [torch.manual_seed(n) and make(n) for _ in range(2)]
        assert_close((compiled(ours), state(ours)), (fn(theirs), state(theirs)))
    return compiled.runs()


FRESH = {
    "class": (Batch, lambda batch: batch.pooled()),
    "slots": (Slots, lambda batch: batch.x * 2),
    "dict": (lambda n: Fields(x=torch.randn(n)), lambda batch: batch.x * batch["x"]),
    "mapping": (lambda n: Encoding(x=torch.randn(n)), lambda batch: (lambda x: -x)(**batch)),
    "nested": (Data, lambda data: data.x * 2),
    "reflection": (
        lambda n: SimpleNamespace(x=torch.randn(n), k=n / 3),
        lambda batch: sum(vars(batch).values()),
    ),
    "array": (array, lambda a: torch.from_numpy(a).mean(0) + torch.tensor(a).sum()),
    "view_of_an_array": (array, lambda a: torch.as_tensor(a[:, 1:].astype("f")) / a.shape[0]),
}


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
@pytest.mark.parametrize(("make", "fn"), FRESH.values(), ids=FRESH)
def test_objects_of_one_form_share_a_trace(make, fn):
    assert compare(make, fn) <= 3


def assign(batch):
    batch.x = batch.x * 2
    return batch.x + 1


def overwrite(a):
    before = torch.from_numpy(a) * 2
    a[0] += 5
    return before + torch.from_numpy(a)


def cyclic(n):
    (batch := Batch(n)).file = []
    batch.file.append(batch.file)
    return batch


NEEDED = {
    "cyclic": (cyclic, lambda batch: batch.x * len(batch.file), lambda batch: batch.x),
    "assigned": (Batch, assign, lambda batch: batch.x),
    "assigned_inside": (Data, assign, lambda data: data.x),
    "returned": (array, lambda a: (torch.as_tensor(a) + 1, a), lambda a: a),
    "read_by_numpy": (array, lambda a: torch.from_numpy(a - np.mean(a)), lambda a: a),
    "written_by_numpy": (array, overwrite, lambda a: a),
    "read_later": (Batch, lambda b: b.x * (len(b.file) if b.weight < 0.15 else 1), lambda b: b.x),
}


@pytest.mark.filterwarnings("ignore:compile")
@pytest.mark.parametrize(("make", "fn", "state"), NEEDED.values(), ids=NEEDED)
def test_a_function_that_needs_the_object_itself_gives_eager_results(make, fn, state):
    compare(make, fn, state)


def test_an_object_that_the_function_knows_keeps_its_identity():
    held_out = Batch(4)
    compiled = Counting(fn := lambda batch: batch.x * (2 if batch is held_out else 3))
    for batch in [Batch(4), Batch(4), held_out, Batch(4), held_out, Batch(4)]:
        assert_close(compiled(batch), fn(batch))
    assert compiled.runs() == 3


@pytest.mark.filterwarnings("error:compile. (?!.*anew)")
def test_an_outer_tensor_may_be_replaced_on_every_call():
    data = SimpleNamespace()
    compiled = Counting(fn := lambda x: (data.points * x).sum(0) + data.pair[0] * data.pair[1])
    for n in range(2, 12):
        data.points, data.pair = torch.randn(n, 3), (torch.randn(3), torch.randn(3))
        points = data.points
        assert_close(compiled(x := torch.randn(3)), fn(x))
        assert data.points is points
    assert compiled.runs() <= 4
