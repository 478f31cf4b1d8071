"""The layers of `torch.nn`, and small models made of them, against a loop with autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, finite_difference, loop, weight_grads
from torch import distributions, nn
from torch.nn.utils import rnn

import plait
from plait import functional_call, grad, jacfwd, jacrev, jvp, vmap

pytestmark = pytest.mark.filterwarnings("error:.*no batching rule", "error:vmap.*reads a value")


class Wrapped(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.use(self.layer, x)


def first(layer, x):
    return layer(x)[0]


def packed(layer, x):
    sequences = rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequences)[0], batch_first=True)[0]


def scores(layer, x):
    out = layer(x)
    laws = [
        distributions.Gamma(out.exp(), 2.0),
        distributions.Beta(out.exp(), 1.5),
        distributions.StudentT(3.0, out),
        distributions.MultivariateNormal(out, out.exp().diag() + 0.1),
        distributions.Dirichlet(out.exp()),
    ]
    return sum(law.log_prob(x.softmax(0)).sum() + law.entropy().sum() for law in laws)


def resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=2, hidden_sizes=[2, 3], depths=[1, 1], layer_type="basic"
    )
    return Wrapped(transformers.ResNetForImageClassification(config).eval(), first)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return Wrapped(transformers.GPT2LMHeadModel(config).eval(), first)


def floats(*shape):
    return lambda: torch.randn(3, *shape)


def tokens(*shape):
    return lambda: torch.randint(5, (3, *shape))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 1)


MODELS = {
    "images": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4).eval(),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.GroupNorm(2, 4),
            nn.ConvTranspose2d(4, 2, 2, 2),
            nn.InstanceNorm2d(2, affine=True),
            nn.AdaptiveAvgPool2d((2, 4)),
        ),
        floats(1, 2, 4, 4),
    ),
    "encoder": (encoder, floats(2, 3, 4)),
    "lstm": (lambda: Wrapped(nn.LSTM(2, 2, batch_first=True), first), floats(2, 3, 2)),
    "gru": (lambda: Wrapped(nn.GRU(2, 2, bidirectional=True), first), floats(2, 2)),
    "packed": (lambda: Wrapped(nn.LSTM(2, 3, proj_size=2), packed), floats(3, 2, 2)),
    "embedding": (lambda: nn.Embedding(5, 2), tokens(4)),
    "bags": (lambda: nn.EmbeddingBag(5, 2, mode="max"), tokens(2, 3)),
    "distributions": (lambda: Wrapped(nn.Linear(2, 2), scores), floats(2)),
    "resnet": (resnet, floats(1, 3, 12, 12)),
    "gpt2": (gpt2, tokens(1, 4)),
}


@pytest.fixture(params=MODELS)
def problem(request):
    build, draw = MODELS[request.param]
    net = build()

    def loss(weights, x):
        return functional_call(net, weights, (x,)).sin().sum()

    return loss, {name: w.detach() for name, w in net.named_parameters()}, draw()


def autograd_gradient(loss, weights, x):
    weights = {name: w.detach().requires_grad_() for name, w in weights.items()}
    found = torch.autograd.grad(loss(weights, x), list(weights.values()), materialize_grads=True)
    return torch.cat([g.flatten() for g in found])


def joined(gradients):
    return torch.cat([g.flatten() for g in gradients.values()])


def test_per_example_gradients(problem):
    loss, weights, xs = problem
    got = vmap(lambda x: joined(grad(loss)(weights, x)))(xs)
    check(got, loop(lambda x: autograd_gradient(loss, weights, x), xs))


def test_hessian_vector_product(problem):
    loss, weights, xs = problem
    direction = {name: torch.randn_like(w) for name, w in weights.items()}

    def along(t):
        moved = {name: w + t * direction[name] for name, w in weights.items()}
        return autograd_gradient(loss, moved, xs[0])

    _, got = jvp(lambda w: grad(loss)(w, xs[0]), (weights,), (direction,))
    check(joined(got), finite_difference(along, 0.0, 1.0, 1e-6), 1e-5)


def test_ensemble(problem):
    loss, weights, xs = problem
    members = {name: w + 0.1 * torch.randn(2, *w.shape) for name, w in weights.items()}
    want = loop(lambda i: loss({name: w[i] for name, w in members.items()}, xs[0]), range(2))
    check(vmap(loss, (0, None))(members, xs[0]), want)


def test_single_precision_lstm():
    net, xs = nn.LSTM(2, 3, 2, bidirectional=True).float(), torch.randn(3, 2, 1, 2).float()
    got, want = vmap(net)(xs)[0], loop(lambda x: net(x)[0], xs)
    check(got, want, 1e-5)
    check(weight_grads(got.sum(), net), weight_grads(want.sum(), net), 1e-5)


def standardised(x):
    return (x - x.mean()) / (x.var(correction=0) + 0.1).sqrt()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (3,), eps=0.1),
        lambda x: F.group_norm(x[None], 1, eps=0.1)[0],
        lambda x: F.batch_norm(x[:, None], None, None, training=True, eps=0.1)[:, 0],
        lambda x: F.instance_norm(x[None, None], eps=0.1)[0, 0],
    ],
)
def test_norms_to_third_order(norm):
    x, seed = torch.randn(2, 3)
    want = derivative(lambda x: standardised(x) @ seed, 3)(x)
    for outer in jacrev, jacfwd:
        check(outer(jacrev(jacfwd(lambda x: norm(x) @ seed)))(x), want)


@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile])
# With no momentum, batch norm reads its count of batches into Python.
@pytest.mark.filterwarnings("ignore:compile. Python reads a value")
@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_advance_unseen_by_autograd(wrap, momentum):
    net = nn.BatchNorm1d(2, momentum=momentum)
    twin, xs = copy.deepcopy(net), torch.randn(3, 5, 2)
    earlier, want = net(xs[0]).sin().sum(), twin(xs[0]).sin().sum()
    slope = wrap(grad(lambda x: net(x).sin().sum()))
    for x in xs:
        check(slope(x), derivative(lambda x: twin(x).sin().sum())(x))
    check(dict(net.named_buffers()), dict(twin.named_buffers()))
    check(weight_grads(earlier, net), weight_grads(want, twin))


def test_ensemble_keeps_running_statistics_for_each_member():
    nets, xs = [nn.BatchNorm1d(2) for _ in range(3)], torch.randn(3, 5, 2)
    _, buffers = plait.stack_module_state(nets)
    vmap(lambda buffers, x: functional_call(nets[0], buffers, (x,)))(buffers, xs)
    loop(lambda net, x: net(x), nets, xs)
    check(buffers, plait.stack_module_state(nets)[1])


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.ones(3, 3).triu(1).bool()}],
)
def test_attention_agrees_with_the_fused_kernel(options):
    def attend(x):
        return F.scaled_dot_product_attention(
            x, x[:, :2].sin(), x[:, 2:], enable_gqa=True, **options
        )

    def row(seed):
        return torch.autograd.grad(y, x, seed, retain_graph=True)[0]

    seeds, x = torch.randn(2, 1, 4, 3, 2), torch.randn(1, 4, 3, 2, requires_grad=True)
    y = attend(x)
    check(vmap(attend)(seeds), loop(attend, seeds))
    check(jacfwd(attend)(x), derivative(attend)(x))
    check(vmap(row)(seeds), loop(row, seeds))


@settings(max_examples=40)
@given(
    st.permutations(range(4)),
    st.sampled_from([(2, 3, 5, 4), (1, 3, 5, 4), (2, 3, 5, 6)]),
    st.sampled_from([None, (5, 5), (3, 5, 5), (2, 1, 1, 5)]),
)
def test_attention_has_the_layout_of_eager_code(order, values, mask):
    def attend(key):
        result = F.scaled_dot_product_attention(query, key, value, mask)
        strides.append(result.stride())
        return result

    query = torch.empty_permuted((2, 3, 5, 4), order).normal_()
    value, keys, strides = torch.randn(values), torch.randn(2, 2, 3, 5, 4), []
    mask = mask and torch.randn(mask)
    check(vmap(attend)(keys), loop(attend, keys))
    assert strides[0] == strides[-1]


def test_the_heads_of_an_attention_can_be_merged_with_view():
    def merged(x):
        heads = [part.unflatten(-1, (2, 2)).transpose(1, 2) for part in x.chunk(3, -1)]
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).view(1, -1, 4).sin().sum()

    compiled = plait.compile(vmap(grad(merged)), backend="aten")
    for length in range(3, 9):
        xs = torch.randn(2, 1, length, 12)
        check(compiled(xs), loop(derivative(merged), xs))


def test_fused_attention_called_directly():
    def attend(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, is_causal=True)

    xs = torch.randn(2, 1, 2, 3, 2)
    check(vmap(attend)(xs), tuple(map(torch.stack, zip(*map(attend, xs)))))


@settings(max_examples=40)
@given(
    st.booleans(),
    st.tuples(*[st.integers(1, 3)] * 4),
    st.integers(0, 2),
    st.sampled_from([(0, 0), (0, None), (None, 0)]),
)
def test_convolution_in_every_geometry(transposed, sizes, padding, dims):
    width, stride, dilation, groups = sizes

    def energy(x, w):
        if not transposed:
            return F.conv1d(x, w, None, stride, padding, dilation, groups).sin().sum()
        extra = max(stride, dilation) - 1
        return F.conv_transpose1d(x, w, None, stride, padding, extra, groups, dilation).sin().sum()

    pair = torch.randn(3, 2, 2 * groups, 8), torch.randn(3, 2 * groups, 2, width)
    pair = [x[:1].expand_as(x) if dim is None else x for x, dim in zip(pair, dims)]
    got = vmap(grad(energy, (0, 1)), dims)(*[x[0] if d is None else x for x, d in zip(pair, dims)])
    want = [torch.autograd.functional.jacobian(energy, example) for example in zip(*pair)]
    check(got, tuple(map(torch.stack, zip(*want))))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dim", [0, 1])
def test_autograd_through_weight_norm_is_batched(dim):
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 4), dim=dim)

    def gradients(x):
        found = torch.autograd.grad(layer(x).sin().sum(), list(layer.parameters()))
        return torch.cat([g.flatten() for g in found])

    batch = torch.randn(2, 3)
    torch.testing.assert_close(plait.vmap(gradients)(batch), torch.stack([*map(gradients, batch)]))


@pytest.mark.parametrize(
    "targets", [[[1, 1], [2, -1], [1, 2], [0, 0]], [1, 1, 2, 1, 2]], ids=["padded", "joined"]
)
def test_ctc_has_a_second_derivative(targets):
    def loss(x):  # the third sequence is too short for its labels
        lengths = [4, 3, 1, 2], [2, 1, 2, 0]
        return F.ctc_loss(x.log_softmax(2), torch.tensor(targets), *lengths, zero_infinity=True)

    def slope(x):
        return torch.autograd.grad(loss(x := x.detach().requires_grad_()), x)[0]

    xs, v = torch.randn(2, 4, 4, 3), torch.randn(4, 4, 3)
    want = loop(lambda x: finite_difference(slope, x, v), xs)
    check(plait.vmap(lambda x: plait.hvp(loss, (x,), (v,))[-1])(xs), want)
    check(plait.vmap(plait.grad(lambda x: (plait.grad(loss)(x) * v).sum()))(xs), want)
