"""Handlers that turn PyTorch's random operators into draws.

Each consumes the generator exactly as it does in eager code. An operator whose parameters are
tensors is reparameterised, as a function of a sample from a fixed distribution, if PyTorch computes
it that way too. The rest are rejection samplers, which need their parameters' values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Shape, Source, Type, located, prune, user_source, warn_once
from plait.ir.sizes import fixed, hint, unwrap
from plait.ir.substitution import env_of, map_numbers
from plait.ops.checks import Require
from plait.ops.gamma import GammaSample
from plait.ops.markers import Detach
from plait.tracing.aten import dispatch
from plait.tracing.core.modes import Handler, Recording, chooses_handler, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Layout
from plait.tracing.execute.concretization import ConcreteValue, evaluate
from plait.tracing.rng.distributions import distribution_of
from plait.tracing.rng.draws import Draw, active_examples, draws_per_example, outcome_of
from plait.transforms.simplify import simplify

aten = torch.ops.aten

_SAMPLERS: dict[str, Callable[..., Any]] = {}


def _samples(*names: str) -> Callable[[Handler], Handler]:
    """Register `sampler(trace, op, given)`, where `given` holds the arguments by name."""

    def register(sampler: Handler) -> Handler:
        _SAMPLERS.update(dict.fromkeys(names, sampler))
        return sampler

    return register


@chooses_handler
def _choose(op: Any) -> Handler | None:
    if op.namespace != "aten" or _torch.is_composite(op):
        return None
    sampler = _SAMPLERS.get(op.__name__) or _SAMPLERS.get(op.overloadpacket.__name__)
    arguments = _torch.schema_of(op).arguments
    if sampler is None or any(argument.is_out for argument in arguments):
        return None
    names = [argument.name for argument in arguments]

    def handler(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
        with Recording(trace):
            return sampler(trace, op, dict(zip(names, args), **kwargs))

    return handler


def _draw(
    trace: Trace,
    op: Any,
    given: dict[str, Any],
    sample: Callable[[Shape], Tensor],
    shape: Sequence[int],
) -> Tensor:
    """Return the outcome of `sample`, as a draw that is keyed on `op` and `given`.

    `given` holds the arguments that `sample` closes over, with layouts in place of tensors.
    """
    settings = {name: x for name, x in given.items() if name != "generator"}
    like = given.get("self")
    device = torch.device(given.get("device") or (like.type.device if like else "cpu"))
    if device.index is None and device.type != "cpu":
        with untraced():
            device = torch.empty(0, device=device).device  # with the index that its tensors have
    key, generator = (op, repr(settings)), given.get("generator")
    distribution = distribution_of(op.overloadpacket.__name__, given)
    draw = Draw(key, sample, device, generator, shape=tuple(shape), distribution=distribution)
    return outcome_of(trace, draw)


def _with_dims(given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with each of PyTorch's symbolic sizes unwrapped."""
    return {k: [*map(unwrap, x)] if type(x) is list else unwrap(x) for k, x in given.items()}


def _bound(given: dict[str, Any]) -> dict[str, Any]:
    """Return the result of `_with_dims` for the current call's sizes."""
    return {name: map_numbers(x, hint) for name, x in given.items()}


# Fixed distributions


@_samples("rand", "randn", "randint", "normal.float_float")
def _sample_by_size(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    given = _with_dims(given)
    is_fixed = env_of([*given.values()]) is None

    def sample(leading: Shape) -> Tensor:
        settings = given if is_fixed else _bound(given)
        return op(**settings | {"size": [*leading, *settings["size"]]})

    return _draw(trace, op, given, sample, given["size"])


@_samples("randperm")
def _permutation(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    given = _with_dims(given)

    def sample(leading: Shape) -> Tensor:
        dtype, device = given.get("dtype") or torch.int64, given.get("device")
        result = torch.empty((*leading, hint(given["n"])), dtype=dtype, device=device)
        for row in result.flatten(0, -2) if leading else [result]:
            row.copy_(op(**_bound(given)))
        return result

    return _draw(trace, op, given, sample, [given["n"]])


@_samples("rand_like", "randn_like", "randint_like", "bernoulli.p", "normal_functional")
@_samples("cauchy", "exponential", "geometric", "log_normal", "random", "uniform")
def _sample_like(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    """Sample an operator that reads only the layout of its first argument."""
    layout = trace.view_of(given["self"]).layout
    given = _with_dims(given) | {"self": layout}
    is_fixed = env_of([*given.values()]) is None
    if isinstance(given.get("high"), Tensor):
        given["high"] = int(given["high"])
        op = aten.randint_like.generator if "generator" in given else aten.randint_like.default

    def sample(leading: Shape) -> Tensor:
        rest = dict(given) if is_fixed else _bound(given)
        result = op(_empty_batch(rest.pop("self"), leading), **rest)
        return result[1] if op is aten.native_dropout.default else result

    return _draw(trace, op, given, sample, layout.type.shape)


def _empty_batch(layout: Layout, leading: Shape) -> Tensor:
    """Return an empty tensor with the `leading` axes added, laid out as the user's batch was.

    The strides decide which element gets which random number.
    """
    shape, dtype, device = layout.type
    if not leading:
        return torch.empty_strided(shape, layout.strides, dtype=dtype, device=device)
    shape, strides, count = (*leading, *shape), layout.strides, len(leading)
    order, spare, step = [], list(range(count)), 1
    for dim in sorted(range(count, len(shape)), key=lambda dim: (strides[dim - count], -dim)):
        if spare and shape[dim] > 1 and strides[dim - count] == step * shape[spare[-1]]:
            step *= shape[spare[-1]]  # a gap in the strides, which a batch axis left
            order.append(spare.pop())
        step *= shape[dim]
        order.append(dim)
    order = order[::-1] if all(strides) else [dim for dim in range(len(shape)) if dim not in spare]
    return torch.empty_permuted(shape, spare + order, dtype=dtype, device=device)


@_samples("bernoulli_.float", "cauchy_", "exponential_", "geometric_", "log_normal_")
@_samples("normal_", "random_", "uniform_")
def _fill(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    _require_batched_target(trace, given["self"])
    return _assigned(trace, given["self"], _sample_like(trace, op, given))


def _assigned(trace: Trace, target: Tensor, new: Tensor) -> Tensor:
    dispatch.assign(trace, target, new)
    return target


@_samples("native_dropout")
def _dropout(trace: Trace, op: Any, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    x, p = given["input"], given["p"]
    if given["train"] is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = dropout_mask(trace, x, p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def dropout_mask(trace: Trace, x: Tensor, p: Any) -> Tensor:
    """Draw the elements of `x` that PyTorch's fused dropout keeps."""
    return _sample_like(trace, aten.native_dropout.default, {"self": x, "p": p, "train": True})


# Distributions given by tensors


def _noise(trace: Trace, op: Any, like: Tensor, given: dict[str, Any], **settings: Any) -> Tensor:
    """Sample a fixed distribution, in the layout of `like` and with the call's generator."""
    return _sample_like(trace, op, {"self": like, **settings, "generator": given.get("generator")})


def _require(trace: Trace, holds: Tensor, problem: str, waits: bool = False) -> None:
    """Emit a check that raises `problem` when the graph runs, unless all of `holds` is true."""
    trace.emit(Require(located(problem), waits), (trace.read(holds),))


@_samples("normal")
def _normal(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    mean, std = given["mean"], given.get("std", 1.0)
    tensors = _parameters(trace, mean, std)
    like = tensors[0].new_empty(torch.broadcast_tensors(*tensors)[0].shape)
    if isinstance(std, Tensor):
        _require(trace, std >= 0, "normal expects all elements of std >= 0.0", waits=True)
        deviation = _noise(trace, aten.normal_.default, like, given) * std
    else:
        deviation = _noise(trace, aten.normal_.default, like, given, mean=0.0, std=std)
    outcome = trace.read((deviation + mean).to(like.dtype))
    return trace.wrap(trace.emit(Detach(), (outcome,))[0])


@_samples("bernoulli.default", "bernoulli.Tensor", "bernoulli_.Tensor")
def _bernoulli(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    x = given["self"]
    if is_write := op is aten.bernoulli_.Tensor:
        _require_batched_target(trace, x)
    (p,) = _parameters(trace, given.get("p", x))
    _require(trace, (p >= 0) & (p <= 1), "bernoulli expects all elements of p to be in [0, 1]")
    dtype = torch.float64 if p.dtype == torch.float64 else torch.float32
    like = torch.empty_like(x, dtype=dtype) if "p" in given else x.new_empty(x.shape, dtype=dtype)
    outcome = (_noise(trace, aten.uniform_.default, like, given) < p).to(x.dtype)
    return _assigned(trace, x, outcome) if is_write else outcome


@_samples("multinomial")
def _multinomial(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    (weights,), count = _parameters(trace, given["self"]), given["num_samples"]
    with untraced():  # for PyTorch's checks of the shapes
        length = unwrap(weights.shape[-1])
        ones = torch.ones(
            (*[1] * (weights.ndim - 1), hint(length)), dtype=weights.dtype, device="cpu"
        )
        op(ones, hint(unwrap(count)), given.get("replacement", False), generator=torch.Generator())
    is_valid = (weights.isfinite() & (weights >= 0)).all(-1) & (weights.sum(-1) > 0)
    problem = "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0"
    _require(trace, is_valid, f"invalid multinomial distribution: {problem}")
    if count == 1 or not given.get("replacement"):
        race = weights / _noise(trace, aten.exponential_.default, weights, given)
        return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices
    like = weights.new_empty((*weights.shape[:-1], count), dtype=torch.float64)
    totals = weights.cumsum(-1)
    shares = (totals / totals[..., -1:]).double()
    return torch.searchsorted(shares, _noise(trace, aten.uniform_.default, like, given))


@_samples("poisson", "binomial", "_sample_dirichlet")
def _by_rejection(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    generator = given.get("generator")
    parameters = torch.broadcast_tensors(*_parameters(trace, *given.values()))
    return _draw_from_values(trace, op, parameters, lambda *xs: op(*xs, generator), generator)


@_samples("_standard_gamma")
def _gamma(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    inputs = trace.read(_by_rejection(trace, op, given)), trace.read(given["self"])
    return trace.wrap(trace.emit(GammaSample(), inputs)[0])


@_samples("rrelu_with_noise", "rrelu_with_noise_")
def _random_relu(trace: Trace, op: Any, given: dict[str, Any]) -> Tensor:
    x, lower, upper = given["self"], given.get("lower", 1 / 8), given.get("upper", 1 / 3)

    def slopes(x: Tensor) -> Tensor:
        noise = torch.empty_like(x := x.contiguous())
        aten.rrelu_with_noise(x, noise, lower, upper, True, given.get("generator"))
        return noise

    if given.get("training"):
        noise = _draw_from_values(trace, op, _parameters(trace, x), slopes, given.get("generator"))
        y = x * _assigned(trace, given["noise"], noise)
    else:
        y = aten.leaky_relu(x, (lower + upper) / 2)
    return y if op is aten.rrelu_with_noise.default else _assigned(trace, x, y)


def _draw_from_values(
    trace: Trace,
    op: Any,
    parameters: Sequence[Tensor],
    sampler: Callable[..., Tensor],
    generator: torch.Generator | None,
) -> Tensor:
    """Draw with `sampler` from the parameters' real values. The trace cannot be reused then.

    The parameters all have the shape of the outcome.
    """
    levels = [level for level in trace.lineage() if draws_per_example(level)][::-1]
    rows = [evaluate(trace, x) for x in parameters]
    if any(level.options.is_reused for level in trace.lineage()):
        _warn_of_retracing(op, user_source())
    trace.mark_single_use()

    def sample(leading: Shape) -> Tensor:
        examples = [active_examples(level.options.batch) for level in levels if level.options.batch]
        outcome = sampler(*[_expanded_to(levels, list(map(len, examples)), x) for x in rows])
        for dim, (own, full_size) in enumerate(zip(examples, leading)):
            if len(own) < full_size:
                blank = outcome.new_zeros(
                    *outcome.shape[:dim], full_size, *outcome.shape[dim + 1 :]
                )
                outcome = blank.index_copy_(dim, own.to(blank.device), outcome)
        return outcome

    x = map_numbers(Type.of(parameters[0]), fixed)
    return outcome_of(
        trace, Draw((op, x.shape, x.dtype), sample, x.device, generator, is_data_dependent=True)
    )


def _expanded_to(levels: Sequence[Trace], sizes: Sequence[int], rows: ConcreteValue) -> Tensor:
    """Return the tensor of `rows`, expanded to have a leading axis for each of `levels`."""
    axes = tuple(slice(None) if level in rows.levels else None for level in levels)
    return rows.tensor[axes].expand((*sizes, *rows.tensor.shape[len(rows.levels) :]))


def _warn_of_retracing(op: Any, source: Source | None) -> None:
    problem = f"compile: {op} needs its parameters' values, so every call is traced again."
    advice = "The answer is right, but slow. Draw outside the compiled function and pass it in."
    warn_once(problem, advice, source)


# What `vmap` cannot do


def _parameters(trace: Trace, *arguments: Any) -> list[Tensor]:
    """Return the tensors among `arguments`. Raise if one is batched under `randomness="same"`."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    for level in trace.lineage():
        is_shared = level.options.batch is not None and level.options.batch.randomness == "same"
        if is_shared and _varies(trace, tensors, level):
            problem = "Vmap does not currently support same randomness with a batched tensor input"
            raise RuntimeError(
                located(
                    f"{problem}: one draw cannot follow a distribution for each example.",
                    "Use randomness='different', or scale and shift a draw such as torch.randn.",
                )
            )
    return tensors


def _varies(trace: Trace, tensors: Sequence[Tensor], level: Trace) -> bool:
    """Return whether any of `tensors` may differ between the examples of `level`."""
    values = [trace.view_of(x).read() for x in tensors]
    graph = Graph([*trace.bindings.floats, *trace.inputs], trace.nodes, values)
    graph = prune(simplify(prune(graph, effects=False)), effects=False)
    used = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    sources = {
        x for x, own in zip(trace.inputs, graph.inputs[len(trace.bindings.floats) :]) if own in used
    }
    operands = [x for x in trace.bindings.operands if x.value in sources]
    if trace is level or trace.parent is None:
        return any(x.is_batched for x in operands)
    return _varies(trace.parent, [x.tensor for x in operands], level)


def _require_batched_target(trace: Trace, target: Tensor) -> None:
    """Raise if `target` is unbatched, but each example would write its own numbers to it."""
    for level in trace.lineage():
        storage = level.view_of(target).storage
        operand = next((x for x in level.bindings.operands if x.view.storage is storage), None)
        if operand is None:
            return
        if draws_per_example(level) and not operand.is_batched:
            problem = "vmap: Cannot ask for different inplace randomness on an unbatched tensor."
            raise RuntimeError(located(problem, "Draw a new tensor, or map over this one."))
        target = operand.tensor
