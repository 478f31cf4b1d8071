"""Random programs that reshape, cut and join an axis of symbolic length, against eager code."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import plait


def _written(x, k):
    y = x.clone()
    y[k::2] = x[k::2].flip(0)
    return y


def _masked(x, k):
    y = x.clone()
    y[x[:, 0] > 0] = x[x[:, 0] > 0] * k
    return y


# Each takes a matrix with two columns and a small int, and returns such a matrix, or raises.
STEPS = {
    "tail": lambda x, k: x[k:],
    "head": lambda x, k: x[:-k],
    "prefix": lambda x, k: x[: 2 * k],
    "stride": lambda x, k: x[1::k],
    "half": lambda x, k: x[x.shape[0] // (k + 1) :],
    "differences": lambda x, k: x[k:] * x[:-k],
    "joined": lambda x, k: torch.cat([x.sin(), x[:k], x]),
    "padded": lambda x, k: F.pad(x, (0, 0, k, -1), value=0.5),
    "rolled": lambda x, k: x.roll(k, 0) + x,
    "repeated": lambda x, k: x.repeat(k, 1),
    "grouped": lambda x, k: x.reshape(-1, k, 2).sum(1),
    "transposed": lambda x, k: x.T.reshape(-1, 2),
    "windows": lambda x, k: x.unfold(0, k + 1, k).amax(-1),
    "centred": lambda x, k: (x - x.mean(0)) * x.shape[0] ** 0.5 + x[-k],
    "broadcast": lambda x, k: x[: k + 1] + x[k:],
    "pairs": lambda x, k: (x @ x.T).softmax(-1).tril(k) @ x,
    "ranked": lambda x, k: x.cumsum(0).topk(k, 0).values,
    "counted": lambda x, k: x + torch.arange(k, x.shape[0] + k)[:, None],
    "selected": lambda x, k: x[x[:, k % 2] > 0],
    "written": _written,
    "masked": _masked,
}
programs = st.lists(st.tuples(st.sampled_from([*STEPS]), st.integers(1, 3)), min_size=1, max_size=4)


@settings(max_examples=15)
@given(programs, st.lists(st.integers(2, 12), min_size=4, max_size=4), st.integers(0, 2))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_size_gives_the_result_or_the_error_of_eager_code(program, sizes, mode):
    def loss(x):
        for name, k in program:
            x = STEPS[name](x, k)
        return (x.cos() * torch.arange(x.shape[0])[:, None]).sum()

    def by_autograd(x, loss=loss):
        value = loss(x := x.detach().requires_grad_())
        return torch.autograd.grad(value, x, materialize_grads=True)[0], value.detach()

    compiled = [
        plait.compile(plait.grad_and_value(loss), dynamic=True),
        plait.compile(by_autograd, "aten", dynamic=True),
        lambda x, fn=plait.compile(loss, "aten", dynamic=True): by_autograd(x, fn),  # noqa: B008
    ][mode]
    for n in sizes:
        x = torch.randn(n, 2)
        try:
            want = by_autograd(x)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                compiled(x)
        else:
            assert_close(compiled(x), want, equal_nan=True)
