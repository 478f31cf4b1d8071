"""Dtypes, promotion, autocast, and tensors that are empty, strided, conjugated or aliased."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, loop
from torch import nn

from plait import grad, jvp, vjp, vmap

DTYPES = [
    *(torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64, torch.complex128),
]
BINARY = [
    *(torch.add, torch.mul, torch.div, torch.pow, torch.eq, torch.lt, torch.maximum, torch.atan2),
    *(torch.remainder, torch.floor_divide, torch.xlogy, torch.copysign, torch.fmax, torch.ldexp),
    *(torch.clamp_min, torch.logaddexp, lambda a, b: torch.where(a == 1, a, b)),
]


@settings(max_examples=300)
@given(
    st.sampled_from(BINARY),
    st.tuples(*[st.sampled_from(DTYPES)] * 2),
    st.tuples(*[st.sampled_from([(), (2,)])] * 2),
    st.sampled_from([(0, 0), (0, None), (None, 0)]),
)
def test_promotion_is_that_of_one_example(fn, dtypes, shapes, dims):
    pair = [torch.randint(1, 4, (3, *shape)).to(dtype) for shape, dtype in zip(shapes, dtypes)]
    pair = [x[:1].expand_as(x) if dim is None else x for x, dim in zip(pair, dims)]
    args = [x[0] if dim is None else x for x, dim in zip(pair, dims)]
    try:
        want = loop(fn, *pair)
    except RuntimeError as error:
        with pytest.raises(type(error)):
            vmap(fn, dims)(*args)
    else:
        check(vmap(fn, dims)(*args), want, 2e-2)


FUNCTIONS = {
    "product": lambda x: (x @ x.mH).sum(0),
    "flatten": lambda x: x.flatten().cumsum(0),
    "spectrum": lambda x: torch.fft.fft(x).abs(),
    "pointwise": lambda x: x.atan() * x.conj(),
    "parts": lambda x: torch.view_as_real(x.resolve_conj() * 1j).square(),
    "write": lambda x: x.clone().mul_(x[:1]).conj().add_(1j if x.is_complex() else 1),
}
ARRANGEMENTS = {
    "transposed": lambda x: x.mT,
    "strided": lambda x: x[:, 1:, ::2],
    "mapped_axis_last": lambda x: x.permute(2, 0, 1),
    "expanded": lambda x: x[:1, :1].expand(3, 2, 4),
    "conjugated": lambda x: x.conj(),
    "negated": lambda x: x.conj().imag,
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_arrangement_in_memory_changes_nothing(fn, arrange):
    def energy(x):
        return fn(x).abs().square().sum()

    def slope(x):
        return torch.autograd.grad(energy(x := x.detach().requires_grad_()), x)[0]

    xs = arrange(torch.randn(3, 3, 4, dtype=torch.complex128))
    check(vmap(fn)(xs), loop(fn, xs))
    check(vmap(grad(energy))(xs), loop(slope, xs))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sort().values,
        lambda x: x.softmax(-1).cumprod(1),
        lambda x: F.layer_norm(x, (4,)).atan(),
        lambda x: F.conv1d(x, x.new_ones(2, 2, 3)),
        lambda x: F.avg_pool1d(x, 2),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
@pytest.mark.parametrize("shape", [(0, 1, 2, 4), (3, 0, 2, 4)])
def test_empty_batches_and_empty_examples(fn, shape):
    xs = torch.ones(shape)
    assert vmap(fn)(xs).shape == (shape[0], *fn(torch.ones(shape[1:])).shape)
    assert vmap(grad(lambda x: fn(x).sum()))(xs).shape == shape


def test_one_tensor_in_two_places_is_two_arguments():
    x = torch.randn(3, 3)
    check(grad(lambda a, b: (a * b.sin()).sum(), (0, 1))(x, x), (x.sin(), x * x.cos()))
    check(vmap(torch.dot, (0, 1))(x, x), (x @ x).diagonal())


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.int32), (torch.float64, torch.int16), (torch.int16, torch.int64)],
)
def test_view_as_another_dtype(source, target):
    xs = (9 * torch.randn(3, 2, 4)).to(source)
    got = vmap(lambda x: x.view(target))(xs)
    assert torch.equal(got, xs.view(target))
    assert got.data_ptr() != xs.data_ptr()


def small_network():
    layers = [nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Linear(4, 4), nn.LayerNorm(4)]
    return nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8, 0.0), nn.Softmax(-1)).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_dtypes_and_values(dtype, autocast):
    given = torch.float32 if autocast else dtype
    net, xs = small_network().to(given), torch.randn(3, 2, 2, 6, dtype=given)

    def fn(x):
        with torch.autocast("cpu", dtype, enabled=autocast):
            return net(x)

    want, pull = torch.autograd.functional.vjp(fn, xs[0], seed := torch.randn_like(fn(xs[0])))
    check(vmap(fn)(xs), loop(fn, xs), 5e-2)
    check(vjp(fn, xs[0])[1](seed)[0], pull, 1e-1)
    assert jvp(fn, (xs[0],), (xs[1],))[1].dtype == want.dtype


@pytest.mark.parametrize(
    "change",
    [
        lambda y, x: y.mul_(x.float()).cumsum_(0),
        lambda y, x: y.t_().unsqueeze_(0).add_(1),
        lambda y, x: y.resize_(2).clamp_(x[0, :2]),
        lambda y, x: y.resize_as_(x.T),
        lambda y, x: y.lt_(x.flip(0)),
        lambda y, x: y.index_add_(0, torch.tensor([1, 1]), x, alpha=2).tril_(),
        lambda y, x: y.masked_scatter_(x > 0, x.flip(1)),
        lambda y, x: y.__ipow__(2).__imod__(0.3),
        lambda y, x: torch.sum(x, 0, out=y[1]),
        lambda y, x: torch.cat([x, x], out=y.new_empty(0)),
        lambda y, x: torch.max(x, 0, out=(y[0], y.new_empty(0).long())).indices,
        lambda y, x: torch._foreach_add_([y[0], y[1]], torch._foreach_sin([x[1], x[0]])) and y,
    ],
)
def test_in_place_and_out_forms(change):
    def fn(x):
        y = x.clone()
        result = change(y, x)
        return torch.cat([y.flatten(), (y if result is None else result).flatten()])

    xs = torch.randn(3, 2, 3)
    check(vmap(fn)(xs), loop(fn, xs))
