"""The checks that ATen's kernels make on their operands' values, as ops of their own.

A check is an effect, so it stays where the operator is decomposed, and where its result is dead
code, as the value of a loss is under `grad`. The rules in `indexing` emit their own checks. On a
GPU, a check waits for the device only if PyTorch's does.
"""

from typing import Any

import torch

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.checks import Require
from plait.tracing.aten.rules.indexing import checked_index
from plait.tracing.aten.rules.registry import requires


@requires("index_add.default", "index_copy.default")
@requires("scatter_reduce.two", "scatter.reduce", "scatter.value_reduce")
def _index_along(name: str, out: Type, x: Value, dim: int, index: Value, *_: Any) -> None:
    if out.size:
        checked_index(index, (x.shape or (1,))[dim], name)


@requires("max_unpool2d.default", "max_unpool3d.default")
def _index_in_image(name: str, out: Type, x: Value, index: Value, size: Any, *_: Any) -> None:
    checked_index(index, out.with_shape(size).size, name)


@requires("searchsorted.Tensor", "searchsorted.Scalar")
def _sorter(name: str, out: Type, sequence: Value, *arguments: Any) -> None:
    if (sorter := arguments[-1]) is not None:
        if out.device.type == "cpu":
            checked_index(sorter, sequence.shape[-1], name)
        else:  # the kernel does not check, and PyTorch reads the sorter on the host
            is_inside = p.bitwise_and(p.ge(sorter, 0), p.lt(sorter, sequence.shape[-1]))
            Require("torch.searchsorted(): sorter index out of range").emit(is_inside)


@requires("multilabel_margin_loss_forward.default")
def _labels(name: str, out: Type, x: Value, target: Value, *_: Any) -> None:
    is_label = p.bitwise_and(p.ge(target, -1), p.lt(target, (x.shape or (1,))[-1]))
    Require("multilabel_margin_loss: a target is out of range", waits=False).emit(is_label)


@requires("binary_cross_entropy.default")
def _probabilities(name: str, out: Type, x: Value, target: Value, *_: Any) -> None:
    for role, values in ("input", x), ("target", target):
        is_probability = p.bitwise_and(p.ge(values, 0), p.le(values, 1))
        Require(f"all elements of {role} should be between 0 and 1", waits=False).emit(
            is_probability
        )


@requires("masked_fill.Tensor")
def _real_filling(name: str, out: Type, x: Value, mask: Value, value: Value) -> None:
    if value.dtype.is_complex and not out.dtype.is_complex and out.dtype != torch.bool:
        problem = f"value cannot be converted to type {out.dtype} without overflow"
        Require(problem).emit(p.eq(p.imag_part(value), 0))
