"""Random programs that mix Functions with operators, under random nests, on every back end."""

import functions as fs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop

import plait
from plait import jacfwd, jacrev, vmap

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")

OPERATORS = {
    "tanh": torch.tanh,
    "cumsum": lambda x: x.cumsum(0),
    "softmax": lambda x: x.softmax(0),
    "detached": lambda x: x * x.detach().cos(),
}
# Mixing in two earlier values makes results fan out, and leaves some unused.
STEPS = st.tuples(st.sampled_from([*fs.SMOOTH, *OPERATORS]), st.integers(0, 9), st.integers(0, 9))


def run(steps, weight, x):
    values = [x, weight]
    for name, first, second in steps:
        a, b = values[-1 - first % len(values)], values[second % len(values)]
        values.append((fs.SMOOTH | OPERATORS)[name]((a + b.roll(1) / 2).sin()))
    return values[-1] * x


@pytest.mark.parametrize("backend", [None, "aten", "native"])
@settings(max_examples=8)
@given(
    steps=st.lists(STEPS, min_size=1, max_size=4),
    modes=st.lists(st.sampled_from([jacrev, jacfwd]), max_size=2),
    place=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_random_program_agrees_with_the_loop(backend, steps, modes, place, seed):
    generator = torch.Generator().manual_seed(seed)
    batch = torch.randn(3, 3, generator=generator)
    weight = torch.randn(3, generator=generator, requires_grad=True)

    def program(x):
        return run(steps, weight, x)

    transforms = [*modes, vmap]
    if backend:
        transforms.insert(place, lambda fn: plait.compile(fn, backend))
    nested = program
    for transform in transforms:
        nested = transform(nested)
    got, want = nested(batch), loop(derivative(program, len(modes)), batch)
    check(got, want)
    check(*[torch.autograd.grad(y.sum() + weight.sum(), weight) for y in (got, want)])
