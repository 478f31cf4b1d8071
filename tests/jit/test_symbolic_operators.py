"""Operators whose own implementations in PyTorch would fix symbolic sizes, against eager code."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from size_programs import Counted, slope
from torch.testing import assert_close

import plait


@torch.library.custom_op("plait_tests::doubled_rows", mutates_args=())
def doubled_rows(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy().repeat(2, 0))


doubled_rows.register_fake(lambda x: x.new_empty(2 * x.shape[0], *x.shape[1:]))
doubled_rows.register_autograd(lambda ctx, grad: grad[::2] + grad[1::2])


class NumpySquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def _into_columns(x):
    y = x.new_zeros(len(x), 6)
    y[:, 1:4] = x
    y[:, :2][torch.tensor([0, 2])] = 5.0
    y[len(x) - 1, 1:] = 7.0
    return y


FUNCTIONS = {
    "nearest": lambda x: F.interpolate(x[:, None, None], scale_factor=2),
    "linear": lambda x: F.interpolate(x.T[None], scale_factor=1.3, mode="linear"),
    "recomputed": lambda x: F.interpolate(
        x.T[None], scale_factor=0.7, mode="nearest-exact", recompute_scale_factor=True
    ),
    "corners": lambda x: F.interpolate(
        x[None, None], (4, len(x)), mode="bilinear", align_corners=True
    ),
    "antialiased": lambda x: F.interpolate(x[None, None], 5, mode="bicubic", antialias=True),
    "masked_select": lambda x: x.masked_select(x[:, :1] > x[:, 0].median()),
    "max_pool1d": lambda x: F.max_pool1d(x.T[None], 3, stride=2, padding=1),
    "stack_times_matrix": lambda x: torch.stack([x, x.sin()]) @ x[:3, :2] @ x[0, :2],
    "matrix_times_stack": lambda x: x[0, :2] @ (x[:2] @ torch.stack([x, x.sin()]).permute(1, 2, 0)),
    "linear_of_stack": lambda x: F.linear(torch.stack([x, x.sin()]).transpose(0, 1), x[:3], x[4]),
    "take_along_dim": lambda x: x.take_along_dim(x[:, :1].argsort(0) - 2, dim=0),
    "chunk": lambda x: torch.cat(x.chunk(2)[::-1]),
    "split": lambda x: torch.cat(x.split(8)[::-1]),
    "index": lambda x: x[len(x) // 2] + x.T[None, ..., len(x) - 1] + x.T[x[0] < 9, -len(x)],
    "round": lambda x: x[: round(len(x) / 2)] * round(len(x)),
    "columns": _into_columns,
    "circular": lambda x: F.pad(x[:, None], (1, 1), "circular"),
    "custom_op": doubled_rows,
}


def with_slope(fn):
    def run(x):
        y = fn(x := x.detach().requires_grad_())
        return y.detach(), slope(y.sin(), x).detach()

    return run


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep
def test_one_symbolic_trace_serves_every_size(name):
    counted = Counted(fn := with_slope(FUNCTIONS[name]))
    compiled = plait.compile(counted)
    for n in 9, 11, 14, 10, 15:
        assert_close(compiled(x := torch.randn(n, 3)), fn(x))
    assert counted.runs() == 2


def test_a_mapped_gradient_of_interpolate_serves_every_size():
    counted = Counted(lambda x: FUNCTIONS["linear"](x).sin().sum())
    compiled = plait.compile(plait.vmap(plait.grad(counted)), "aten")
    for count, n in (4, 9), (5, 11), (7, 14), (6, 10):
        xs = torch.randn(count, n, 3)
        assert_close(compiled(xs), torch.stack([with_slope(FUNCTIONS["linear"])(x)[1] for x in xs]))
    assert counted.runs() == 2


def test_interpolate_raises_pytorchs_errors():
    compiled = plait.compile(lambda x: F.interpolate(x, 4, mode="bilinear"), dynamic=True)
    with pytest.raises(NotImplementedError, match="Got 3D input"):
        compiled(torch.randn(5, 2, 3))


@pytest.mark.filterwarnings("error::UserWarning")
def test_code_that_cannot_be_traced_is_not_run_with_stale_sizes():
    compiled = plait.compile(fn := lambda x: NumpySquare.apply(x).mean(0), "aten")
    for n in 4, 5, 6, 5:
        assert_close(compiled(x := torch.randn(n, 3)), fn(x))


@pytest.mark.filterwarnings("error::UserWarning")
def test_cpp_that_reads_fixed_sizes_leaves_no_attribute_on_a_result():
    kept = []

    def fn(x):
        kept[:] = [y := x * 2, z := x * 3]
        return y, torch.gradient(x)[0], torch.gradient(y)[0], torch.gradient(z)[0]

    y = plait.compile(fn, "aten", dynamic=True)(x := torch.randn(5))[0]
    assert_close(pickle.loads(pickle.dumps([y, kept[1]])), [x * 2, x * 3])
