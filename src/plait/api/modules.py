"""`functional_call`, and other helpers that treat a module's state as arguments."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plait import _torch
from plait.api.substitution import is_weight, slot_of, substituted
from plait.ir import located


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
            One that is given for a parametrized or pruned weight replaces its computed value.
        args: A tuple of arguments, or one argument.
        tie_weights: Whether a tensor given for one name also replaces the names tied to it.
        strict: Whether the names must be exactly those of the module's parameters and buffers.

    Example:
        >>> layer, x = torch.nn.Linear(2, 1, bias=False), torch.tensor([3.0, 4.0])
        >>> def loss(params):
        ...     return plait.functional_call(layer, params, x).sum()
        >>> plait.grad(loss)({"weight": torch.ones(1, 2)})
        {'weight': tensor([[3., 4.]])}
    """
    require_module("functional_call", module)
    if isinstance(module, torch.jit.ScriptModule):
        problem = "functional_call: The stateless API can't be used with Jitted modules."
        raise RuntimeError(located(problem, "Pass the module that was scripted or traced."))
    given = _merged(parameter_and_buffer_dicts)
    if others := [name for name, x in given.items() if not is_weight(x)]:
        raise TypeError(located(f"functional_call: Expected the values of {others} to be Tensors."))
    own = dict(_named_tensors(module))
    state = _tied(given, own) if tie_weights else given
    if strict:
        _check_names(module, state, own)
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    with substituted(module, state, args) as slots:
        try:
            return module(*args, **(kwargs or {}))
        finally:
            # As in PyTorch, the caller's dict sees a buffer that the module has rebound.
            if given is parameter_and_buffer_dicts and isinstance(given, dict):
                given.update((name, slots[name][0].get(slots[name][1])) for name in list(given))


def require_module(title: str, module: Any) -> None:
    if not isinstance(module, nn.Module):
        got = type(module).__name__
        raise TypeError(located(f"{title}: Expected module to be an nn.Module, got {got}."))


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
    """Yield parameters and buffers with their names. A tied tensor appears under each name."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for table in _torch.parameter_table(owner), _torch.buffer_table(owner):
            for key, tensor in table.items():
                if tensor is not None:
                    yield (f"{prefix}.{key}" if prefix else key), tensor


def _tied(given: Mapping[str, Tensor], own: dict[str, Tensor]) -> Mapping[str, Tensor]:
    """Return `given`, extended to every name that is tied to one of its names in `own`."""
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


def stack_module_state(models: Sequence[nn.Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stack the state of models of one architecture on axis 0, and return `(params, buffers)`.

    Both are dicts of new leaf tensors, ready for an optimizer and for `vmap` over
    `functional_call`.

    Example:
        >>> models, x = [torch.nn.Linear(3, 2) for _ in range(5)], torch.ones(3)
        >>> params, buffers = plait.stack_module_state(models)
        >>> plait.vmap(lambda p: plait.functional_call(models[0], p, x))(params).shape
        torch.Size([5, 2])
    """
    check_alike("stack_module_state", models)
    params = _stacked([dict(model.named_parameters()) for model in models])
    return params, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stacks = {}
    for name, first in states[0].items():
        if any(state[name].requires_grad != first.requires_grad for state in states):
            problem = f"Expected {name} from each model to have the same .requires_grad."
            raise RuntimeError(located(f"stack_module_state: {problem}"))
        stack = torch.stack([state[name].detach() for state in states])
        stacks[name] = stack.requires_grad_(first.requires_grad)
    return stacks


def check_alike(title: str, models: Sequence[nn.Module]) -> None:
    """Raise unless the models agree in class, in mode, and in their tensors' names and shapes."""
    if len(models) == 0:
        expected = "at least one model, got 0"
    elif len({model.training for model in models}) > 1:
        expected = "all models to have the same training/eval mode"
    elif len({type(model) for model in models}) > 1:
        expected = "all models to be of the same class"
    elif len({frozenset((k, x.shape) for k, x in _named_tensors(m)) for m in models}) > 1:
        expected = "all models to have parameters and buffers of the same names and shapes"
    else:
        return
    raise RuntimeError(located(f"{title}: Expected {expected}."))


def replace_all_batch_norm_modules_(root: nn.Module) -> nn.Module:
    """Remove the running statistics of every batch norm in `root`, in place, and return `root`."""
    for module in root.modules():
        if _torch.is_batch_norm(module):
            for name in "running_mean", "running_var", "num_batches_tracked":
                setattr(module, name, None)
            module.track_running_stats = False  # type: ignore[assignment]
    return root


def move_state_to_meta(module: nn.Module) -> None:
    """Replace each parameter and buffer by one on the meta device. Tied tensors stay tied."""
    replacements: dict[int, Tensor] = {}
    for name, tensor in list(_named_tensors(module)):
        if id(tensor) not in replacements:
            empty = torch.empty_like(tensor, device="meta")
            is_parameter = isinstance(tensor, nn.Parameter)
            replacements[id(tensor)] = (
                nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            )
        table, key = slot_of(module, name)
        table[key] = replacements[id(tensor)]
