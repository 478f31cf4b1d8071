"""Calling a module with other tensors in place of its own."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plait import _torch
from plait.ir import located

# The dictionary that holds a tensor, and its key there.
Slot = tuple[dict[str, Any], str]


def functional_call(
    module: nn.Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the given tensors in place of its parameters and buffers.

    Args:
        parameter_and_buffer_dicts: Tensors by their names in the module, in one dict or several.
        args: A tuple of arguments, or one argument.
        tie_weights: Whether a tensor given for one name also replaces the names tied to it.
        strict: Whether the names must be exactly those of the module's parameters and buffers.
    """
    given = _merged(parameter_and_buffer_dicts)
    own = dict(_named_tensors(module))
    state = _tied(given, own) if tie_weights else given
    if strict:
        _check_names(module, state, own)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    slots = {name: _slot(module, name) for name in state}
    absent = object()
    originals = [(table, key, table.get(key, absent)) for table, key in slots.values()]
    try:
        for name, (table, key) in slots.items():
            table[key] = state[name]
        return module(*args, **(kwargs or {}))
    finally:
        # As in PyTorch, the caller's dict sees a buffer that the module has rebound.
        if given is parameter_and_buffer_dicts and isinstance(given, dict):
            given.update((name, slots[name][0].get(slots[name][1])) for name in list(given))
        for table, key, original in originals:
            table.pop(key, None) if original is absent else table.__setitem__(key, original)


def _merged(dicts: Any) -> Mapping[str, Tensor]:
    if isinstance(dicts, Mapping):
        return dicts
    if not isinstance(dicts, Sequence) or not all(isinstance(each, Mapping) for each in dicts):
        problem = "Expected parameter_and_buffer_dicts to be a dict, or a list/tuple of dicts"
        raise ValueError(located(f"{problem}, but got {type(dicts).__name__}."))
    counts = Counter(name for each in dicts for name in each)
    if repeated := [name for name, count in counts.items() if count > 1]:
        problem = f"{repeated} appeared in multiple dictionaries"
        raise ValueError(located(f"functional_call: {problem}, so it is unclear which to use."))
    return {name: tensor for each in dicts for name, tensor in each.items()}


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for table in _torch.parameter_table(owner), _torch.buffer_table(owner):
            for key, tensor in table.items():
                if tensor is not None:
                    yield (f"{prefix}.{key}" if prefix else key), tensor


def _tied(given: Mapping[str, Tensor], own: dict[str, Tensor]) -> Mapping[str, Tensor]:
    by_original: dict[int, str] = {}
    for name in given.keys() & own.keys():
        first = by_original.setdefault(id(own[name]), name)
        if given[first] is not given[name]:
            problem = f"functional_call got multiple values for keys {sorted([first, name])}"
            raise ValueError(
                located(f"{problem}, which are tied.", "Give one, or tie_weights=False.")
            )
    followers = {name: given[by_original[id(x)]] for name, x in own.items() if id(x) in by_original}
    return {**given, **followers}


def _check_names(module: nn.Module, state: Mapping[str, Tensor], own: dict[str, Tensor]) -> None:
    faults = {"Unexpected": state.keys() - own.keys(), "Missing": own.keys() - state.keys()}
    lines = [
        f"{fault} key(s): {', '.join(map(repr, sorted(names)))}."
        for fault, names in faults.items()
        if names
    ]
    if lines:
        opening = f"Error(s) in reparametrizing for {type(module).__name__}:"
        raise RuntimeError(located("\n\t".join([opening, *lines])))


def _slot(module: nn.Module, name: str) -> Slot:
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    for table in _torch.parameter_table(owner), _torch.buffer_table(owner):
        if key in table:
            return table, key
    return vars(owner), key


class FunctionalModule(nn.Module):
    """A module without its parameters. Call it as `fn(params, *args, **kwargs)`."""

    def __init__(self, stateless_model: nn.Module, param_names: Sequence[str]) -> None:
        super().__init__()
        self.stateless_model = stateless_model
        self.param_names = tuple(param_names)

    def forward(self, params: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        state = _named(self.param_names, params, "parameters")
        return functional_call(self.stateless_model, state, args, kwargs)


def make_functional(
    model: nn.Module, disable_autograd_tracking: bool = False
) -> tuple[FunctionalModule, tuple[Tensor, ...]]:
    """Split a module with no buffers into a function and copies of its parameters.

    Returns `(fn, params)`, where `fn(params, *args)` is `model(*args)`. With
    `disable_autograd_tracking` the copies do not require grad.
    """
    if next(model.buffers(), None) is not None:
        problem = "make_functional(model): `model` has buffers."
        raise RuntimeError(located(problem, "Use make_functional_with_buffers or functional_call."))
    stateless = copy.deepcopy(model)
    params = dict(stateless.named_parameters())
    _hollow_out(stateless)
    if disable_autograd_tracking:
        for param in params.values():
            param.requires_grad_(False)
    return FunctionalModule(stateless, list(params)), tuple(params.values())


def _named(names: Sequence[str], tensors: Sequence[Tensor], what: str) -> dict[str, Tensor]:
    if len(tensors) != len(names):
        raise ValueError(located(f"Expected {len(names)} {what}, {names}, but got {len(tensors)}."))
    return dict(zip(names, tensors))


def _hollow_out(module: nn.Module) -> None:
    """Replace each parameter and buffer by one on the meta device, keeping the ties."""
    hollow: dict[int, Tensor] = {}
    for name, tensor in list(_named_tensors(module)):
        if id(tensor) not in hollow:
            empty = torch.empty_like(tensor, device="meta")
            is_parameter = isinstance(tensor, nn.Parameter)
            hollow[id(tensor)] = (
                nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            )
        table, key = _slot(module, name)
        table[key] = hollow[id(tensor)]
