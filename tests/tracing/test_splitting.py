"""A compiled `vmap` whose examples take different Python branches, against a loop."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import plait


def loop(function, *batches):
    return torch.stack([function(*rows) for rows in zip(*batches)])


def slope(function):
    def gradient(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(function(x) + 0 * (x * x).sum(), x, create_graph=True)[0]

    return gradient


def floats(rows):
    return torch.tensor(rows, dtype=torch.float64)


def announced(function):
    """Return `function`, with a print that shows when its Python runs."""

    def wrapper(*args):
        print("ran")
        return function(*args)

    return wrapper


def root(x):
    return x.sqrt() if x > 0 else x.sin()


def three_ways(x):
    if x > 0:
        return x.log() if x > 2 else x**3
    return (-x).sqrt()


def halvings(x):
    while x.abs() > 1:
        x = x / 2
    return x.exp()


def power(x):
    return x ** int(x.abs().floor())


def masked(x):
    terms = x * floats([1, -1, 0.5])
    return terms[terms > 0].log().sum()


def looked_up(x):
    if x < 0:
        return x * x
    return x * torch.arange(4.0)[torch.where(x < 0, 100, 3)[None]].sum()


def factored(x):
    return torch.linalg.cholesky(x * torch.eye(2)).sum() if x > 0 else -x


def caught(x):
    try:
        return torch.linalg.cholesky(x * torch.eye(2)).sum()
    except RuntimeError:
        return x * x


FUNCTIONS = [root, halvings, power, masked, looked_up, factored, caught]
# Each of the first three takes one path. The others divide among those in every way.
LEARNING = [[-1.5] * 3, [0.5] * 3, [3.5] * 3]
LATER = [[0.5, -1.5, 3.5], [-1.25] * 3, [3.25, 0.75, 0.5], [0.25] * 3, [-1.5, -1.75, 3.5]]
TRANSFORMS = {
    "values": (lambda f: plait.vmap(f), lambda f, xs: loop(f, xs)),
    "vmap(grad)": (lambda f: plait.vmap(plait.grad(f)), lambda f, xs: loop(slope(f), xs)),
    "grad(vmap)": (
        lambda f: plait.grad(lambda xs: plait.vmap(f)(xs).sum()),
        lambda f, xs: loop(slope(f), xs),
    ),
    "jvp(vmap(grad))": (
        lambda f: lambda xs: plait.jvp(plait.vmap(plait.grad(f)), (xs,), (xs * 0 + 1,))[1],
        lambda f, xs: loop(slope(slope(f)), xs),
    ),
    "code around": (
        lambda f: lambda xs: plait.vmap(f)(xs * 1).cumsum(0) / len(xs),
        lambda f, xs: loop(f, xs).cumsum(0) / len(xs),
    ),
}


def check_calls(compiled, expected, learning, later, capsys):
    for rows in learning:
        assert_close(compiled(floats(rows)), expected(floats(rows)))
    capsys.readouterr()
    for rows in later:
        assert_close(compiled(floats(rows)), expected(floats(rows)))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "name"),
    [(three_ways, name) for name in TRANSFORMS] + [(f, "grad(vmap)") for f in FUNCTIONS],
)
def test_paths_of_different_calls_end_up_in_one_graph(function, name, capsys):
    transform, expected = TRANSFORMS[name]
    compiled = plait.compile(transform(announced(function)), backend="aten")
    check_calls(compiled, lambda xs: expected(function, xs), LEARNING, LATER, capsys)


@pytest.mark.parametrize("function", [three_ways, power])
def test_vmap_of_a_compiled_function_keeps_its_kernels(function, capsys):
    mapped = plait.vmap(plait.compile(plait.grad(announced(function))))
    later = [rows * 20 for rows in LATER]
    check_calls(mapped, lambda xs: loop(slope(function), xs), later[:1], later, capsys)


def test_nested_batches_that_split_in_both_directions(capsys):
    def row(xs):
        ys = plait.vmap(announced(three_ways))(xs)
        return ys if xs.sum() > 0 else -ys

    def expected(rows):
        return loop(lambda xs: loop(three_ways, xs) * xs.sum().sign(), rows)

    learning = [[[0.5, -1.5, 3.5]] * 2, [[-9, 0.5, 0.5], [-9, 3.5, 3.5]]]
    later = [[[3, 3, 3], [-1, -1, 1]], [[-5, 3, 1], [1, 1, 1]], [[-1, -2, -3]] * 2]
    check_calls(plait.compile(plait.vmap(row), backend="aten"), expected, learning, later, capsys)


def test_two_vmaps_each_keep_their_paths(capsys):
    def both(xs, mapping=lambda f, xs: plait.vmap(announced(f))(xs)):
        return mapping(root, xs) + mapping(root, xs - 2)

    compiled = plait.compile(both, backend="aten")
    check_calls(compiled, lambda xs: both(xs, loop), LEARNING, LATER, capsys)


def test_backward_gives_no_nan_from_the_branch_not_taken(capsys):
    weight = floats(2.0).requires_grad_()

    def function(x):
        return (weight * x).sqrt() if x > 0 else weight * x

    compiled = plait.compile(plait.vmap(announced(function)))
    compiled(floats([1, -1, 0]).requires_grad_())
    capsys.readouterr()
    for rows in [0, -1, 4], [0, 0, -2], [1, 2, 3]:
        xs = floats(rows).requires_grad_()
        got, want = (
            torch.autograd.grad(ys.sum(), (weight, xs)) for ys in (compiled(xs), loop(function, xs))
        )
        assert_close(got, want)
    assert not capsys.readouterr().out


def test_a_weight_that_no_example_uses_gets_no_gradient(capsys):
    weights = [floats(2.0).requires_grad_(), floats(3.0).requires_grad_()]

    def function(x):
        return weights[0] * x if x > 0 else weights[1] * x

    compiled = plait.compile(plait.vmap(announced(function)), backend="aten")
    for _ in range(2):
        capsys.readouterr()
        for xs in floats([[1, -1], [1, 2], [-1, -2]]):
            got, want = (
                torch.autograd.grad(ys.sum(), weights, allow_unused=True)
                for ys in (compiled(xs), loop(function, xs))
            )
            assert_close(got, want)
    assert not capsys.readouterr().out


def test_a_branch_may_write_to_its_own_example(capsys):
    def clip(x):
        if x.sum() > 1:
            x.div_(x.sum())
        return x.max()

    compiled = plait.compile(plait.vmap(announced(clip)), backend="aten")
    for i, rows in enumerate([[[1, 3], [0, 1]]] * 3 + [[[0, 1], [2, 2]], [[0, 0], [0, 1]]]):
        capsys.readouterr()
        got, want = floats(rows), floats(rows)
        assert_close((compiled(got), got), (loop(clip, want), want))
        assert i < 3 or not capsys.readouterr().out


def test_errors_are_those_of_the_loop():
    def function(x):
        if x > 5:
            raise ValueError("too large")
        return floats([1, 2, 3])[x.long()[None]].sum() if x > 0 else x

    compiled = plait.compile(plait.vmap(function), backend="aten")
    for _ in range(2):
        assert compiled(floats([1, -100])).tolist() == [2, -100]
        with pytest.raises(ValueError, match="too large"):
            compiled(floats([-1, 6]))
        with pytest.raises(IndexError):
            compiled(floats([-1, 4]))


def test_branches_of_different_shapes_serve_calls_that_take_one_of_them():
    compiled = plait.compile(plait.vmap(lambda x: x.repeat(2 if x > 0 else 3)), backend="aten")
    for _ in range(2):
        assert compiled(floats([1, 2])).tolist() == [[1, 1], [2, 2]]
        assert compiled(floats([-1, -2])).tolist() == [[-1] * 3, [-2] * 3]
        with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="shape"):
            compiled(floats([1, -2]))


def test_random_numbers_are_new_on_each_call_and_decide_without_bias(capsys):
    def toss(x):
        draw = torch.rand(())
        return draw if draw < 0.25 else x

    compiled = plait.compile(plait.vmap(announced(toss), randomness="different"), backend="aten")
    first = compiled(torch.ones(4000))
    capsys.readouterr()
    second = compiled(torch.ones(4000))
    assert not capsys.readouterr().out and not torch.equal(first, second)
    assert ((second < 0.25) | (second == 1)).all() and 850 < (second < 1).sum() < 1150


def test_a_path_that_depended_on_another_value_is_forgotten(capsys):
    def function(x, flag):
        if x > 0 and flag:
            return x * 2 if x > 2 else x
        return -x

    compiled = plait.compile(plait.vmap(announced(function), (0, None)), backend="aten")
    calls = [([3, 3], True), ([-1, -1], False), ([-1, 1], False), ([1, -1], False)]
    for rows, flag in calls * 3:
        xs, flag = floats(rows), torch.tensor(flag)
        capsys.readouterr()
        with warnings.catch_warnings(action="ignore"):
            assert_close(compiled(xs, flag), loop(lambda x, flag=flag: function(x, flag), xs))
    assert not capsys.readouterr().out


def by_float(x):
    return x * x.item()


def by_integer(x):
    return x * int(x.floor())


@pytest.mark.parametrize("function", [by_float, by_integer])
def test_values_that_do_not_repeat_warn_and_stay_right(function):
    compiled = plait.compile(plait.vmap(function), backend="aten")
    with pytest.warns(UserWarning, match="the batch is split"):
        for start in 0.5, 1.5:
            assert_close(compiled(xs := torch.arange(start, start + 34)), loop(function, xs))


def test_each_result_is_linked_only_to_its_own_weights():
    weights = [floats(2.0).requires_grad_(), floats(3.0).requires_grad_()]

    def function(x):
        sign = 1 if x * weights[1] > 0 else -1
        return sign * weights[0] * x, weights[1] * x, sign * x

    first, _, third = plait.compile(plait.vmap(function), backend="aten")(floats([1, -2]))
    assert torch.autograd.grad(first.sum(), weights, allow_unused=True) == (3, None)
    assert not third.requires_grad


def test_large_branches_with_sizes_that_change(capsys):
    experts = torch.randn(3, 200, 200) / 10

    def routed(tokens):
        return (tokens @ experts[tokens[0, :3].argmax().item()]).tanh().sum(0)

    def expected(xs):
        return loop(slope(lambda x: routed(x).square().sum()), xs)

    function = plait.grad(lambda x: announced(routed)(x).square().sum())
    compiled = plait.compile(plait.vmap(function), backend="aten", dynamic=True)
    choices = [[0, 1, 2] * 7, [1] * 9, [0, 0, 0, 0, 2], [2, 1] * 15]
    for length, chosen in enumerate(choices, 10):
        capsys.readouterr()
        xs = torch.randn(len(chosen), length, 200)
        xs[torch.arange(len(chosen)), 0, chosen] = 10.0
        assert_close(compiled(xs), expected(xs))
        assert length == 10 or not capsys.readouterr().out
