"""functorch's API for treating a module as a function of tuples of tensors."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plait.api.modules import (
    check_alike,
    functional_call,
    move_state_to_meta,
    require_module,
    warn_of_lost_overrides,
)
from plait.ir import located

Tensors = tuple[Tensor, ...]


class FunctionalModule(nn.Module):
    """A module without its parameters. Call it as `fn(params, *args, **kwargs)`."""

    def __init__(self, stateless_model: nn.Module, param_names: Sequence[str]) -> None:
        super().__init__()
        self.stateless_model = stateless_model
        self.param_names = tuple(param_names)

    def forward(self, params: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        state = _named(self.param_names, params, "parameters")
        return functional_call(self.stateless_model, state, args, kwargs)


class FunctionalModuleWithBuffers(nn.Module):
    """A module without its state. Call it as `fn(params, buffers, *args, **kwargs)`."""

    def __init__(
        self, stateless_model: nn.Module, param_names: Sequence[str], buffer_names: Sequence[str]
    ) -> None:
        super().__init__()
        self.stateless_model = stateless_model
        self.param_names = tuple(param_names)
        self.buffer_names = tuple(buffer_names)

    def forward(
        self, params: Sequence[Tensor], buffers: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        state = _named(self.param_names, params, "parameters")
        state |= _named(self.buffer_names, buffers, "buffers")
        return functional_call(self.stateless_model, state, args, kwargs)


def _named(names: Sequence[str], tensors: Sequence[Tensor], what: str) -> dict[str, Tensor]:
    if len(tensors) != len(names):
        raise ValueError(located(f"Expected {len(names)} {what}, {names}, but got {len(tensors)}."))
    return dict(zip(names, tensors))


def make_functional(
    model: nn.Module, disable_autograd_tracking: bool = False
) -> tuple[FunctionalModule, Tensors]:
    """Split a module with no buffers into a function and copies of its parameters.

    Returns `(fn, params)`, where `fn(params, *args)` is `model(*args)`. With
    `disable_autograd_tracking` the copies do not require grad.

    Example:
        >>> model, x = torch.nn.Linear(3, 2), torch.ones(3)
        >>> fn, params = plait.make_functional(model)
        >>> torch.equal(fn(params, x), model(x))
        True
    """
    fn, params, buffers = make_functional_with_buffers(model, disable_autograd_tracking)
    _require_none(buffers, "make_functional")
    return FunctionalModule(fn.stateless_model, fn.param_names), params


def _require_none(buffers: Tensors, name: str) -> None:
    if buffers:
        problem = f"{name}(model): `model` has buffers."
        raise RuntimeError(located(problem, f"Use {name}_with_buffers or functional_call."))


class _CopyingAnyTensor(TorchFunctionMode):
    """Lets `deepcopy` copy sparse parameters, and computed tensors such as pruned weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        if func is Tensor.clone and args[0].layout != torch.strided:
            return func(args[0])  # a Parameter asks for a memory format, which sparse ones refuse
        return func(*args, **(kwargs or {}))


def make_functional_with_buffers(
    model: nn.Module, disable_autograd_tracking: bool = False
) -> tuple[FunctionalModuleWithBuffers, Tensors, Tensors]:
    """Like `make_functional`, but returns `(fn, params, buffers)` for `fn(params, buffers, x)`."""
    require_module("make_functional", model)
    with _CopyingAnyTensor():
        stateless = copy.deepcopy(model)
    params, buffers = dict(stateless.named_parameters()), dict(stateless.named_buffers())
    move_state_to_meta(stateless)
    if disable_autograd_tracking:
        for param in params.values():
            param.requires_grad_(False)
    fn = FunctionalModuleWithBuffers(stateless, list(params), list(buffers))
    return fn, tuple(params.values()), tuple(buffers.values())


def combine_state_for_ensemble(
    models: Sequence[nn.Module],
) -> tuple[FunctionalModuleWithBuffers, Tensors, Tensors]:
    """Return `(fn, params, buffers)` with the models' state stacked on axis 0, for `vmap(fn)`."""
    check_alike("combine_state_for_ensemble", models)
    fns, params, buffers = zip(*map(make_functional_with_buffers, models))
    return fns[0], tuple(map(_stacked, zip(*params))), tuple(map(_stacked, zip(*buffers)))


def _stacked(members: Tensors) -> Tensor:
    stack = torch.stack(members)
    warn_of_lost_overrides(members[0], stack)
    return stack


def functional_init(
    model_class: Callable[..., nn.Module],
    ensemble_shape: Sequence[int] = (),
    device: torch.device | str = "cpu",
) -> Callable[..., Any]:
    """Return a function from the arguments of `model_class` to `(weights, fn, names)`.

    The weights are those of newly built models, stacked in `ensemble_shape`. One model is called
    as `fn(weights, args)`, where `args` is a tuple.
    """

    def initialise(*args: Any, **kwargs: Any) -> Any:
        make = functional_init_with_buffers(model_class, ensemble_shape, device)
        weights, buffers, fn, names, _ = make(*args, **kwargs)
        _require_none(buffers, "functional_init")
        return weights, lambda weights, data: fn(weights, (), data), names

    return initialise


def functional_init_with_buffers(
    model_class: Callable[..., nn.Module],
    ensemble_shape: Sequence[int] = (),
    device: torch.device | str = "cpu",
) -> Callable[..., Any]:
    """Like `functional_init`, but gives `(weights, buffers, fn, weight_names, buffer_names)`.

    One model is called as `fn(weights, buffers, args)`.
    """
    shape = tuple(ensemble_shape)

    def initialise(*args: Any, **kwargs: Any) -> Any:
        if any(length <= 0 for length in shape):
            raise ValueError(located(f"Each length in ensemble_shape should be > 0, got {shape}."))
        models = [model_class(*args, **kwargs).to(device) for _ in range(math.prod(shape))]
        if shape:
            fn, *state = combine_state_for_ensemble(models)
            weights, buffers = (tuple(x.detach().unflatten(0, shape) for x in xs) for xs in state)
        else:
            fn, weights, buffers = make_functional_with_buffers(models[0])

        def call(weights: Tensors, buffers: Tensors, data: Sequence[Any]) -> Any:
            return fn(weights, buffers, *data)

        return weights, buffers, call, fn.param_names, fn.buffer_names

    return initialise
