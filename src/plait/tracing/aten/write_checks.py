"""PyTorch's checks of the tensors that an in-place or `out=` operator writes to.

A write is traced as the operator's functional variant, which knows nothing of the target. So the
writing operator itself is run once on dummy tensors that overlap as the real ones do. It raises for
a target of the wrong dtype, or one that overlaps an operand.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir.sizes import hint, unwrap
from plait.ir.substitution import map_numbers
from plait.tracing.aten.signature import Signature, split_arguments
from plait.tracing.core.aliases import memory_key
from plait.tracing.core.modes import untraced
from plait.tracing.core.tracer import Layout

_MOST_PROBED_BYTES = 1 << 26


class _Place(NamedTuple):
    """Where a tensor lies: in which storage, and between which bytes of it."""

    layout: Layout
    storage: Hashable
    start: int
    stop: int

    @staticmethod
    def of(x: Tensor) -> "_Place":
        layout = map_numbers(Layout.of(x), hint)
        start = hint(unwrap(x.storage_offset())) * x.itemsize
        return _Place(layout, memory_key(x), start, start + layout.span() * x.itemsize)

    def may_overlap(self, other: "_Place") -> bool:
        is_between = self.start < other.stop and other.start < self.stop
        return self.storage == other.storage and is_between


def check_write(op: Any, variant: Any, args: Any, kwargs: Any) -> None:
    """Raise what the mutating `op` raises about its targets. `variant` is its functional form."""
    tensors: list[Any] = []
    kwargs = {name: x for name, x in kwargs.items() if name != "generator"}
    template = split_arguments((*args, *kwargs.values()), False, tensors)
    if len(tensors) < 2:
        return
    with _torch.without_torch_function():
        keys = [memory_key(x) for x in tensors if x.layout == torch.strided]
        if len(keys) < len(tensors) or not (_outs(op) or keys[0] in keys[1:]):
            return
        places = [_Place.of(x) for x in tensors]
    if _outs(op) or any(map(places[0].may_overlap, places[1:])):
        numbered = tuple(place._replace(storage=keys.index(place.storage)) for place in places)
        _probe_write(Signature(op, map_numbers(template, hint), tuple(kwargs)), variant, numbered)


@lru_cache(maxsize=1024)
def _outs(op: Any) -> frozenset[str]:
    return frozenset(
        argument.name for argument in _torch.schema_of(op).arguments if argument.is_out
    )


@lru_cache(maxsize=1024)
def _probe_write(signature: Signature, variant: Any, places: tuple[_Place, ...]) -> None:
    op, device = signature.op, places[0].layout.type.device
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    has_generator = "generator" in [argument.name for argument in _torch.schema_of(op).arguments]
    if is_random > has_generator or max(place.stop for place in places) > _MOST_PROBED_BYTES:
        return
    with untraced(), torch.no_grad():
        args, kwargs = signature.arguments(_dummies(places, int(is_random)))
        if is_random:
            kwargs["generator"] = torch.Generator(device)
        try:
            variant(*args, **{name: x for name, x in kwargs.items() if name not in _outs(op)})
        except (RuntimeError, IndexError, TypeError):  # it rejects the dummies themselves
            return
        op(*args, **kwargs)


def _dummies(places: Sequence[_Place], value: int) -> list[Tensor]:
    """Return tensors that lie in these places, and are filled with `value`."""
    memory = {
        place.storage: torch.zeros(place.stop, dtype=torch.uint8, device=place.layout.type.device)
        for place in sorted(places, key=lambda place: place.stop)
    }
    tensors = []
    for layout, storage, start, _ in places:
        shape, dtype, device = layout.type
        x = torch.empty(0, dtype=dtype, device=device)
        x.set_(memory[storage].untyped_storage(), start // dtype.itemsize, shape, layout.strides)
        tensors.append(x.fill_(value) if value else x)
    return tensors
