"""`debug.print` prints what a Python loop would, and `debug.eager` runs the Python."""

import collections

import pytest
import torch
from oracles import check
from torch.utils.checkpoint import checkpoint

import plait
from plait import debug, grad, vmap

pytestmark = pytest.mark.filterwarnings("ignore:.*Python reads a value")

XS = torch.tensor([3.0, -1.0, 2.0, -4.0, 5.0]).double()


@pytest.fixture
def printed(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def noisy(x):
    debug.print("{:g}", x)
    return x.sin() * x


def with_backward(fn, order=1):
    def run(x):
        x = x.clone().requires_grad_()
        y = fn(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    return run


def pulled_back_twice(x):
    _, pullback = plait.vjp(noisy, x)
    return pullback(x)[0] + pullback(2 * x)[0]


def linearized_twice(x):
    _, tangent_map = plait.linearize(noisy, x)
    return tangent_map(x) + tangent_map(2 * x)


def of_vector(transform):
    return vmap(lambda x: transform(lambda v: noisy(v[0]) * v.square().sum())(x.expand(3) * 1))


NESTS = {
    "loop": lambda xs: torch.stack([noisy(x) for x in xs]),
    "vmap": vmap(noisy),
    "chunks": vmap(noisy, chunk_size=2),
    "single_chunks": vmap(noisy, chunk_size=1),
    "gradient_of_chunks": grad(lambda xs: vmap(noisy, chunk_size=2)(xs).sum()),
    "grad": vmap(grad(noisy)),
    "third_derivative": vmap(grad(grad(grad(noisy)))),
    "jvp": lambda xs: plait.jvp(vmap(noisy), (xs,), (xs,))[1],
    "vjp": vmap(pulled_back_twice),
    "linearize": vmap(linearized_twice),
    "jacrev": of_vector(plait.jacrev),
    "jacfwd": of_vector(plait.jacfwd),
    "chunked_jacobian": of_vector(lambda f: plait.jacrev(f, chunk_size=1)),
    "hessian": of_vector(plait.hessian),
    "laplacian": of_vector(plait.laplacian),
    "hessdiag": of_vector(plait.hessdiag),
    "jacobian_of_vmap": plait.jacrev(vmap(noisy)),
    "sparse_jacobian": lambda xs: plait.sparse_jacobian(vmap(noisy))(xs).to_dense(),
    "scan": lambda xs: plait.scan(lambda c, x: (c + noisy(x), c), xs[0], xs)[0],
    "gradient_of_scan": grad(lambda xs: plait.scan(lambda c, x: (c * noisy(x), c), xs[0], xs)[0]),
    "backward_of_scan": with_backward(
        lambda xs: plait.scan(lambda c, x: (c * noisy(x), c), xs[0], xs)[0], 2
    ),
    "hessian_of_scan": plait.hessian(
        lambda xs: plait.scan(lambda c, x: (c * noisy(x), c), xs[0], xs)[0]
    ),
    "backward_of_chunks": with_backward(lambda xs: vmap(noisy, chunk_size=2)(xs).square(), 2),
    "backward": with_backward(vmap(noisy), 2),
    "backward_of_compiled": with_backward(plait.compile(vmap(noisy), "aten"), 2),
    "compiled_inside": vmap(lambda x: plait.compile(noisy, "aten")(x)),
    "checkpoint": vmap(grad(lambda x: checkpoint(noisy, x, use_reentrant=False))),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
def test_each_example_prints_once_on_each_call(nest, is_compiled, printed):
    nest = plait.compile(nest, "aten") if is_compiled else nest
    for xs in XS, XS + 1, XS * 2:
        nest(xs)
        assert printed() == [f"{x:g}" for x in xs]


def test_prints_keep_their_order_between_kernels_and_for_new_sizes(printed):
    def fn(x):
        debug.print("start")
        debug.print("start")
        y = x.exp()
        debug.print("{:.2f}", y.log())
        return y + 1

    compiled = plait.compile(vmap(fn))
    for size in 40, 41, 43, 47, 1, 0:
        xs = torch.randn(size)
        check(compiled(xs), xs.exp() + 1)
        assert printed() == ["start"] * 2 * size + [f"{x:.2f}" for x in xs]
    assert compiled.traces.monitor.tally.traces.total() == 4


def test_a_symbolic_shape_prints_as_a_real_one_does(printed):
    compiled = plait.compile(lambda x: debug.print("{} {}", len(x), x.shape), "aten")
    for n in 4, 5, 6:
        compiled(torch.zeros(n, 3))
        assert printed() == [f"{n} torch.Size([{n}, 3])"]


def test_nested_maps_print_in_the_order_of_nested_loops(printed):
    def cell(a, b):
        debug.print("{:g} {:g}", a, b)
        debug.print("{:g}", b)
        return a * b

    vmap(lambda a: vmap(lambda b: cell(a, b))(XS[:2]))(XS)
    pairs = [(a, b) for a in XS for b in XS[:2]]
    assert printed() == [f"{a:g} {b:g}" for a, b in pairs] + [f"{b:g}" for _, b in pairs]


def branching(x):
    return plait.cond(x > 0, noisy, torch.cos, (x,))


def counting_down(x):
    return plait.while_loop(lambda y: y > 2, lambda y: (y - 1 + 0 * noisy(y),), (x,))[0]


def reading_a_branch(x):
    y = branching(x)
    return y if y.isfinite() else -y


CONTROL = {
    "cond": (branching, ["3", "2", "5"]),
    "while_loop": (counting_down, ["3", "5", "4", "3"]),
    "python_if": (lambda x: noisy(x) if x > 0 else x.cos(), ["3", "2", "5"]),
    "concretized_cond": (reading_a_branch, ["3", "2", "5"]),
}
AROUND = {
    "vmap": vmap,
    "grad": lambda f: vmap(grad(f)),
    "compiled": lambda f: plait.compile(vmap(grad(f))),
    "hessian": lambda f: vmap(plait.hessian(lambda x: f(x).square())),
    "laplacian": lambda f: vmap(plait.laplacian(lambda x: f(x).square())),
    "nested": lambda f: lambda xs: vmap(vmap(f))(xs[:, None]),
    "backward": lambda f: with_backward(vmap(f)),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize(("fn", "lines"), CONTROL.values(), ids=CONTROL)
def test_only_the_examples_that_get_there_print(fn, lines, around, printed):
    mapped = around(fn)
    for _ in range(3):
        mapped(XS)
        assert printed() == lines
    mapped(-XS.abs())
    assert printed() == []


@pytest.mark.parametrize("wrap", [lambda f: f, plait.compile], ids=["plain", "compiled"])
def test_a_split_batch_prints_each_example_once_and_no_padding(wrap, printed):
    mapped = wrap(vmap(lambda x: noisy(x) if x > 0 else -noisy(x)))
    for _ in range(3):
        mapped(xs := torch.randn(39))
        assert sorted(printed()) == sorted(f"{x:g}" for x in xs)


def test_a_failed_guard_does_not_print_twice(printed):
    compiled = plait.compile(lambda x: x if noisy(x) > 0 else -x, "aten")
    for x in XS:
        compiled(x)
    assert printed() == [f"{x:g}" for x in XS]


def test_a_trace_from_outside_a_map_prints_for_each_example_inside_one(printed):
    compiled = plait.compile(noisy, "aten")
    for _ in range(2):
        compiled(XS[0])
    printed()
    for _ in range(12):
        vmap(lambda x: x + compiled(XS[0]))(XS)
        assert printed() == ["3"] * 5


def test_a_backward_formula_prints_its_cotangents(printed):
    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            debug.print("forward {:g}", x)
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            debug.print("backward {:g}", cotangent)
            return cotangent

    slopes = vmap(grad(lambda x: Spy.apply(x).square()))
    for fn in slopes, *[plait.compile(slopes, "aten")] * 2:
        check(fn(XS), 2 * XS)
        assert printed() == [f"forward {x:g}" for x in XS] + [f"backward {2 * x:g}" for x in XS]


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("wrap", [lambda f: f, plait.compile], ids=["plain", "compiled"])
def test_formats(wrap, printed):
    def fn(x):
        debug.print("{{}} {1:>{w}} {0!r} {0.shape} {name:.1e}", x, "a", w=3, name=x[:1])
        debug.print("{} {}", {"x": x, "n": [x[0].long(), None]}, Pair(x[0] > 0, "b"))

    wrap(fn)(torch.tensor([1.0, 2.0], requires_grad=True))
    assert printed() == [
        "{}   a tensor([1., 2.]) torch.Size([2]) 1.0e+00",
        "{'x': tensor([1., 2.]), 'n': [1, None]} Pair(a=True, b='b')",
    ]


def test_a_bad_format_raises():
    with pytest.raises(TypeError, match="format string"):
        debug.print(XS)
    with pytest.raises(IndexError):
        vmap(lambda x: debug.print("{} {}", x))(XS)
    with pytest.raises(ValueError, match="format code"):
        vmap(lambda x: debug.print("{:d}", x))(XS)


def test_eager_runs_the_python_until_the_block_ends(printed):
    @plait.compile
    def loud(x):
        print(type(x).__name__)
        return 2 * x

    for _ in range(3):
        loud(XS)
    printed()
    with pytest.raises(KeyError), debug.eager():
        check(loud(XS), 2 * XS)
        check(loud(XS), 2 * XS)
        raise KeyError
    loud(XS)
    assert printed() == ["Tensor"] * 2


def test_the_environment_can_switch_compiling_off(monkeypatch, printed):
    monkeypatch.setenv("PLAIT_COMPILE", "0")
    loud = plait.compile(lambda x: print(type(x).__name__))
    for _ in range(2):
        loud(XS)
    assert printed() == ["Tensor"] * 2
