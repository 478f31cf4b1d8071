"""The fused kernels that recurrent cells call on CUDA, and that the CPU lacks."""

import torch


def biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias)
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    workspace = torch.cat([keep_new.sigmoid(), keep_old.sigmoid(), new.tanh(), show.sigmoid()], 1)
    keep_new, keep_old, new, show = workspace.chunk(4, 1)
    next_cell = keep_old * cell + keep_new * new
    return show * next_cell.tanh(), next_cell, workspace


def lstm_cell_backward(d_hidden, d_cell, cell, next_cell, workspace, has_bias):
    if d_hidden is None and d_cell is None:
        return None, None, None
    d_hidden, d_cell = (torch.zeros_like(cell) if d is None else d for d in (d_hidden, d_cell))
    keep_new, keep_old, new, show = workspace.chunk(4, 1)
    shown = next_cell.tanh()
    d_cell = d_cell + d_hidden * show * (1 - shown * shown)
    parts = [
        d_cell * new * keep_new * (1 - keep_new),
        d_cell * cell * keep_old * (1 - keep_old),
        d_cell * keep_new * (1 - new * new),
        d_hidden * shown * show * (1 - show),
    ]
    d_gates = torch.cat(parts, 1)
    return d_gates, d_cell * keep_old, d_gates.sum(0) if has_bias else None


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    from_input = biased(input_gates, input_bias).chunk(3, 1)
    from_hidden = biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = ((from_input[k] + from_hidden[k]).sigmoid() for k in (0, 1))
    new = (from_input[2] + reset * from_hidden[2]).tanh()
    return new.lerp(hidden, keep), torch.cat([reset, keep, new, hidden, from_hidden[2]], 1)


def gru_cell_backward(d_next, workspace, has_bias):
    reset, keep, new, hidden, from_hidden = workspace.chunk(5, 1)
    d_new = d_next * (1 - keep) * (1 - new * new)
    d_reset = d_new * from_hidden * reset * (1 - reset)
    d_keep = d_next * (hidden - new) * keep * (1 - keep)
    d_gates = [torch.cat([d_reset, d_keep, last], 1) for last in (d_new, d_new * reset)]
    return *d_gates, d_next * keep, *(d.sum(0) if has_bias else None for d in d_gates)


KERNELS = {
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
}
