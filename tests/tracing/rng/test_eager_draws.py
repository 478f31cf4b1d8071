"""`randomness` keeps its meaning in a function that falls back to eager code."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check
from torch import nn

from plait import grad, jacfwd, vmap

pytestmark = pytest.mark.filterwarnings("ignore:This needs real tensors")

OWN = torch.Generator()


@torch.library.custom_op("plait_tests::noise", mutates_args=())
def opaque_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand(x.shape)


DRAWS = {
    "default": lambda x: torch.rand(3),
    "in_place": lambda x: torch.empty(3).normal_(),
    "own_generator": lambda x: torch.rand(3, generator=OWN),
    "inside_an_operator": lambda x: opaque_noise(x.detach()),
}


def eager(draw):
    return lambda x: (x * bool(x.data_ptr()) * draw(x)).sum()


@pytest.mark.parametrize("transform", [vmap, jacfwd, lambda f: vmap(grad(f))])
@pytest.mark.parametrize("name", DRAWS)
def test_draw_in_the_only_example_is_an_error(name, transform):
    with pytest.raises(RuntimeError, match="randomness error mode"):
        transform(eager(DRAWS[name]))(torch.ones(1, 3))


@pytest.mark.parametrize("name", DRAWS)
def test_same_and_different(name):
    for randomness, count in ("same", 1), ("different", 4):
        got = vmap(eager(DRAWS[name]), randomness=randomness)(torch.ones(4, 3))
        assert len(got.unique()) == count


def test_operator_that_draws_nothing_and_seeding_are_allowed():
    def attend(x):
        torch.seed()
        return F.scaled_dot_product_attention(*[x[None, None, None]] * 3).flatten()

    check(vmap(eager(attend))(torch.ones(2, 3)), torch.full((2,), 3.0))


def test_lazy_module_initialises_itself_apart_from_the_shared_draws():
    assert vmap(nn.LazyLinear(2))(torch.ones(3, 3)).shape == (3, 2)
    model = nn.Sequential(nn.LazyLinear(64), nn.Dropout())
    first, second = vmap(model, randomness="same")(torch.ones(2, 3))
    check(first, second)
    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(nn.Sequential(nn.LazyLinear(2), nn.Dropout()))(torch.ones(1, 3))
