"""Results lie on the device where eager code puts them, and two devices raise as they do there."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop

import plait

MASK, INDEX, TWO = (
    torch.tensor([True, False, True]),
    torch.tensor([2, 0]),
    torch.tensor(2.0).double(),
)
HOST = torch.tensor([1.0, 2.0, 3.0]).double()


def written(x, index, new):
    y = x.clone()
    y[index] = new
    return y


def accumulated(x):
    y = x.clone()
    y[INDEX] += x[:2]
    y *= TWO
    return y


# Functions of a CUDA vector of length 3.
MIXING = {
    "scalar_first": lambda x: TWO * x + TWO / x - x**2,
    "scalar_with_scalar": lambda x: TWO * x.sum(),
    "host_sum": lambda x: x.cpu().sum() * x,
    "maximum": lambda x: torch.maximum(TWO, x) + torch.atan2(TWO, x) + x.remainder(TWO),
    "comparison": lambda x: (x > TWO) * x,
    "where": lambda x: torch.where(x > 0, TWO, x) + torch.where(TWO > 0, x, TWO),
    "lerp": lambda x: x.lerp(x.sin(), TWO) + x.addcmul(x, TWO),
    "fill": lambda x: x.clone().fill_(TWO) * x + x.masked_fill(x > 0, TWO),
    "fill_from_host": lambda x: x.clone().fill_(x.cpu().sum()),
    "index": lambda x: x[INDEX] + x[[0, 1]],
    "scalar_index": lambda x: x[INDEX[0]] * x[x.cpu().argmax()],
    "host_table": lambda x: HOST[x.argmax()] * x,
    "mask": lambda x: x[MASK],
    "write_at_index": lambda x: written(x, INDEX, x[:2].sin()),
    "write_number_at_index": lambda x: written(x, INDEX, 1.5),
    "write_number_at_mask": lambda x: written(x, MASK, 0.0),
    "write_number_at_list": lambda x: written(x, [True, False, True], 0.0),
    "write_number_at_own_mask": lambda x: written(x, x > 0, 0.0),
    "write_number_at_host_mask": lambda x: written(x, x.cpu() > 0, 0.0),
    "write_scalar_at_mask": lambda x: written(x, MASK, TWO),
    "write_own_scalar_at_mask": lambda x: written(x, MASK, x.sum()),
    "write_at_mask": lambda x: written(x, MASK, x[:2].sin()),
    "write_selection": lambda x: written(x, MASK, x.sin()[MASK]),
    "write_host_slice": lambda x: written(x, slice(2), x.cpu()[1:]),
    "write_host_element": lambda x: written(x, x.argmax(), x.cpu().sum()),
    "write_to_host": lambda x: written(HOST, 1, x.sum()) + written(HOST, slice(None), x),
    "write_to_host_at_own_index": lambda x: written(HOST, x.argmax(), x.sum()),
    "scatter_from_host": lambda x: x.select_scatter(TWO, 0, 1).slice_scatter(HOST[:1], 0, 2),
    "diagonal_from_host": lambda x: x.outer(x).diagonal_scatter(HOST),
    "accumulate": accumulated,
    "tensor": lambda x: torch.tensor([x[0], x[1]]),
    "as_tensor": lambda x: torch.as_tensor([[x[0], 1.0], [TWO, x[1]]]),
    "tensor_on_device": lambda x: torch.tensor([x[0], TWO], device="cuda"),
    "tensor_of_tensor": lambda x: torch.as_tensor(x) + torch.as_tensor(x, device="cpu").cuda(),
    "new_tensor": lambda x: x.new_tensor([x[0], 1.0]) + x.new_tensor([1.0, 2.0]),
    "factories": lambda x: torch.ones(3) * torch.arange(3) + torch.eye(3)[0],
    "factories_on_device": lambda x: torch.full((3,), 2.0, device="cuda") * x,
    "full_of_tensor": lambda x: torch.full((3,), x.detach().sum()),
    "linspace": lambda x: torch.linspace(0, 1, 3, device=x.device) * x,
    "like": lambda x: torch.ones_like(x, device="cpu") + x.new_zeros(3, device="cpu"),
    "round_trip": lambda x: x.cpu().sin().to(x) * x,
    "type_as": lambda x: HOST.type_as(x) * x,
    "to_host_as_float": lambda x: x.to("cpu", torch.float32).double(),
    "copy_to_host": lambda x: torch.empty(3).copy_(x),
    "copy_to_device": lambda x: torch.empty(2, 3, device="cuda").copy_(x.cpu()),
    "non_blocking": lambda x: x.cpu().to("cuda", non_blocking=True),
    "python_number": lambda x: x * x.detach().max().item(),
    "one_hot": lambda x: F.one_hot(x.argmax(), 3) * x,
    "split_at_host_tensor": lambda x: x.tensor_split(torch.tensor([1]))[1],
    "repeat": lambda x: (
        x.repeat_interleave(2) + x.repeat_interleave(torch.tensor([1, 2, 3]).cuda())
    ),
}
REFUSED = {
    "add": lambda x: x + HOST,
    "scalar_on_device": lambda x: x.sum() * HOST,
    "in_place": lambda x: HOST.clone().add_(x),
    "in_place_on_scalar": lambda x: TWO.clone().add_(x.sum()),
    "out": lambda x: torch.sin(x.detach(), out=torch.empty(3)),
    "dot": lambda x: x @ HOST,
    "cat": lambda x: torch.cat([x, HOST]),
    "stack": lambda x: torch.stack([x.sum(), TWO]),
    "where": lambda x: torch.where(MASK, x, 0),
    "gather": lambda x: x.gather(0, INDEX),
    "index_select": lambda x: x.index_select(0, INDEX),
    "masked_fill": lambda x: x.masked_fill(MASK, 0),
    "masked_select": lambda x: x.masked_select(MASK),
    "host_table": lambda x: HOST[x.argsort()],
    "host_table_at_mask": lambda x: HOST[x > 0].sum(),
    "write_host_values": lambda x: written(x, INDEX, HOST[:2]),
    "large": lambda x: x.repeat(1_500_000).float() + torch.ones(4_500_000, dtype=torch.float32),
}


def same(got, want):
    assert got.device == want.device
    check(got.detach().cpu(), want.detach().cpu())


@pytest.mark.parametrize("fn", MIXING.values(), ids=MIXING)
def test_operands_on_the_cpu_and_on_the_gpu(fn):
    xs = torch.rand(4, 3, device="cuda") * torch.tensor([1, -1, 1], device="cuda")
    same(plait.vmap(fn)(xs), loop(fn, xs))
    compiled = plait.compile(fn, "aten")
    for x in xs[:2]:
        same(compiled(x), fn(x))
    if fn(xs[0].clone().requires_grad_()).requires_grad:
        want = loop(derivative(fn), xs)
        for jacobian in plait.jacrev, plait.jacfwd:
            check(plait.vmap(jacobian(fn))(xs).cpu(), want.cpu())
        same(plait.grad(lambda x: fn(x).sum())(xs[0]), derivative(lambda x: fn(x).sum())(xs[0]))


@pytest.mark.parametrize("fn", REFUSED.values(), ids=REFUSED)
def test_two_devices_raise_as_in_eager_code(fn):
    xs = torch.randn(2, 3, device="cuda")
    for call in lambda xs: fn(xs[0]), plait.vmap(fn), plait.compile(lambda xs: fn(xs[0]), "aten"):
        with pytest.raises(RuntimeError, match="device"):
            call(xs)


def test_a_large_copy_lies_where_its_target_does():
    x = torch.ones(1, 4_500_000, dtype=torch.uint8, device="cuda")
    assert plait.vmap(lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x))(x).is_cpu


def test_the_default_device_is_guarded():
    compiled = plait.compile(lambda x: (torch.ones(2), torch.tensor([x[0], x[1]])), "aten")
    for device in "cpu", "cuda", "cpu":
        with torch.device(device):
            assert [y.device.type for y in compiled(HOST)] == [device, device]


@pytest.mark.two_gpus
@pytest.mark.parametrize("transform", [plait.vmap, lambda fn: plait.compile(fn, "aten")])
def test_a_device_without_an_index_is_the_current_one(transform):
    def fn(x):
        return x.cuda(), torch.ones(2, device="cuda"), torch.tensor([1.0], device="cuda")

    call = transform(fn)
    for index in 0, 0, 1, 0:
        with torch.cuda.device(index):
            assert [y.device.index for y in call(HOST)] == [index] * 3


@pytest.mark.two_gpus
def test_a_function_on_two_gpus():
    def fn(x):
        return (x.to("cuda:1").sin() * TWO).sum()

    xs = torch.randn(4, 3, device="cuda:0")
    same(plait.compile(plait.vmap(plait.grad(fn)))(xs), 2 * xs.cos())
    with pytest.raises(RuntimeError, match="same device"):
        plait.vmap(lambda x: x + x.to("cuda:1"))(xs)


def with_if(x):
    return x.sin() if x.sum() > 0 else x.cos()


def with_storage(x):
    x.data_ptr()
    return x * torch.arange(3)


class Untraceable(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: with_storage(x))
    backward = staticmethod(lambda ctx, g: g * torch.arange(3, device=g.device))


@pytest.mark.filterwarnings("ignore:.*(needs real tensors|cannot look inside)")
@pytest.mark.parametrize("fn", [with_if, with_storage, Untraceable.apply])
def test_fallbacks_when_the_gpu_is_the_default_device(fn):
    with torch.device("cuda"):
        xs = torch.randn(6, 3)
        check(plait.vmap(fn)(xs), loop(fn, xs))
        check(plait.vmap(plait.jacrev(fn))(xs), loop(derivative(fn), xs))


def test_the_cpus_tensors_stay_there_when_the_gpu_is_the_default_device():
    matrix = torch.eye(3).to_sparse()
    with torch.device("cuda"):
        assert plait.sparse_jacobian(torch.sin)(HOST).is_cpu
        check(plait.vmap(lambda x: matrix @ x)(HOST[None]), HOST[None])
        check(plait.compile(plait.vmap(plait.grad(torch.prod)))(HOST[None]), 6 / HOST[None])


def test_an_encoder_takes_no_fast_path_with_a_default_device():
    with torch.device("cuda"), torch.no_grad():
        layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        encoder, xs = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 1, 3, 4)
        padding = torch.tensor([[False, False, True]])

        def fn(x):
            return encoder(x, src_key_padding_mask=padding)

        check(plait.vmap(fn)(xs), loop(fn, xs))
