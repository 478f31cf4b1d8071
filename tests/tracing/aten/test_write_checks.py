"""The targets of in-place and `out=` operators are accepted exactly where PyTorch accepts them."""

import pytest
import torch

import plait

REJECTED = {
    "shifted": lambda x: x[1:].add_(x[:-1]),
    "transposed": lambda x: x.copy_(x.T),
    "out_is_operand": lambda x: torch.gather(x, 0, torch.zeros(3, 3).long(), out=x),
    "out_dtype": lambda x: torch.index_select(x, 0, torch.arange(3), out=x.float()),
    "random_out_dtype": lambda x: torch.multinomial(x.exp(), 3, out=x.clone()),
}
ACCEPTED = {
    "itself": lambda x: x.mul_(x),
    "other_row": lambda x: x[0].add_(x[1]),
    "interleaved": lambda x: x[:, 0].add_(x[:, 1]),
    "out_is_operand": lambda x: torch.sin(x, out=x),
    "out_is_cast": lambda x: torch.add(x, x, out=x.float()),
    "singular_dummies": lambda x: torch.linalg.inv(x, out=torch.empty(3, 3)),
}


def transformed(write):
    def fn(x):
        return write(x.clone())

    return fn, lambda x: plait.vmap(fn, randomness="different")(x[None])[0], plait.compile(fn)


@pytest.mark.parametrize("write", REJECTED.values(), ids=REJECTED)
def test_a_bad_target_is_rejected(write):
    for fn in transformed(write):
        with pytest.raises(RuntimeError, match=r"single memory location|scalar type|Long tensor"):
            fn(torch.randn(3, 3))


@pytest.mark.parametrize("write", ACCEPTED.values(), ids=ACCEPTED)
def test_a_good_target_is_accepted(write):
    x, (eager, *others) = torch.randn(3, 3), transformed(write)
    for fn in others:
        torch.testing.assert_close(fn(x), eager(x))
