"""`nn.LSTM`, `nn.GRU` and `nn.RNN` inside a transform, as plain operators.

PyTorch's fused LSTM and cuDNN's kernels have no second derivative, and the other layers take no
symbolic sizes. A short sequence of fixed length is unrolled, and any other becomes a `scan`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plait import _torch
from plait.api.gradients import vjp
from plait.api.loops import scan
from plait.ir import Type, located
from plait.ir.errors import UntraceableOperationError
from plait.ir.sizes import is_symbolic
from plait.tracing.aten.dispatch import composes
from plait.tracing.aten.size_products import linear
from plait.tracing.core.modes import Recording, before_first_trace, overrides, untraced
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.execute.concretization import concretize

# `(the input's projection, the hidden state's, *state) -> new state`, with the hidden state first
Cell = Callable[..., tuple[Tensor, ...]]

_LONGEST_UNROLLED = 16  # steps. A scan compiles in constant time, and a kernel runs it as a loop.


def _lstm_cell(given: Tensor, kept: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    input_gate, forget_gate, candidate, output_gate = (given + kept).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_cell(given: Tensor, kept: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    reset, update, new = zip(given.chunk(3, -1), kept.chunk(3, -1))
    candidate = (new[0] + torch.add(*reset).sigmoid() * new[1]).tanh()
    return ((hidden - candidate) * torch.add(*update).sigmoid() + candidate,)


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm_cell,
    torch.gru: _gru_cell,
    torch.rnn_tanh: lambda given, kept, _: ((given + kept).tanh(),),
    torch.rnn_relu: lambda given, kept, _: ((given + kept).relu(),),
}


@overrides(*_CELLS)
def _recurrent(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Compute what PyTorch cannot trace by itself. It unrolls the rest."""
    shape = Type.of(x).shape
    is_ours = func is torch.lstm or x.is_cuda or any(map(is_symbolic, shape))
    is_ours = is_ours or max(shape[:-1]) > _LONGEST_UNROLLED  # the sequence may be long
    is_ours = is_ours and not kwargs and x.numel() > 0
    if isinstance(args[0], Tensor) and args[0].dtype == torch.int64:  # a packed sequence
        sizes = concretize(trace, args[0])
        with untraced():
            counts = sizes.tolist()
        if not is_ours or not (x.is_cuda or counts[0] == counts[-1]):
            return func(x, sizes, *args[1:], **kwargs)
        return _packed_layers(trace, _CELLS[func], x, counts, *args[1:])
    return _padded_layers(trace, _CELLS[func], x, *args) if is_ours else func(x, *args, **kwargs)


def _padded_layers(trace: Trace, cell: Cell, x: Tensor, *args: Any) -> Any:
    *settings, batch_first = args
    loop = partial(_loop, trace)
    y, *state = _layers(loop, cell, x.transpose(0, 1) if batch_first else x, *settings)
    return y.transpose(0, 1) if batch_first else y, *state


def _packed_layers(trace: Trace, cell: Cell, x: Tensor, counts: list[int], *args: Any) -> Any:
    """Compute all layers on a packed batch, which has `counts[t]` sequences left at step `t`."""
    if counts[0] == counts[-1]:
        y, *state = _layers(partial(_loop, trace), cell, x.unflatten(0, (len(counts), -1)), *args)
        return y.flatten(0, 1), *state
    device = x.device
    with untraced():
        is_present = torch.arange(counts[0]) < torch.tensor(counts)[:, None]
        # The packed row at each padded position, counted from 1, and the reverse.
        rows = (is_present.flatten().cumsum(0).view_as(is_present) * is_present).to(device)
        places = is_present.flatten().nonzero()[:, 0].to(device)

    def loop(step: Any, state: Any, given: Tensor, *, is_reversed: bool) -> Any:
        def masked_step(state: Any, slices: Any) -> Any:
            new, y = step(state, slices[0])
            return tuple(torch.where(slices[1], *pair) for pair in zip(new, state)), y

        padded = F.pad(given, (0, 0, 1, 0))[rows], rows[..., None] > 0
        state, ys = _loop(trace, masked_step, state, padded, is_reversed=is_reversed)
        return state, ys.flatten(0, 1)[places]

    return _layers(loop, cell, x, *args)


_SINGLE_STEPS = {getattr(torch, f"{func.__name__}_cell"): cell for func, cell in _CELLS.items()}


@overrides(*_SINGLE_STEPS)
def _single_step(trace: Trace, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Compute `nn.GRUCell` and its like on a symbolic batch."""
    if kwargs or not is_symbolic(Type.of(x).shape[0]):
        return func(x, *args, **kwargs)
    state, weight, recurrent_weight = args[:3]
    bias, recurrent_bias = (*args[3:], None, None)[:2]
    parts = [state] if isinstance(state, Tensor) else state
    if any(part.shape[0] != x.shape[0] for part in parts):
        return func(x, *args)  # for PyTorch's error
    given = linear(x, weight, bias)
    new, hidden = _step(_SINGLE_STEPS[func], recurrent_weight, recurrent_bias, None, parts, given)
    return hidden if isinstance(state, Tensor) else new


def _layers(loop: Any, cell: Cell, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    """Compute all layers on a sequence-first batch. Return the outputs, and the final state.

    `loop(step, state, xs, is_reversed=...)` runs one direction of one layer.
    """
    has_bias, layers, dropout, training, is_bidirectional = settings
    state = [state] if isinstance(state, Tensor) else state
    if x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        state = [part.to(torch.get_autocast_dtype("cuda")) for part in state]  # as fused kernels do
    directions, finals = 1 + is_bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        x, halves = torch.dropout(x, dropout if layer else 0.0, training), []
        for i in range(layer * directions, (layer + 1) * directions):
            own = weights[i * count :][:count]
            from_input, from_state = own[2:4] if has_bias else (None, None)
            step = partial(_step, cell, own[1], from_state, own[-1] if count % 2 else None)
            first, given = tuple(part[i] for part in state), linear(x, own[0], from_input)
            last, outputs = loop(step, first, given, is_reversed=bool(i % directions))
            halves.append(outputs)
            finals.append(last)
        x = torch.cat(halves, -1)
    return x, *map(torch.stack, zip(*finals))


def _step(
    cell: Cell, weight: Tensor, bias: Any, projection: Any, state: Sequence[Tensor], given: Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    hidden, *rest = cell(given, F.linear(state[0], weight, bias), *state)
    hidden = hidden if projection is None else F.linear(hidden, projection)
    return (hidden, *rest), hidden


def _loop(trace: Trace, step: Any, state: Any, xs: Any, *, is_reversed: bool) -> Any:
    """Return what `scan(step, state, xs)` does, where `xs` is a tensor or a tuple of them."""
    is_one = isinstance(xs, Tensor)
    if (
        is_symbolic(length := Type.of(xs if is_one else xs[0]).shape[0])
        or length > _LONGEST_UNROLLED
    ):
        with Recording(trace):
            return scan(step, state, xs, reverse=is_reversed)
    order, outputs = slice(None, None, -1 if is_reversed else 1), []
    slices = xs.unbind() if is_one else [*zip(*[x.unbind() for x in xs])]
    for x in slices[order]:
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs[order])


# cuDNN


def _is_tracing() -> bool:
    return tracing.trace is not None


@before_first_trace
def _intercept() -> None:
    """Skip `flatten_parameters`, which moves the weights into one buffer for cuDNN's sake."""
    _torch.redirect(nn.RNNBase.flatten_parameters, _is_tracing, lambda *_: None)


_CUDNN_MODES = torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru


def _as_cudnn(x: Tensor, weights: Any, state: Any, count: int, settings: Sequence[Any]) -> Any:
    """Compute all layers from the arguments of `_cudnn_rnn`. Each has `count` weights."""
    mode, _, _, layers, batch_first, dropout, training, is_bidirectional, counts = settings[:9]
    trace, cell = tracing.trace, _CELLS[_CUDNN_MODES[mode]]
    assert trace is not None
    args = state, weights, count >= 4, layers, dropout, training, is_bidirectional
    if counts:
        return _packed_layers(trace, cell, x, [*map(int, counts)], *args)
    return _padded_layers(trace, cell, x, *args, batch_first)


@composes("_cudnn_rnn.default")
def _cudnn_rnn(x: Tensor, weights: Any, count: int, _: Any, *arguments: Any) -> Any:
    """Replace the kernel where it is called directly, as by an exported program."""
    state = [part for part in arguments[:2] if part is not None]
    y, hidden, *cell = _as_cudnn(x, weights, state, count, arguments[2:])
    reserve = x.new_zeros(0, dtype=torch.uint8)
    return y, hidden, cell[0] if cell else x.new_zeros(0), reserve, x.new_zeros(0)


@composes("_cudnn_rnn_backward.default")
def _cudnn_rnn_backward(x: Tensor, weights: Any, count: int, _: Any, *arguments: Any) -> Any:
    """Replace the kernel's backward, for `autograd.grad` through layers computed outside."""
    state = [part for part in arguments[:2] if part is not None]
    grads, settings = arguments[3:6], arguments[6:]
    layers, _, dropout, training = settings[3:7]
    if dropout and training and layers > 1:
        problem = "plait cannot trace the dropout of a recurrent layer that cuDNN has computed."
        raise UntraceableOperationError(located(problem, "Call the layer inside the function."))
    results, pullback = vjp(partial(_as_cudnn, count=count, settings=settings), x, weights, state)
    seeds = [torch.zeros_like(y) if grad is None else grad for y, grad in zip(results, grads)]
    by_input, by_weights, by_state = pullback(tuple(seeds))
    return by_input, *[*by_state, None][:2], by_weights
