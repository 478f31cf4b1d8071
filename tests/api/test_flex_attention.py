"""`flex_attention` under the transforms, against attention that is written out."""

import math

import pytest
import torch
from oracles import check, derivative, finite_difference, loop
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    create_mask,
    flex_attention,
)

import plait
from plait import grad, jvp, vmap

pytestmark = pytest.mark.filterwarnings("error")

ROWS, COLUMNS = torch.arange(3)[:, None], torch.arange(3)


def written_out(q, k, v, bias, is_kept):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    scores = (0.3 * q @ k.mT).tanh() + bias[:, ROWS - COLUMNS]
    scores = scores.masked_fill(~is_kept, -math.inf)
    return scores.softmax(-1) @ v + scores.logsumexp(-1, keepdim=True)


def flexible(q, k, v, bias, mask):
    def score_mod(score, batch, head, i, j):
        return score.tanh() + bias[head, i - j]

    options = {"scale": 0.3, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    result, aux = flex_attention(q, k, v, score_mod, mask, **options)
    return result + aux.lse[..., None]


def operands():
    return torch.randn(2, 4, 3, 2), *torch.randn(2, 2, 2, 3, 2), torch.randn(4, 5)


def causal_mask():
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, 3, 3, "cpu")


@pytest.mark.parametrize("position", range(4))
def test_derivatives_by_each_operand_and_by_a_captured_tensor(position):
    given = operands()

    def loss(attend, mask):
        return lambda x: attend(*given[:position], x, *given[position + 1 :], mask()).sin().sum()

    ours, theirs = loss(flexible, causal_mask), loss(written_out, lambda: ROWS >= COLUMNS)
    x, direction = given[position], torch.randn_like(given[position])
    want = derivative(theirs)(x), finite_difference(derivative(theirs), x, direction)
    check(jvp(grad(ours), (x,), (direction,)), want)
    check(jvp(ours, (x,), (direction,))[1], (want[0] * direction).sum())


def test_each_example_has_its_own_mask():
    given = operands()

    def attend(length):
        mask = create_block_mask(lambda b, h, i, j: j < length, None, None, 3, 3, "cpu")
        return flexible(*given, mask)

    compiled = plait.compile(vmap(attend), "aten")
    for lengths in torch.tensor([[1, 3], [2, 1]]):
        check(compiled(lengths), loop(lambda n: written_out(*given, n > COLUMNS), lengths))


def test_a_compiled_function_takes_masks_from_outside():
    compiled, given, limit = plait.compile(flexible, "aten"), operands(), torch.tensor(1)
    short = create_block_mask(lambda b, h, i, j: j < limit, None, None, 3, 3, "cpu")
    for _ in range(2):
        check(compiled(*given, causal_mask()), written_out(*given, ROWS >= COLUMNS))
        check(compiled(*given, short), written_out(*given, limit > COLUMNS))
        limit += 1


def test_a_row_that_is_all_masked_gives_zeros():
    def attend(x):
        mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 3, 3, "cpu")
        result, aux = flex_attention(x, x, x, block_mask=mask, return_aux=AuxRequest(lse=True))
        return result[0, 0, 0].sum() + aux.lse[0, 0, 0].exp()

    x = torch.randn(1, 1, 3, 2)
    check(plait.grad_and_value(attend)(x), (torch.zeros_like(x), torch.zeros(())))


def test_heads_merge_by_a_view_as_in_eager_code():
    def attend(x):
        heads = x.view(1, 3, 2, 2).transpose(1, 2)
        return flex_attention(heads, heads, heads).transpose(1, 2).view(3, 4)

    def reference(x):
        heads = x.view(3, 2, 2).transpose(0, 1)
        return ((heads @ heads.mT / 2**0.5).softmax(-1) @ heads).transpose(0, 1).reshape(3, 4)

    xs = torch.randn(2, 3, 4)
    check(vmap(attend)(xs), loop(reference, xs))


def test_a_score_mod_makes_a_mask():
    def mask(n):
        return create_mask(
            lambda s, b, h, i, j: torch.where(j < n, s, -math.inf), 1, 1, 3, 3, "cpu"
        )

    lengths = torch.tensor([1, 2])
    check(vmap(mask)(lengths), loop(lambda n: (n > COLUMNS).expand(1, 1, 3, 3), lengths))


def test_pytorch_checks_the_arguments():
    q, k, v, _ = operands()
    with pytest.raises(ValueError, match="enable_gqa"):
        vmap(lambda q: flex_attention(q, k, v))(q[None])
