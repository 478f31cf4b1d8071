"""The derivatives of a callback, which PyTorch's autograd computes on real tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from plait import _torch
from plait.ir import Flags, Shape, Source, located, warn_once
from plait.ops.callbacks import Callback, Derived, Looped, history, tracked
from plait.ops.reentrant import gradients


def warn_of_rows(name: str, source: Source | None) -> None:
    """Warn that forward mode builds the Jacobian of `name` from one backward pass for each row."""
    problem = (
        f"plait cannot prove that the backward of {name} is linear, so forward mode evaluates it "
        "once for each element of the result."
    )
    advice = (
        "If it is a linear function of its cotangents, as clipping is not, the answer is right, "
        "but slow. Use reverse mode, or give it a jvp method."
    )
    warn_once(problem, advice, source)


def perturbation_for(dtype: torch.dtype) -> float:
    """Return a size that is negligible next to 1 in `dtype`, and whose powers do not underflow."""
    return torch.finfo(dtype).eps ** 0.75


def undefined_derivative(name: str, is_marked: bool, source: Source | None) -> RuntimeError:
    """Return the error for differentiating a backward that has no derivative.

    `is_marked` says that the backward has the `once_differentiable` decorator.
    """
    reason = "marked with @once_differentiable" if is_marked else "not visible to autograd"
    problem = f"trying to differentiate twice a function that was {reason}: the backward of {name}."
    advice = "Write that backward with PyTorch's operators, or as a Function of its own."
    return RuntimeError(located(problem, advice, source))


@dataclass(frozen=True)
class Derivative(Derived):
    """A derivative of `callback`, as a function `(*inputs, *seeds) -> derivatives`.

    It differentiates the outputs flagged in `of` with respect to the inputs flagged in `wrt`. The
    seeds are tangents or cotangents. Seeds and derivatives have batch axes of shape `leading` in
    front, and all their rows share one run of `callback`.
    """

    callback: Callback
    wrt: Flags
    of: Flags
    leading: Shape = ()
    # Whether it is itself being differentiated. A backward with no derivative is then an error.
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
        """Return the linear map at `inputs`, as a function of one row of seeds."""
        raise NotImplementedError

    def record(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Run the callback under autograd, and return the flagged inputs and outputs."""
        xs = [tracked(x) if flag else x for x, flag in zip(inputs, self.wrt)]
        xs[: len(self.recorded_inputs)] = self.recorded_inputs
        ys = _strict(self.callback)(*xs)
        return list(compress(xs, self.wrt)), list(compress(ys, self.of))

    def backward(
        self, ys: list[Tensor], xs: list[Tensor], seeds: Sequence[Tensor], keeps_graph: bool
    ) -> list[Tensor]:
        """Return the gradients of `ys`. If `is_strict`, raise unless they are differentiable."""
        if not self.is_strict:
            return gradients(ys, xs, seeds, keeps_graph, self.function_inputs)
        start = _torch.next_node_number()
        try:
            found = gradients(ys, xs, list(map(tracked, seeds)), True, self.function_inputs)
        except RuntimeError as error:
            if not _torch.is_numpy_conversion_error(error):
                raise
            raise undefined_derivative(self.name, False, self.source) from error
        is_marked = any(map(_torch.is_error_node, history(found, start)))
        if is_marked or any(not g.requires_grad and g.any() for g in found):
            raise undefined_derivative(self.name, is_marked, self.source)
        return found

    def around(
        self,
        ys: list[Tensor],
        xs: list[Tensor],
        seeds: Sequence[Tensor],
        shifts: Sequence[Tensor],
        keeps_graph: bool,
    ) -> list[Tensor]:
        """Return the mean of the gradients for `seeds + shifts` and for `seeds - shifts`.

        For a backward that is linear but divides by zero at `seeds`, that is its limit there.
        """
        sides = [[x + sign * shift for x, shift in zip(seeds, shifts)] for sign in (1, -1)]
        pairs = zip(*[self.backward(ys, xs, side, keeps_graph) for side in sides])
        return [(a + b) / 2 for a, b in pairs]


def _loop_depth(callback: Callback) -> int:
    return 1 + _loop_depth(callback.callback) if isinstance(callback, Looped) else 0


def _strict(callback: Callback) -> Callback:
    """Return `callback`, with `is_strict` set if it is a derivative or a loop over one."""
    if isinstance(callback, Looped):
        return replace(callback, callback=_strict(callback.callback))
    return replace(callback, is_strict=True) if isinstance(callback, Derivative) else callback


def _probes(like: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Return fixed, normally distributed tensors. No generator of PyTorch's is used."""
    draw = np.random.default_rng(seed).standard_normal
    values = [draw(x.shape) + (1j * draw(x.shape) if x.is_complex() else 0) for x in like]
    return [torch.tensor(value, dtype=x.dtype, device=x.device) for value, x in zip(values, like)]


def _probes_for_zero_examples(seeds: Sequence[Tensor], depth: int) -> list[Tensor] | None:
    """Return probes that are zero apart from the examples whose seeds are all zero, if any are.

    The examples lie along the first `depth` axes.
    """
    is_used = torch.stack([x[..., None].ne(0).flatten(depth).any(-1).cpu() for x in seeds]).any(0)
    if is_used.all():
        return None
    return [u.masked_fill(_expanded(is_used, u), 0) for u in _probes(seeds, 0)]


def _expanded(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim)).to(like.device)


def _has_nan(tensors: Sequence[Tensor]) -> bool:
    return any(x.isnan().any() for x in tensors)


def _pairing(us: Sequence[Tensor], vs: Sequence[Tensor]) -> Tensor:
    """Return the terms of the real inner product of two lists of tensors."""
    return torch.cat([(u.conj() * v).real.flatten().cpu() for u, v in zip(us, vs)]).detach()


class Vjp(Derivative):
    """The reverse-mode derivative, which is one backward pass of autograd."""

    def prepare(self, inputs: Sequence[Tensor], keeps_graph: bool) -> Callable[..., list[Tensor]]:
        xs, ys = self.record(inputs)

        def apply(seeds: Sequence[Tensor]) -> list[Tensor]:
            found = self.backward(ys, xs, seeds, keeps_graph)
            if self.recorded_inputs or not _has_nan(found):
                return found
            # Batching and control flow give zeros to a backward that autograd would not call.
            shifts = _probes_for_zero_examples(seeds, _loop_depth(self.callback))
            return self.around(ys, xs, seeds, shifts, keeps_graph) if shifts else found

        return apply


class Jvp(Derivative):
    """The forward-mode derivative.

    It uses the callback's own rule if there is one, else the backward of its backward, and else the
    Jacobian, built row by row.
    """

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
        """Return the backward of the backward, or None unless <w, J v> = <Jᵀ w, v> for random w, v.

        Autograd does not see the parts of a backward that leave PyTorch. And if a backward is not
        linear as written, its derivative at one cotangent `u` need not hold for another, `w`.
        """
        us, ws, vs = _probes(ys, 0), _probes(ys, 1), _probes(xs, 2)
        try:
            u_times_j = self.backward(ys, xs, [u.requires_grad_() for u in us], True)
            j_times_v = gradients(u_times_j, us, vs, False)
            w_times_j = gradients(ys, xs, ws, False, self.function_inputs)
        except RuntimeError:
            return None
        left, right = _pairing(ws, j_times_v), _pairing(w_times_j, vs)
        tolerance = 100 * max(torch.finfo(x.dtype).eps for x in (*xs, *ys))
        if not (left.sum() - right.sum()).abs() <= tolerance * (left.norm() + right.norm()):
            return None
        return lambda seeds: gradients(u_times_j, us, seeds, keeps_graph)

    def _row_by_row(self, xs: list[Tensor], ys: list[Tensor], keeps_graph: bool) -> Any:
        """Return the product with the Jacobian, which takes a backward pass for each row."""
        warn_of_rows(self.name, self.source)
        shifts = [u * perturbation_for(u.dtype) for u in _probes(ys, 0)]

        def row(y: Tensor, unit: Tensor) -> list[Tensor]:
            found = self.backward([y], xs, [unit], keeps_graph)
            if not _has_nan(found):
                return found
            # The backward may have divided by a part of the cotangent that is zero.
            seeds = [unit if each is y else torch.zeros_like(each) for each in ys]
            return self.around(ys, xs, seeds, shifts, keeps_graph)

        def rows_of(y: Tensor) -> Iterator[list[Tensor]]:
            for position in range(y.numel()):
                unit = y.new_zeros(y.shape)
                unit.view(-1)[position] = 1
                for seed in (unit, 1j * unit) if y.is_complex() else (unit,):
                    yield row(y, seed)

        def jacobian_product(
            rows: Iterable[list[Tensor]], y: Tensor, seeds: Sequence[Tensor]
        ) -> Tensor:
            sums: list[Any] = [
                sum((g.conj() * v).real.sum() for g, v in zip(row, seeds)) for row in rows
            ]
            flat = torch.stack(sums) if sums else y.real.flatten()
            flat = torch.view_as_complex(flat.view(-1, 2)) if y.is_complex() else flat
            return flat.reshape(y.shape).to(y.dtype)

        # For a single tangent, each row is used as it is made, so the Jacobian is never stored.
        blocks = [list(rows_of(y)) if self.leading else rows_of(y) for y in ys]
        return lambda seeds: [jacobian_product(rows, y, seeds) for rows, y in zip(blocks, ys)]
