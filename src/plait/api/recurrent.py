"""`nn.LSTM`, `nn.GRU` and `nn.RNN` inside a transform, as plain operators.

PyTorch's fused LSTM has no second derivative, and its other layers take no symbolic sizes. A
short sequence of fixed length is unrolled, and any other becomes a `scan`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.api.loops import scan
from plait.ir import Type
from plait.ir.sizes import is_symbolic
from plait.tracing.core.modes import Recording, overrides, untraced
from plait.tracing.core.trace import Trace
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
    is_ours = func is torch.lstm or any(map(is_symbolic, shape))
    is_ours = is_ours or max(shape[:-1]) > _LONGEST_UNROLLED  # the sequence may be long
    is_ours = is_ours and not kwargs and x.numel() > 0
    layers = partial(_layers, trace, _CELLS[func])
    if isinstance(args[0], Tensor) and args[0].dtype == torch.int64:  # a packed sequence
        sizes = concretize(trace, args[0])
        with untraced():
            is_ours = is_ours and bool(sizes[0] == sizes[-1])
        if not is_ours:
            return func(x, sizes, *args[1:], **kwargs)
        y, *state = layers(x.unflatten(0, (len(sizes), -1)), *args[1:])
        return y.flatten(0, 1), *state
    if not is_ours:
        return func(x, *args, **kwargs)
    *settings, batch_first = args
    y, *state = layers(x.transpose(0, 1) if batch_first else x, *settings)
    return y.transpose(0, 1) if batch_first else y, *state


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
    given = F.linear(x, weight, bias)
    new, hidden = _step(_SINGLE_STEPS[func], recurrent_weight, recurrent_bias, None, parts, given)
    return hidden if isinstance(state, Tensor) else new


def _layers(trace: Trace, cell: Cell, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    """Compute all layers on a sequence-first batch. Return the outputs, and the final state."""
    has_bias, layers, dropout, training, is_bidirectional = settings
    state = [state] if isinstance(state, Tensor) else state
    directions, finals = 1 + is_bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        x, halves = torch.dropout(x, dropout if layer else 0.0, training), []
        for i in range(layer * directions, (layer + 1) * directions):
            own = weights[i * count :][:count]
            from_input, from_state = own[2:4] if has_bias else (None, None)
            step = partial(_step, cell, own[1], from_state, own[-1] if count % 2 else None)
            first, given = tuple(part[i] for part in state), F.linear(x, own[0], from_input)
            last, outputs = _loop(trace, step, first, given, is_reversed=bool(i % directions))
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


def _loop(trace: Trace, step: Any, state: Any, xs: Tensor, *, is_reversed: bool) -> Any:
    """Return what `scan(step, state, xs)` does."""
    if is_symbolic(length := Type.of(xs).shape[0]) or length > _LONGEST_UNROLLED:
        with Recording(trace):
            return scan(step, state, xs, reverse=is_reversed)
    order, outputs = slice(None, None, -1 if is_reversed else 1), []
    for x in xs.unbind()[order]:
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs[order])
