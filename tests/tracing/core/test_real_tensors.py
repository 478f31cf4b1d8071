"""A fallback to real tensors follows only from a failure of tracing, never from a user's error."""

import pytest
import torch
from torch.testing import assert_close

import plait

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|real tensors|look inside|reads a)")

LOOKALIKES = [
    (ValueError, "config is read-only"),
    # NumPy's and PyTorch's
    (ValueError, "assignment destination is read-only"),
    (RuntimeError, "Cannot access data pointer of Tensor that doesn't have storage"),
    (RuntimeError, ".numpy() is not supported for tensor subclasses."),
    (RuntimeError, "The following operation failed in the TorchScript interpreter."),
    (RuntimeError, "Number of tensors saved during recomputation: 1."),
    (ValueError, "Attempted to use an uninitialized parameter in sin."),
    (RuntimeError, "Can't call numpy() on Tensor that requires grad."),
    (RuntimeError, "a leaf Variable that requires grad is being used in an in-place operation."),
    # plait's
    (RuntimeError, "In a trace, a tensor that shares memory with a NumPy array is read-only."),
    (NotImplementedError, "plait does not support sparse, nested or quantized tensors here."),
    (NotImplementedError, "plait does not support a write through a view of another dtype."),
    (RuntimeError, "dynamic shape: f returns shapes that depend on the values it is given."),
    (RuntimeError, "This tensor may have escaped from a function under vmap"),
    (RuntimeError, "vmap: called random operation while in randomness error mode."),
]


def function_with(**methods):
    methods = {"forward": lambda ctx, x: x * 2, "backward": lambda ctx, g: g * 2} | methods
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("Custom", (torch.autograd.Function,), members).apply


def in_branch(f):
    return plait.vmap(lambda x: plait.cond(x.sum() > 0, f, torch.sum, (x,)))


def in_loop(f):
    return plait.compile(lambda x: plait.scan(lambda c, row: (c + f(row), c), x[0, 0], x))


def in_forward(f):
    return plait.vmap(plait.grad(function_with(forward=lambda ctx, x: f(x))))


def in_vmap_rule(f):
    methods = {"forward": lambda x: x * 2, "setup_context": lambda *_: None}
    return plait.vmap(function_with(**methods, vmap=lambda info, in_dims, x: f(x)))


def in_hook(f):
    def through_the_engine(x):
        y = x.sin()
        y.register_hook(f)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum()

    return plait.grad(through_the_engine)


def in_custom_op(f):
    @torch.library.custom_op("plait_fallbacks::failing", mutates_args=())
    def failing(x: torch.Tensor) -> torch.Tensor:
        return f(x)

    return plait.vmap(failing)


PLACES = [
    *(plait.grad, plait.jacfwd, plait.vmap, plait.compile),
    *(in_branch, in_loop, in_forward, in_vmap_rule, in_hook, in_custom_op),
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("kind", "text"), LOOKALIKES)
def test_a_users_error_comes_out_after_one_run(kind, text, place):
    raised = []

    def failing(x):
        raised.append(kind(text))
        raise raised[-1]

    with pytest.raises(kind) as caught:
        place(failing)(torch.ones(2, 3))
    assert raised == [caught.value]


calls = []


@torch.jit.ignore
def refuse(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    raise RuntimeError("Cannot access data pointer of Tensor that doesn't have storage")


@torch.jit.ignore
def sine_by_numpy(x: torch.Tensor) -> torch.Tensor:
    return x.sin().detach().new_tensor(x.sin().numpy())


def call_refuse(x):
    return refuse(x)


def call_sine_by_numpy(x):
    return sine_by_numpy(x)


def refuse_vectors(x):
    if x.dim() > 0:
        raise ValueError("assignment destination is read-only")
    return x


@pytest.mark.parametrize("transform", [plait.grad, plait.vmap, plait.compile])
@pytest.mark.parametrize(("function", "count"), [(call_refuse, 2), (refuse_vectors, 1)])
def test_a_users_error_crosses_torchscript_as_in_eager_code(function, count, transform):
    script, x = torch.jit.script(function), torch.ones(2, 3)
    with pytest.raises((RuntimeError, torch.jit.Error)) as eager:
        script(x)
    calls.clear()
    with pytest.raises(eager.type, match=r"data pointer|read-only"):
        transform(lambda x: calls.append(None) or script(x))(x)
    assert len(calls) == count


def test_plaits_error_crosses_torchscript():
    x = torch.randn(2, 3)
    assert_close(plait.vmap(torch.jit.script(call_sine_by_numpy))(x), x.sin())


def test_plaits_error_crosses_autograds_engine():
    def reshaping(gradient):
        scratch.resize_(3).copy_(gradient)

    def slope(x):
        y = x.requires_grad_().sin()
        y.register_hook(reshaping)
        return torch.autograd.grad((y * y).sum(), x)[0]

    scratch, x = torch.zeros(0), torch.randn(2, 3)
    assert_close(plait.vmap(slope)(x), (2 * x).sin())
    assert_close(scratch, 2 * x[-1].sin())


def write_to_array(x):
    x.numpy()[0] = 0


def reshape_data(x):
    x.data = x.data[1:]


@pytest.mark.parametrize("quote", [str, repr, lambda error: str(error).splitlines()[0]])
@pytest.mark.parametrize("change", [write_to_array, reshape_data])
def test_a_failure_of_tracing_that_a_library_rewords_still_falls_back(change, quote):
    def wrapping(x):
        try:
            change(y := x * 2)
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(f"in layer 3: {quote(error)}") from error
        return y.sum()

    x = torch.randn(2, 3)
    assert_close(plait.vmap(wrapping)(x), 2 * x[:, 1:].sum(1))


def test_an_operator_that_closes_over_a_tracer_falls_back():
    @torch.library.custom_op("plait_fallbacks::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * scales[-1]

    scales, x = [], torch.randn(2, 3)
    assert_close(plait.vmap(lambda x: scales.append(x.sin()) or scaled(x))(x), x * x.sin())


def saving_square(ctx, x):
    ctx.save_for_backward(x)
    return x * x


@pytest.mark.filterwarnings("error")
def test_a_backward_that_autograd_refuses_is_traced_without_it():
    def backward(ctx, grad):
        return torch.mul(2 * grad, *ctx.saved_tensors, out=torch.empty_like(grad))

    square, x = function_with(forward=saving_square, backward=backward), torch.randn(2, 3)
    assert_close(plait.vmap(plait.grad(lambda x: square(x).sum()))(x), 2 * x)


def test_a_backward_in_numpy_has_no_derivative():
    def backward(ctx, grad):
        return torch.from_numpy(2 * grad.numpy() * ctx.saved_tensors[0].numpy())

    square = function_with(forward=saving_square, backward=backward)
    with pytest.raises(RuntimeError, match="not visible to autograd"):
        plait.jacrev(plait.jacrev(square))(torch.randn(3))


def test_a_vmap_rule_that_draws_gives_way_to_the_traced_forward():
    noisy = function_with(
        forward=lambda x: x + torch.rand_like(x),
        setup_context=lambda *_: None,
        vmap=lambda info, in_dims, x: (x + torch.rand_like(x), 0),
    )
    x, state = torch.zeros(2, 3), torch.get_rng_state()
    got = plait.vmap(noisy, randomness="different")(x)
    torch.set_rng_state(state)
    assert_close(got, torch.rand_like(x))
