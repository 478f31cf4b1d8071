"""Random uses of autograd around a compiled call give what they give around the eager call."""

import os
import random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait

EXAMPLES = int(os.environ.get("PLAIT_EXAMPLES", 120))
ARGUMENTS, CAPTURED = 3, 2


def without_grad(a, b):
    with torch.no_grad():
        return a * b


def retained(a, b):
    result = a * b
    if result.requires_grad:
        result.retain_grad()
    return result


def slope(a, b):
    a = a if a.requires_grad else a.detach().requires_grad_()
    return torch.autograd.grad((a * b).sin().sum(), a, create_graph=True)[0]


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a.sin(),
    lambda a, b: (a - b).tanh(),
    lambda a, b: a.relu() + 1,
    lambda a, b: a.clone() * b,
    lambda a, b: a * b.detach(),
    lambda a, b: a.flip(0) - b.mean(),
    lambda a, b: torch.stack([a, b])[0] * 2,
    lambda a, b: torch.where(a > 0, b, -b),
    lambda a, b: torch.ones_like(a) + b,
    lambda a, b: a.detach().clone().requires_grad_(),
    lambda a, b: torch.tensor([1.0, 2.0, 3.0], dtype=a.dtype, requires_grad=True),
    lambda a, b: a.clone().mul_(b),
    without_grad,
    retained,
    slope,
]


def random_function(rng, captured):
    """Return a function whose results are any of its values: arguments and intermediates too."""
    known = ARGUMENTS + CAPTURED
    unfrozen = [i for i in range(ARGUMENTS) if rng.random() < 0.1]
    steps = [
        (rng.choice(STEPS), rng.randrange(known + i), rng.randrange(known + i))
        for i in range(rng.randint(2, 7))
    ]
    returned = [rng.randrange(known, known + len(steps)) for _ in range(rng.randint(1, 4))]
    argument = rng.randrange(3 * ARGUMENTS)

    def function(*arguments):
        values = [*arguments, *captured]
        for i in unfrozen:
            values[i].requires_grad_()
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        passed = [x for x in arguments[argument:][:1] if x.requires_grad]
        return [values[i] for i in returned] + passed

    return function


def observations(seed, wrap):
    """Call a random function three times, and yield what autograd shows after each call."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def draw():
        return torch.randn(3, dtype=torch.float64, generator=generator)

    captured = [draw().requires_grad_(rng.random() < 0.8) for _ in range(CAPTURED)]
    kinds = [rng.choice(["constant", "leaf", "inner"]) for _ in range(ARGUMENTS)]
    function = wrap(random_function(rng, captured))
    for _ in range(3):
        leaves = [draw().requires_grad_(kind != "constant") for kind in kinds]
        arguments = [x.exp() - 1 if kind == "inner" else x for x, kind in zip(leaves, kinds)]
        results = function(*arguments)
        tensors = [*leaves, *captured, *arguments, *results]
        yield [(y.detach().clone(), y.requires_grad, y.is_leaf) for y in tensors]
        for x in (*captured, *results):
            x.grad = None
        hooks = []
        for _ in range(rng.randint(1, 5)):
            yield act(rng, tensors, results, hooks)
        for hook in hooks:
            hook.remove()
        yield [x.grad for x in tensors if x.is_leaf or x.retains_grad]


def gradients(terms, tensors, create_graph=False):
    """Return the gradients of the sum of `terms`, by those of `tensors` that require grad."""
    loss = sum(y.sum() for y in terms if y is not None and y.requires_grad)
    inputs = [x for x in tensors if x.requires_grad]
    if not torch.is_tensor(loss):
        return [None] * len(inputs)
    return torch.autograd.grad(loss, inputs, None, True, create_graph, allow_unused=True)


def act(rng, tensors, results, hooks):
    """Do one random thing, and return what it shows."""
    action = rng.choice(["write", "hook", "retain", "backward", "grad", "twice"])
    x, terms = rng.choice(tensors), [y for y in results if rng.random() < 0.6 and y.requires_grad]
    if action == "write" and not x.retains_grad:
        with torch.set_grad_enabled(not x.is_leaf):
            x.mul_(0.5)
        return gradients(results, tensors)
    if action == "hook" and x.requires_grad:
        hooks.append(x.register_hook(lambda g: 3 * g))
    elif action == "retain" and x.requires_grad:
        x.retain_grad()
    elif action == "backward" and terms:
        sum(y.sum() for y in terms).backward(retain_graph=True)
    elif action == "grad":
        return gradients(terms, tensors)
    elif action == "twice":
        first = gradients(terms, tensors, create_graph=True)
        second = gradients([g.square() for g in first if g is not None], tensors)
        # Which second derivatives are None, and which zeros, depends on each backward formula.
        return [*first, *(torch.zeros(3).double() if g is None else g for g in second)]


@settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**31))
def test_autograd_cannot_tell_a_compiled_call_from_the_eager_one(seed):
    eager = observations(seed, lambda f: f)
    compiled = observations(seed, lambda f: plait.compile(f, "aten"))
    while True:
        try:
            expected = next(eager)
        except (StopIteration, RuntimeError):  # as for a tensor that was saved, and then changed
            return
        torch.testing.assert_close(next(compiled), expected)
