"""`compile` skips the Python, and still sees every change that users make between calls."""

import collections
import copy
import dataclasses
import functools
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from oracles import check, derivative, loop, weight_grads
from torch import nn

import plait
from plait import backends

SCALE = 1.0


class Model(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1))
        self.register_buffer("shift", torch.zeros(3))
        self.beta, self.powers, self.activation = 0.5, [1, 2], torch.tanh
        self.table = torch.ones(3)

    def forward(self, x):
        y = self.activation(self.beta * self.layers(x) + self.shift) * self.table * self.gain
        return sum(y**power for power in self.powers) * (2 if self.training else 3) * SCALE


@dataclasses.dataclass(slots=True)
class Settings:
    clip: float = 0.9


def make_world():
    world = types.SimpleNamespace(model=Model(), settings=Settings(), options={"bias": 0.0})
    world.array, world.library = np.ones(3), types.ModuleType("library")
    world.library.offset = 0.0
    temperature = 1.0

    def set_temperature(value):
        nonlocal temperature
        temperature = value

    def fn(x):
        y = world.model(x / temperature).clamp(max=world.settings.clip) + world.options["bias"]
        return y * torch.tensor(world.array) + world.library.offset + world.options.get("more", 0)

    world.set_temperature = set_temperature
    return world, fn


def optimizer_step(world):
    world.model(torch.ones(3)).sum().backward()
    torch.optim.SGD(world.model.parameters(), lr=0.5).step()


CHANGES = {
    "optimizer_step": optimizer_step,
    "attribute": lambda w: setattr(w.model, "beta", 0.7),
    "attribute_of_a_stock_layer": lambda w: setattr(w.model.layers[1], "negative_slope", 0.6),
    "attribute_hiding_the_class": lambda w: setattr(w.model, "gain", 0.2),
    "training_flag": lambda w: w.model.eval(),
    "replaced_parameter": lambda w: setattr(w.model.layers[0], "bias", nn.Parameter(torch.ones(3))),
    "parameter_data": lambda w: setattr(w.model.layers[0].bias, "data", torch.ones(3)),
    "loaded_state": lambda w: w.model.load_state_dict(Model().state_dict()),
    "replaced_buffer": lambda w: setattr(w.model, "shift", torch.ones(3)),
    "replaced_tensor": lambda w: setattr(w.model, "table", torch.rand(3)),
    "reshaped_tensor": lambda w: setattr(w.model.table, "data", torch.rand(1)),
    "replaced_layer": lambda w: w.model.layers.__setitem__(1, nn.Sigmoid()),
    "appended_layer": lambda w: w.model.layers.append(nn.Sigmoid()),
    "replaced_function": lambda w: setattr(w.model, "activation", torch.sin),
    "replaced_model": lambda w: setattr(w, "model", Model()),
    "forward_hook": lambda w: w.model.layers.register_forward_hook(lambda m, x, y: -y),
    "list_item": lambda w: w.model.powers.__setitem__(0, 3),
    "list_length": lambda w: w.model.powers.append(3),
    "slot": lambda w: setattr(w.settings, "clip", 0.1),
    "dict_item": lambda w: w.options.update(bias=2.0),
    "new_dict_item": lambda w: w.options.update(more=1),
    "array": lambda w: w.array.__imul__(2),
    "module_attribute": lambda w: setattr(w.library, "offset", 1.0),
    "closure": lambda w: w.set_temperature(2.0),
    "global": lambda w: setattr(sys.modules[__name__], "SCALE", 0.3),
    "class_attribute": lambda w: setattr(Model, "gain", 0.4),
}


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_is_seen(change, checked, monkeypatch):
    monkeypatch.setattr(Model, "gain", 1.0)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 1.0)
    (world, fn), xs = make_world(), torch.randn(20, 3)
    compiled = plait.vmap(plait.compile(fn, "aten", check=checked))
    before = loop(fn, xs)
    check([compiled(xs) for _ in range(3)], [before] * 3)
    change(world)
    assert not torch.allclose(loop(fn, xs), before)
    check(compiled(xs), loop(fn, xs))


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.as_tensor, torch.tensor])
def test_a_large_array_that_becomes_a_tensor_is_guarded(convert):
    array, x = np.ones(5000), torch.randn(5000)
    fn, calls = counted(lambda x: x * convert(array))
    compiled = plait.compile(fn, "aten")
    check((compiled(x), compiled(x)), (x, x))
    assert len(calls) == 1
    array *= 2
    check(compiled(x), 2 * x)


def test_state_on_tensors_and_functions_is_guarded():
    weight, x = nn.Parameter(torch.ones(3)), torch.randn(3)
    steps = collections.OrderedDict(first=torch.sin, second=torch.exp)

    def fn(x, shift=0.0):
        for step in steps.values():
            x = step(x)
        return x * weight.grad * weight.gain * fn.scale + shift

    weight.grad, weight.gain, fn.scale = torch.ones(3), 1.0, 1.0
    compiled = plait.compile(fn, "aten")
    for change in (
        lambda: None,
        lambda: setattr(weight, "grad", torch.randn(3)),
        lambda: setattr(weight, "gain", 2.0),
        lambda: setattr(fn, "scale", 3.0),
        lambda: setattr(fn, "__defaults__", (1.0,)),
        lambda: steps.move_to_end("first"),
    ):
        change()
        check(compiled(x), fn(x))


def test_autograd_can_batch_the_cotangents_of_native_code():
    def fn(x):
        return (x.sin() * x.roll(1)).exp().sum()

    x, hessian = torch.randn(3), torch.autograd.functional.hessian
    check(hessian(plait.compile(fn, "native"), x, vectorize=True), hessian(fn, x))


def test_a_tensor_that_is_read_and_replaced_is_carried_between_calls():
    def run(wrap):
        state = types.SimpleNamespace(mean=torch.zeros(3))

        def fn(x, is_training):
            if is_training:
                state.mean = 0.9 * state.mean + x
            return x - state.mean

        fn = wrap(fn)
        return [fn(torch.ones(3), flag) for flag in (False, True, False, True, True, True, False)]

    check(run(lambda fn: plait.compile(fn, "aten")), run(lambda fn: fn))


def test_a_list_that_the_function_extends_and_reads_is_never_stale():
    history = []
    compiled = plait.compile(lambda x: history.append(x.sin()) or torch.stack(history).sum(0))
    xs = torch.randn(5, 3)
    with pytest.warns(UserWarning, match="adds to a list"):
        check(torch.stack([compiled(x) for x in xs]), xs.sin().cumsum(0))


@pytest.mark.filterwarnings("ignore:.*Python reads a value")
def test_a_call_that_takes_the_latest_branch_needs_no_lookup(monkeypatch):
    def branch(x):
        return x * torch.rand(()) if x.sum() > 0 else x + torch.rand(())

    def results(fn):
        torch.manual_seed(0)
        return [fn(torch.full((2,), x)) for x in (1.0, -1.0, 2.0, 3.0, 4.0, -2.0, -3.0, 5.0)]

    compiled, lookups = plait.compile(branch, "aten"), []
    call = compiled.traces.call
    monkeypatch.setattr(compiled.traces, "call", lambda *args: lookups.append(None) or call(*args))
    check(results(compiled), results(branch))
    assert len(lookups) == 5


def test_a_stored_tensor_that_will_go_stale_warns():
    net, features = nn.Linear(3, 3), {}
    net.register_forward_hook(lambda module, args, y: features.update({module: y}))
    compiled = plait.compile(net)
    with pytest.warns(UserWarning, match="stores a tensor outside itself"):
        for x in torch.randn(2, 3):
            compiled(x)


def test_a_change_to_an_argument_that_the_caller_misses_warns():
    with pytest.warns(UserWarning, match="changes a container"):
        plait.compile(lambda state: state.append(2 * state[0]))([torch.ones(3)])
    with pytest.warns(UserWarning, match="changes a container"):
        plait.compile(lambda state: state.update(x=2 * state["x"]))({"x": torch.ones(3)})


HOLDERS = {
    "Normal": (lambda y: torch.distributions.Normal(y, 1, validate_args=False), lambda d: d.loc),
    "SimpleNamespace": (lambda y: [1, types.SimpleNamespace(y=y)], lambda pair: pair[1].y),
    "function": (lambda y: lambda: y, lambda closure: closure()),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_tensors_inside_a_returned_object_are_those_of_its_own_call(kind):
    hide, find = HOLDERS[kind]
    compiled = plait.compile(lambda x: hide(x.sin()))
    xs = torch.randn(4, 3, requires_grad=True)
    with pytest.warns(UserWarning, match=f"inside a {kind}"):
        found = torch.stack([find(holder) for holder in [compiled(x) for x in xs]])
    check(found, xs.sin())
    check(torch.autograd.grad(found.sum(), xs)[0], xs.cos())


def test_a_compiled_function_runs_inside_a_transform_of_pytorch():
    x = torch.randn(3)
    with pytest.warns(UserWarning, match="runs uncompiled"):
        check(torch.func.grad(plait.compile(lambda x: x.sin().sum()))(x), x.cos())


@pytest.mark.parametrize("fn", [torch.sinh, torch.cosh])
def test_a_slope_that_overflows_is_infinite(fn):
    xs = torch.tensor([-1e6, -700.0, -1e-20, 0.0, 3.0, 700.0, 1e6, torch.inf])
    slopes = xs.cosh() if fn is torch.sinh else xs.sinh()
    check(plait.compile(plait.vmap(plait.grad_and_value(fn)))(xs), (slopes, fn(xs)))


def counted(fn):
    """`fn`, and a list whose length is how often its Python has run."""
    calls = []

    def wrapper(*args, **kwargs):
        calls.append(None)
        return fn(*args, **kwargs)

    return wrapper, calls


def test_python_runs_again_only_for_a_new_key():
    fn, calls = counted(lambda x, power, *, shift: x**power + shift)
    compiled, x = plait.compile(fn, "aten", dynamic=False), torch.randn(3)
    kinds = [(x, 2, 0.5), (x, 3, 0.5), (x, 2, 0.25), (x[:2], 2, 0.5), (x.float(), 2, 0.5)]
    kinds += [(x.clone().requires_grad_(), 2, 0.5), (x, 2.0, 0.5)]
    for _ in range(3):
        for x, power, shift in kinds:
            check(compiled(x, power, shift=shift), x**power + shift)
    assert len(calls) == len(kinds)


def test_transforming_a_compiled_function_afresh_keeps_its_traces():
    fn, calls = counted(lambda x: x.sin().sum())
    compiled, xs = plait.compile(fn, "aten"), torch.randn(2, 3)
    for _ in range(3):
        check(plait.vmap(plait.grad(compiled))(xs), xs.cos())
        check(plait.vmap(plait.grad(compiled), in_dims=1)(xs), xs.cos().T)
    assert len(calls) == 2


def test_an_attribute_that_no_code_reads_does_not_retrace():
    model, x = Model(), torch.randn(3)
    model.steps_taken = 0
    fn, calls = counted(model)
    compiled = plait.compile(fn, "aten")
    for _ in range(3):
        model.steps_taken += 1
        compiled(x)
    assert len(calls) == 1


def test_a_library_imported_by_the_first_call_is_not_guarded(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text("ticks = 0\nstart = ticks\nfactor = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "noisy", raising=False)
    fn, calls = counted(lambda x: x * __import__("noisy").factor)
    compiled = plait.compile(fn, "aten")
    for _ in range(3):
        check(compiled(torch.ones(())), torch.tensor(2.0))
        sys.modules["noisy"].ticks += 1
    assert len(calls) == 1


@pytest.fixture
def builds(monkeypatch):
    graphs, build = [], backends.build
    monkeypatch.setattr(backends, "build", lambda *args: graphs.append(args) or build(*args))
    return graphs


def test_an_annealed_float_compiles_at_most_twice(builds):
    model, xs = Model().requires_grad_(False), torch.randn(33, 3)
    compiled = plait.compile(plait.vmap(plait.jacrev(model)))
    for step in range(30):
        model.beta = 0.9**step
        got = compiled(xs)
    assert len(builds) <= 2
    check(got, loop(derivative(model), xs))


def test_check_raises_on_a_change_that_no_guard_sees():
    gains = iter([2.0, 2.0, 3.0])
    compiled = plait.compile(lambda x: x * next(gains), "aten", check=True)
    with pytest.warns(UserWarning, match="`gains`, an iterator"):
        check((compiled(torch.ones(())), compiled(torch.ones(()))), (torch.tensor(2.0),) * 2)
    with pytest.raises(RuntimeError, match=r"no guard saw(.|\n)*test_compile\.py"):
        compiled(torch.ones(()))


def test_python_that_reads_values_is_never_stale():
    def fn(x):
        return x.sin() * int(x[0]) if x.sum() > 0 else x.cos()

    compiled = plait.compile(fn)
    for values in [[1.5, 1.0], [-1.0, 0.5], [2.5, 1.0], [1.2, 0.0], [-3.0, 0.5]]:
        check(compiled(torch.tensor(values)), fn(torch.tensor(values)))


def test_a_write_happens_once_on_each_call():
    count = torch.zeros(())
    compiled = plait.compile(lambda x: x * count.add_(1))
    check([compiled(torch.ones(())) for _ in range(3)], list(torch.tensor([1.0, 2.0, 3.0])))


@pytest.mark.filterwarnings("ignore:.*stores a tensor")
def test_setting_up_on_the_first_call_is_not_repeated():
    state = types.SimpleNamespace(centre=torch.zeros(2), is_ready=False, last=None)

    def centred(x):
        if not state.is_ready:
            state.centre.copy_(x)
            state.is_ready = True
        state.last = x - state.centre
        return state.last

    fn, calls = counted(centred)
    compiled, xs = plait.compile(fn, "aten"), torch.randn(5, 2)
    check(loop(compiled, xs), xs - xs[0])
    assert len(calls) == 2


def test_a_compiled_module_stands_in_for_the_original():
    model, x = Model(), torch.randn(5, 3)
    fused = plait.memory_efficient_fusion(model)
    assert isinstance(fused, nn.Module) and fused.state_dict().keys() == model.state_dict().keys()
    fused.eval().beta = 0.3
    assert (model.training, model.beta) == (False, 0.3)
    check(weight_grads(fused(x).sum(), fused), weight_grads(model(x).sum(), model))
    params = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    check(plait.functional_call(fused, params, x), plait.functional_call(model, params, x))
    for twin in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        twin.layers[0].bias.data += 1
        assert not torch.allclose(twin(x), model(x))
    check(fused(x), model(x))


def test_a_method_can_be_compiled():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @plait.compile
        def scale(self, x):
            """Multiply."""
            return x * self.factor

    x = torch.randn(3)
    check([Scaler(factor).scale(x) for factor in (2.0, 3.0, 4.0)], [2 * x, 3 * x, 4 * x])
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Multiply.")


def test_a_partial_is_guarded():
    settings, x = Settings(), torch.randn(4)
    compiled = plait.compile(functools.partial(lambda s, x: x.clamp(max=s.clip), settings), "aten")
    compiled(x)
    settings.clip = -0.2
    check(compiled(x), x.clamp(max=-0.2))


def test_autograd_differentiates_compiled_code_in_both_modes_and_twice():
    compiled = plait.compile(plait.vmap(plait.grad(lambda x: (x.tanh() * x.flip(0)).sum())))
    x = torch.randn(3, 2, requires_grad=True)
    assert torch.autograd.gradcheck(compiled, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(compiled, x)


def test_a_compiled_part_compiles_the_whole_nest(builds):
    part = plait.compile(lambda x: (x.sin() * 0.123).sum())
    xs = torch.randn(17, 2)
    check(plait.vmap(plait.grad(lambda x: part(x) * 2))(xs), 0.246 * xs.cos())
    assert [backend for _, backend in builds] == ["auto"]


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'native'"):
        plait.compile(torch.sin, "fast")


Point = collections.namedtuple("Point", "x y")
X, Y = torch.arange(4.0).double().view(2, 2), torch.ones(2, 2).double()
OTHER_CALLS = {
    "shape": ([{"a": X[:1], "b": None}, Point(Y, 2)], {}),
    "strides": ([{"a": X.T, "b": None}, Point(Y, 2)], {}),
    "dtype": ([{"a": X.float(), "b": None}, Point(Y, 2)], {}),
    "requires_grad": ([{"a": X.clone().requires_grad_(), "b": None}, Point(Y, 2)], {}),
    "negated": ([{"a": torch.complex(X, X).conj().imag, "b": None}, Point(Y, 2)], {}),
    "twice": ([{"a": Y, "b": None}, Point(Y, 2)], {}),
    "number_for_a_tensor": ([{"a": X, "b": None}, Point(3.0, 2)], {}),
    "tensor_for_none": ([{"a": X, "b": -Y}, Point(Y, 2)], {}),
    "key": ([{"c": X, "b": None}, Point(Y, 2)], {}),
    "order": ([{"b": None, "a": X}, Point(Y, 2)], {}),
    "container": ([{"a": X, "b": None}, (Y, 2)], {}),
    "integer": ([{"a": X, "b": None}, Point(Y, 3)], {}),
    "equal_float": ([{"a": X, "b": None}, Point(Y, 2.0)], {}),
    "keyword": ([{"a": X, "b": None}], {"point": Point(Y, 5)}),
}


@pytest.mark.parametrize(("args", "kwargs"), OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_a_repeated_call_is_not_mistaken_for_another(args, kwargs):
    def fn(table, point):
        total = sum(x.sin() * x.stride(0) for x in table.values() if x is not None)
        total = total * point[0] + point[1]
        return {"total": [total, None], "text": repr([*table, type(point), point[1]])}, Point(
            total.sum(), total.requires_grad
        )

    compiled, usual = plait.compile(fn), ({"a": X, "b": None}, Point(Y, 2))
    for given, named in [(usual, {})] * 3 + [(args, kwargs)] * 3 + [(usual, {})]:
        got, want = compiled(*given, **named), fn(*given, **named)
        assert got[0].pop("text") == want[0].pop("text") and type(got[1]) is Point
        torch.testing.assert_close(got, want)


def test_a_repeated_call_sees_the_modes():
    weight, x = nn.Parameter(torch.randn(2, 2).float()), torch.randn(2, 2).float()
    compiled = plait.compile(lambda x: x @ weight)
    for mode in torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"):
        assert all(compiled(x).requires_grad for _ in range(3))
        with mode():
            for got, want in [(compiled(x), x @ weight) for _ in range(3)]:
                assert got.requires_grad == want.requires_grad
                torch.testing.assert_close(got, want)


def test_training_compiles_nothing_after_its_first_step(builds):
    net, x = nn.Sequential(nn.Linear(19, 23), nn.Tanh()), torch.randn(5, 19)
    compiled, counts = plait.compile(net, "aten"), []
    for _ in range(3):
        check(weight_grads(compiled(x).square().sum(), net), weight_grads((net(x) ** 2).sum(), net))
        counts.append(len(builds))
    assert counts == [3, 3, 3]


STRIDED = {
    "transposed": lambda x: x.permute(2, 0, 3, 1).contiguous().permute(1, 3, 0, 2),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "expanded": lambda x: x[:, :1].expand_as(x),
    "one_number": lambda x: x[:1, :1, :, :1].expand_as(x),
    "gapped": lambda x: x.repeat(1, 1, 1, 2)[..., ::2],
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("strided", STRIDED.values(), ids=STRIDED)
def test_results_have_the_strides_of_eager_code(strided, requires_grad):
    def fn(x):
        return x.sin() * 2, x.sum(1).mT

    compiled = plait.compile(fn, "aten")
    for _ in range(3):
        x = strided(torch.randn(2, 3, 1, 5)).requires_grad_(requires_grad)
        got, want = compiled(x), fn(x)
        check(got, want)
        assert [y.squeeze().stride() for y in got] == [y.squeeze().stride() for y in want]
        if requires_grad:
            check(*(torch.autograd.grad(y[0].mul_(y[1].sum()).sum(), x) for y in (got, want)))
    tangent = torch.randn(x.shape)
    check(*(plait.jvp(f, (x,), (tangent,))[1] for f in (lambda x: compiled(x), fn)))


def test_a_tensor_that_is_passed_twice_is_one_object():
    def fn(query, key):
        return query.sin() if query is key else query * key

    compiled, (a, b) = plait.compile(fn, "aten"), torch.randn(2, 3).unbind()
    for args in [(a, b)] * 3 + [(a, a)] * 3 + [(a, b), (b, b)]:
        check(compiled(*args), fn(*args))
    a.requires_grad_()
    check(torch.autograd.grad(plait.compile(torch.mul, "aten")(a, a).sum(), a)[0], 2 * a)


def test_the_class_of_an_argument_is_guarded():
    @dataclasses.dataclass
    class State:
        x: torch.Tensor
        gain = 2.0

    compiled, state = plait.compile(lambda s: s.x * s.gain, "aten"), State(torch.ones(2))
    for State.gain in 2.0, 2.0, 2.0, 3.0:
        check(compiled(state), state.x * State.gain)


def root(x):
    return torch.linalg.cholesky(x)


def checked_root(x):
    if x.sum() < 0:
        raise ValueError
    return x.sqrt()


def or_zero(fn):
    def catching(x):
        try:
            return fn(x)
        except (RuntimeError, ValueError):
            return x * 0

    return catching


FAILING = {
    "directly": root,
    "under_vmap": lambda x: plait.vmap(root)(x[None])[0],
    "under_jvp": lambda x: plait.jvp(root, (x,), (x,))[0],
    "compiled": plait.compile(root, "aten"),
    "raised_under_vjp": lambda x: plait.vjp(checked_root, x)[0],
    "while_a_value_is_read": lambda x: x.sqrt() * (1 // (x > 0).long()).item(),
}


@pytest.mark.filterwarnings("ignore:.*Python reads a value")
@pytest.mark.parametrize("fn", FAILING.values(), ids=FAILING)
def test_a_caught_error_holds_only_for_the_values_that_raised_it(fn):
    compiled = plait.compile(or_zero(fn), "aten")
    for value in -1.0, -1.0, 4.0, 9.0, -4.0, 1.0:
        check(compiled(torch.full((1, 1), value)), torch.full((1, 1), max(value, 0) ** 0.5))


@pytest.mark.filterwarnings("ignore:.*Python reads a value")
def test_a_try_catches_the_error_of_a_function_that_was_compiled_outside_it():
    compiled, xs = plait.compile(root, "aten"), torch.tensor([4.0, -1.0, 9.0]).view(3, 1, 1)
    for _ in range(2):
        compiled(xs[0]), plait.vmap(lambda x: compiled(x))(xs.abs())
    check(plait.vmap(or_zero(compiled))(xs), xs.relu().sqrt())


def test_a_subclass_may_refuse_the_methods_that_it_does_not_know():
    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ not in ("sin", "__get__"):
                return NotImplemented
            return super().__torch_function__(func, types, args, kwargs or {})

    compiled, x = plait.compile(torch.sin, "aten"), torch.randn(3)
    for _ in range(3):
        y = compiled(x.as_subclass(Strict))
        assert type(y) is Strict
        with torch._C.DisableTorchFunction():
            check(y + 0, x.sin())


@pytest.mark.parametrize(
    "f", [lambda x: x.as_strided((2,), (1,), 4) + 0, lambda x: x * x.storage_offset()]
)
def test_a_storage_offset_is_guarded_if_the_function_depends_on_it(f):
    compiled, base = plait.compile(f, "aten"), torch.arange(12.0)
    for start in 2, 2, 2, 4, 2:
        check(compiled(base[start : start + 6]), f(base[start : start + 6]))
