"""Transforms under `torch.export`, symbolic `make_fx` and ONNX, run again on other sizes."""

import io
import itertools

import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.export import Dim
from torch.testing import assert_close

import plait
from plait import cond, grad, jacfwd, jacrev, scan, vmap, while_loop

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # from inside `torch.onnx`
ROWS = (({0: Dim("rows")},),)


class Model(nn.Module):
    """A module that computes `function(energy, *inputs)`, where the energy has parameters."""

    def __init__(self, function):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
        self.function = function
        self.eval()

    def energy(self, x):
        return self.net(x).square().sum()

    def forward(self, *inputs):
        return self.function(self.energy, *inputs)


def each(function, xs):
    return torch.stack([function(x) for x in xs])


def newton(x):
    a = x.square() + 1
    return while_loop(lambda y: (y * y - a).abs().max() > 1e-5, lambda y: ((y + a / y) / 2,), (a,))[
        0
    ]


def root(x):
    return (x.square() + 1).sqrt()


def neighbours(x):
    i, j = (x @ x.T > 0.5).nonzero().unbind(1)
    return (x[i] - 2 * x[j]).sin().sum()


def by_rows(x):
    return (x.sin() * torch.arange(x.shape[0])[:, None]).mean() / x.shape[0] ** 0.5


def captures_a_size(energy, x):
    n = x.shape[0]
    return grad(lambda w: (x.reshape(3 * n) * w).sin().sum() / (n + 1))(torch.ones(()))


def forces_by_autograd(energy, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(energy(x), x)[0]


def decayed(x):
    return scan(lambda total, row: (total / 2 + row.sin(), total), x[0], x, reverse=True)[1]


def decayed_in_python(x):
    totals = itertools.accumulate(x.flip(0)[:-1], lambda a, row: a / 2 + row.sin(), initial=x[0])
    return torch.stack([*totals]).flip(0)


def chunked(energy, x):
    return grad(lambda w: vmap(lambda row: (w * row).sin(), chunk_size=4)(x).sum())(torch.ones(3))


# Each case has the function to export, and one that computes the same with loops and autograd.
FOR_ONNX = {
    "hessians": (
        lambda f, x: vmap(plait.hessian(f))(x),
        lambda f, x: each(lambda row: hessian(f, row), x),
    ),
    "mapped_while_loop": (lambda f, x: vmap(newton)(x), lambda f, x: root(x)),
    "reverse_mode_through_a_while_loop": (
        lambda f, x: grad(lambda x: newton(x).sum())(x),
        lambda f, x: x / root(x),
    ),
    "cond": (
        lambda f, x: grad(lambda x: cond(x.sum() > 0, f, by_rows, (x,)))(x),
        lambda f, x: jacobian(f if x.sum() > 0 else by_rows, x),
    ),
    "scan": (lambda f, x: decayed(x), lambda f, x: decayed_in_python(x)),
    "neighbour_list": (lambda f, x: grad(neighbours)(x), lambda f, x: jacobian(neighbours, x)),
    "chunks": (chunked, lambda f, x: (x * x.cos()).sum(0)),
}
OTHERS = {
    "laplacian": (
        lambda f, x: plait.laplacian(f)(x),
        lambda f, x: hessian(f, x).reshape(x.numel(), -1).trace(),
    ),
    "whole_jacobian": (
        lambda f, x: jacrev(lambda x: x.sin().cumsum(0))(x),
        lambda f, x: jacobian(lambda x: x.sin().cumsum(0), x),
    ),
    "jvp": (lambda f, x: plait.jvp(torch.sin, (x,), (x,))[1], lambda f, x: x * x.cos()),
    "captured_size": (captures_a_size, lambda f, x: (x * x.cos()).sum() / (len(x) + 1)),
    "compiled_autograd": (
        lambda f, x: plait.compile(forces_by_autograd)(f, x),
        lambda f, x: jacobian(f, x),
    ),
    "forward_mode_through_a_while_loop": (
        lambda f, x: vmap(jacfwd(newton))(x),
        lambda f, x: (x / root(x)).diag_embed(),
    ),
}


def exported(model, shapes=ROWS):
    return torch.export.export(model, (torch.randn(5, 3),), dynamic_shapes=shapes)


def loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def in_onnx(program):
    """Return a function that runs an exported program in ONNX Runtime."""
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(*inputs):
        named = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs)}
        return torch.from_numpy(session.run(None, named)[0])

    return run


def check(runners, model, reference):
    for rows in 2, 4, 9:
        sample = torch.randn(rows, 3)
        for x, run in itertools.product((sample, -sample), runners):
            assert_close(run(x), reference(model.energy, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("function", "reference"), FOR_ONNX.values(), ids=FOR_ONNX)
@pytest.mark.sweep
def test_onnx_runtime_takes_other_sizes(function, reference):
    torch.set_default_dtype(torch.float32)  # ONNX Runtime lacks many kernels for float64
    program = exported(model := Model(function))
    check([program.module(), in_onnx(program)], model, reference)


@pytest.mark.parametrize(("function", "reference"), OTHERS.values(), ids=OTHERS)
def test_an_exported_program_takes_other_sizes(function, reference):
    check([exported(model := Model(function)).module()], model, reference)


@pytest.mark.parametrize("name", ["mapped_while_loop", "neighbour_list"])
def test_symbolic_make_fx_takes_other_sizes(name):
    function, reference = FOR_ONNX[name]
    module = plait.make_fx(lambda x: function(None, x), tracing_mode="symbolic")(torch.randn(5, 3))
    check([module], Model(function), reference)


@pytest.mark.parametrize("name", ["mapped_while_loop", "cond", "scan"])
def test_a_loaded_program_compiles_with_one_trace(name, caplog):
    function, reference = FOR_ONNX[name]
    compiled = plait.compile(loaded(exported(model := Model(function))), "aten", dynamic=True)
    with caplog.at_level("INFO", "plait"):
        for rows in 6, 7, 11:
            x = torch.randn(rows, 3)
            assert_close(compiled(x), reference(model.energy, x), rtol=1e-3, atol=1e-4)
    assert sum(message.startswith("Traced") for message in caplog.messages) == 1


def test_sizes_that_are_equal_in_the_example_may_differ():
    def energy(x, index):
        return x[index].sin().sum()

    shapes = (({0: Dim("atoms")}, {0: Dim("edges")}),)
    model = Model(lambda f, x, index: grad(energy)(x, index))
    example = torch.randn(4, 3), torch.randint(4, (4,))
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    x, index = torch.randn(3, 3), torch.randint(-3, 3, (7,))
    assert_close(program.module()(x, index), jacobian(lambda x: energy(x, index), x))
    # ONNX Runtime adds wrongly, at times, with what `index_put` becomes.
    assert "index_put" not in program.graph_module.code


def test_a_compiled_module_exports_by_its_own_names_and_can_be_trained():
    net, x = nn.Linear(3, 2), torch.randn(7, 3)
    module = exported(plait.compile(net), {"input": {0: Dim("rows")}}).module()
    (got,) = torch.autograd.grad(module(x).sin().sum(), module.weight)
    assert_close(got, net(x).cos().T @ x)


def test_a_branch_on_a_size_limits_the_program():
    def energy(x):
        return x.sin().sum() if x.shape[0] > 3 else x.sum()

    module = exported(Model(lambda f, x: grad(energy)(x)), (({0: Dim.DYNAMIC},),)).module()
    assert_close(module(x := torch.randn(8, 3)), x.cos())
    with pytest.raises((AssertionError, RuntimeError)):
        module(torch.randn(2, 3))


def test_an_exported_draw_is_new_on_every_call():
    noise = vmap(lambda row: torch.randn_like(row), randomness="different")
    module = exported(Model(lambda f, x: noise(x))).module()
    assert len(torch.cat([module(torch.ones(7, 3)) for _ in range(2)]).unique()) == 42


def test_the_counts_of_two_masks_must_agree():
    def energy(x):
        return (x[x[:, 0] > 0] * x[x[:, 1] > 0]).sum()

    module = exported(Model(lambda f, x: grad(energy)(x))).module()
    x = torch.tensor([[1.0, -1, 2], [-3, 4, 5], [-1, -1, 0]])
    assert_close(module(x), jacobian(energy, x))
    assert_close(module(-x.abs()), torch.zeros(3, 3))
    with pytest.raises(RuntimeError):
        module(x.index_fill(1, torch.tensor([0]), 1.0))


def test_a_mask_of_each_example_is_refused():
    with pytest.raises(RuntimeError, match="dynamic shape"):
        exported(Model(lambda f, x: vmap(lambda row: row[row > 0].sum())(x)))
    assert_close(vmap(torch.sin)(torch.ones(2)), torch.ones(2).sin())
