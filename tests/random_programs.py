"""Random programs under random nests of transforms, on every back end, against a loop.

`transforms/test_random_programs.py` checks a small sample. To check the programs of many seeds:

    python tests/random_programs.py 5000
"""

import argparse
import random
import time
import traceback
import warnings

import backwards
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop

import plait


def square(a):
    """A well-conditioned matrix made from `a`."""
    return a.tanh() @ a.mT.cos() / a.shape[-1] + 3 * torch.eye(len(a))


def written(a, b, w):
    result = torch.zeros_like(a)
    result += a
    row = result[-1]
    row += b[0] * a[0]
    result[:, 0] = b[:, -1].sin()
    return result + row


def hidden(write):
    """A step with a write that autograd does not record, and that leaves the tangent as it is."""

    def step(a, b, w):
        result = a.sin() * 1
        with torch.no_grad():
            write(result, b.detach())
        return result * b

    return step


def whole(a):
    """Small integers of both signs. No round number lies at a jump."""
    return (a.sin() * 5 + 0.123).floor().long()


def function(forward, backward):
    """A Function of two tensors, whose `backward` gets the cotangent and both of them."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return forward(a, b)

        @staticmethod
        def backward(ctx, cotangent):
            return backward(cotangent, *ctx.saved_tensors)

    return lambda a, b, w: Custom.apply(a, b)


def wave(a, b, w=None):
    return a.sin() * b


def wave_backward(g, a, b):
    return g * a.cos() * b, g * a.sin()


def rescaled(size):
    """The backward of `wave`, applied to the cotangent divided by its `size`."""
    return lambda g, a, b: tuple(size(g) * x for x in wave_backward(g / size(g), a, b))


def iterated(g, a, b):
    """The backward of `wave`, after a loop that converges to the cotangent in a few steps."""

    def is_far(x):
        return (g - x).abs().max() > 1e-12 * g.abs().max()

    (g,) = plait.while_loop(is_far, lambda x: (x + 0.9999 * (g - x),), (g * 0.9999,))
    return wave_backward(g, a, b)


def in_numpy(a, b):
    return wave(*[torch.from_numpy(x.numpy(force=True)) for x in (a, b)])


def first_columns(solve):
    """A step that adds to `a` the solution of a system of at most two equations."""
    return lambda a, b, w: a + solve(b[0, :2]).sum()


# Each step takes two matrices of one shape and a shared square weight, and keeps that shape.
STEPS = {
    "add": lambda a, b, w: a + 0.5 * b,
    "mul": lambda a, b, w: a * b,
    "div": lambda a, b, w: a / (1.5 + b.sin()),
    "tanh": lambda a, b, w: a.tanh(),
    "exp": lambda a, b, w: (-a * a).exp(),
    "log": lambda a, b, w: (1 + a * a).log() - b,
    "root": lambda a, b, w: (1 + a * a).sqrt() ** -3,
    "where": lambda a, b, w: torch.where(a > 0.123, a, b.sigmoid()),
    "dense": lambda a, b, w: a @ w + w[0],
    "dense_transposed": lambda a, b, w: a @ w.T,
    "gram": lambda a, b, w: (a @ b.mT).tanh() @ a,
    "outer": lambda a, b, w: a[:, :1] * b[0],
    "centre": lambda a, b, w: a - b.mean(0),
    "row_sums": lambda a, b, w: a * (b * w[-1]).sum(1, keepdim=True).cos(),
    "pairs": lambda a, b, w: (a[:, None] - b[None]).sin().mean(1),
    "softmax": lambda a, b, w: a.softmax(-1) + b.amax(0),
    "shuffle": lambda a, b, w: a.T.reshape(a.shape).flip(0),
    "splice": lambda a, b, w: torch.cat([a[:, 1:], b[:, :1]], 1),
    "restack": lambda a, b, w: torch.stack(a.unbind()[::-1]) - b,
    "gather": lambda a, b, w: a[:, torch.arange(a.shape[1]) // 2],
    "cumsum": lambda a, b, w: a.cumsum(1).sin(),
    "written": written,
    "detach": lambda a, b, w: a * b.detach(),
    "slogdet": lambda a, b, w: b * torch.linalg.slogdet(square(a))[1],
    "inverse": lambda a, b, w: torch.linalg.inv(square(a)) @ b,
    "hidden_shift": hidden(lambda y, b: y.add_(b.cos())),
    "hidden_clamp": hidden(lambda y, b: y.clamp_(min=-2)),
    "hidden_row": hidden(lambda y, b: y[-1].sub_(0.3)),
    "hidden_through_data": hidden(lambda y, b: y.data[:, 0].mul_(b[:, 0].cos())),
    "cosine": lambda a, b, w: a * F.cosine_similarity(a.sin() + 2, b.cos() - 2)[:, None],
    "filled_quotient": lambda a, b, w: a * (torch.full(a.shape, 7) // 2) - torch.full((), 5) % 3,
    "filled_special": lambda a, b, w: a * torch.full_like(a, 2.5).lgamma() + torch.ones(1).erfc(),
    "filled_operand": lambda a, b, w: torch.atan2(a, torch.ones_like(b)) + torch.zeros_like(a) * b,
    "filled_base": lambda a, b, w: torch.full_like(a, 2.0) ** a.sin() + torch.ones_like(b) @ w,
    "filled_reduced": lambda a, b, w: (
        a * torch.full((3,), 0.5).median() + a.new_ones(4).cumsum(0)[2]
    ),
    "filled_mask": lambda a, b, w: torch.where(torch.ones_like(a, dtype=torch.bool).triu(), a, b),
    "integer_division": lambda a, b, w: a * (whole(b) // 2) / 3 + whole(a) % 3,
    "integer_truncation": lambda a, b, w: a + whole(b).div(-3, rounding_mode="trunc").fmod(2) * b,
    "integer_bits": lambda a, b, w: a * ((whole(a) & 3 ^ 1) << 1 | (whole(b) >> 1) & 1) / 4,
    "integer_index": lambda a, b, w: a.gather(1, whole(b) % a.shape[1]),
    "integer_sums": lambda a, b, w: (
        a * (whole(b).abs().cumsum(1).clamp(max=4) - whole(a).amax()) / 4
    ),
    "function": function(wave, wave_backward),
    "function_with_a_surrogate": function(wave, lambda g, a, b: (g * a.sigmoid(), g * b.cos())),
    "function_in_numpy": function(in_numpy, wave_backward),
    "function_by_norm": function(wave, rescaled(torch.norm)),
    "function_by_largest": function(wave, rescaled(lambda g: g.abs().max().detach())),
    "function_in_numpy_by_norm": function(in_numpy, rescaled(torch.norm)),
    "function_with_a_loop": function(wave, iterated),
    "function_that_solves": first_columns(backwards.implicit(backwards.by_norm)),
}
# Autograd gets NaN from these for a zero cotangent, so the loop runs plain operators instead.
PLAIN = {
    "function_by_norm": wave,
    "function_by_largest": wave,
    "function_in_numpy_by_norm": wave,
    "function_with_a_loop": wave,
    "function_that_solves": first_columns(backwards.solved),
}

WIDTHS, SIZES, BACKENDS = [1, 2, 3, 14], [1, 5, 19, 40], ["aten", "native"]


def as_function(program, steps):
    def fn(x, w):
        values = [x]
        for name, earlier in program:
            values.append(steps[name](values[-1], values[earlier % len(values)], w))
        return values[-1].sin().sum(-1)

    return fn


def through(basis):
    """Differentiate along two directions only, so that nests stay small enough to loop over."""

    def restricted(transform, fn):
        def along(x, w):
            return transform(lambda c: fn(x + (basis @ c).reshape(x.shape), w))(torch.zeros(2))

        return along

    return restricted


def scalar_slope(fn):
    return lambda c: fn(c).cos().sum()


# Each transform, paired with its reference implementation by autograd.
TRANSFORMS = {
    "jacrev": (plait.jacrev, derivative),
    "jacfwd": (plait.jacfwd, derivative),
    "chunked_jacrev": (lambda fn: plait.jacrev(fn, chunk_size=1), derivative),
    "chunked_jacfwd": (lambda fn: plait.jacfwd(fn, chunk_size=1), derivative),
    "grad": (lambda fn: plait.grad(scalar_slope(fn)), lambda fn: derivative(scalar_slope(fn))),
    "vmap": (
        lambda fn: lambda c: plait.vmap(fn, 1, -1)(torch.stack([c, c.cos()], 1)),
        lambda fn: lambda c: torch.stack([fn(c), fn(c.cos())], -1),
    ),
}


def nested(program, nest, shape, compiled_at=None, backend=None):
    restricted = through(torch.randn(shape[0] * shape[1], 2) / 2)
    ours, theirs = as_function(program, STEPS), as_function(program, STEPS | PLAIN)
    for depth, name in enumerate(nest):
        ours = plait.compile(ours, backend) if depth == compiled_at else ours
        ours, theirs = (restricted(*pair) for pair in zip(TRANSFORMS[name], (ours, theirs)))
    return ours, theirs


def inputs(shape, *batch):
    return torch.randn(*batch, *shape), torch.randn(shape[1], shape[1]) / shape[1] ** 0.5


def check_mapped_nest(program, nest, shape, size, compiled_at, backend):
    torch.manual_seed(0)
    ours, theirs = nested(program, nest, shape)
    xs, w = inputs(shape, size)
    ends = [0, -1]
    want = loop(lambda x: theirs(x, w), xs[ends])
    plain = plait.vmap(ours, (0, None))(xs, w)
    check(plain[ends], want)

    torch.manual_seed(0)
    ours, _ = nested(program, nest, shape, compiled_at, backend)
    mapped = plait.vmap(ours, (0, None))
    check((mapped if compiled_at < len(nest) else plait.compile(mapped, backend))(xs, w), plain)


def check_weight_gradient(program, nest, shape, backend):
    torch.manual_seed(0)
    ours, theirs = nested(program, nest, shape)
    xs, w = inputs(shape, 9)

    def loss(w):
        return plait.vmap(ours, (0, None))(xs, w).square().mean() + w.sum()

    want = derivative(lambda w: loop(lambda x: theirs(x, w), xs).square().mean() + w.sum())(w)
    check(plait.compile(plait.grad(loss), backend)(w), want)
    check(derivative(plait.compile(loss, backend))(w), want)


def random_case(seed):
    """Return one of the two checks, and its arguments."""
    rng = random.Random(seed)
    program = [(rng.choice(list(STEPS)), rng.randint(0, 9)) for _ in range(rng.randint(1, 6))]
    shape, backend = (rng.randint(1, 3), rng.choice(WIDTHS)), rng.choice(BACKENDS)
    nest = rng.choices(list(TRANSFORMS), k=rng.choices(range(4), [3, 9, 7, 1])[0])
    if len(nest) < 2 and rng.random() < 0.2:
        return check_weight_gradient, (program, nest, shape, backend)
    return check_mapped_nest, (program, nest, shape, rng.choice(SIZES), rng.randint(0, 3), backend)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many programs to check")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first program")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", "(?s).*right, but slow")
    start, failures = time.process_time(), 0
    for seed in range(options.first, options.first + options.count):
        check_case, arguments = random_case(seed)
        try:
            check_case(*arguments)
        except Exception:
            failures += 1
            print(f"Seed {seed}: {check_case.__name__}{arguments}", flush=True)
            print(traceback.format_exc(limit=-2), flush=True)
    seconds = time.process_time() - start
    print(
        f"{failures} of {options.count} programs differ from the loop ({seconds:.0f} s of CPU time)"
    )
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
