"""`cond`, `switch`, `while_loop` and `scan` as plain Python: what plait's must agree with."""

import torch


def cond(pred, true_fn, false_fn, operands=()):
    return true_fn(*operands) if pred else false_fn(*operands)


def switch(index, branches, operands=()):
    return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def while_loop(cond_fn, body_fn, carried):
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return tuple(carried)


def scan(fn, carry, xs, *, dim=0, reverse=False):
    ys = {}
    for i in range(xs.shape[dim])[:: -1 if reverse else 1]:
        carry, ys[i] = fn(carry, xs.select(dim, i))
    return carry, torch.stack([ys[i] for i in sorted(ys)], dim)
