"""Replacing LAPACK's `eigh` and `svd` of small matrices by `Jacobi`, and running that by itself."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from plait._torch import aten_operator
from plait.backends.native.cpu.launch import launcher
from plait.backends.native.kernel_ir import ELEMENT_TYPES, LANES, Instruction, KernelIR, ValueRef
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.scalarize.registry import SCALARIZATION_RULES
from plait.backends.native.scalarize.spectra import Jacobi
from plait.backends.native.target import host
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
_MOST_NUMBERS = 576  # real ones, in any of the matrices
_LARGEST_ALONE = 6  # a larger matrix that is not in a stack would leave too many lanes idle


def _is_replaceable(op: Op) -> bool:
    return is_factorisation(op) or (type(op) is Aten and op.operator is _PINV)


def with_jacobi(graph: Graph) -> Graph:
    """Return a flat graph with `Jacobi` wherever it applies, also in subgraphs.

    That depends on no estimate of time, so all the graphs of a program get the same vectors.
    """
    has_any = any(contains(node.op, _is_replaceable) for node in graph.nodes)
    return _with_jacobi(graph) if has_any else graph


@memoised
def _with_jacobi(graph: Graph) -> Graph:
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    marked = {node.outputs[0] for node in graph.nodes if isinstance(node.op, ForLapack)}

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        op: Any = node.op
        results = None
        if is_factorisation(op):
            has_vectors = not read.isdisjoint(vectors_of(node))
            if not (has_vectors and node.inputs[0] in marked):
                results = _factorisation(node, has_vectors, *op.settings.in_schema_order(operands))
        elif _is_replaceable(op):
            results = _pinv(*op.settings.in_schema_order(operands))
        elif contains(op, _is_replaceable):
            op = map_subgraphs(op, with_jacobi)
        return results or op.emit(*operands)

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def _factors(a: Value, form: str, has_vectors: bool) -> list[Value] | None:
    """Emit the values and the matrices of vectors, or return None if `Jacobi` does not apply."""
    op, shape, count = Jacobi(form, has_vectors, _kernel), a.shape[-2:], 1 + a.dtype.is_complex
    if a.type.device.type != "cpu" or a.dtype.to_real() not in ELEMENT_TYPES:
        return None
    if any(map(is_symbolic, shape)) or a.type.size == 0:
        return None
    if count * op.largest_matrix(*shape) > _MOST_NUMBERS:
        return None
    if math.prod(a.shape[:-2]) == 1 and min(shape) > _LARGEST_ALONE:
        return None
    if count == 1:
        return list(op.emit(a))
    values, *parts = op.emit(p.real_part(a), p.imag_part(a))
    return [values, *map(p.make_complex, parts[::2], parts[1::2])]


def _factorisation(node: Node, has_vectors: bool, a: Value, option: Any, *_: Any) -> Any:
    """Emit the results of a node of `eigh` or `svd`, with zeros for vectors that nothing reads."""
    is_eigh = node.op.operator is EIGH
    found = _factors(a, option.upper() if is_eigh else "full" if option else "reduced", has_vectors)
    if found is None:
        return None
    values, *vectors = found
    results = vectors or [zeros(y.type) for y in node.outputs[1:]]
    results.insert(0 if is_eigh else 1, values)
    return [y if y.type == old.type else zeros(old.type) for y, old in zip(results, node.outputs)]


def _pinv(a: Value, atol: Value | None, rtol: Value | None, is_hermitian: bool) -> Any:
    """Emit the pseudo-inverse, without the values that are within either tolerance of zero."""
    found = _factors(a, "L" if is_hermitian else "reduced", True)
    if found is None:
        return None
    values, u = found[:2]
    v, stack, sizes = u if is_hermitian else adjoint(found[2]), a.shape[:-2], p.absolute(values)
    largest = Extremum((len(stack),), True)(sizes)
    atol, rtol = (x and expand(p.cast(x, values.dtype), stack) for x in (atol, rtol))
    atol = atol or full(largest.type, 0)
    default = full(largest.type, torch.finfo(values.dtype).eps * max(a.shape[-2:]))
    bound = p.maximum(atol, (rtol or p.where(p.gt(atol, 0), 0, default)) * largest)
    is_kept = p.gt(sizes, expand(reshape(bound, (*stack, 1)), sizes.shape))
    inverses = reshape(p.where(is_kept, 1 / values, 0), (*stack, 1, values.shape[-1]))
    return [matmul(v * expand(p.cast(inverses, v.dtype), v.shape), adjoint(u))]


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
    return launcher([kernel], graph.inputs, graph.outputs, host())
