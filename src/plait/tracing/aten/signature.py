"""The signature of an operator call, and probing it for the shapes and strides of its results.

A signature is the call with its tensors taken out. It is hashable, and keys the cache of lowerings.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir.sizes import resolved, unwrap
from plait.tracing.core.symints import SYMBOLIC_TYPES
from plait.tracing.core.tracer import Layout, Tracer

# Above this many elements, running the kernel costs more than asking its meta function.
_LARGEST_PROBE = 1 << 22
_DIVISIONS = {getattr(torch.ops.aten, x) for x in ("div", "floor_divide", "fmod", "remainder")}
_SEQUENCES = list, tuple


class Hole:
    """Marks where a call had a tensor, or a float that is an input of the graph."""


HOLE = Hole()


def split_arguments(argument: Any, lifts_floats: bool, taken: list[Any]) -> Any:
    """Return a hashable template of `argument`, with holes for what is appended to `taken`.

    Tensors are always taken, and floats if `lifts_floats`.
    """
    kind = type(argument)
    if kind is int or argument is None:
        return argument
    if kind is Tracer or (kind is float and lifts_floats):
        taken.append(argument)
        return HOLE
    if isinstance(argument, _SEQUENCES):
        return tuple([split_arguments(item, lifts_floats, taken) for item in argument])
    if isinstance(argument, Tensor):
        taken.append(argument)
        return HOLE
    if kind in (bool, float, complex):
        return ExactNumber(argument, repr(argument))
    if kind in SYMBOLIC_TYPES:
        number = resolved(unwrap(argument))
        return ExactNumber(number, repr(number)) if type(number) is float else number
    if kind is torch.device and argument.index is None and argument.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())  # which a later call may change
    return bool(argument) if kind is torch.SymBool else argument


class ExactNumber(NamedTuple):
    """A number that is compared by its `repr`, since `1 == 1.0 == True` and `0.0 == -0.0`."""

    number: Any
    text: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExactNumber) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def _filled(template: Any, items: Iterator[Any]) -> Any:
    if template is HOLE:
        return next(items)
    if isinstance(template, ExactNumber):
        return template.number
    return [_filled(part, items) for part in template] if type(template) is tuple else template


class Signature(NamedTuple):
    """A call of `op`, with holes. The last arguments in `template` are passed by the `names`."""

    op: Any
    template: tuple[Any, ...]
    names: tuple[str, ...]

    def arguments(self, items: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the call's `args` and `kwargs`, with `items` in the holes."""
        filled = _filled(self.template, iter(items))
        positional = len(filled) - len(self.names)
        return filled[:positional], dict(zip(self.names, filled[positional:]))

    def in_schema_order(self, items: Sequence[Any]) -> list[Any]:
        """Return every argument by position, with `items` in the holes."""
        return in_schema_order(self.op, *self.arguments(items))

    def apply(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        """Call `function` in place of the operator, with `items` in the holes."""
        args, kwargs = self.arguments(items)
        return function(*args, **kwargs)

    def call(self, *items: Any) -> list[Tensor]:
        """Call the operator with `items` in the holes, and return the tensors in its result."""
        return self.tensors_from(self.op, items)

    def tensors_from(self, function: Callable[..., Any], items: Sequence[Any]) -> list[Tensor]:
        """Like `call`, with `function` in place of the operator."""
        return tensors_in(self.wanted(self.apply(function, items)))

    def wanted(self, result: Any) -> Any:
        """Replace with None what a backward kernel returned against its `output_mask`."""
        if not isinstance(result, tuple) or not _has_output_mask(self.op):
            return result
        return tuple(y if flag.number else None for y, flag in zip(result, self.template[-1]))


@cache
def _has_output_mask(op: Any) -> bool:
    return [a.name for a in _torch.schema_of(op).arguments[-1:]] == ["output_mask"]


def in_schema_order(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return every argument of a call by position, with the defaults filled in."""
    rest = _torch.schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def tensors_in(result: Any) -> list[Tensor]:
    """Return the tensors in nested lists and tuples, in order."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []


def packer(result: Any) -> Callable[[Sequence[Tensor]], Any]:
    """Return a function that arranges tensors as they are arranged in `result`."""
    if isinstance(result, Tensor):
        return lambda tensors: tensors[0]
    template = split_arguments(result, False, [])
    kind = tuple if isinstance(result, tuple) else lambda filled: filled
    return lambda tensors: kind(_filled(template, iter(tensors)))


def probe(signature: Signature, operands: Sequence[Layout | float]) -> Any:
    """Return the call's result for tensors with these layouts. Only its metadata means anything.

    This runs the real kernel on zeros, because meta functions get some strides and dtypes wrong. It
    uses the meta function if the operands are large, or if the kernel rejects zeros.
    """
    if _may_assert_on_zeros(signature, operands):
        with contextlib.suppress(NotImplementedError):
            return _probe_meta(signature, operands)
    sizes = [x.span() for x in operands if isinstance(x, Layout)]
    if max(sizes, default=0) > _LARGEST_PROBE and not _mixes_devices(signature, operands):
        if _is_plain_reduction(signature, operands):
            shape, dtype, device = operands[0].type  # type: ignore[union-attr]
            zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
            return signature.apply(signature.op, [zeros])
        try:
            return _probe_meta(signature, operands)
        except (RuntimeError, NotImplementedError):
            pass
    try:
        return signature.apply(signature.op, _dummy_operands(signature, operands))
    except RuntimeError as error:
        if not _torch.is_value_dependent_error(error):
            raise
        return _probe_meta(signature, operands)


def _may_assert_on_zeros(signature: Signature, operands: Sequence[Layout | float]) -> bool:
    """Return whether the call may index into an empty tensor on a GPU, where even 0 is a bad index.

    The device-side assert would end the CUDA context, for a call that may never run.
    """
    types = [x.type for x in operands if isinstance(x, Layout)]
    if torch.Tag.pointwise in signature.op.tags or all(x.device.type != "cuda" for x in types):
        return False
    has_indices = any(x.size and x.dtype in (torch.int64, torch.int32) for x in types)
    return has_indices and any(x.size == 0 for x in types)


def _mixes_devices(signature: Signature, operands: Sequence[Layout | float]) -> bool:
    """Return whether only the real kernel knows if these devices go together, and which one wins.

    A CPU scalar goes with any device, and so do the CPU indices of `x[i]`.
    """
    types = [x.type for x in operands if isinstance(x, Layout)]
    takes_indices = signature.op.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put)
    devices = {
        x.device
        for i, x in enumerate(types)
        if x.device.type != "cpu"
        or (x.shape and not (takes_indices and i and not x.is_differentiable))
    }
    return len(devices) > 1


def _is_plain_reduction(signature: Signature, operands: Sequence[Layout | float]) -> bool:
    """Return whether the call is a reduction that can be probed on one expanded zero.

    The meta functions of reductions import SymPy, which takes a second.
    """
    x, *others = operands
    if others or torch.Tag.reduction not in signature.op.tags or not isinstance(x, Layout):
        return False
    is_plain = x == Layout.contiguous(x.type) and x.type.dtype.is_floating_point
    return is_plain and x.type.size <= 16 * _LARGEST_PROBE


def _dummy_operands(signature: Signature, operands: Sequence[Layout | float]) -> list[Any]:
    tensors = [_dummy(x) for x in operands]
    # Dividing by zero would fall back on a meta function, whose imports take seconds.
    is_division = signature.op.overloadpacket in _DIVISIONS
    arguments = _torch.schema_of(signature.op).arguments
    for argument, x in zip(arguments, signature.in_schema_order(tensors)):
        is_pivots = argument.name.endswith("pivots")  # LAPACK counts from 1
        if (is_division or is_pivots) and isinstance(x, Tensor):
            x.fill_(1)
    return tensors


def _probe_meta(signature: Signature, operands: Sequence[Layout | float]) -> Any:
    meta = torch.device("meta")
    return signature.apply(signature.op, [_dummy(x, meta) for x in operands])


def _dummy(operand: Layout | float, device: torch.device | None = None) -> Any:
    if not isinstance(operand, Layout):
        return operand
    shape, dtype, own_device = operand.type
    storage = torch.zeros(operand.span(), dtype=dtype, device=device or own_device)
    tensor = storage.as_strided(shape, operand.strides)
    operand.mark(tensor)
    return tensor
