"""A backward pass that calls a module again sees the weights that `functional_call` gave it."""

import gc
import warnings
import weakref

import pytest
import torch
from oracles import check, derivative
from torch import nn
from torch.autograd import Function, forward_ad
from torch.utils.checkpoint import checkpoint

import plait
from plait import functional_call, grad, jacfwd, vmap

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")


class Adjoint(Function):
    """Is given the weights, and reads a value in its backward, as an adaptive solver does."""

    @staticmethod
    def forward(ctx, layer, x, *weights):
        ctx.layer, ctx.x, ctx.weights = layer, x.detach(), weights
        return layer(x)

    @staticmethod
    def backward(ctx, cotangent):
        assert cotangent.isfinite().all()
        with torch.enable_grad():
            inputs = [ctx.x.clone().requires_grad_(), *ctx.weights]
            live = [x for x in inputs if x.requires_grad]
            found = iter(torch.autograd.grad(ctx.layer(inputs[0]), live, cotangent))
        return None, *[next(found) if x.requires_grad else None for x in inputs]


class Reversible(Function):
    """Is not given the weights, which get their gradients from a nested `backward()`."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            x = ctx.x.clone().requires_grad_()
            ctx.layer(x).backward(cotangent)
        return None, x.grad


def needing_real_tensors(x):
    return x * bool(x.data_ptr())


CALLS = {
    "adjoint": lambda layer, x: Adjoint.apply(layer, x, *layer.parameters()),
    "reversible": Reversible.apply,
    "twice": lambda layer, x: Reversible.apply(layer, layer(Reversible.apply(layer, x))),
    "nested": lambda layer, x: Reversible.apply(lambda x: Reversible.apply(layer, x), x),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "eager_reentrant": lambda layer, x: CALLS["reentrant"](layer, needing_real_tensors(x)),
    "eager_checkpoint": lambda layer, x: CALLS["checkpoint"](layer, needing_real_tensors(x)),
}


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.first = call, nn.Linear(3, 3)
        self.layer = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        return self.call(self.layer, self.first(x)).sin().sum()


def by_backward(model, batch):
    """Each example's gradients, by a loop that calls `backward()`."""
    rows = []
    for x in batch:
        model(x).backward()
        rows.append({k: w * 0 if w.grad is None else w.grad for k, w in model.named_parameters()})
        model.zero_grad()
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def check_per_example_gradients(model, other, batch, tol=1e-7):
    weights = {name: w.detach() for name, w in other.named_parameters()}
    slopes = vmap(grad(lambda w, x: functional_call(model, w, x)), (None, 0))
    want = by_backward(other, batch)
    check(slopes(weights, batch), want, tol)
    check(plait.compile(slopes, "aten")(weights, batch), want, tol)
    assert all(w.grad is None for w in (*model.parameters(), *weights.values()))


@pytest.mark.parametrize("name", CALLS)
def test_per_example_gradients(name):
    check_per_example_gradients(Net(CALLS[name]), Net(CALLS[name]), torch.randn(2, 3))


@pytest.mark.parametrize(
    "mode", [grad, jacfwd, lambda f: lambda w: plait.vjp(f, w)[1](torch.ones(()))[0]]
)
@pytest.mark.parametrize("name", CALLS)
def test_one_weight_that_only_the_inner_call_uses(name, mode):
    model, x = Net(CALLS[name]), torch.randn(3)
    want = by_backward(model, x[None])["layer.0.weight"][0]
    weight = model.layer[0].weight.detach().clone().requires_grad_()
    model.layer[0].weight.data.zero_()
    check(mode(lambda w: functional_call(model, {"layer.0.weight": w}, x))(weight), want)
    assert all(w.grad is None for w in (*model.parameters(), weight))


@pytest.mark.parametrize("name", CALLS)
def test_input_gradient_with_other_constant_weights(name):
    model, other, x = Net(CALLS[name]), Net(CALLS[name]), torch.randn(3, requires_grad=True)
    other(x).backward()
    weights = {name: w.detach() for name, w in other.named_parameters()}
    check(grad(lambda x: functional_call(model, weights, x))(x.detach()), x.grad)


@pytest.mark.parametrize("place", [lambda f: f, vmap])
@pytest.mark.parametrize("name", CALLS)
def test_backward_after_make_functional(name, place):
    model, batch = Net(CALLS[name]), torch.randn(2, 3)
    fn, weights = plait.make_functional(model)
    place(lambda x: fn(weights, x))(batch).sum().backward()
    check([w.grad for w in weights], [g.sum(0) for g in by_backward(model, batch).values()])


@pytest.mark.parametrize("name", ["adjoint", "reversible", "eager_checkpoint"])
def test_training_an_ensemble(name):
    models, x = [Net(CALLS[name]) for _ in range(2)], torch.randn(3)
    weights, _ = plait.stack_module_state(models)
    vmap(lambda w: functional_call(models[0], w, x))(weights).sum().backward()
    rows = [by_backward(model, x[None]) for model in models]
    for key, w in weights.items():
        check(w.grad, torch.cat([row[key] for row in rows]))


@pytest.mark.parametrize("outer", [jacfwd, plait.jacrev])
def test_gradient_from_a_nested_backward_has_no_derivative(outer):
    model, x = Net(Reversible.apply), torch.randn(3)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        outer(grad(lambda b: functional_call(model, {"layer.0.bias": b}, x)))(torch.randn(3))


class InNumpy(Function):
    """A kernel that gets its matrix from the function `read`."""

    @staticmethod
    def forward(ctx, x, read):
        ctx.matrix = torch.tensor(read().numpy(force=True))
        return torch.from_numpy(read().numpy(force=True) @ x.numpy(force=True))

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent @ ctx.matrix, None


@pytest.mark.parametrize("reads_module", [True, False])
def test_kernel_runs_eagerly_only_if_it_can_reach_the_module(reads_module):
    def call(layer, x):
        return InNumpy.apply(x, (lambda: layer[0].weight) if reads_module else lambda: matrix)

    model, matrix, x = Net(call), torch.randn(3, 3), torch.randn(3)
    plait.ir.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = grad(lambda x: functional_call(model, {"layer.0.weight": matrix}, x))(x)
    check(got, derivative(lambda x: (matrix @ model.first(x)).sin().sum())(x))
    assert len(caught) == reads_module


def test_module_is_restored_after_an_error_and_nothing_is_kept_alive():
    model, weight = Net(CALLS["adjoint"]), torch.randn(3, 3, requires_grad=True)
    own = model.layer[0].weight
    gc.disable()
    try:
        loss = functional_call(model, {"layer.0.weight": weight}, torch.randn(3))
        with pytest.raises(AssertionError):
            (loss * torch.nan).backward()
        assert model.layer[0].weight is own
        loss = functional_call(model, {"layer.0.weight": (weight := weight.clone())}, own[0])
        reference = weakref.ref(weight)
        del loss, weight
        assert reference() is None
    finally:
        gc.enable()


class Loss(nn.Module):
    def __init__(self, model, labels):
        super().__init__()
        self.model, self.labels = model.train(), labels

    def forward(self, x):
        return self.model(x[None], labels=self.labels(x)[None]).loss


def test_reformer():
    transformers = pytest.importorskip("transformers")
    config = transformers.ReformerConfig(
        vocab_size=9,
        pad_token_id=None,
        hidden_size=4,
        attention_head_size=2,
        num_attention_heads=2,
        feed_forward_size=4,
        attn_layers=["local"],
        axial_pos_shape=[2, 4],
        axial_pos_embds_dim=[2, 2],
        local_attn_chunk_length=4,
        is_decoder=True,
        use_cache=False,
        hidden_dropout_prob=0.0,
        local_attention_probs_dropout_prob=0.0,
        initializer_range=0.5,
    )
    models = [Loss(transformers.ReformerModelWithLMHead(config), lambda x: x) for _ in range(2)]
    check_per_example_gradients(*models, torch.randint(9, (2, 8)))


def test_wav2vec2():
    transformers = pytest.importorskip("transformers")
    dropouts = "hidden", "activation", "attention", "final"
    config = transformers.Wav2Vec2Config(
        vocab_size=5,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=4,
        conv_dim=(4,),
        conv_stride=(2,),
        conv_kernel=(3,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        initializer_range=0.5,
        **{f"{name}_dropout": 0.0 for name in dropouts},
    )
    labels = torch.tensor([1, 2])
    models = [Loss(transformers.Wav2Vec2ForCTC(config), lambda x: labels).eval() for _ in range(2)]
    # The model computes its loss in float32.
    check_per_example_gradients(*models, torch.randn(2, 16), 1e-5)


def test_eager_fallback_keeps_the_tangent_of_a_dual_tensor():
    x, tangent = torch.randn(2, 3)
    slope = plait.grad_and_value(lambda x: needing_real_tensors(x).sin().sum())
    with forward_ad.dual_level():
        got = [forward_ad.unpack_dual(y).tangent for y in slope(forward_ad.make_dual(x, tangent))]
    check(got, [-x.sin() * tangent, x.cos() @ tangent])
