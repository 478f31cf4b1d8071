"""Matmul and outer-product stages against ATen, at random sizes and at every vector width.

Run this file with a number of cases as its argument for a longer sweep.
"""

import random
import sys

import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten, graph_of, kernels_of
from oracles import check, loop

import plait
from plait.backends.native.cpu import matmuls, outer_products
from plait.backends.native.partition import cost
from plait.backends.native.scalarize.expr import axes_in
from plait.backends.native.scalarize.unrolling import loop_choices
from plait.ops import pointwise as p
from plait.ops.contraction import contract
from plait.ops.layout import broadcast_in_dim

# Each is a sum of contractions. `b` is the batch, and `h` is a stack of matrices.
EINSUMS = {
    "varying matrix": ["bik,bkj->bij"],
    "transposed matrices": ["bki,bjk->bij"],
    "both strided": ["bki,bkj->bji"],
    "stack": ["bhik,bhjk->bhij"],
    "stack of weights": ["bhik,hkj->bihj"],
    "gram": ["bik,bjk->bij"],
    "weight gradient": ["bi,bj->ij"],
    "scaled terms": ["bi,bj->ij", "bki,bkj->ij", "bkj,bki->ij"],
    "per-example terms": ["bi,bj->bij", "bik,bkj->bij"],
}


def check_case(name, target, seed):
    rng = random.Random(f"{name} {seed}")
    lengths = {label: rng.choice([13, 14, 16, 17, 23, 32, 47, 70]) for label in "ijk"}
    lengths |= {"b": rng.choice([81, 96, 131]), "h": 13}
    if name == "weight gradient":  # large enough to wait for several blocks
        lengths |= {"i": rng.randrange(95, 130), "j": rng.randrange(95, 130)}
    if name.startswith("stack"):
        lengths = {label: min(n, 33 if label == "b" else 17) for label, n in lengths.items()}
    einsums = [each.replace("->", ",").split(",") for each in EINSUMS[name]]
    dtype = rng.choice([torch.float32, torch.float64])
    tensors = [
        torch.randn([lengths[label] for label in labels], dtype=dtype)
        for einsum in einsums
        for labels in einsum[:2]
    ]

    def program(weights, *xs):
        # The weights tie the terms to one batch axis.
        xs = [x * broadcast_in_dim(weights, x.shape, [0]) for x in xs] if "terms" in name else xs
        xs = xs[:1] * 2 if name == "gram" else xs
        terms = zip(xs[::2], xs[1::2], einsums, (-2, 1, 0.5))
        total = p.add_all(contract(a * s, i, b, j, k) for a, b, (i, j, k), s in terms)
        # An output that is a plain product is written by the outer-product stage.
        return total if "terms" in name or "gradient" in name else p.sin(total * 0.125)

    tensors.insert(0, torch.randn(lengths["b"], dtype=dtype))
    graph = graph_of(program, *tensors)
    assert kernels_of(graph, target)
    assert_matches_aten(graph, tensors, target)


@pytest.mark.parametrize(("number", "name"), list(enumerate(EINSUMS)), ids=EINSUMS)
def test_products_match_aten(number, name, always_fuse, monkeypatch):
    module, writer = outer_products, "write_outer_output"
    if "terms" not in name and "gradient" not in name:
        module, writer = matmuls, "write_matmul"
    stages, write = [], getattr(module, writer)
    monkeypatch.setattr(module, writer, lambda *args: stages.append(write(*args)))
    check_case(name, list(TARGETS.values())[number % len(TARGETS)], 0)
    assert stages


def test_short_heads_are_loops(built):
    first, second = torch.randn(2, 24, 24) / 5

    def attend(x):
        h = (x @ first).reshape(5, 3, 8).transpose(0, 1)
        return (((h @ h.mT).softmax(-1) @ h).transpose(0, 1).reshape(5, 24) @ second).sin()

    xs = torch.randn(70, 5, 24)
    check(plait.compile(plait.vmap(attend))(xs)[-3:], loop(attend, xs[-3:]))
    (kernel,) = kernels_of(*built)
    looped, _ = next(loop_choices(kernel.kernel_ir))
    assert {kernel.kernel_ir.lengths[axis] for axis in axes_in(looped)} >= {3, 8, 24}


def test_gradients_of_narrow_layers_are_outer_products(built, monkeypatch):
    def loss(weights, xs):
        return ((xs @ weights[0]).tanh() @ weights[1].T).logsumexp(1).mean()

    stages, write = [], outer_products.write_outer_output
    monkeypatch.setattr(outer_products, "write_outer_output", lambda *a: stages.append(write(*a)))
    weights, xs = [torch.randn(n, 21) / 4 for n in (9, 11)], torch.randn(1003, 9)
    got = plait.compile(plait.grad(loss))(weights, xs)
    leaves = [w.clone().requires_grad_() for w in weights]
    torch.testing.assert_close(got, list(torch.autograd.grad(loss(leaves, xs), leaves)))
    assert len(stages) >= 2
    ((graph, inputs),) = built.items()
    for target in TARGETS.values():
        assert_matches_aten(graph, inputs, target)


if __name__ == "__main__":
    cost.ATEN_CALL = 1e9
    for seed in range(int(sys.argv[1])):
        for name in EINSUMS:
            check_case(name, random.Random(seed).choice(list(TARGETS.values())), seed)
