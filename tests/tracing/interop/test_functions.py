"""`autograd.Function`: its own rules hold under every transform, at every order."""

import functions as fs
import pytest
import torch
from nestings import check_derivatives, check_outer_autograd
from oracles import check, derivative, loop
from torch.autograd import Function, forward_ad, gradcheck, gradgradcheck

import plait
from plait import grad, jacfwd, jacrev, jvp, vmap

pytestmark = pytest.mark.filterwarnings(
    "ignore:plait cannot look inside", "ignore:.*(batch is split|as plain Python)"
)

ALL = fs.SMOOTH | fs.FIRST_ORDER


def wrapped(fn):
    return lambda x: fn(x * x.roll(1) + x).sin() * x


@pytest.mark.parametrize("backend", [None, "aten"])
@pytest.mark.parametrize("name", ALL)
def test_values_and_first_derivatives(name, backend):
    for order in 0, 1:
        check_derivatives(wrapped(ALL[name]), order, backend)
    check_outer_autograd(ALL[name], 1, backend)


@pytest.mark.parametrize("name", fs.SMOOTH)
def test_second_derivatives(name):
    check_derivatives(wrapped(fs.SMOOTH[name]), 2)
    check_outer_autograd(fs.SMOOTH[name], 2)


@pytest.mark.parametrize("name", ["saved_output", "recursive", "numpy"])
def test_third_derivatives(name):
    check_derivatives(fs.SMOOTH[name], 3)
    check_outer_autograd(fs.SMOOTH[name], 3, "aten")


@pytest.mark.parametrize("name", fs.SMOOTH)
def test_derivatives_outside_vmap_and_compile(name):
    """The compiled trace is made before any derivative is asked for."""
    fn, batch = wrapped(fs.SMOOTH[name]), torch.randn(2, 3)
    mapped = plait.compile(vmap(fn), "aten")
    check(mapped(batch), loop(fn, batch))
    check(jacfwd(mapped)(batch), derivative(lambda xs: loop(fn, xs))(batch))
    want = derivative(lambda xs: loop(fn, xs).sum(), 2)(batch)
    check(plait.hessian(lambda xs: mapped(xs).sum())(batch), want)


@pytest.mark.parametrize("name", ALL)
def test_autograd_inside(name):
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(wrapped(ALL[name])(x).sum(), x)[0]

    batch = torch.randn(3, 3)
    check(vmap(slope)(batch), loop(slope, batch))


@pytest.mark.parametrize("name", ["old_style", "recursive", "numpy", "numpy_forward"])
def test_laplacian_and_control_flow(name):
    def scalar(x):
        return wrapped(fs.SMOOTH[name])(x).sum()

    def stepped(x):
        return plait.scan(lambda carry, _: (fs.SMOOTH[name](carry), ()), x, torch.ones(2))[0]

    batch = torch.randn(3, 3)
    want = loop(lambda x: derivative(scalar, 2)(x).trace(), batch)
    check(vmap(plait.laplacian(scalar))(batch), want)
    check_derivatives(stepped, 1, reference=lambda x: fs.SMOOTH[name](fs.SMOOTH[name](x)))

    def chosen(x):
        return plait.cond(x.sum() > 0, fs.SMOOTH[name], torch.cos, (x,))

    check_derivatives(chosen, 1, reference=lambda x: fs.SMOOTH[name](x) if x.sum() > 0 else x.cos())


@pytest.mark.parametrize("backend", [None, "aten", "native"])
def test_determinant_by_nested_functions_passes_gradcheck(backend):
    fs.off_diagonal.cache_clear()
    fs.all_but_two.cache_clear()
    mapped = vmap(fs.Determinant.apply)
    mapped = plait.compile(mapped, backend) if backend else mapped
    singular = torch.randn(3, 2) @ torch.randn(2, 3)
    matrices = torch.stack([torch.randn(3, 3), singular]).requires_grad_()
    check(mapped(matrices), torch.linalg.det(matrices))
    assert gradcheck(mapped, matrices, check_forward_ad=True)
    assert gradgradcheck(mapped, matrices)
    assert type(fs.all_but_two(3)) is torch.Tensor


@pytest.mark.parametrize("transform", ["hessian", "laplacian", "hessdiag"])
def test_mask_that_is_first_cached_in_a_backward_is_a_real_tensor(transform):
    fs.off_diagonal.cache_clear()
    fs.all_but_two.cache_clear()
    matrices = torch.randn(2, 3, 3)
    second = getattr(plait, transform)
    got = vmap(second(lambda a: fs.Determinant.apply(a).sin()))(matrices)
    want = loop(derivative(lambda a: torch.linalg.det(a).sin(), 2), matrices)
    diagonal = torch.einsum("bijij->bij", want)
    check(
        got, {"hessian": want, "hessdiag": diagonal, "laplacian": diagonal.sum((1, 2))}[transform]
    )
    assert type(fs.all_but_two(3)) is torch.Tensor


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (fs.Once, "marked with @once_differentiable"),
        (fs.NumpyOnce, "marked with @once_differentiable"),
        (fs.NumpyBackward, "not visible to autograd"),
    ],
)
def test_second_derivative_that_is_not_defined_names_the_class(function, reason, outer):
    with pytest.raises(RuntimeError, match=f"{reason}.*{function.__name__}"):
        outer(jacrev(function.apply))(torch.randn(3))


@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_missing_backward_names_the_class_only_when_it_is_needed(mode):
    a, b = torch.randn(2, 3, 3)
    check(
        mode(lambda x: x * fs.CofactorSlopes.apply(a, b).sum())(torch.tensor(1.0)),
        fs.CofactorSlopes.apply(a, b).sum(),
    )
    with pytest.raises(NotImplementedError, match="CofactorSlopes defines"):
        mode(fs.CofactorSlopes.apply)(a, b)


def test_error_in_backward_is_raised_by_the_backward_pass():
    class Broken(fs.Once):
        @staticmethod
        def backward(ctx, cotangent):
            raise KeyError("no slope")

    result = vmap(Broken.apply)(torch.randn(2, requires_grad=True))
    with pytest.raises(KeyError, match=r"(?s)no slope.*differentiating Broken"):
        result.sum().backward()


@pytest.mark.parametrize("backend", [None, "aten"])
def test_rules_follow_what_they_read(backend):
    class Scaled(Function):
        scale = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return Scaled.scale * cotangent

    strength = [1.0]
    slope = vmap(grad(lambda x: Reversal(Scaled.apply(x), strength[0])))
    slope, Reversal = plait.compile(slope, backend) if backend else slope, fs.Reversal.apply
    for Scaled.scale, strength[0] in (1.0, 2.0), (3.0, 2.0), (3.0, 0.25):
        check(slope(torch.ones(2)), torch.full((2,), -Scaled.scale * strength[0]))


def test_rule_that_is_traced_late_follows_what_it_reads():
    class Inner(fs.Once):
        scale = 1.0

        @staticmethod
        def backward(ctx, cotangent):
            return Inner.scale * cotangent

    class Outer(fs.Once):
        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * Inner.apply(*ctx.saved_tensors)

    x = torch.randn(3, requires_grad=True)
    for Inner.scale in 1.0, 5.0:
        (slope,) = torch.autograd.grad(vmap(Outer.apply)(x).sum(), x, create_graph=True)
        check(torch.autograd.grad(slope.sum(), x)[0], torch.full((3,), Inner.scale))


def test_needs_input_grad_is_accurate():
    class Product(Function):
        @staticmethod
        def forward(ctx, a, b, c):
            seen.append(ctx.needs_input_grad)
            return a * b

        @staticmethod
        def backward(ctx, cotangent):
            seen.append(ctx.needs_input_grad)
            return None, cotangent, None

    seen = []
    grad(Product.apply, 1)(torch.tensor(1.0), torch.tensor(2.0), 3)
    assert seen == [(False, True, False)] * 2


def test_backward_that_is_not_linear_acts_on_each_example():
    class Clipped(fs.Identity):
        @staticmethod
        def backward(ctx, cotangent):
            return cotangent / cotangent.norm()

    check_derivatives(lambda x: Clipped.apply(x).square().sum(), 1, modes=[jacrev])
    check_outer_autograd(Clipped.apply, 2)


class OwnJvp(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent, None

    @staticmethod
    def jvp(ctx, of_x, of_y):
        x, y = ctx.saved_tensors
        return of_x * y.sin() + 5 * of_y * x


class NumpyJvp(OwnJvp):
    @staticmethod
    def forward(ctx, x, y):
        return torch.from_numpy(OwnJvp.forward(ctx, x, y).numpy())


@pytest.mark.parametrize("function", [OwnJvp, NumpyJvp])
@pytest.mark.parametrize("place", [lambda f: f, vmap, lambda f: plait.compile(vmap(f), "aten")])
def test_own_jvp_is_used(function, place):
    (x, y, s, t), fn = torch.randn(4, 3), place(function.apply)
    fn(x, y)
    check(jvp(fn, (x, y), (s, t))[1], s * y.sin() + 5 * t * x)
    check(jvp(lambda x: fn(x, y), (x,), (s,))[1], s * y.sin())
    check(grad(lambda y: jvp(lambda x: fn(x, y), (x,), (s,))[1].sum())(y), s * y.cos())
    check(grad(lambda x: fn(x, y).sum())(x), torch.full((3,), 2.0))
    with torch.no_grad():
        check(jacfwd(fn)(x, y), y.sin().diag())
    with forward_ad.dual_level():
        check(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, s), y)).tangent, s * y.sin())


class OwnVmap(Function):
    """Each `vmap` adds its size to the result, so that ignoring the rule shows."""

    @staticmethod
    def forward(x, shifts):
        return torch.from_numpy(x.detach().numpy() ** 2) + shifts[0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, cotangent):
        return 7 * cotangent * ctx.saved_tensors[0], None

    @staticmethod
    def vmap(info, in_dims, x, shifts):
        assert in_dims == (0, [None, None])
        return OwnVmap.apply(x, shifts).movedim(0, -1) + info.batch_size, x.ndim - 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", [lambda f: f, lambda f: plait.compile(f, "aten")])
def test_own_vmap_is_used(place):
    x, shift = torch.randn(2, 5, 3), torch.tensor(0.5)
    fn = place(lambda x: OwnVmap.apply(x, [shift, "unused"]))
    check(fn(x), x**2 + 0.5)
    check(vmap(fn)(x), x**2 + 2.5)
    check(vmap(vmap(fn))(x), x**2 + 7.5)
    check(vmap(grad(lambda x: fn(x).sum()))(x), 7 * x)
    check(grad(lambda x: vmap(fn)(x).sum())(x), 7 * x)


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        (lambda x: x, "to have two returns"),
        (lambda x: (x, (0, 0)), "incompatible"),
        (lambda x: (x[:, :1], 0), "as forward does"),
    ],
)
def test_malformed_vmap_rule(answer, phrase):
    class Malformed(fs.SavesOutput):
        @staticmethod
        def vmap(info, in_dims, x, scale):
            return answer(x)

    with pytest.raises(RuntimeError, match=f"Malformed.*{phrase}"):
        vmap(Malformed.apply)(torch.ones(2, 3))


class Dropout(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = torch.rand_like(x) < 0.5
        return x * ctx.kept

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.kept


class NumpyDropout(Dropout):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = torch.from_numpy(fs.np.random.rand(*x.numpy(force=True).shape) < 0.5)
        return x * ctx.kept


@pytest.mark.parametrize("function", [Dropout, NumpyDropout])
def test_backward_gets_the_random_numbers_that_forward_drew(function):
    x = torch.ones(4, 32, requires_grad=True)
    kept = vmap(function.apply, randomness="different")(x)
    check(torch.autograd.grad(kept.sum(), x)[0], kept)
    assert not torch.equal(kept[0], kept[1])


def test_nothing_changes_outside_a_trace():
    grad(fs.Identity.apply)(torch.tensor(1.0))
    assert fs.Identity.apply(torch.ones(1, requires_grad=True)).grad_fn.name() == "IdentityBackward"


class Steep(Function):
    """Its backward is not its derivative, so a call that plait misses gives another number."""

    @staticmethod
    def forward(ctx, x, slope=3.0):
        ctx.slope = slope
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope, None


class SteepWithSetup(Steep):
    @staticmethod
    def forward(x, slope=3.0):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, ctx.slope = inputs


def takes_keywords():
    """Whether `Function.apply` does in eager code. In older versions of PyTorch it does not."""
    try:
        Steep.apply(torch.ones(1), slope=1.0)
    except TypeError:
        return False
    return True


TAKES_KEYWORDS = takes_keywords()
# Bound on collection, which is before the first trace.
ALIASES = {"old_style": Steep.apply, "with_setup": SteepWithSetup.apply}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("apply", ALIASES.values(), ids=ALIASES)
def test_alias_of_apply_keeps_its_backward_however_it_is_called(apply):
    def fn(x):
        if not TAKES_KEYWORDS:
            return (apply(x) + apply(x, 5.0) + apply(x, 7.0) + apply(x, 11.0)).sum()
        return (apply(x) + apply(x, 5.0) + apply(x, slope=7.0) + apply(x=x, slope=11.0)).sum()

    batch = torch.randn(2, 3)
    check(vmap(grad(fn))(batch), torch.full((2, 3), 26.0))
    check(derivative(fn)(batch), torch.full((2, 3), 26.0))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_function_that_copies_the_default_setup_context_keeps_its_backward():
    class Copied(Steep):
        setup_context = staticmethod(Function.setup_context)

    check(grad(lambda x: Copied.apply(x, 5.0).sum())(torch.randn(3)), torch.full((3,), 5.0))


@pytest.mark.skipif(not hasattr(Function, "set_output_grad_dtype"), reason="new in PyTorch 2.14")
def test_backward_gets_the_declared_dtype():
    class Declared(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_output_grad_dtype(torch.float32)
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g * g.element_size()

    check(jacrev(Declared.apply)(torch.randn(3)), 4 * torch.eye(3))


class ThroughModule(Function):
    """A reversible or adjoint layer: it is handed a module, and differentiates it itself."""

    @staticmethod
    def forward(ctx, module, x, *weights):
        ctx.module = module
        ctx.save_for_backward(x, *weights)
        return module(x)

    @staticmethod
    def backward(ctx, cotangent):
        x, *weights = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.module(x), [x, *weights], cotangent)


class ThroughModuleChecked(ThroughModule):
    @staticmethod
    def backward(ctx, cotangent):
        assert cotangent.isfinite().all()
        return ThroughModule.backward(ctx, cotangent)


class Accumulating(ThroughModule):
    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.module(x).backward(cotangent)
        return None, x.grad


@pytest.mark.filterwarnings("ignore:This needs real tensors")
@pytest.mark.parametrize("function", [ThroughModule, ThroughModuleChecked, Accumulating])
def test_training_a_module_that_a_function_differentiates(function):
    net, batch = torch.nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    weights = () if function is Accumulating else tuple(net.parameters())
    vmap(lambda x: function.apply(net, x, *weights).sin())(batch).sum().backward()
    want = torch.autograd.grad(net(batch).sin().sum(), (batch, net.weight))
    check((batch.grad, net.weight.grad), want)


def test_function_sees_the_weights_of_a_functional_call():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(3, 3)

        def forward(self, x):
            return ThroughModule.apply(self.inner, x, *self.inner.parameters()).sin().sum()

    layer, other, batch = Layer(), Layer(), torch.randn(2, 3)
    weights = {name: w.detach() for name, w in other.named_parameters()}
    slopes = grad(lambda weights, x: plait.functional_call(layer, weights, (x,)), (0, 1))
    of_weights, of_x = vmap(slopes, (None, 0))(weights, batch)
    check(of_x, loop(derivative(other), batch))
    check(of_weights["inner.bias"], loop(lambda x: other.inner(x).cos(), batch))


@pytest.mark.parametrize("backend", ["aten", "native"])
def test_rule_that_is_traced_late_reads_current_tensors(backend):
    class Scaled(fs.Once):
        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * scale

    scale, x = torch.ones(3), torch.randn(3)
    compiled = plait.compile(Scaled.apply, backend)
    for _ in range(2):
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent
        check(pushed, x * scale)
        scale.mul_(3)
