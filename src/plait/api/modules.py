"""`functional_call`, and other helpers that treat a module's state as arguments."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from plait import _torch
from plait.api.substitution import is_weight, slot_of, substituted
from plait.ir import located, user_source, warn_once
from plait.tracing.core.subclasses import is_plain

# The endings of the names from which pruning, `weight_norm` and `spectral_norm` compute a weight.
_HOOK_OPERANDS = ("_orig", "_mask", "_g", "_v", "_u")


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
    with substituted(module, state, args) as slots, _recomputed(module, state):
        try:
            return module(*args, **(kwargs or {}))
        finally:
            # As in PyTorch, the caller's dict sees a buffer that the module has rebound.
            if given is parameter_and_buffer_dicts and isinstance(given, dict):
                given.update((name, slots[name][0].get(slots[name][1])) for name in list(given))


@contextlib.contextmanager
def _recomputed(module: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Compute from `state` the weights that hooks set, such as pruned ones, for one block.

    A parent may read such a weight without calling its owner, as attention does `out_proj.weight`.
    Afterwards the module must not keep a weight of this call's, which may be a tracer.
    """
    names = [name.rpartition("_")[0] for name in state if name.endswith(_HOOK_OPERANDS)]
    stale = []
    try:
        for name in dict.fromkeys(name for name in names if name not in state):
            path, _, key = name.rpartition(".")
            owner = module.get_submodule(path)
            for hooks, handle in _torch.hooks_that_set(owner, key) if key in vars(owner) else ():
                stale.append((owner, key, getattr(owner, key)))
                # That of `spectral_norm` would take an extra power iteration.
                if isinstance(hooks[handle], BasePruningMethod | WeightNorm):
                    hooks[handle](owner, ())
        yield
    finally:
        for owner, key, weight in reversed(stale):
            setattr(owner, key, weight)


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
        warn_of_lost_overrides(first, stack)
    return stacks


def warn_of_lost_overrides(member: Tensor, stack: Tensor) -> None:
    """Warn if the class of one model's tensor has overrides, and the stack of them all lacks it."""
    kind = type(member)
    has_overrides = kind.__torch_function__ is not _torch.no_torch_function
    if not is_plain(member) and has_overrides and type(stack) is not kind:
        problem = (
            f"A stack of {kind.__name__} tensors is a {type(stack).__name__}, so the ensemble "
            "will run without that class's __torch_function__."
        )
        advice = f"Inside the mapped function, convert each with as_subclass({kind.__name__})."
        warn_once(problem, advice, user_source())


def check_alike(title: str, models: Sequence[nn.Module]) -> None:
    """Raise unless the models agree in class, in mode, and in their tensors' names and shapes."""
    if len(models) == 0:
        expected = "at least one model, got 0"
    elif len({model.training for model in models}) > 1:
        expected = "all models to have the same training/eval mode"
    elif len(set(map(type_before_parametrizations, models))) > 1:
        expected = "all models to be of the same class"
    elif len({frozenset((k, x.shape) for k, x in _named_tensors(m)) for m in models}) > 1:
        expected = "all models to have parameters and buffers of the same names and shapes"
    elif len(set(map(_ties, models))) > 1:
        expected = "all models to have the same tied weights"
    elif len(set(map(_parametrizations, models))) > 1:
        expected = "all models to have the same parametrizations"
    else:
        return
    raise RuntimeError(located(f"{title}: Expected {expected}."))


def _ties(model: nn.Module) -> frozenset[frozenset[str]]:
    """Return the names of the model's tensors, grouped by tensor."""
    groups: dict[int, set[str]] = {}
    for name, x in _named_tensors(model):
        groups.setdefault(id(x), set()).add(name)
    return frozenset(map(frozenset, groups.values()))


def _parametrizations(model: nn.Module) -> frozenset[tuple[str, tuple[type, ...]]]:
    lists = [(name, x) for name, x in model.named_modules() if isinstance(x, ParametrizationList)]
    return frozenset((name, tuple(map(type, steps))) for name, steps in lists)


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
