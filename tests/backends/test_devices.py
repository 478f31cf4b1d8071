"""No rule assumes the CPU: every transform on `meta` tensors. `tests/cuda` has them on CUDA."""

import pytest
import torch
from every_transform import CONTROL, TRANSFORMS, leaves
from oracles import check, loop

import plait
from plait.backends import inductor
from plait.ir import Type, build_graph
from plait.ops import linalg, pointwise


@pytest.mark.parametrize("fn", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_on_meta_tensors(fn):
    xs = torch.randn(4, 3, 3)
    for call, x in (fn, xs[0]), (plait.vmap(fn), xs):
        got = [(y.device.type, y.shape, y.dtype) for y in leaves(call(x.to("meta")))]
        assert got == [("meta", y.shape, y.dtype) for y in leaves(plait.compile(call, "aten")(x))]


@pytest.mark.parametrize("fn", CONTROL.values(), ids=CONTROL)
def test_control_flow_makes_nothing_on_the_default_device(fn):
    xs = torch.randn(6, 3, 3)
    want = loop(fn, xs)
    with torch.device("meta"):
        got = plait.vmap(fn)(xs)
    check(got, want)


def on(device, *shape):
    return Type(shape, torch.float32, torch.device(device))


RECORDED = {
    "small": (pointwise.exp, [on("cuda:0", 9)], True),
    "large": (pointwise.exp, [on("cuda:0", 1 << 20)], False),
    "cpu": (pointwise.exp, [on("cpu", 9)], False),
    "changing_float": (lambda x, _: pointwise.exp(x), [on("cuda:0", 9), on("cpu")], False),
    "two_gpus": (lambda x, _: pointwise.exp(x), [on("cuda:0", 9), on("cuda:1", 9)], False),
    "factorisation": (linalg.inverse, [on("cuda:0", 3, 3)], False),
}


@pytest.mark.parametrize(("fn", "types", "is_recorded"), RECORDED.values(), ids=RECORDED)
def test_which_launches_are_recorded(fn, types, is_recorded):
    assert inductor._is_launch_bound(build_graph(lambda *xs: [fn(*xs)], types)) == is_recorded
