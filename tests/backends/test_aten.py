"""The ATen back end's layouts, fused kernels and buffer reuse."""

import pytest
import torch
import torch.nn.functional as F
from backends.native.random_graphs import random_graph
from oracles import check, derivative, loop, peak_bytes
from torch.autograd import forward_ad

import plait
from plait.backends import aten, batch_minor, donation
from plait.ops.base import as_sequence
from plait.ops.contraction import Contract


def node_by_node(graph, tensors):
    values = dict(zip(graph.inputs, tensors))
    for op, inputs, outputs, _ in graph.nodes:
        operands = [values[x] for x in inputs]
        if isinstance(op, Contract):
            results = torch.einsum(op.attributes()["axes"], *operands)
        else:
            results = op.bind(aten.build)(*operands)
        values.update(zip(outputs, as_sequence(results)))
    return tuple(values[y] for y in graph.outputs)


def operators(fn, *args):
    """The name and the operands' shapes of each ATen call, once caches are warm."""
    fn(*args)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        fn(*args)
    return [(event.name(), event.shapes()) for event in profile.kineto_results.events()]


@pytest.mark.parametrize("seeds", [range(40), range(40, 80)])
def test_converting_every_region_and_reusing_every_buffer_changes_no_value(seeds, monkeypatch):
    monkeypatch.setattr(batch_minor, "_SHORTEST_BATCH", 2)
    monkeypatch.setattr(batch_minor, "_CALL", -1e9)
    monkeypatch.setattr(donation, "_LEAST_ELEMENTS", 0)
    for seed in seeds:
        graph, tensors = random_graph(seed)
        want, before, run = (
            node_by_node(graph, tensors),
            [*map(torch.clone, tensors)],
            aten.build(graph),
        )
        for _ in range(2):  # a write to a folded constant would show in the second call
            check(run(*tensors), want)
        check(tensors, before, 0)


def strain_energy(weight, corners):
    sides = corners[1:] - corners[:1]
    metric = sides @ sides.T
    rows = torch.cat([metric.flip(0), sides.square()], 1)
    return (rows @ weight).tanh().amax(1).sum() + metric.diagonal().sum().sigmoid()


def test_small_matrices_run_with_the_batch_last():
    weight, corners = torch.randn(5, 3) / 4, torch.randn(2001, 3, 3) / 2
    forces = plait.vmap(plait.grad(strain_energy, 1), (None, 0))
    products = [shapes[0] for name, shapes in operators(forces, weight, corners) if "cmul" in name]
    assert products and all(shape[-1] == 2001 for shape in products)
    force = derivative(lambda x: strain_energy(weight, x))
    check(forces(weight, corners)[:9], loop(force, corners[:9]))


def test_autograd_differentiates_a_converted_program():
    weight, corners = torch.randn(5, 3, requires_grad=True), torch.randn(2001, 3, 3) / 2
    energies = plait.vmap(strain_energy, (None, 0))(weight, corners)
    want = loop(lambda x: strain_energy(weight, x), corners[:9])
    check(*[torch.autograd.grad(y.sin().sum(), weight) for y in (energies[:9], want)])


def test_a_wide_program_keeps_its_layout():
    run = plait.vmap(lambda x, w: (x @ w).tanh().sum(1) * x[:, 0], (0, None))
    calls = operators(run, torch.randn(300, 2, 64), torch.randn(64, 64))
    assert [shapes[0] for name, shapes in calls if name == "aten::sum"][-1] == [300, 2, 64]


def chain(x):
    return ((x.sin() * 3 + x).exp() - 1).cos()


def test_an_elementwise_chain_needs_one_buffer():
    x = torch.randn(100, 200)
    assert peak_bytes(lambda: plait.vmap(chain)(x)) < 1.5 * x.nbytes
    check(plait.vmap(chain)(x), chain(x), 0)


def test_a_buffer_is_kept_while_a_view_or_another_operand_reads_it():
    def fn(x):
        y, z = x.sin(), x.cos()
        row = z[0]
        return y + y.T, z.exp() * row

    x = torch.randn(2, 70, 70)
    check(plait.vmap(fn)(x), tuple(map(torch.stack, zip(*map(fn, x)))))


def test_no_buffer_is_reused_while_autograd_watches():
    x, seeds = torch.randn(100, 200, requires_grad=True), torch.randn(2, 100, 200)
    results = plait.vmap(chain)(x), plait.compile(chain, "aten")(x), chain(x)
    *got, want = [torch.autograd.grad(y, x, seeds, is_grads_batched=True) for y in results]
    check(got, [want, want])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), seeds[0])
        check(*[forward_ad.unpack_dual(f(dual)).tangent for f in (plait.vmap(chain), chain)])


ACTIVATIONS = {
    "threshold_backward": F.relu,
    "tanh_backward": torch.tanh,
    "sigmoid_backward": torch.sigmoid,
    "_softmax_backward_data": lambda x: x.softmax(0),
    "gelu_backward": F.gelu,
    "leaky_relu_backward": lambda x: F.leaky_relu(x, 0.2),
    "elu_backward": F.elu,
    "softplus_backward": F.softplus,
}


@pytest.mark.parametrize("kernel", ACTIVATIONS)
def test_an_activations_derivative_is_one_kernel(kernel):
    def loss(x):
        return ACTIVATIONS[kernel](x).sin().sum()

    x = torch.tensor([[0.0, 25, -3], [1, -0.5, 20]], requires_grad=True)
    slope = plait.grad(loss)
    names = dict(operators(slope, x))
    assert f"aten::{kernel}" in names and not {"aten::exp", "aten::erf", "aten::where"} & {*names}
    check(derivative(slope, 2)(x), derivative(loss, 3)(x))
    check(plait.hessian(loss)(x + 0.1), derivative(loss, 2)(x + 0.1))
    weights = torch.randn(3)
    weighted = plait.grad(lambda x: (ACTIVATIONS[kernel](x) * weights).sum())
    check(weighted(x), derivative(lambda x: (ACTIVATIONS[kernel](x) * weights).sum())(x))


def test_a_complex_slope_is_not_conjugated():
    x = torch.randn(5, dtype=torch.complex128)
    check(plait.jvp(torch.tanh, (x,), (x,))[1], x / x.cosh() ** 2)


def test_a_softmax_is_not_mistaken_for_a_look_alike():
    def fn(x):
        weights = (x - x.detach().amax(1, keepdim=True)).exp()
        return weights / weights.sum(0), weights / weights.sum(1)

    x = torch.randn(2, 4, 4)
    check(plait.vmap(fn)(x), tuple(map(torch.stack, zip(*map(fn, x)))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_branchless_select_keeps_every_bit(dtype):
    def fn(x, y):
        mask = x > 0
        return [torch.where(mask, *pair) for pair in [(x, y), (y, 0), (-0.0, y), (y, -0.0)]]

    specials = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1, -1], dtype=dtype)
    x, y = specials[torch.randint(7, (2, 130, 130))]
    assert "aten::bitwise_xor_" in dict(operators(plait.vmap(fn), x, y.T))
    for got, want in zip(plait.vmap(fn)(x, y.T), fn(x, y.T)):
        assert torch.equal(got.view(torch.uint8), want.contiguous().view(torch.uint8))
    y.requires_grad_()
    check(*[torch.autograd.grad(f(x, y)[0].sum(), y) for f in (plait.vmap(fn), fn)])


@pytest.mark.parametrize("shape", [(3, 12, 3), (2, 12, 9), (1, 12, 1)])
def test_small_half_precision_products_are_rounded_once(shape):
    a, b = torch.randn(3000, *shape[:2]).bfloat16(), torch.randn(3000, *shape[1:]).bfloat16()
    check(plait.vmap(torch.matmul)(a, b), a @ b, 0)
