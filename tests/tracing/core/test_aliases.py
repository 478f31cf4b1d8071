"""A write is seen through every tensor that shares the memory, whoever owns that memory."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import plait
from plait.tracing.core.aliases import shares_memory


def on_array(first, second):
    array = np.arange(8.0)
    return torch.from_numpy(array[first]), torch.from_numpy(array[second])


def through(convert):
    base = torch.arange(8.0)
    return base[:4], convert(base[2:6])


PAIRS = {
    "same": lambda: on_array(slice(4), slice(4)),
    "later": lambda: on_array(slice(4), slice(1, 5)),
    "earlier": lambda: on_array(slice(3, 7), slice(4)),
    "interleaved": lambda: on_array(slice(0, 8, 2), slice(1, 8, 2)),
    "strided": lambda: on_array(slice(0, 8, 2), slice(2, 6)),
    "apart": lambda: on_array(slice(4), slice(4, 8)),
    "offset_view": lambda: [x[1:] for x in on_array(slice(2, 7), slice(5))],
    "numpy_and_back": lambda: through(lambda x: torch.from_numpy(x.numpy())),
    "dlpack": lambda: through(torch.from_dlpack),
}
TRANSFORMS = {
    "compile": lambda f: plait.compile(f, "aten"),
    "grad": lambda f: lambda a, b: plait.grad(lambda w: (w * f(a, b)).sum())(torch.ones(4)),
    "vmap": lambda f: lambda a, b: plait.vmap(lambda w: w * f(a, b))(torch.ones(1))[0],
    "compiled_closure": lambda f: lambda a, b: plait.compile(lambda: f(a, b), "aten")(),
}


def update(a, b):
    a.add_(1)
    early = a * b
    b.mul_(2)
    return early + a


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)
@pytest.mark.filterwarnings("ignore:.*compiled anew")  # one case compiles for each call
def test_writes_to_overlapping_memory_match_eager_code(make, transform):
    transformed = transform(update)
    for _ in range(3):  # a compiled function has a trace for separate tensors by then
        transformed(torch.ones(4), torch.ones(4))
    ours, theirs = make(), make()
    for _ in range(2):
        assert_close((transformed(*ours), ours), (update(*theirs), theirs))


def test_mapped_rows_of_one_array_see_each_others_writes():
    def make():
        array = np.arange(15.0).reshape(3, 5)
        return torch.from_numpy(array[:, :4]), torch.from_numpy(array[:, 1:])

    ours, theirs = make(), make()
    assert_close((plait.vmap(update)(*ours), ours), (update(*theirs), theirs))


def test_disjoint_parts_of_an_array_share_nothing():
    assert not shares_memory(*PAIRS["apart"]()) and shares_memory(*PAIRS["later"]())


def test_a_write_that_is_seen_at_another_alignment_raises():
    raw = np.zeros(40, np.uint8)
    a, b = (torch.from_numpy(raw[i : i + 32].view(np.float64)) for i in (0, 4))
    with pytest.raises(NotImplementedError, match="another arrangement"):
        plait.compile(update, "aten")(a, b)
