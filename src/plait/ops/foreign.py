"""Code that cannot be traced, run on real tensors and differentiated by PyTorch's autograd."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from plait import _torch
from plait.ir import Shape, Source, Type, Value, located, warn_once
from plait.ir.errors import UntraceableError
from plait.ops.base import Tangent, VjpOp
from plait.ops.layout import repeat_in_front

Flags = tuple[bool, ...]


class Callback:
    """A function from real tensors to real tensors, which autograd may watch."""

    name: str
    source: Source | None = None
    # Whether it has a forward-mode rule of its own.
    has_jvp = False
    # The first inputs of a kernel that has run already. Its results hang on these very tensors.
    pinned: tuple[Tensor, ...] = ()
    # Whether autograd must watch, because gradients reach tensors that are not among the inputs.
    is_open = False

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        raise NotImplementedError


class _Derived(Callback):
    callback: Callback

    def __post_init__(self) -> None:
        for name in "name", "source", "pinned", "is_open":
            object.__setattr__(self, name, getattr(self.callback, name))


@dataclass(frozen=True)
class Looped(_Derived):
    """`kernel` for each row of the `mapped` inputs."""

    callback: Callback
    batched: Flags

    @property
    def has_jvp(self) -> bool:  # type: ignore[override]
        return self.callback.has_jvp

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        size = len(inputs[self.batched.index(True)])
        if size > 1 and not self.pinned:
            _warn_of_loop(self.name, self.source)
        columns = [x.unbind() if m else [x] * size for x, m in zip(inputs, self.batched)]
        results = [self.callback(*row) for row in zip(*columns)]
        try:
            return [torch.stack(column) for column in zip(*results)]
        except RuntimeError as error:
            raise _changing_shape_error(self) from error


def _warn_of_loop(name: str, source: Source | None) -> None:
    problem = f"plait cannot look inside {name}, so it runs once for each example."
    advice = "The answer is right, but slow. A vmap rule for it would keep the batch whole."
    warn_once(problem, advice, source)


def _changing_shape_error(callback: Callback) -> UntraceableError:
    problem = (
        f"dynamic shape: {callback.name} returns shapes that depend on the values it is given."
    )
    return UntraceableError(located(problem, "Pad its results to a fixed size.", callback.source))


def undefined_derivative(name: str, is_marked: bool, source: Source | None) -> RuntimeError:
    reason = "marked with @once_differentiable" if is_marked else "not visible to autograd"
    problem = f"trying to differentiate twice a function that was {reason}: the backward of {name}."
    advice = "Write that backward with PyTorch's operators, or as a Function of its own."
    return RuntimeError(located(problem, advice, source))


def history(tensors: Iterable[Tensor], since: int = 0) -> Iterator[Any]:
    """The autograd nodes behind `tensors`, but not those made before node number `since`."""
    todo, seen = [x.grad_fn for x in tensors], set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen and _torch.node_number(node) >= since:
            seen.add(node)
            yield node
            todo += [edge for edge, _ in node.next_functions]


def tracked(x: Tensor) -> Tensor:
    """`x` as a variable of its own, with its history if it has one."""
    return x.view_as(x) if x.requires_grad else x.clone().requires_grad_()


def _gradients(
    ys: Sequence[Tensor], xs: Sequence[Tensor], seeds: Sequence[Tensor], create_graph: bool
) -> list[Tensor]:
    live = [y.requires_grad for y in ys]
    found: Sequence[Any] = [None] * len(xs)
    if any(live):
        ys, seeds = list(compress(ys, live)), list(compress(seeds, live))
        found = torch.autograd.grad(ys, xs, seeds, True, create_graph, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g.to_dense() for x, g in zip(xs, found)]


@dataclass(frozen=True)
class Derivative(_Derived):
    """`(*inputs, *seeds) -> derivatives` of `kernel`, between the flagged inputs and outputs.

    Seeds and derivatives have the `leading` axes in front, and all rows share one run of `kernel`.
    """

    callback: Callback
    wrt: Flags
    of: Flags
    leading: Shape = ()
    # Whether it is being differentiated, so that a backward with no derivative is an error.
    is_strict: bool = False

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        count, keeps_graph = len(self.wrt), torch.is_grad_enabled()
        inputs, seeds = tensors[:count], tensors[count:]
        if self.leading:
            rows = list(zip(*[seed.flatten(0, len(self.leading) - 1) for seed in seeds]))
        else:
            rows = [seeds]
        try:
            with torch.enable_grad():
                apply = self.prepare(inputs, keeps_graph)
                results = [apply(row) for row in rows]
        except Exception as error:
            error.add_note(located(f"plait was differentiating {self.name}.", source=self.source))
            raise
        return [torch.stack(c).reshape((*self.leading, *c[0].shape)) for c in zip(*results)]

    def prepare(self, inputs: Sequence[Tensor], keeps_graph: bool) -> Callable[..., list[Tensor]]:
        """The linear map at `inputs`, as a function of one row of seeds."""
        raise NotImplementedError

    def record(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Run the kernel under autograd. Returns the flagged inputs and outputs."""
        xs = [tracked(x) if flag else x for x, flag in zip(inputs, self.wrt)]
        xs[: len(self.pinned)] = self.pinned
        ys = _strict(self.callback)(*xs)
        return list(compress(xs, self.wrt)), list(compress(ys, self.of))

    def backward(
        self, ys: list[Tensor], xs: list[Tensor], seeds: Sequence[Tensor], keeps_graph: bool
    ) -> list[Tensor]:
        if not self.is_strict:
            return _gradients(ys, xs, seeds, keeps_graph)
        start = _torch.next_node_number()
        try:
            found = _gradients(ys, xs, [tracked(seed) for seed in seeds], True)
        except RuntimeError as error:
            if not _torch.is_numpy_conversion_error(error):
                raise
            raise undefined_derivative(self.name, False, self.source) from error
        is_marked = any(map(_torch.is_error_node, history(found, start)))
        if is_marked or any(not g.requires_grad and g.any() for g in found):
            raise undefined_derivative(self.name, is_marked, self.source)
        return found


def _strict(callback: Callback) -> Callback:
    if isinstance(callback, Looped):
        return replace(callback, callback=_strict(callback.callback))
    return replace(callback, is_strict=True) if isinstance(callback, Derivative) else callback


class Vjp(Derivative):
    def prepare(self, inputs: Sequence[Tensor], keeps_graph: bool) -> Callable[..., list[Tensor]]:
        xs, ys = self.record(inputs)
        return lambda seeds: self.backward(ys, xs, seeds, keeps_graph)


class Jvp(Derivative):
    def prepare(self, inputs: Sequence[Tensor], keeps_graph: bool) -> Callable[..., list[Tensor]]:
        if self.callback.has_jvp:
            return lambda seeds: self._by_own_rule(inputs, seeds)
        xs, ys = self.record(inputs)
        return self._transposed(xs, ys, keeps_graph) or self._row_by_row(xs, ys, keeps_graph)

    def _by_own_rule(self, inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
        if not _torch.has_dual_level():
            with forward_ad.dual_level():
                return self._by_own_rule(inputs, seeds)
        with _torch.forward_mode(True):
            xs, tangents = (
                [forward_ad.unpack_dual(x)[0] for x in side] for side in (inputs, seeds)
            )
            for i, tangent in zip(compress(range(len(xs)), self.wrt), tangents):
                xs[i] = forward_ad.make_dual(xs[i].clone(), tangent)
            pairs = [forward_ad.unpack_dual(y) for y in compress(self.callback(*xs), self.of)]
        return [torch.zeros_like(y) if t is None else t for y, t in pairs]

    def _transposed(self, xs: list[Tensor], ys: list[Tensor], keeps_graph: bool) -> Any:
        """The backward of the backward, if it passes the test <u, J v> = <Jᵀ u, v>.

        A backward that leaves PyTorch hides all or part of itself from autograd.
        """
        generator = torch.Generator().manual_seed(0)
        us, vs = (
            [torch.randn(x.shape, dtype=x.dtype, generator=generator).to(x.device) for x in side]
            for side in (ys, xs)
        )
        try:
            pulled = self.backward(ys, xs, [u.requires_grad_() for u in us], True)
            pushed = _gradients(pulled, us, vs, False)
        except RuntimeError:
            return None
        left, right = (
            torch.cat([(a.conj() * b).real.flatten().cpu() for a, b in zip(*pair)]).detach()
            for pair in ((us, pushed), (pulled, vs))
        )
        tolerance = 100 * max(torch.finfo(x.dtype).eps for x in (*xs, *ys))
        if not (left.sum() - right.sum()).abs() <= tolerance * (left.norm() + right.norm()):
            return None
        return lambda seeds: _gradients(pulled, us, seeds, keeps_graph)

    def _row_by_row(self, xs: list[Tensor], ys: list[Tensor], keeps_graph: bool) -> Any:
        def rows_of(y: Tensor) -> Iterator[list[Tensor]]:
            for position in range(y.numel()):
                unit = y.new_zeros(y.shape)
                unit.view(-1)[position] = 1
                for seed in (unit, 1j * unit) if y.is_complex() else (unit,):
                    yield self.backward([y], xs, [seed], keeps_graph)

        def product(rows: Iterable[list[Tensor]], y: Tensor, seeds: Sequence[Tensor]) -> Tensor:
            sums: list[Any] = [
                sum((g.conj() * v).real.sum() for g, v in zip(row, seeds)) for row in rows
            ]
            flat = torch.stack(sums) if sums else y.real.flatten()
            flat = torch.view_as_complex(flat.view(-1, 2)) if y.is_complex() else flat
            return flat.reshape(y.shape).to(y.dtype)

        # For one tangent the Jacobian is never held whole.
        blocks = [list(rows_of(y)) if self.leading else rows_of(y) for y in ys]
        return lambda seeds: [product(rows, y, seeds) for rows, y in zip(blocks, ys)]


@dataclass(frozen=True)
class Foreign(VjpOp):
    """One call of `kernel`. Its derivatives run it again, under autograd."""

    callback: Callback = field(repr=False)
    results: tuple[Type, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.callback.name

    @property
    def has_effects(self) -> bool:
        return not self.results

    @property
    def autograd_agrees(self) -> bool:
        return bool(self.callback.pinned)  # any other would leave the history of its own variables

    def infer(self, *inputs: Type) -> list[Type]:
        return list(self.results)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        if self.results and all(type.size == 0 for type in self.results):
            return [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in self.results]
        callback = self.callback
        is_watched = torch.is_grad_enabled() and bool(callback.pinned)
        is_watched = is_watched and (callback.is_open or any(x.requires_grad for x in inputs))
        with torch.inference_mode(False), torch.set_grad_enabled(is_watched):
            results = callback(*inputs)
        if tuple(map(Type.of, results)) != self.results:
            raise _changing_shape_error(callback)
        return results if is_watched else [y.detach() for y in results]

    def batch_some(self, inputs: Sequence[Value], batched: Sequence[bool], size: int) -> Any:
        callback = self.callback
        results = tuple(type.with_shape((size, *type.shape)) for type in self.results)
        if isinstance(callback, Derivative) and not any(batched[: len(callback.wrt)]):
            count = len(callback.wrt)
            seeds = [x if m else repeat_in_front(x, size) for x, m in zip(inputs, batched)][count:]
            stacked = replace(callback, leading=(size, *callback.leading))
            return Foreign(stacked, results).emit(*inputs[:count], *seeds)
        return Foreign(Looped(callback, tuple(batched)), results).emit(*inputs)

    def jvp(self, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Any) -> Any:
        wrt = tuple(t is not None for t in tangents)
        of = tuple(type.is_differentiable for type in self.results)
        op = Foreign(Jvp(self.callback, wrt, of), tuple(compress(self.results, of)))
        found = iter(op.emit(*inputs, *compress(tangents, wrt)))
        return [next(found) if flag else None for flag in of]

    def vjp(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        cotangents: Sequence[Tangent],
        wanted: Sequence[bool],
    ) -> Sequence[Tangent]:
        of = tuple(c is not None for c in cotangents)
        types = tuple(x.type for x in compress(inputs, wanted))
        op = Foreign(Vjp(self.callback, tuple(wanted), of), types)
        found = iter(op.emit(*inputs, *filter(None, cotangents)))
        return [next(found) if flag else None for flag in wanted]
