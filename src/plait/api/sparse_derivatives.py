"""Derivatives of a function whose differentiated arguments or whose results are sparse.

The function runs eagerly, and autograd differentiates it. Only autograd knows which entries a
gradient has: that of `sparse.mm` keeps the argument's pattern, and that of `mm` is dense.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.differentiated import Argnums, Differentiated, positions_of
from plait.ir import Type, located, user_source, warn_once
from plait.ops.foreign import history
from plait.tracing.aten.sparse_tracers import is_sparse, untraceable_error
from plait.tracing.core import trees
from plait.tracing.core.trace import tracing
from plait.tracing.duals import with_tangents, without_tangents

_BY_SPARSE = (
    "This needs real tensors to differentiate by a sparse one, so the function runs as eager code.",
    "The answer is right, but may be slow. Differentiate by its values, and build it inside.",
)


class _SparseRun(Exception):
    """Ends a transform's eager run of a function. Its `args` are the arguments and the result."""


def differentiate(
    title: str,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool,
    tangents: Sequence[Tensor] | None = None,
    **options: Any,
) -> "Differentiated | SparseCall":
    """Like `Differentiated`, but return a `SparseCall` if an input or a result is sparse.

    `tangents` are those of `jvp`, for `unpack_dual`.
    """
    positions = positions_of(argnums, len(args))
    inputs, structure = trees.flatten_to_tensors([args[i] for i in positions])

    def watched(*given: Any, **named: Any) -> Any:
        result = func(*given, **named)
        if not any(map(is_sparse, trees.flatten_to_tensors(result)[0])):
            return result
        if tracing.trace is not None:
            raise untraceable_error("the derivative of a function with a sparse result")
        raise _SparseRun(given, result)

    is_valid = all(isinstance(x, Tensor) and Type.of(x).is_differentiable for x in inputs)
    if is_valid and any(map(is_sparse, inputs)):
        if tracing.trace is not None:
            raise untraceable_error("a derivative with respect to a sparse tensor")
        warn_once(*_BY_SPARSE, user_source())
        is_forward = not options.get("reverse", True)
        with torch.inference_mode(False), torch.enable_grad(), without_tangents(is_forward):
            tracked = [x.clone().requires_grad_() for x in inputs]
            chosen = dict(zip(positions, trees.unflatten(structure, tracked)))
            given = [chosen.get(i, x) for i, x in enumerate(args)]
            result = func(*given, **kwargs)
    else:
        try:
            with with_tangents(tangents) if tangents else contextlib.nullcontext():
                return Differentiated(title, watched, args, kwargs, argnums, has_aux, **options)
        except _SparseRun as run:
            given, result = run.args
    primals = tuple(given[i] for i in positions)
    return SparseCall(title, primals[0] if isinstance(argnums, int) else primals, result, has_aux)


class SparseCall:
    """One eager call of a function, on autograd's tape. Each public method ends a transform."""

    def __init__(self, title: str, primals: Any, result: Any, has_aux: bool) -> None:
        self.title, self.has_aux = title, has_aux
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise self._error("output of function f should be a tuple: (output, aux)")
        self.output: Any = result[0] if has_aux else result
        self.aux: Any = result[1] if has_aux else None
        self.inputs, self.input_structure = trees.flatten_to_tensors(primals)
        self.outputs, self.output_structure = trees.flatten_to_tensors(self.output)
        if not self.outputs or not all(isinstance(y, Tensor) for y in self.outputs):
            raise self._error("expected f(*primals) to return only tensors.")
        results = [y for y in trees.flatten_to_tensors(result)[0] if isinstance(y, Tensor)]
        _torch.make_twice_differentiable(history(results))
        # Whether the caller's autograd can reach anything through the results.
        self.has_history = bool({*map(id, _leaves(results))} - {*map(id, self.inputs)})

    def gradient(self, with_value: bool) -> Any:
        """Return the result of `grad`, or of `grad_and_value`."""
        y = self.outputs[0]
        if self.output_structure is not None or y.ndim or y.is_complex():
            raise self._error("Expected f(*args) to return a scalar Tensor that is real.")
        found = self._pull_back([torch.ones_like(y)], self._is_recorded())
        gradient = trees.unflatten(self.input_structure, found)
        if not with_value:
            return self._with_aux(gradient)
        return gradient, self._with_aux(self._returned(y))

    def vjp(self) -> tuple[Any, ...]:
        """Return the result of `vjp`."""

        def vjp_fn(cotangents: Any, retain_graph: bool = True, create_graph: Any = None) -> Any:
            seeds = self._seeds("cotangents", cotangents, self.output_structure, self.outputs)
            is_recorded = self._is_recorded(*seeds) if create_graph is None else create_graph
            return trees.unflatten(self.input_structure, self._pull_back(seeds, is_recorded))

        return self._returned((self.output, vjp_fn, self.aux)[: 2 + self.has_aux])

    def jvp(self, tangents: Any, strict: bool) -> tuple[Any, ...]:
        """Return the result of `jvp`."""
        if strict and not all(map(self._depends_on_inputs, self.outputs)):
            raise self._error("The output of f is independent of the inputs.")
        output, jvp_fn = self.linearize()
        return (output, jvp_fn(*tangents), self._returned(self.aux))[: 2 + self.has_aux]

    def linearize(self) -> tuple[Any, Callable[..., Any]]:
        """Return the result of `linearize`. A sparse result's tangent has the same pattern."""

        def jvp_fn(*tangents: Any) -> Any:
            seeds = self._seeds("tangents", tangents, self.input_structure, self.inputs)
            is_recorded = self._is_recorded(*seeds)
            with torch.inference_mode(False), torch.enable_grad():
                found = [self._push_forward(y, seeds, is_recorded) for y in self.outputs]
            changes = found if is_recorded else [y.detach() for y in found]
            return trees.unflatten(self.output_structure, changes)

        return self._returned(self.output), jvp_fn

    def jacobian(self) -> Any:
        """Return the result of `jacrev` or `jacfwd`, in dense blocks."""
        if any(x.is_complex() for x in (*self.inputs, *self.outputs)):
            raise self._error("Expected all inputs and outputs to be real.")
        is_recorded = self._is_recorded()
        with torch.inference_mode(False), torch.enable_grad():
            rows = [self._blocks(as_dense(y), is_recorded) for y in self.outputs]
        by_input = [trees.unflatten(self.input_structure, row) for row in rows]
        return self._with_aux(trees.unflatten(self.output_structure, by_input))

    def _error(self, problem: str) -> RuntimeError:
        return RuntimeError(located(f"{self.title}: {problem}"))

    def _depends_on_inputs(self, y: Tensor) -> bool:
        nodes, leaves = {*history([y])}, {*map(id, _leaves([y]))}
        return any(x.grad_fn in nodes or id(x) in leaves for x in self.inputs)

    def _is_recorded(self, *seeds: Tensor) -> bool:
        return torch.is_grad_enabled() and (self.has_history or any(x.requires_grad for x in seeds))

    def _returned(self, tree: Any) -> Any:
        if self._is_recorded():
            return tree
        leaves, structure = trees.flatten_to_tensors(tree)
        return trees.unflatten(structure, [y.detach() if torch.is_tensor(y) else y for y in leaves])

    def _with_aux(self, result: Any) -> Any:
        return (result, self._returned(self.aux)) if self.has_aux else result

    def _seeds(self, role: str, tree: Any, structure: Any, like: list[Tensor]) -> list[Tensor]:
        if tracing.trace is not None:
            raise untraceable_error("the derivative of a function of sparse tensors")
        seeds, given = trees.flatten_to_tensors(tree)
        shapes = [getattr(seed, "shape", None) for seed in seeds]
        if given != structure or shapes != [x.shape for x in like]:
            wanted = trees.describe(structure, (str(tuple(x.shape)) for x in like))
            raise self._error(f"Expected {role} with the structure and the shapes {wanted}.")
        return [seed.to(x.device, x.dtype) for seed, x in zip(seeds, like)]

    def _pull_back(
        self, seeds: Sequence[Tensor], is_recorded: bool, outputs: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        pairs = [(y, c) for y, c in zip(outputs or self.outputs, seeds) if y.requires_grad]
        found: Sequence[Any] = [None] * len(self.inputs)
        if pairs:
            ys, cs = zip(*pairs)
            with torch.inference_mode(False):
                found = torch.autograd.grad(
                    ys, self.inputs, cs, True, is_recorded, allow_unused=True
                )
        return [torch.zeros_like(x) if g is None else g for x, g in zip(self.inputs, found)]

    def _blocks(self, y: Tensor, is_recorded: bool) -> list[Tensor]:
        """Return the Jacobian of the dense `y` by each input, with a backward pass for each row."""
        rows = [self._pull_back([torch.ones_like(z)], is_recorded, [z]) for z in y.flatten()]
        if not rows:
            return [y.new_zeros(y.shape + x.shape) for x in self.inputs]
        columns = zip(self.inputs, zip(*rows))
        return [torch.stack([*map(as_dense, gs)]).view(y.shape + x.shape) for x, gs in columns]

    def _push_forward(self, y: Tensor, tangents: list[Tensor], is_recorded: bool) -> Tensor:
        """Return the tangent of `y`."""
        if not y.requires_grad:
            return torch.zeros_like(y)
        if is_sparse(y):
            y = y.coalesce() if y.is_sparse else y
            return _with_values(y, self._push_forward(y.values(), tangents, is_recorded))
        if y.is_complex():
            pairs = self._push_forward(torch.view_as_real(y.resolve_conj()), tangents, is_recorded)
            return torch.complex(*pairs.unbind(-1))
        with contextlib.suppress(RuntimeError):  # many sparse operators have no second derivative
            if (found := self._transposed_twice(y, tangents, is_recorded)) is not None:
                return found
        rows = (self._pull_back([torch.ones_like(z)], is_recorded, [z]) for z in y.flatten())
        entries = [sum(map(_inner, row, tangents), y.new_zeros(())) for row in rows]
        return torch.stack(entries).view(y.shape).to(y.dtype) if entries else torch.zeros_like(y)

    def _transposed_twice(self, y: Tensor, tangents: list[Tensor], is_recorded: bool) -> Any:
        """Return the tangent of `y` as the VJP of its VJP, or None if that proves to be wrong."""
        probe = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        probe = (probe + 1).to(y).requires_grad_()
        total = sum(map(_inner, self._pull_back([probe], True, [y]), tangents), y.new_zeros(()))
        (found,) = torch.autograd.grad(total, probe, None, True, is_recorded)
        terms = (probe * as_dense(found)).detach()
        is_right = (terms.sum() - total).abs() <= torch.finfo(y.dtype).eps ** 0.5 * terms.norm()
        return as_dense(found) if is_right else None


def _leaves(tensors: list[Tensor]) -> list[Tensor]:
    """Return the leaves of autograd's graph that a backward pass from `tensors` reaches."""
    found = [node.variable for node in history(tensors) if hasattr(node, "variable")]
    return found + [y for y in tensors if y.is_leaf and y.requires_grad]


def as_dense(x: Tensor) -> Tensor:
    """Return `x`, or its dense form if it is sparse."""
    return x.to_dense() if is_sparse(x) else x


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """Return the real inner product of two tensors. Two sparse ones in COO form stay sparse."""
    if a.is_sparse and b.is_sparse and a.sparse_dim() == b.sparse_dim() and not a.is_complex():
        return (a.coalesce() * b.coalesce()).coalesce().values().sum()
    return (as_dense(a).conj() * as_dense(b)).sum().real


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    """Return a sparse tensor with the layout and the pattern of `x`, which is coalesced."""
    options: dict[str, Any] = {"device": x.device, "check_invariants": False}
    if x.is_sparse:
        return torch.sparse_coo_tensor(x.indices(), values, x.shape, is_coalesced=True, **options)
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        starts, plain = x.crow_indices(), x.col_indices()
    else:
        starts, plain = x.ccol_indices(), x.row_indices()
    return torch.sparse_compressed_tensor(
        starts, plain, values, x.shape, layout=x.layout, **options
    )
