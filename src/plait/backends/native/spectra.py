"""Replacing LAPACK's `eigh` and `svd` of small matrices by `Jacobi`, and running that by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import torch

from plait._torch import ABSENT_OPERATORS, aten_operator
from plait.backends.native.devices import kernel_runner, target_for
from plait.backends.native.kernel_ir import ELEMENT_TYPES, LANES, Instruction, KernelIR, ValueRef
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.scalarize.registry import SCALARIZATION_RULES
from plait.backends.native.scalarize.spectra import Jacobi
from plait.backends.native.sign_rule import SignRule
from plait.ir import Graph, Node, Op, Type, Value, build_graph, interpret
from plait.ir.memo import memoised
from plait.ir.sizes import is_symbolic
from plait.ops import pointwise as p
from plait.ops.base import Runner
from plait.ops.constants import full, zeros
from plait.ops.contraction import matmul
from plait.ops.layout import expand, reshape
from plait.ops.linalg import adjoint
from plait.ops.opaque import Aten
from plait.ops.reductions import Extremum
from plait.transforms.simplify import build_flat
from plait.transforms.spectra import (
    EIGH,
    ForLapack,
    contains,
    is_factorisation,
    map_subgraphs,
    vectors_of,
)

_PINV = aten_operator("linalg_pinv.atol_rtol_tensor")
_POLAR = None if "linalg_polar" in ABSENT_OPERATORS else aten_operator("linalg_polar.default")
_MOST_NUMBERS = 576  # real ones, in any of the matrices
_LARGEST_ALONE = 10  # real numbers in a row, beyond which LAPACK is faster on one matrix


@dataclass(frozen=True)
class _OnLapack(Aten):
    """A factorisation that stays as it is. `explain` prints its name, which says why."""

    case: str = ""

    @property
    def name(self) -> str:
        return f"{self.operator} {self.case}"


def _is_replaceable(op: Op) -> bool:
    return is_factorisation(op) or (type(op) is Aten and op.operator in (_PINV, _POLAR))


def with_jacobi(graph: Graph, signs_only: bool = False) -> Graph:
    """Return a flat graph with `Jacobi` wherever it applies, also in subgraphs.

    That depends on no estimate of time, so a loop and its derivative get the same vectors. With
    `signs_only`, LAPACK computes every factor, and its vectors get the signs of `Jacobi`'s.
    """
    found = [node.op for node in graph.nodes if contains(node.op, _is_replaceable)]
    return _with_jacobi(graph, signs_only, any(op.subgraphs for op in found)) if found else graph


@memoised
def _with_jacobi(graph: Graph, signs_only: bool, has_loops: bool) -> Graph:
    """With `has_loops`, a lone matrix gets no exception: calling LAPACK takes a loop in Python."""
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    marked = {node.outputs[0] for node in graph.nodes if isinstance(node.op, ForLapack)}

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        op: Any = node.op
        if not _is_replaceable(op):
            if contains(op, _is_replaceable):
                op = map_subgraphs(op, lambda body: _with_jacobi(body, signs_only, True))
            return op.emit(*operands)
        a, *options = op.settings.in_schema_order(operands)
        if not is_factorisation(op):
            jacobi = Jacobi("L" if options and options[2] else "reduced", True, _kernel)
        else:
            form = (
                options[0].upper() if op.operator is EIGH else "full" if options[0] else "reduced"
            )
            jacobi = Jacobi(form, not read.isdisjoint(vectors_of(node)), _kernel)
        is_read = jacobi.has_vectors and node.inputs[0] in marked
        case = "whose results Python reads" if is_read else _exception(jacobi, a, has_loops)
        if case or signs_only:
            same = {x.name: getattr(op, x.name) for x in fields(op)}
            results = list(_OnLapack(**same, case=case).emit(*operands))
            if not case and is_factorisation(op) and jacobi.has_vectors:
                places = slice(1, 2) if op.operator is EIGH else slice(0, 3, 2)
                results[places] = SignRule().emit(*results[places])
            return results
        values, *vectors = _factors(jacobi, a)
        if op.operator is _PINV:
            return [_pinv(values, vectors[0], adjoint(vectors[-1]), *options)]
        if op.operator is _POLAR:
            u, vh = vectors
            half = matmul(_times_columns(adjoint(vh), values * 0.5), vh)
            return [matmul(u, vh), half + adjoint(half)]
        at = 0 if op.operator is EIGH else 1
        vectors = vectors or [zeros(y.type) for i, y in enumerate(node.outputs) if i != at]
        return [*vectors[:at], values, *vectors[at:]]

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def _exception(op: Jacobi, a: Value, has_loops: bool) -> str:
    """Return what keeps `op` from applying to `a`, or an empty string."""
    shape, count = a.shape[-2:], 1 + a.dtype.is_complex
    if (
        a.type.device.type not in ("cpu", "cuda")
        or a.type.size == 0
        or any(map(is_symbolic, shape))
    ):
        return "of matrices that are empty, that change size or that are on another device"
    if count * op.largest_matrix(*shape) > _MOST_NUMBERS:
        return "of matrices this large"
    if not has_loops and count * min(shape) > _LARGEST_ALONE and math.prod(a.shape[:-2]) == 1:
        return "of a single matrix this large"
    return ""


def _factors(op: Jacobi, a: Value) -> Sequence[Value]:
    """Emit the values and the matrices of vectors of `a`, which may be complex."""
    if not a.dtype.is_complex:
        return op.emit(a)
    values, *parts = op.emit(p.real_part(a), p.imag_part(a))
    return [values, *map(p.make_complex, parts[::2], parts[1::2])]


def _pinv(
    values: Value, u: Value, v: Value, atol: Value | None, rtol: Value | None, is_hermitian: bool
) -> Value:
    """Emit the pseudo-inverse, without the values that are within either tolerance of zero."""
    v, stack, sizes = u if is_hermitian else v, values.shape[:-1], p.absolute(values)
    largest = Extremum((len(stack),), True)(sizes)
    atol, rtol = (x and expand(p.cast(x, values.dtype), stack) for x in (atol, rtol))
    atol = atol or full(largest.type, 0)
    default = full(largest.type, torch.finfo(values.dtype).eps * max(u.shape[-2], v.shape[-2]))
    bound = p.maximum(atol, (rtol or p.where(p.gt(atol, 0), 0, default)) * largest)
    is_kept = p.gt(sizes, expand(reshape(bound, (*stack, 1)), sizes.shape))
    return matmul(_times_columns(v, p.where(is_kept, 1 / values, 0)), adjoint(u))


def _times_columns(a: Value, factors: Value) -> Value:
    row = reshape(p.cast(factors, a.dtype), (*a.shape[:-2], 1, a.shape[-1]))
    return a * expand(row, a.shape)


@lru_cache(maxsize=256)
def _kernel(op: Jacobi, types: tuple[Type, ...]) -> Runner:
    """Return a function that runs `op` as one kernel, with all its matrices along the lanes."""
    graph, rank = build_graph(op.emit, types), types[0].ndim - 2
    lengths, refs = [LANES], []
    for number, x in enumerate(graph.inputs + graph.outputs):
        axes = (0, *range(len(lengths), len(lengths) + x.ndim - rank))
        refs.append(ValueRef(number, axes, ELEMENT_TYPES[x.dtype]))
        lengths += x.shape[rank:]
    inputs, outputs = tuple(refs[: len(types)]), tuple(refs[len(types) :])
    instruction = Instruction(Jacobi, SCALARIZATION_RULES[Jacobi].attributes(op), inputs, outputs)
    kernel_ir = KernelIR(tuple(lengths), (), inputs, (instruction,), outputs, ())
    kernel = Kernel(graph, kernel_ir, math.prod(types[0].shape[:rank]), ())
    return kernel_runner([kernel], graph.inputs, graph.outputs, target_for(types[0].device))
