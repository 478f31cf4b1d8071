"""Code that needs real tensors: NumPy, SciPy, pointers, `torch.library` and TorchScript."""

import ctypes

import functions as fs
import numpy as np
import pytest
import torch
from nestings import check_derivatives, check_outer_autograd
from oracles import check, derivative, loop
from torch import Tensor, nn
from torch.library import custom_op

import plait
from plait import grad, jacfwd, jacrev, vmap

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow", "ignore:`torch.jit")


@custom_op("plait_tests::wave", mutates_args=())
def wave(x: Tensor, phase: float = 0.0) -> Tensor:
    return torch.from_numpy(np.sin(x.numpy(force=True) + phase))


def _remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.phase = inputs[1]


wave.register_autograd(
    lambda ctx, cotangent: (2 * cotangent * wave(*ctx.saved_tensors, ctx.phase + 1), None),
    setup_context=_remember,
)


@custom_op("plait_tests::product", mutates_args=())
def product(xs: list[Tensor], *, scale: int) -> Tensor:
    return scale * xs[0] * xs[1]


product.register_autograd(
    lambda ctx, cotangent: [cotangent * x.sin() for x in ctx.saved_tensors],
    setup_context=lambda ctx, inputs, keyword_only_inputs, output: ctx.save_for_backward(
        *inputs[0]
    ),
)


@custom_op("plait_tests::fill", mutates_args=["out"])
def fill(x: Tensor, out: Tensor) -> None:
    out.numpy()[:] = np.sort(x.numpy())


def sorted_into_buffer(x):
    buffer = torch.empty(3)
    fill(x.detach(), buffer)
    return buffer * x


def through_pointer(x):
    constant, result = x.detach().contiguous(), torch.empty(3)
    ctypes.memmove(result.data_ptr(), constant.data_ptr(), 24)
    return result * x.sin()


def written_by_numpy(x):
    result = torch.zeros(3)
    result.numpy()[1:] = x.detach().numpy()[:2]
    return result * x.sin()


def _script(x):
    return (x * x.sigmoid() + x.tanh()).sin() * x


def warmed(scripted):
    """After a few calls, TorchScript differentiates whole subgraphs itself."""
    for _ in range(4):
        scripted(torch.randn(3, requires_grad=True)).sum().backward()
    return scripted


KERNELS = {
    "custom_op": lambda: wave,
    "packet": lambda: lambda x: torch.ops.plait_tests.wave(x, phase=0.5),
    "list_and_keyword": lambda: lambda x: product([x, x.cos()], scale=2),
    "mutating_op": lambda: sorted_into_buffer,
    "bare_numpy": lambda: lambda x: x.sin() * torch.tensor(np.sort(x.detach().numpy())),
    "bare_pointer": lambda: through_pointer,
    "write_by_numpy": lambda: written_by_numpy,
    "script": lambda: torch.jit.script(_script),
    "warm_script": lambda: warmed(torch.jit.script(_script)),
    "warm_script_module": lambda: warmed(
        torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Sigmoid(), nn.Tanh()))
    ),
    "traced_script": lambda: warmed(torch.jit.trace(_script, torch.randn(3))),
}


@pytest.mark.parametrize("backend", [None, "aten"])
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sweep
def test_two_orders(name, backend):
    kernel = KERNELS[name]()

    def fn(x):
        return kernel(x * x.roll(1)).sin()

    for order in 0, 1, 2:
        check_derivatives(fn, order, backend)
    for order in 1, 2:
        check_outer_autograd(fn, order, backend)


def test_warm_script_in_a_backward():
    script = warmed(torch.jit.script(_script))

    class Scripted(fs.Once):
        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * script(*ctx.saved_tensors)

    check_derivatives(Scripted.apply, 2)


def test_objects_that_a_kernel_returns_are_each_examples_own():
    class Slopes(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sin(), np.exp(x.numpy(force=True))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.slopes = output[1]

        @staticmethod
        def backward(ctx, cotangent, _):
            return cotangent * torch.from_numpy(ctx.slopes)

    def fn(x):
        y, slopes = Slopes.apply(x)
        return y * slopes.sum()

    check_derivatives(fn, 1)


def test_scipy_solver_with_implicit_derivatives():
    optimize = pytest.importorskip("scipy.optimize")

    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            roots = [
                optimize.brentq(lambda r, b=b: r**3 + r - b, -9, 9) for b in a.numpy(force=True)
            ]
            ctx.save_for_backward(root := torch.tensor(roots))
            return root

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent / (3 * ctx.saved_tensors[0] ** 2 + 1)

    check_derivatives(Root.apply, 2, "native")


@pytest.mark.filterwarnings("error")
def test_registered_vmap_rule_keeps_the_batch_whole():
    @custom_op("plait_tests::batched", mutates_args=())
    def batched(x: Tensor) -> Tensor:
        shapes.append(tuple(x.shape))
        return torch.from_numpy(np.exp(x.numpy()))

    shapes, batch = [], torch.randn(7, 2)
    batched.register_vmap(lambda info, in_dims, x: (batched(x), in_dims[0]))
    check(vmap(batched)(batch), batch.exp())
    assert shapes[-1] == (7, 2) and len(shapes) < 7


def test_rows_of_a_jacobian_share_one_forward():
    class Counted(fs.NumpyBackward):
        @staticmethod
        def forward(ctx, x):
            calls.append(x.data_ptr())
            return fs.NumpyBackward.forward(ctx, x)

    x = torch.randn(40)
    for mode in jacrev, jacfwd:
        calls = []
        got = mode(Counted.apply)(x)
        assert len(calls) <= 3
        check(got, derivative(Counted.apply)(x))


@pytest.mark.parametrize("function", [fs.NumpyBackward, fs.HalfHidden, fs.Once])
def test_forward_mode_of_complex_kernels_is_the_adjoint(function):
    z, tangent, cotangent = torch.randn(3, 3, dtype=torch.complex128)
    pushed = plait.jvp(function.apply, (z,), (tangent,))[1]
    (pulled,) = torch.autograd.grad(function.apply(z.requires_grad_()), z, cotangent)
    check(torch.vdot(cotangent, pushed).real, torch.vdot(pulled, tangent).real)


def test_kernel_never_writes_to_the_callers_tensor_twice():
    x = torch.randn(2, 3)
    want = x.tanh()
    check(vmap(fs.NumpyDirty.apply)(x), want)
    check(x, want)


def test_loop_warns_and_names_the_kernel():
    with pytest.warns(UserWarning, match=r"(?s)inside plait_tests::product.*test_kernels.py"):
        vmap(lambda x: product([x, x], scale=3))(torch.ones(2, 3))


def test_empty_batch():
    assert vmap(jacrev(wave))(torch.ones(0, 3)).shape == (0, 3, 3)


def test_shape_that_depends_on_values():
    @custom_op("plait_tests::positive", mutates_args=())
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    def total(x):
        return positive(x).sum()

    batch = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    check(vmap(total)(batch), loop(total, batch))
    compiled = plait.compile(total, "aten")
    check(loop(compiled, batch), loop(total, batch))


def test_operator_with_no_derivative_is_named():
    @custom_op("plait_tests::plain", mutates_args=())
    def plain(x: Tensor) -> Tensor:
        return x.clone()

    for mode in jacrev, jacfwd:
        with pytest.raises(RuntimeError, match=r"plait_tests.*plain"):
            mode(plain)(torch.ones(2))


def test_kernel_that_closes_over_a_traced_tensor():
    def fn(x, scale):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return torch.from_numpy(x.numpy(force=True) * scale.numpy())

            @staticmethod
            def backward(ctx, cotangent):
                return cotangent * scale

        return Scaled.apply(x).sum()

    xs, scales = torch.randn(2, 2, 3)
    check(vmap(grad(fn))(xs, scales), scales)


def test_cache_filled_by_a_function_that_raised_is_still_good():
    def failing(x):
        fs.off_diagonal(4)
        raise KeyError

    fs.off_diagonal.cache_clear()
    with pytest.raises(KeyError):
        vmap(grad(failing))(torch.ones(2))
    assert fs.off_diagonal(4).sum() == 12


@pytest.mark.parametrize("transform", [vmap, jacrev])
def test_kernel_with_a_generator_of_its_own_is_reported(transform):
    generator = np.random.default_rng(0)
    plait.ir.warn_once.cache_clear()

    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.numpy(force=True) * generator.random(x.shape))

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent

    with pytest.warns(UserWarning, match=r"(?s)Noisy gave other results.*test_kernels.py"):
        transform(Noisy.apply)(torch.ones(2, 3))
