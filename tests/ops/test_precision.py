"""Each matrix product runs with the precision flags of the user's line, and a sum with none."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from oracles import check
from torch.utils._python_dispatch import TorchDispatchMode

import plait
from plait.backends import inductor
from plait.ops.contraction import Contract
from plait.tracing.capture import capture
from plait.transforms.simplify import simplify

CUBLAS, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
W, XS = torch.randn(24, 24, dtype=torch.float32) / 5, torch.randn(40, 24, dtype=torch.float32)


class Products(TorchDispatchMode):
    """Notes, for each kernel with `part` in its name, what `read` returns while it runs."""

    def __init__(self, read, part):
        super().__init__()
        self.read, self.part, self.seen = read, part, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.part in op.name():
            self.seen.append(self.read())
        return op(*args, **(kwargs or {}))


def seen(call, *args, read=lambda: CUBLAS.fp32_precision == "tf32", part="mm"):
    """Return whether each matrix product of a call may use TF32, or what else `read` gives."""
    with Products(read, part) as products:
        call(*args)
    return products.seen


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def by_function(allows):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allows else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.fixture(autouse=True)
def default_flags():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = CUBLAS.fp32_precision = "none"
    torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture(params=["function", "allow_tf32", "fp32_precision"])
def tf32(request):
    """A context manager that allows TF32 or forbids it, by each of PyTorch's interfaces."""
    return {
        "function": by_function,
        "allow_tf32": lambda allows: changed(CUBLAS, "allow_tf32", allows),
        "fp32_precision": lambda on: changed(CUBLAS, "fp32_precision", "tf32" if on else "ieee"),
    }[request.param]


def layer(x):
    return (x @ W).tanh()


def scanned(xs):
    return plait.scan(lambda c, _: (layer(c), c.sum()), xs, xs[:2])[0]


@pytest.mark.parametrize("inside", [False, True])
def test_a_line_keeps_its_precision_and_its_gradient_has_the_callers(tf32, inside):
    def fn(xs):
        with tf32(inside):
            ys = layer(xs)
        return layer(ys).sum()

    with tf32(not inside):
        want = seen(lambda: torch.autograd.grad(fn(x := XS.clone().requires_grad_()), x))
        assert want == [inside] + [not inside] * 3
        assert seen(plait.grad(fn), XS) == want
        assert seen(plait.compile(plait.grad(fn), "aten"), XS) == want
        assert seen(plait.vmap(fn), XS) == want[:2]
        assert sorted(seen(plait.jvp, fn, (XS,), (XS,))) == sorted(want[:2] * 2)


NESTED = {
    "grad": plait.grad(lambda xs: layer(xs).sum()),
    "vmap": plait.vmap(layer, chunk_size=20),
    "compile": plait.compile(layer, "aten"),
    "scan": scanned,
    "scan_backward": plait.grad(lambda xs: scanned(xs).sum()),
    "cond": lambda xs: plait.cond(xs.square().sum() > 0, layer, torch.sin, (xs,)),
    "laplacian": plait.vmap(plait.laplacian(lambda x: layer(layer(x)).sum())),
    "backward": lambda xs: torch.autograd.grad(layer(x := xs.detach().requires_grad_()).sum(), x),
}


@pytest.mark.parametrize("inner", NESTED.values(), ids=NESTED)
def test_a_transform_has_the_precision_of_the_line_that_calls_it(inner):
    def fn(xs):
        with by_function(False):
            return inner(xs)

    with by_function(True):
        assert True in seen(inner, XS)
        assert set(seen(plait.compile(fn, "aten"), XS)) == {False}
        check(plait.compile(fn, "aten")(XS), fn(XS), tol=1e-4)


def test_a_flag_that_the_function_leaves_changed():
    def fn(x):
        y = layer(x)
        torch.set_float32_matmul_precision("high")
        return layer(y)

    assert seen(plait.vmap(fn), XS) == [False, True]
    assert torch.get_float32_matmul_precision() == "high"


def test_compile_guards_the_flags(tf32):
    def fn(xs):
        with tf32(False):
            ys = layer(xs)
        return layer(ys)

    compiled = plait.compile(fn, "aten")
    for allows in False, False, True, True, False:
        with tf32(allows):
            compiled(XS)
            assert seen(compiled, XS) == [False, allows]


def spd(xs):
    return xs.T @ xs / 40 + torch.eye(24, dtype=xs.dtype)


A = spd(XS)
WITHOUT_PRODUCTS = {
    "sum": plait.vmap(lambda x: (x * W).sum(-1)),
    "dot": plait.vmap(lambda x: plait.vmap(x.dot)(W)),
    "outer_products": lambda xs: (xs[:, :, None] * xs[:, None]).sum(0),
    "gradient": plait.grad(lambda xs: (xs[:, None] * W).sum(-1).sin().sum()),
    "inverse": lambda xs: plait.grad(lambda a: torch.linalg.inv(a).sin().sum())(A + xs.mean()),
    "backward": lambda xs: torch.autograd.grad(
        torch.linalg.inv(a := (A + xs.mean()).requires_grad_()).sin().sum(), a
    ),
    "cofactors": lambda xs: plait.hvp(torch.det, (A + xs.mean(),), (A,)),
    "least_squares": lambda xs: torch.linalg.lstsq(xs, xs.sin()).solution,
    "eigh": lambda xs: plait.grad(lambda a: torch.linalg.eigh(a)[1].pow(4).sum())(A + xs.mean()),
}


@pytest.mark.parametrize("fn", WITHOUT_PRODUCTS.values(), ids=WITHOUT_PRODUCTS)
def test_what_is_no_matrix_product_in_eager_code_has_full_precision(fn, tf32):
    with tf32(True):
        assert set(seen(plait.compile(fn, "aten"), XS)) == {False}
        assert CUBLAS.fp32_precision == "tf32"


def test_nor_does_its_backward_pass_or_its_recording_use_tf32():
    fn = WITHOUT_PRODUCTS["sum"]
    with by_function(True):
        assert set(seen(lambda: fn(XS.clone().requires_grad_()).sum().backward())) == {False}
        recorded = plait.make_fx(fn)(XS)
    products = [node for node in recorded.graph.nodes if "mm" in str(node.target)]
    assert [node.meta["val"].dtype for node in products] == [torch.float64]
    check(recorded(XS), fn(XS), tol=1e-5)


def test_a_flag_is_put_back_as_it_was_inherited():
    torch.backends.fp32_precision = "tf32"
    assert seen(WITHOUT_PRODUCTS["sum"], XS) == [False]
    torch.backends.fp32_precision = "ieee"
    assert CUBLAS.fp32_precision == torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_inductor_is_given_no_product_that_needs_other_flags():
    graph = simplify(capture(lambda x: ([layer(WITHOUT_PRODUCTS["sum"](x))], None), [XS]).graph)
    for allows in False, True:
        with by_function(allows):
            outside = [node.op for node in inductor._with_segments(graph).nodes]
        assert sum(isinstance(op, Contract) for op in outside) == allows


OTHER_FLAGS = {
    "cudnn": (CUDNN, "allow_tf32", False, torch.float32, "conv"),
    "float16": (CUBLAS, "allow_fp16_reduced_precision_reduction", False, torch.float16, "mm"),
    "bfloat16": (CUBLAS, "allow_bf16_reduced_precision_reduction", False, torch.bfloat16, "mm"),
    "accumulation": (CUBLAS, "allow_fp16_accumulation", True, torch.float16, "mm"),
}


@pytest.mark.parametrize("case", OTHER_FLAGS.values(), ids=OTHER_FLAGS)
def test_the_other_flags(case):
    owner, name, value, dtype, part = case
    weight = W.to(dtype)

    def fn(x):
        with changed(owner, name, value):
            y = x @ weight if part == "mm" else F.conv1d(x[:, None], weight[:, None])
        return y.sin().sum()

    found = seen(plait.grad(fn), XS.to(dtype), read=lambda: getattr(owner, name), part=part)
    assert found == [value, not value] and getattr(owner, name) != value


@pytest.mark.parametrize("device", ["cpu", "mps", "xpu", "maia"])
def test_compile_guards_every_kind_of_autocast(device):
    def fn(x):
        return x + torch.is_autocast_enabled(device) * torch.get_autocast_dtype(device).itemsize

    compiled, x = plait.compile(fn, "aten"), torch.zeros(1)
    assert compiled(x) == compiled(x) == 0
    torch.set_autocast_enabled(device, True)
    try:
        assert compiled(x) == fn(x) != 0
    finally:
        torch.set_autocast_enabled(device, False)
