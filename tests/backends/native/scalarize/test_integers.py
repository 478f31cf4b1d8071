import pytest
import torch
from backends.native.harness import TARGETS, assert_matches_aten, is_one_kernel, kernels_of

import plait
from plait.backends.native import backend as native
from plait.backends.native.cpu import launch


def divisions(a, b):
    truncated = torch.div(a, b, rounding_mode="trunc")
    return a % b, a // b, a.fmod(b), truncated, a % 1024, a % 1000003, a // -7, a.fmod(8)


def spread(dtype, bits):
    """Integers of every magnitude up to `2**bits`."""
    numbers = torch.randint(-(2**bits), 2**bits - 1, (3001,)) >> torch.randint(bits, (3001,))
    return numbers.to(dtype)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int32, 31), (torch.int64, 63)])
def test_division_is_exact(built, monkeypatch, dtype, bits):
    a, b = spread(dtype, bits), spread(dtype, min(bits, 51))
    a[:2], b[:2] = torch.tensor([-(2**bits), 2**bits - 1]), 3
    b[b == 0] = 1
    monkeypatch.delattr(launch, "on_aten")  # so that a bailout fails
    torch.testing.assert_close(plait.compile(divisions)(a, b), divisions(a, b), rtol=0, atol=0)
    (graph,) = built
    assert is_one_kernel(graph)
    for target in TARGETS.values():
        assert_matches_aten(graph, (a, b), target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_casts_are_exact_on_both_sides_of_32_bits(built, always_fuse, dtype):
    def casts(n, x):
        return (n + 1).to(dtype), (-x).long()

    edges = torch.tensor([2**31, -(2**31)])[:, None] + torch.tensor([-129, -2, -1, 0, 1, 256])
    n = torch.cat([spread(torch.int64, 30), spread(torch.int64, 62)])
    n[: 100 * edges.numel() : 100] = edges.flatten()  # each alone among small numbers
    x = n.to(dtype) + 0.5
    torch.testing.assert_close(plait.compile(casts)(n, x), casts(n, x), rtol=0, atol=0)
    (graph,) = built
    for target in TARGETS.values():
        assert len(kernels_of(graph, target)) == 2
        torch.testing.assert_close(native.build(graph, target)(n, x), casts(n, x), rtol=0, atol=0)


def test_extreme_divisors_give_what_pytorch_gives():
    a, b, compiled = spread(torch.int64, 63), spread(torch.int64, 63) | 1, plait.compile(divisions)
    torch.testing.assert_close(compiled(a, b), divisions(a, b), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(a, b % 5)
