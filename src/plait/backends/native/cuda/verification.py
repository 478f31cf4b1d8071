"""Comparing a kernel's first results with ATen's, since no test has run the kernel on a GPU."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from plait import _torch
from plait.backends.native.launching import on_aten
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.partition.tasks import indices_of
from plait.ir import Graph, Value
from plait.ops.base import Runner
from plait.ops.checks import Assertion
from plait.ops.precision import FULL
from plait.transforms.precision import with_precision

_TRIALS = 3
_MOST_NOISE = 16  # times the change in ATen's own results, when its inputs change by rounding


def difference_from_aten(
    kernel: Kernel, results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> str:
    """Return how a kernel's `results` for its distinct `inputs` differ from ATen's, or ""."""
    graph = with_precision(kernel.graph, FULL)  # kernels never use TF32
    values = (x for node in graph.nodes for x in node.inputs + node.outputs)
    tolerance = 2**-8 if any(x.dtype == torch.float32 for x in values) else 2**-24
    with _torch.pristine_dispatcher():
        run = on_aten(kernel._replace(graph=graph))
    checked = _checked_values(graph)
    may_move = [x not in checked for x in dict.fromkeys(graph.inputs)]
    return difference(results, run, inputs, may_move, tolerance)


def _checked_values(graph: Graph) -> set[Value]:
    """Return the values that an index or an assertion depends on.

    With any other numbers in them, ATen might fail a device-side assert, which ends the context.
    """
    checked: set[Value] = set()
    for node in reversed(graph.nodes):
        op = node.op
        is_nested = any(map(_checked_values, op.subgraphs))
        if is_nested or isinstance(op, Assertion) or not checked.isdisjoint(node.outputs):
            checked.update(node.inputs)
        else:
            checked.update(indices_of(node))
    return checked


def difference(
    results: Sequence[Tensor],
    run: Runner,
    inputs: Sequence[Tensor],
    may_move: Sequence[bool],
    tolerance: float,
) -> str:
    """Return how `results` differ from `run(*inputs)` by more than rounding, or "".

    An error may be `tolerance` times an output's largest element. A larger one is also accepted if
    `run` is as sensitive to the inputs that `may_move`, as it is where terms cancel.
    """
    expected = run(*inputs)
    errors = list(map(_largest_error, results, expected))
    limits = [tolerance * _largest(y) if y.is_floating_point() else 0 for y in expected]
    for trial in range(_TRIALS):
        if all(error <= limit for error, limit in zip(errors, limits)):
            return ""
        with contextlib.suppress(Exception):  # a guard or a factorisation may now fail
            noise = map(_largest_error, run(*_perturbed(inputs, may_move, trial)), expected)
            limits = [max(limit, _MOST_NOISE * each) for limit, each in zip(limits, noise)]
    wrong = [(error, y) for error, limit, y in zip(errors, limits, expected) if error > limit]
    if not wrong:
        return ""
    error, y = wrong[0]
    return f"a result of shape {list(y.shape)} differs from ATen's by {error:.3g}"


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


def _largest_error(got: Tensor, want: Tensor) -> float:
    """Compare where `want` is finite. A kernel keeps a structural zero that ATen makes NaN."""
    if not want.is_floating_point():
        return float((got != want).any())
    errors = (got - want).abs().nan_to_num(torch.inf, torch.inf)
    return float(errors.where(want.isfinite(), 0).max())


def _perturbed(inputs: Sequence[Tensor], may_move: Sequence[bool], seed: int) -> list[Tensor]:
    """Change the last few places of floats."""
    generator, moved = torch.Generator().manual_seed(seed), []
    for x, is_free in zip(inputs, may_move):
        if is_free and x.is_floating_point():
            places = torch.randint(8, x.shape, generator=generator, dtype=torch.int8, device="cpu")
            x = x * (1 - places.to(x) * torch.finfo(x.dtype).eps)
        moved.append(x)
    return moved
