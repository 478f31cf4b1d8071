"""Tracing optimizers: a rate that is a tensor, and restoring their state after a failed call.

A call that raises writes to no tensor, since the writes follow the graph. But an optimizer's first
step also stores new tensors, which would then never get their values.
"""

import weakref
from collections.abc import Iterable
from typing import Any, TypeGuard

from torch import Tensor
from torch.optim import Optimizer

from plait._torch import optimizers
from plait.tracing.core.modes import Recording, overrides, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.guards.conditions import without_substitutes


class SavedState:
    """The contents of an optimizer's tables, before its first step in a trace."""

    def __init__(self, optimizer: Optimizer) -> None:
        tables: list[Any] = [optimizer.state, *optimizer.state.values(), *optimizer.param_groups]
        tables = [x for x in tables if isinstance(x, dict)]
        self.tables = [(x, {k: without_substitutes(v) for k, v in x.items()}) for x in tables]
        # Such as the history of L-BFGS.
        self.lists = [(x, list(x)) for table in tables for x in table.values() if type(x) is list]

    def restore(self) -> None:
        for table, contents in self.tables:
            table.clear()
            table.update(contents)
        for items, old in self.lists:
            items[:] = old


_saved: weakref.WeakKeyDictionary[Trace, dict[int, SavedState]] = weakref.WeakKeyDictionary()


def take_saved_states(trace: Trace) -> list[SavedState]:
    """Return the earlier states of the optimizers that made a step in `trace`, and forget them."""
    return list(_saved.pop(trace, {}).values()) if _saved else []


def restore(states: Iterable[SavedState]) -> None:
    """Put each optimizer back into its saved state."""
    for state in states:
        state.restore()


@overrides(optimizers.enter_profiler_range)
def _enter_range(trace: Trace, op: Any, name: str, *args: Any) -> Any:
    with untraced():
        if (optimizer := optimizers.stepping_optimizer(name)) is not None:
            for level in trace.lineage():
                if id(optimizer) not in (states := _saved.setdefault(level, {})):
                    states[id(optimizer)] = SavedState(optimizer)
        return op(name, *args)


_UPDATES = ("add_", "sub_", "addcmul_", "addcdiv_")


@overrides(*(getattr(Tensor, name) for name in _UPDATES))
@overrides(*map(optimizers.foreach_in_place, _UPDATES))
def _update(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Read a factor that is a tensor with `item`. PyTorch's own read would need a guard."""
    for name in ("alpha", "value") if kwargs else ():
        if _is_number(factor := kwargs.get(name)):
            with Recording(trace):
                kwargs[name] = factor.item()
    return func(*args, **kwargs)


@overrides(optimizers.foreach_in_place("lerp_"))
def _average(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 3 and _is_number(args[2]):
        with Recording(trace):
            args = (*args[:2], args[2].item())
    return func(*args, **kwargs)


def _is_number(x: Any) -> TypeGuard[Tensor]:
    """Return whether PyTorch would take the tensor `x` as a float."""
    return isinstance(x, Tensor) and not x.ndim and not x.requires_grad and x.is_floating_point()
