"""The operators that only CUDA has, against plain PyTorch and, on a GPU, against their kernels."""

import math
from functools import partial

import pretend_cuda
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracles import check, derivative, loop
from torch import nn

import plait

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a slow fallback warns


def by_autograd(fn):
    """The gradient by PyTorch's backward operators."""
    return lambda x: torch.autograd.grad(fn(x := x.detach().requires_grad_()), x)[0]


def scalar(fn):
    return lambda x: fn(x).sin().sum()


def heads(x):
    """Queries at 3 positions, and keys and values at 8, from an `x` of shape (1, 2, 8, 8)."""
    return x[:, :, :3], x.cos(), x.flip(2)


def bias(x):
    return x[:, :, 3:6].contiguous()


def attention(x, diagonal=8, has_bias=False):
    query, key, value = heads(x)
    scores = query @ key.mT / math.sqrt(8) + (bias(x) if has_bias else 0)
    is_hidden = torch.ones(3, 8, dtype=torch.bool, device=x.device).triu(diagonal + 1)
    return scores.masked_fill(is_hidden, -math.inf).softmax(-1) @ value


def by_position(operator, *settings):
    def attend(x):
        inputs = [y.transpose(1, 2).contiguous() for y in heads(x)]
        return operator(*inputs, *settings)[0].transpose(1, 2)

    return attend


flash, cudnn = aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_cudnn_attention
efficient = aten._scaled_dot_product_efficient_attention
first_key, last_key = partial(attention, diagonal=0), partial(attention, diagonal=5)
# Each row has the operator, and the same function from operators that the CPU has.
ATTENTIONS = {
    "flash": (lambda x: flash(*heads(x))[0], attention),
    "flash_causal": (lambda x: flash(*heads(x), is_causal=True)[0], last_key),
    "efficient_causal": (lambda x: efficient(*heads(x), None, True, 0.0, True)[0], first_key),
    "efficient_bias": (
        lambda x: efficient(*heads(x), bias(x), True)[0],
        partial(attention, has_bias=True),
    ),
    "cudnn_causal": (lambda x: cudnn(*heads(x), None, True, 0.0, True)[0], first_key),
    "flash_by_position": (
        by_position(aten._flash_attention_forward, None, None, 3, 8, 0.0, True, False),
        last_key,
    ),
    "efficient_by_position": (
        by_position(aten._efficient_attention_forward, *[None] * 5, 0.0, 2, True),
        last_key,
    ),
}


def grid(x):
    return x[..., :2].sin()


def kernel(x):
    return x[0, :, None, :3, :3].expand(2, 2, 3, 3).contiguous()


def theta(x):
    return x[:, 0, :2, :3].contiguous()


def statistics(x):
    return x[0, :, 0, 0].contiguous(), x[0, :, 0, 1].contiguous(), None, None


def frames(x):
    return x[0].transpose(0, 1).log_softmax(-1)


LABELS = torch.tensor([1, 2, 2, 3, 1], dtype=torch.int32), [8, 8], [3, 2]
WINDOW = [1, 1], [2, 1], [1, 1]
OTHERS = {
    "grid_sampler": (
        lambda x: aten.cudnn_grid_sampler(x, grid(x)),
        lambda x: F.grid_sample(x, grid(x), align_corners=True),
    ),
    "affine_grid": (
        lambda x: aten.cudnn_affine_grid_generator(theta(x), 1, 2, 3, 4),
        lambda x: F.affine_grid(theta(x), [1, 2, 3, 4], align_corners=True),
    ),
    "batch_norm": (
        lambda x: aten.cudnn_batch_norm(x, *statistics(x), True, 0.1, 1e-4)[0],
        lambda x: torch.native_batch_norm(x, *statistics(x), True, 0.1, 1e-4)[0],
    ),
    "rms_norm": (
        lambda x: aten._fused_rms_norm(x, [8], x[0, 0, 0], 1e-4)[0],
        lambda x: x * x[0, 0, 0] * (x.square().mean(-1, keepdim=True) + 1e-4).rsqrt(),
    ),
    "convolution": (
        lambda x: aten.cudnn_convolution(x, kernel(x), *WINDOW, 1, False, False, False),
        lambda x: F.conv2d(x, kernel(x), None, [2, 1], 1),
    ),
    "transposed_convolution": (
        lambda x: aten.cudnn_convolution_transpose(
            x, kernel(x), [1, 1], [1, 0], *WINDOW[1:], 1, False, False, False
        ),
        lambda x: F.conv_transpose2d(x, kernel(x), None, [2, 1], 1, [1, 0]),
    ),
    "cudnn_ctc": (
        lambda x: aten._cudnn_ctc_loss(frames(x), *LABELS, 0, True, False)[0],
        lambda x: F.ctc_loss(frames(x), *LABELS, reduction="none"),
    ),
    "ctc": (lambda x: F.ctc_loss(frames(x), *LABELS, reduction="none"),) * 2,
}
ALL = ATTENTIONS | OTHERS


@pytest.mark.parametrize(("operator", "reference"), ALL.values(), ids=ALL)
def test_an_operator_and_its_backward_are_batched(operator, reference):
    xs = torch.randn(2, 1, 2, 8, 8)
    check(plait.vmap(operator)(xs.cuda()).cpu(), loop(reference, xs))
    for gradient in plait.grad(scalar(operator)), by_autograd(scalar(operator)):
        check(plait.vmap(gradient)(xs.cuda()).cpu(), loop(derivative(scalar(reference)), xs))


@pytest.mark.parametrize(("operator", "reference"), ALL.values(), ids=ALL)
def test_an_operator_has_a_second_derivative(operator, reference):
    (x, v), slope, step = torch.randn(2, 1, 2, 8, 8), by_autograd(scalar(reference)), 1e-7
    got = plait.jvp(plait.grad(scalar(operator)), (x.cuda(),), (v.cuda(),))[1]
    check(got.cpu(), (slope(x + step * v) - slope(x - step * v)) / (2 * step), tol=1e-4)


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ALL)
def test_a_rule_agrees_with_the_kernel(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if name in ATTENTIONS and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("fused attention needs compute capability 8.0")
    dtype, tol = (torch.float16, 5e-2) if name in ATTENTIONS else (torch.float32, 2e-2)
    operator, xs = ALL[name][0], torch.randn(2, 1, 2, 8, 8, device="cuda", dtype=dtype)
    check(plait.vmap(operator)(xs), loop(operator, xs), tol)
    # The backward operator gets what the real kernel saved.
    y = operator(x := xs[0].requires_grad_())
    seeds = torch.randn(2, *y.shape, device="cuda", dtype=dtype)
    pullback = lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0]  # noqa: E731
    check(plait.vmap(pullback)(seeds), loop(pullback, seeds), tol)


@pytest.mark.parametrize("name", ["flash", "efficient"])
def test_the_backward_of_an_attention_drops_what_its_forward_dropped(name):
    def gradients(x):
        x = x.detach().requires_grad_()
        y = flash(*heads(x), 0.5) if name == "flash" else efficient(*heads(x), None, True, 0.5)
        return y[0].sin().sum(), x

    x = torch.randn(1, 2, 8, 8, device="cuda")
    torch.manual_seed(1)
    got = plait.vmap(lambda x: torch.autograd.grad(*gradients(x))[0], randomness="same")(x[None])

    def dropped(x):
        query, key, value = heads(x)
        return (
            torch.native_dropout((query @ key.mT / math.sqrt(8)).softmax(-1), 0.5, True)[0] @ value
        )

    torch.manual_seed(1)
    check(got[0], by_autograd(scalar(dropped))(x))


def test_the_heads_of_an_attention_can_be_merged_with_view():
    def merged(x):
        query = x.view(1, 4, 2, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(query, query, query).transpose(1, 2).view(1, 4, 16)

    xs = torch.randn(3, 1, 4, 16, dtype=torch.float32)
    check(plait.vmap(merged)(xs.cuda()).cpu(), loop(merged, xs), tol=1e-4)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("kind", [None, 0, 1, 2])
def test_the_fused_encoder_layer_is_batched(kind, norm_first):
    shapes = [(12, 4), 12, (4, 4), 4], [4, 4, 4, 4, (6, 4), 6, (4, 6), 4]
    projections, weights = ([torch.randn(shape) for shape in part] for part in shapes)
    mask = None if kind is None else torch.rand([(3, 3), (2, 3), (2, 2, 3, 3)][kind]) < 0.5
    mask = None if kind is None else mask.index_fill(-1, torch.tensor(0), False)

    def layers(x):
        first, rest, hidden = plait.tree.map(
            lambda y: y if y is None else y.to(x.device), (projections, weights, mask)
        )
        y = torch._transformer_encoder_layer_fwd(
            x, 4, 2, *first, norm_first, norm_first, 1e-5, *rest, hidden, kind
        )
        return torch.cat(
            torch._native_multi_head_attention(y, x, x, 4, 2, *first, hidden, True, True, kind), -1
        )

    xs = torch.randn(2, 2, 3, 4)
    check(plait.vmap(layers)(xs.cuda()).cpu(), loop(layers, xs))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_lengths_of_ctc_may_lie_on_either_device(device):
    def loss(x, device="cpu"):
        return F.ctc_loss(frames(x), LABELS[0], *torch.tensor(LABELS[1:], device=device))

    xs = torch.randn(2, 1, 2, 8, 8)
    got = plait.vmap(plait.grad(partial(loss, device=device)))(xs.cuda())
    check(got.cpu(), loop(derivative(loss), xs))


def test_a_product_with_a_wider_result():
    a = torch.randn(2, 3, 3, device="cuda", dtype=torch.float16)
    got = plait.vmap(lambda a: torch.addmm(a[0], a, a, out_dtype=torch.float32, beta=2))(a)
    check(got, a.float() @ a.float() + 2 * a[:, :1].float(), tol=1e-4)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_sync_batch_norm_has_second_derivatives_and_updates_its_statistics(one_rank):
    device = "cpu" if pretend_cuda.is_installed() else "cuda"  # Gloo needs a real one
    plain, x = nn.BatchNorm1d(2), torch.randn(3, 2, 2)
    nn.init.normal_(plain.weight)
    state = [y.to(device, copy=True) for y in list(plain.state_dict().values())[:4]]

    def synchronised(x):
        return nn.modules._functions.SyncBatchNorm.apply(x, *state, 1e-5, 0.1, one_rank, 1)

    got = plait.jacrev(plait.grad(scalar(synchronised)))(x.to(device))
    check(got.cpu(), derivative(scalar(plain), 2)(x))
    check([y.cpu() for y in state[2:]], [plain.running_mean, plain.running_var])


def test_the_operators_of_sync_batch_norm_combine_two_ranks():
    def by_ranks(x, grad, weight):
        parts, counts = x.split([1, 3]), x.new_tensor([2.0, 6.0])
        means, scales = map(torch.stack, zip(*[torch.batch_norm_stats(y, 1e-3) for y in parts]))
        running = x.new_zeros(2), x.new_ones(2)
        saved = torch.batch_norm_gather_stats_with_counts(
            x, means, scales, *running, 0.3, 1e-3, counts
        )
        *sums, by_weight, by_bias = torch.batch_norm_backward_reduce(
            grad, x, *saved, weight, *[True] * 3
        )
        by_input = torch.batch_norm_backward_elemt(grad, x, *saved, weight, *sums, counts.int())
        return (
            torch.batch_norm_elemt(x, weight, weight, *saved, 1e-3),
            by_input,
            by_weight + by_bias,
            *running,
        )

    (xs, grads), weights = torch.randn(2, 3, 4, 2, 2), torch.randn(3, 2)
    got = plait.vmap(by_ranks)(xs.cuda(), grads.cuda(), weights.cuda())
    x, weight, running = (
        xs[1].requires_grad_(),
        weights[1].requires_grad_(),
        (torch.zeros(2), torch.ones(2)),
    )
    y = F.batch_norm(x, *running, weight, weight, True, 0.3, 1e-3)
    check([z[1].cpu() for z in got], [y, *torch.autograd.grad(y, [x, weight], grads[1]), *running])


def test_record_stream_is_accepted():
    def recorded(x):
        y = x.sin()
        y.record_stream(torch.accelerator.current_stream())
        return y

    xs = torch.randn(3, 2, device="cuda")
    check(plait.vmap(recorded)(xs), xs.sin())


def test_pinned_memory_inside_a_transform():
    xs = torch.randn(3, 2)
    moved = plait.vmap(plait.grad(lambda x: x.pin_memory().cuda(non_blocking=True).sin().sum()))
    check(moved(xs), xs.cos())
