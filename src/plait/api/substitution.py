"""Putting the tensors that `functional_call` is given in place of a module's own."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import is_tensor_like

from plait import _torch
from plait._torch.modules import weight_caches
from plait.ir import located, user_source, warn_once
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.interop.eager_calls import Replacement, swapped, swapped_for_backward_too
from plait.tracing.interop.functions import intercept_functions

# The dictionary that holds a tensor, and its key there.
Slot = tuple[dict[str, Any], str]


def is_weight(value: Any) -> bool:
    """Return whether `value` is a tensor, an object with `__torch_function__`, or None."""
    return isinstance(value, Tensor | None) or is_tensor_like(value)


def slot_of(module: nn.Module, name: str) -> Slot:
    """Return where the attribute with this dotted name is stored."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    for table in _torch.parameter_table(owner), _torch.buffer_table(owner):
        if key in table:
            return table, key
    return vars(owner), key


@contextlib.contextmanager
def substituted(
    module: nn.Module, state: Mapping[str, Any], args: Sequence[Any]
) -> Iterator[dict[str, Slot]]:
    """Make `module` use `state` in a block that calls it on `args`. Yields each name's slot."""
    slots: dict[str, Slot] = {}
    replacements: list[Replacement] = []
    for name, value in state.items():
        table, key = slots[name] = slot_of(module, name)
        if not isinstance(table, dict):
            problem = f"functional_call: {name!r} is in a Jitted module, so cannot be replaced."
            raise RuntimeError(located(problem, "Use the module that was scripted or traced."))
        if not isinstance(table.get(key), nn.Parameter):
            replacements += _stop_computing(module, name, value)
        replacements.append((table, key, value))
    if cache := _torch.parametrization_cache():
        replacements.append((*cache, {}))
    if torch.compiler.is_dynamo_compiling():
        with swapped(replacements):
            yield slots
        return
    owners = {name.rpartition(".")[0] for name in state}
    replacements += [x for path in owners for x in weight_caches(module.get_submodule(path))]
    intercept_functions()
    originals = _unread_originals(tracing.trace, slots, [*state.values(), *args])
    with swapped_for_backward_too(replacements):
        yield slots
        _warn_if_read(tracing.trace, module, originals)


class _GivenWeight(nn.Module):
    """Stands in for a parametrization, and returns the weight that was given."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        _torch.parameter_table(self)["original"] = weight

    def forward(self) -> Any:
        return self.original


def _stop_computing(module: nn.Module, name: str, value: Any) -> list[Replacement]:
    """Return the replacements that keep the module from computing the attribute `name` itself.

    If the module cannot be made to read `value` by that name, this raises or warns.
    """
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    if key in _torch.parameter_table(owner) or key in _torch.buffer_table(owner):
        return []
    if is_parametrized(owner, key):
        return [
            (_torch.child_table(owner.get_submodule("parametrizations")), key, _GivenWeight(value))
        ]
    if key in vars(owner):
        return [(*slot, lambda *_: None) for slot in _torch.hooks_that_set(owner, key)]
    advice = "Use the names that named_parameters() and named_buffers() give."
    if isinstance(getattr(type(owner), key, None), property) or key in _torch.child_table(owner):
        problem = f"functional_call: {name!r} is a property or a submodule, so cannot be replaced."
        raise TypeError(located(problem, advice))
    if not hasattr(type(owner), key) and not torch.compiler.is_dynamo_compiling():
        problem = f"functional_call: the module has no {name!r}, so that tensor replaces nothing."
        warn_once(problem, advice, user_source())
    return []


def _unread_originals(
    trace: Trace | None, slots: dict[str, Slot], passed: Sequence[Any]
) -> dict[str, Tensor]:
    """Return the tensors about to be replaced that `trace` has not read, unless `passed`."""
    if trace is None:
        return {}
    known = set(map(id, passed))
    originals = {name: table.get(key) for name, (table, key) in slots.items()}
    return {
        name: x
        for name, x in originals.items()
        if isinstance(x, nn.Parameter) and id(x) not in known and not trace.captures(x)
    }


def _warn_if_read(trace: Trace | None, module: nn.Module, originals: dict[str, Tensor]) -> None:
    """Warn if the call read one of the `originals`, through a reference that was not replaced."""
    for name, x in originals.items():
        # With `tie_weights=False`, the tensor may rightly remain under another name.
        if trace and trace.captures(x) and not any(x is each for each in module.parameters()):
            problem = (
                f"functional_call: the module also reads its own {name!r} through another "
                "reference, such as a list or a closure, which is not replaced."
            )
            advice = "Read it as an attribute of the module in each call."
            warn_once(problem, advice, user_source())
