"""Plain Python that reads tensors' values, under `vmap` and `compile`, against a loop."""

import contextlib
import gc
import warnings
import weakref

import pytest
import torch
from oracles import check, derivative, loop

import plait

pytestmark = pytest.mark.filterwarnings("ignore:(vmap|compile). ")


def two_ifs(x):
    y = x.sqrt() if x.min() > 0 else x.sin()
    return y * x if x[0] > x[1] else y.exp()


def halving(x):
    while x.norm() > 0.4:
        x = x.sin() / 2
    return x * x


def until(x):
    while not (x.abs() < 0.5).all():
        x = x * x.cos() / 2
    return x.exp()


def early_exit(x):
    for element in x:
        if element > 0.3:
            return x * element
    return -x.exp()


def masked_write(x):
    y = x.clone()
    y[x > 0] = x[x > 0].log().cumsum(0)
    return y * x


def jittered(x):
    a = x.outer(x) + torch.diag(x)
    for jitter in 0.0, 0.5, 10.0:
        try:
            return torch.linalg.cholesky(a + jitter * torch.eye(3)).sum(0)
        except torch.linalg.LinAlgError:
            continue


def suppressed(x):
    with contextlib.suppress(RuntimeError), torch.enable_grad():
        return torch.linalg.inv(torch.diag(x.relu())).sum(0)
    return x.exp()


def unconverged(x):
    try:
        return torch.linalg.svdvals(torch.diag(x + (x[0] > 0).log())) * x
    except RuntimeError:
        return x.cos()


def guarded_index(x):
    index = (x[0].abs() * 4).long()
    return x * x[index] if index < 3 else x.exp()


def branch_before_loop(x):
    """The loop would never end for the examples that the `if` keeps from it."""
    if x[0] <= 0:
        return x.exp()
    return plait.while_loop(lambda x: x[0] < 2, lambda x: (2 * x,), (x,))[0].sin()


CASES = {
    **{f.__name__: f for f in (two_ifs, halving, until, early_exit, masked_write, guarded_index)},
    **{f.__name__: f for f in (jittered, suppressed, unconverged, branch_before_loop)},
    "item": lambda x: x.sin() * x.max().item(),
    "int": lambda x: x ** (int(x[0].abs() * 2) + 2),
    "tolist": lambda x: x[x.argsort().tolist()].exp(),
    "slice": lambda x: x * x[: (x > 0).sum()].sum(),
    "mask": lambda x: x * x[x > 0].square().sum(),
    "nonzero": lambda x: x.exp() * (x > 0).nonzero().sum(),
    "builtins": lambda x: max(x) * torch.stack(sorted(x)),
    "range": lambda x: sum((x**k for k in range(x.argmax() + 2)), x),
    "validated": lambda x: torch.distributions.Normal(x.sin(), x.abs()).log_prob(x),
}
cases = pytest.mark.parametrize("fn", CASES.values(), ids=CASES)


def batch():
    rows = [
        [0.9, 0.2, 0.4],
        [-0.7, 1.1, 0.1],
        [0.1, 0.6, 1.3],
        [-0.2, -0.4, -0.1],
        [0.3, -1.5, 0.8],
    ]
    return torch.tensor([*rows, rows[0]])


@cases
def test_under_vmap_in_both_orders(fn):
    xs = batch()
    check(plait.vmap(plait.jacfwd(plait.jacrev(fn)))(xs), loop(derivative(fn, 2), xs))
    want = derivative(lambda xs: loop(fn, xs))(xs)
    check(plait.jacrev(plait.vmap(fn))(xs), want)
    check(derivative(plait.vmap(fn, chunk_size=4))(xs), want)


@cases
def test_under_two_vmaps(fn):
    xs, scales = batch()[:3], torch.tensor([1.0, -0.5, 1.0])
    ours = plait.vmap(lambda s: plait.vmap(lambda x: fn(s * x) + fn(x) + fn(s * xs[0]))(xs))
    want = loop(lambda s: loop(lambda x: fn(s * x) + fn(x) + fn(s * xs[0]), xs), scales)
    check(ours(scales), want)


@cases
@pytest.mark.parametrize("backend", ["aten", "native"])
def test_a_compiled_trace_is_not_reused_for_another_branch(fn, backend):
    xs, compiled = batch(), plait.compile(fn, backend)
    check(loop(compiled, xs), loop(fn, xs))
    check(loop(derivative(compiled), xs[:2]), loop(derivative(fn), xs[:2]))


@cases
def test_compiled_map_of_batches_that_agree_and_that_do_not(fn):
    compiled = plait.compile(plait.vmap(plait.jacrev(fn)), "aten")
    for rows in [0, 0], [1, 1], [0, 1], [0, 0]:
        check(compiled(batch()[rows]), loop(derivative(fn), batch()[rows]))


@cases
def test_empty_batch(fn):
    assert plait.vmap(plait.jacrev(fn))(torch.zeros(0, 3)).shape == (0, 3, 3)
    assert plait.compile(plait.vmap(plait.vmap(fn)), "aten")(torch.zeros(2, 0, 3)).shape == (
        2,
        0,
        3,
    )


def clip(x, outer):
    if x.sum() > 1:
        x.div_(x.sum())
    return x * 2


def count(x, outer):
    if x[0] > -1:
        outer += 1
    return x


def record(x, outer):
    if x[2] > outer:
        outer.copy_(x[2])
    return x * outer


@pytest.mark.parametrize("fn", [clip, count, record])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_writes_behind_an_if_happen_as_in_a_loop(fn, is_compiled):
    mapped = plait.vmap(fn, (0, None))
    mapped = plait.compile(mapped, "aten") if is_compiled else mapped
    ours, theirs = (batch(), torch.tensor(0.5)), (batch(), torch.tensor(0.5))
    for _ in range(3):
        check(mapped(*ours), loop(lambda x: fn(x, theirs[1]), theirs[0]))
        check(ours, theirs)


def test_a_failed_guard_leaves_no_write_behind():
    def step(x, total):
        total += 1
        return x.sin() if x > 0 else x.cos()

    compiled, total = plait.compile(step), torch.zeros(())
    for x in torch.tensor([1.0, 1.0, 1.0, -1.0, 1.0, -1.0]):
        check(compiled(x, total), step(x, torch.zeros(())))
    assert total == 6


def test_an_empty_batch_writes_nothing():
    outer = torch.tensor(0.5)
    assert plait.vmap(record, (0, None))(torch.zeros(0, 3), outer).shape == (0, 3)
    assert outer == 0.5


def test_a_failure_outside_a_try_needs_no_split():
    calls = []
    root = plait.vmap(lambda a: calls.append(1) or torch.linalg.cholesky(a))
    try:
        root(torch.tensor([1.0, -1.0]).view(2, 1, 1))
    except torch.linalg.LinAlgError:
        calls.append("caught")
    assert calls == [1, "caught"]


def test_except_star_catches_a_failure():
    def root(a):
        try:
            y = torch.linalg.cholesky(a)
        except* torch.linalg.LinAlgError:
            y = -a
        return y

    matrices = torch.tensor([4.0, -1.0]).view(2, 1, 1)
    check(plait.vmap(root)(matrices), loop(root, matrices))


def test_python_runs_once_for_each_path():
    calls = []
    plait.vmap(lambda x: calls.append(1) or two_ifs(x))(torch.randn(500, 3))
    assert len(calls) == 4


@pytest.mark.parametrize("transform", ["vmap", "compile"])
def test_one_warning_names_the_line_and_the_faster_alternative(transform):
    functions = {
        "vmap": plait.vmap(lambda x: x if x > 0 else -x),
        "compile": plait.compile(lambda x: x if x[0] > 0 else -x, "aten"),
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for sign in 1, -1, 1:
            functions[transform](sign * torch.tensor([1.0, -2.0]))
    (message,) = [str(warning.message) for warning in caught]
    assert f'"{transform}": plait.{transform}(lambda' in message and "plait.cond" in message


def test_outputs_of_different_shapes_show_both():
    with pytest.raises(RuntimeError, match=r"dynamic shape.*\(3,\).*\(2,\)"):
        plait.vmap(lambda x: x[x > 0])(batch())


class Factor:
    """A result that is no tensor, so it lives as long as its trace is kept."""

    def __init__(self, value):
        self.value = value


def test_guards_do_not_fill_memory():
    made = []

    def scaled(x):
        factor = Factor(x.sum().item())
        made.append(weakref.ref(factor))
        return x * factor.value, factor

    compiled = plait.compile(scaled, "aten")
    for x in torch.randn(20, 2):
        check(compiled(x)[0], x * x.sum())
    gc.collect()
    assert len(made) == 20 and sum(ref() is not None for ref in made) <= 4
