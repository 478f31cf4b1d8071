"""An operator call with its tensors taken out, and what it would return."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.core.tracer import Layout

# Above this many elements, running the kernel costs more than asking its meta function.
_LARGEST_PROBE = 1 << 22


class Hole:
    """Where a tensor, or a float that is a run-time input, stood in a call."""


HOLE = Hole()


def split_arguments(argument: Any, lifts_floats: bool, taken: list[Any]) -> Any:
    """`argument`, hashable, with holes in place of the items that are appended to `taken`."""
    kind = type(argument)
    if kind is int or argument is None:
        return argument
    if isinstance(argument, Tensor) or (kind is float and lifts_floats):
        taken.append(argument)
        return HOLE
    if isinstance(argument, list | tuple):
        return tuple([split_arguments(item, lifts_floats, taken) for item in argument])
    if kind in (bool, float, complex):
        return Exact(argument, repr(argument))
    return argument


class Exact(NamedTuple):
    """A number that is compared by its text, since `1 == 1.0 == True` and `0.0 == -0.0`."""

    number: Any
    text: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Exact) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def _filled(template: Any, items: Iterator[Any]) -> Any:
    if template is HOLE:
        return next(items)
    if isinstance(template, Exact):
        return template.number
    return [_filled(part, items) for part in template] if type(template) is tuple else template


class Signature(NamedTuple):
    """A call of `op`, with holes. Its last arguments are passed by the `names`."""

    op: Any
    template: tuple[Any, ...]
    names: tuple[str, ...]

    def arguments(self, items: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        filled = _filled(self.template, iter(items))
        positional = len(filled) - len(self.names)
        return filled[:positional], dict(zip(self.names, filled[positional:]))

    def in_schema_order(self, items: Sequence[Any]) -> list[Any]:
        return in_schema_order(self.op, *self.arguments(items))

    def apply(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(items)
        return function(*args, **kwargs)

    def call(self, *items: Any) -> list[Tensor]:
        """The tensors that the operator returns."""
        return self.tensors_from(self.op, items)

    def tensors_from(self, function: Callable[..., Any], items: Sequence[Any]) -> list[Tensor]:
        return tensors_in(self.wanted(self.apply(function, items)))

    def wanted(self, result: Any) -> Any:
        """A backward kernel may return more than its `output_mask` asks for. Drop that."""
        if not isinstance(result, tuple) or not _has_output_mask(self.op):
            return result
        return tuple(y if flag.number else None for y, flag in zip(result, self.template[-1]))


@cache
def _has_output_mask(op: Any) -> bool:
    return [a.name for a in _torch.schema_of(op).arguments[-1:]] == ["output_mask"]


def in_schema_order(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Every argument by position, defaults included."""
    rest = _torch.schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []


def packer(result: Any) -> Callable[[Sequence[Tensor]], Any]:
    """A function that arranges tensors as they are arranged in `result`."""
    if isinstance(result, Tensor):
        return lambda tensors: tensors[0]
    template = split_arguments(result, False, [])
    kind = tuple if isinstance(result, tuple) else lambda filled: filled
    return lambda tensors: kind(_filled(template, iter(tensors)))


def probe(signature: Signature, operands: Sequence[Layout | float]) -> Any:
    """What the call returns for tensors with these layouts. Only shapes and strides mean anything.

    The real kernel on zeros is the authority: meta functions get some strides and dtypes wrong.
    """
    sizes = [x.span() for x in operands if isinstance(x, Layout)]
    if max(sizes, default=0) > _LARGEST_PROBE:
        if _is_plain_reduction(signature, operands):
            shape, dtype, device = operands[0].type  # type: ignore[union-attr]
            zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
            return signature.apply(signature.op, [zeros])
        try:
            return _probe_meta(signature, operands)
        except (RuntimeError, NotImplementedError):
            pass
    try:
        return signature.apply(signature.op, _stand_ins(signature, operands))
    except RuntimeError as error:
        if not _torch.is_value_dependent_error(error):
            raise
        return _probe_meta(signature, operands)


def _is_plain_reduction(signature: Signature, operands: Sequence[Layout | float]) -> bool:
    """These can run on one repeated zero. Their meta functions take a second to import SymPy."""
    x, *others = operands
    if others or torch.Tag.reduction not in signature.op.tags or not isinstance(x, Layout):
        return False
    is_plain = x == Layout.contiguous(x.type) and x.type.dtype.is_floating_point
    return is_plain and x.type.size <= 16 * _LARGEST_PROBE


def _stand_ins(signature: Signature, operands: Sequence[Layout | float]) -> list[Any]:
    tensors = [_stand_in(x) for x in operands]
    arguments = _torch.schema_of(signature.op).arguments
    for argument, x in zip(arguments, signature.in_schema_order(tensors)):
        if argument.name.endswith("pivots") and isinstance(x, Tensor):  # LAPACK counts from 1
            x.fill_(1)
    return tensors


def _probe_meta(signature: Signature, operands: Sequence[Layout | float]) -> Any:
    meta = torch.device("meta")
    return signature.apply(signature.op, [_stand_in(x, meta) for x in operands])


def _stand_in(operand: Layout | float, device: torch.device | None = None) -> Any:
    if not isinstance(operand, Layout):
        return operand
    shape, dtype, home = operand.type
    storage = torch.zeros(operand.span(), dtype=dtype, device=device or home)
    tensor = storage.as_strided(shape, operand.strides)
    operand.mark(tensor)
    return tensor
