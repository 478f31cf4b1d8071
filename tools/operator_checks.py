"""Checks of one entry of PyTorch's operator catalogue (OpInfo) under each transform.

The reference is autograd in a Python loop. Forward mode and second derivatives are checked through
the number `<u, J v>` for random `u` and `v`. Autograd gives it as `<Jᵀ u, v>`, and finite
differences give it where autograd cannot. For the catalogue's `error_inputs`, the reference is that
eager code raises.
"""

import contextlib
import functools
import math
import random
import warnings
from collections.abc import Callable
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as catalogue
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import plait
from plait.ir import source
from plait.ops.order import LONGEST_STABLE
from plait.tracing.execute import concretization
from plait.transforms import batching

EXAMPLES = 3
JET_ORDER = 4
LARGEST_SAMPLE = 3000
DTYPES = (torch.float64, torch.float32, torch.complex128, torch.int64, torch.bool)
TOLERANCES = {
    torch.complex32: 2e-2,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
    torch.float32: 1e-3,
    torch.complex64: 1e-3,
}
# Entries whose results are uninitialised memory.
UNINITIALISED = ("empty", "new_empty")
# Entries whose distribution depends on an operand. `vmap` cannot give all examples one draw, and no
# loop draws the same numbers, so under `vmap` only their shapes and dtypes are compared.
DRAWN_BY_VALUE = ("bernoulli", "multinomial", "normal", "nn.functional.rrelu")

# Entries whose backward formula in PyTorch disagrees with finite differences, so is no reference.
WRONG_IN_AUTOGRAD = ("as_strided_scatter",)

# Entries whose third derivative can take autograd gigabytes, where a factor is zero.
COSTLY_IN_AUTOGRAD = ("prod", "cumprod", "masked.prod", "masked.cumprod")

# Entries that factorise a matrix. A filled or repeated one is singular, so rounding may decide.
FACTORISING = ("linalg.", "logdet", "qr", "svd", "pca_lowrank")

# Entries for which equal integers are malformed offsets, which PyTorch does not detect.
WITH_OFFSETS = ("nn.functional.embedding_bag",)

ENTRIES = {entry.full_name: entry for entry in catalogue.op_db}


class NotApplicable(Exception):
    """PyTorch has no result to compare with, so the check is skipped."""


def is_differentiable(x):
    return x.is_floating_point() or x.is_complex()


def pick(items, flags):
    return tuple(item for item, flag in zip(items, flags) if flag)


def inner(us, vs):
    """Return the real inner product of two lists of tensors, and the sum of its terms' sizes."""
    terms = [(u.conj().to(torch.complex128) * v).real for u, v in zip(us, vs, strict=True)]
    return sum(float(t.sum()) for t in terms), sum(float(t.abs().sum()) for t in terms)


def autograd_vjp(fn, inputs, cotangents):
    """Return the VJP by autograd. It can be differentiated again if an input requires grad."""
    nested = any(x.requires_grad for x in inputs)
    inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    pairs = [(y, c) for y, c in zip(fn(*inputs), cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return tuple(map(torch.zeros_like, inputs))
    outputs, seeds = zip(*pairs)
    found = torch.autograd.grad(outputs, inputs, seeds, create_graph=nested, materialize_grads=True)
    return tuple(x if x.layout == torch.strided else x.to_dense() for x in found)


def plait_vjp(fn, inputs, cotangents):
    return plait.vjp(fn, *inputs)[1](tuple(cotangents))


def plait_jvp(fn, inputs, tangents):
    return plait.jvp(fn, tuple(inputs), tuple(tangents))[1]


def seeded(fn, *args):
    torch.manual_seed(1)
    return fn(*args)


def reference(fn, *args):
    """Compute an expected value with a fixed seed. If PyTorch raises, the check is skipped."""
    try:
        return seeded(fn, *args)
    except Exception as error:
        raise NotApplicable from error


def require_agreement(name, got, oracles):
    """Assert that `got`, a result of `inner`, is what an oracle returns as `(value, tolerance)`."""
    (value, size), wanted = got, []
    for oracle in oracles:
        try:
            want, tolerance = reference(oracle)
        except NotApplicable:
            continue
        if not math.isfinite(want):  # a singular point
            break
        if abs(value - want) <= tolerance * max(1, size) < math.inf:
            return
        wanted.append(want)
    if not wanted:
        raise NotApplicable
    raise AssertionError(f"{name} is {value}, but should be {' or '.join(map(str, wanted))}")


def varied(x, example):
    """Return a variant of `x` for this example, which is nearly always valid where `x` is."""
    if is_differentiable(x):
        return x * (1 - example / 16)
    # Pivots and offsets must keep their order.
    is_ordered = x.dtype == torch.int32 or x.ndim == 0 or bool((x[..., 1:] >= x[..., :-1]).all())
    return x.clone() if is_ordered or example % 2 == 0 else x.flip(-1)


class Sample:
    """One sample of an entry. Calling it applies the operator to other tensor operands."""

    def __init__(self, entry, sample, seed):
        self.entry, self.random = entry, random.Random(seed)
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.is_operand = [
            isinstance(x, torch.Tensor) and x.layout == torch.strided for x in self.leaves
        ]
        tensors = pick(self.leaves, self.is_operand)
        self.operands = tuple(x.detach() for x in tensors)
        self.wrt = [x.requires_grad and entry.name not in WRONG_IN_AUTOGRAD for x in tensors]
        self.leaves = [x.detach() if isinstance(x, torch.Tensor) else x for x in self.leaves]

    def __call__(self, *operands):
        given = iter(operands)
        leaves = [next(given) if flag else x for x, flag in zip(self.leaves, self.is_operand)]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        # An entry with running statistics writes to its operands.
        if "_norm" in self.entry.name and "linalg" not in self.entry.name:
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        results = tree_leaves(self.entry(first, *args, **kwargs))
        results = [torch.as_tensor(y) for y in results if y is not None]
        if self.entry.name.startswith(UNINITIALISED):
            return tuple(map(torch.zeros_like, results))
        return tuple(y if y.layout == torch.strided else y.to_dense() for y in results)


class Case(Sample):
    """A sample that PyTorch can run."""

    def __init__(self, entry, sample, seed):
        super().__init__(entry, sample, seed)
        self.results = reference(self, *self.operands)
        self.tolerance = max(
            [1e-7, *(TOLERANCES.get(x.dtype, 0) for x in (*self.operands, *self.results))]
        )
        self.of = [is_differentiable(y) for y in self.results]

    def like(self, tensors):
        """Return random tensors with the shapes and dtypes of `tensors`."""
        return tuple(torch.randn(x.shape, dtype=x.dtype, generator=self.generator) for x in tensors)

    def differentiable_part(self, operands):
        """Return the function from differentiable operands to such results, and those operands."""
        if not any(self.wrt) or not any(self.of):
            raise NotApplicable

        def fn(*inputs):
            given = iter(inputs)
            return pick(
                self(*[next(given) if w else x for x, w in zip(operands, self.wrt)]), self.of
            )

        return fn, pick(operands, self.wrt)

    def agree(self, got, want, *, where_finite=False):
        """Assert that two lists of tensors are close, or only where `want` is finite."""
        for a, b in zip(got, want, strict=True):
            if where_finite and a.shape == b.shape:  # autograd's formulas give some false NaNs
                a = torch.where(b.isfinite(), a, b)
            finite = b[b.isfinite()] if is_differentiable(b) else b.new_zeros(0)
            size = max(1.0, float(finite.abs().max())) if finite.numel() else 1.0
            tolerance = self.tolerance * is_differentiable(b)
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * size, equal_nan=True)

    def check_bilinear(self, fn, inputs, tangents, cotangents, got):
        """Assert that `got` is `<cotangents, J tangents>`, where `J` is the Jacobian of `fn`."""

        def by_autograd():
            return inner(autograd_vjp(fn, inputs, cotangents), tangents)[0], self.tolerance

        def by_differences(step=1e-6 if self.tolerance < 1e-6 else 1e-2):
            ends = [
                inner(cotangents, seeded(fn, *[x + h * t for x, t in zip(inputs, tangents)]))[0]
                for h in (step, -step)
            ]
            return (ends[0] - ends[1]) / (2 * step), 1e-5 if step < 1e-3 else 1e-1

        require_agreement("<u, J v>", got, [by_autograd, by_differences])

    def check_jvp_result(self, fn, inputs, tangents, cotangents, jvp_result):
        """Assert that `jvp_result` is `J tangents`, except where the result itself is NaN."""
        results = reference(fn, *inputs)
        cotangents, jvp_result = (
            [torch.where(y.isnan(), 0, x) if y.isnan().any() else x for x, y in zip(xs, results)]
            for xs in (cotangents, jvp_result)
        )
        self.check_bilinear(fn, inputs, tangents, cotangents, inner(cotangents, jvp_result))

    def batch(self, fn, extras=()):
        """Return examples, the stacked results of `fn`, and the arguments and `in_dims` for `vmap`.

        A random subset of the operands is batched, each on a random axis. The examples are varied
        if `fn` accepts them all, and otherwise equal.
        """
        operands = (*self.operands, *extras)
        if not operands:
            raise NotApplicable
        mapped = [self.random.random() < 0.6 for _ in operands]
        mapped[self.random.randrange(len(operands))] = True
        for change in varied, lambda x, _: x:
            examples = [
                [change(x, i) if flag and i else x for x, flag in zip(operands, mapped)]
                for i in range(EXAMPLES)
            ]
            with contextlib.suppress(NotApplicable, RuntimeError):
                want = [torch.stack(ys) for ys in zip(*[reference(fn, *x) for x in examples])]
                dims = [
                    self.random.randint(0, x.ndim) if m else None for x, m in zip(operands, mapped)
                ]
                args = [
                    xs[0] if dim is None else torch.stack(xs).movedim(0, dim)
                    for xs, dim in zip(zip(*examples), dims)
                ]
                return examples, want, args, tuple(dims)
        raise NotApplicable

    def derivative(self, product):
        """Return `product(fn, inputs, seeds)` as a function of the operands and the seeds."""
        count = len(self.operands)
        return lambda *xs: product(*self.differentiable_part(xs[:count]), xs[count:])

    def mapped(self, fn, dims):
        """Return `vmap(fn)`, or for an entry in `DRAWN_BY_VALUE` a check of its types alone."""
        if self.entry.name not in DRAWN_BY_VALUE:
            return plait.vmap(fn, dims, randomness="same")

        def compare_types(*args):
            got = plait.vmap(fn, dims, randomness="different")(*args)
            want = fn(*[x if dim is None else x.select(dim, 0) for x, dim in zip(args, dims)])
            assert [(y.shape[1:], y.dtype) for y in got] == [(y.shape, y.dtype) for y in want]
            raise NotApplicable

        return compare_types

    def cotangents(self):
        return self.like(pick(self.results, self.of))


def check_vmap(case, wrap=lambda fn: fn, expected=None):
    _, want, args, dims = case.batch(expected or case)
    case.agree(seeded(wrap(case.mapped(case, dims)), *args), want)


class StableTies(TorchDispatchMode):
    """Makes eager sorts and selections break ties as compiled ones do: by a stable sort."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten, results = torch.ops.aten, func(*args, **(kwargs or {}))
        if func not in (
            aten.sort.default,
            aten.sort.stable,
            aten.topk.default,
            aten.kthvalue.default,
        ):
            return results
        given = dict(zip([x.name for x in func._schema.arguments], args), **(kwargs or {}))
        x, dim, k = given["self"], given.get("dim", -1), given.get("k")
        if x.ndim == 0 or x.shape[dim] > LONGEST_STABLE or x.dtype.itemsize < 4:
            return results
        descending = given.get("descending", given.get("largest", func is aten.topk.default))
        ordered = x.sort(dim=dim, descending=descending, stable=True)
        if k is None:
            return tuple(ordered)
        start, count = (0, k) if func is aten.topk.default else (k - 1, 1)
        return tuple(y.narrow(dim, start, count).reshape(results[0].shape) for y in ordered)


def without_signs(name, factors):
    """Return what PyTorch specifies of an `eigh` or an `svd`: values, a product, orthonormality."""
    if name == "linalg.eigh":
        values, vectors = factors
        return [values, (vectors * values[..., None, :]) @ vectors.mH, vectors.mH @ vectors]
    u, values, vh = factors
    vh, k = vh.mH if name == "svd" else vh, values.shape[-1]
    return [values, (u[..., :k] * values[..., None, :]) @ vh[..., :k, :], u.mH @ u, vh @ vh.mH]


def check_compiled_vmap(case):
    if (name := case.entry.name) in ("svd", "linalg.svd", "linalg.eigh"):
        _, want, args, dims = case.batch(case)
        got = seeded(plait.compile(case.mapped(case, dims)), *args)
        return case.agree(without_signs(name, got), without_signs(name, want))

    def stably(*operands):
        with StableTies():
            return case(*operands)

    is_ranking = case.entry.name in ("sort", "argsort", "topk", "kthvalue")
    check_vmap(case, plait.compile, stably if is_ranking else None)


def check_vjp(case):
    (fn, inputs), cotangents = case.differentiable_part(case.operands), case.cotangents()
    want = reference(autograd_vjp, fn, inputs, cotangents)
    case.agree(seeded(plait_vjp, fn, inputs, cotangents), want, where_finite=True)


def check_jvp(case):
    (fn, inputs), cotangents = case.differentiable_part(case.operands), case.cotangents()
    reference(autograd_vjp, fn, inputs, cotangents)
    tangents = case.like(inputs)
    case.check_jvp_result(fn, inputs, tangents, cotangents, seeded(plait_jvp, fn, inputs, tangents))


def check_mapped_vjp(case, product=plait_vjp):
    _, want, args, dims = case.batch(case.derivative(autograd_vjp), case.cotangents())
    case.agree(seeded(case.mapped(case.derivative(product), dims), *args), want, where_finite=True)


def check_mapped_autograd(case):
    check_mapped_vjp(case, autograd_vjp)


def check_mapped_jvp(case):
    count, cotangents = len(case.operands), case.cotangents()
    examples, _, args, dims = case.batch(
        lambda *xs: autograd_vjp(*case.differentiable_part(xs[:count]), cotangents),
        case.like(pick(case.operands, case.wrt)),
    )
    found = seeded(case.mapped(case.derivative(plait_jvp), dims), *args)
    for i, example in enumerate(examples):
        jvp_result = [y[i] for y in found]
        case.check_jvp_result(
            *case.differentiable_part(example[:count]), example[count:], cotangents, jvp_result
        )


def check_vjp_of_vmap(case):
    _, _, args, dims = case.batch(case)

    def looped(*xs):
        rows = [
            [x if d is None else x.select(d, i).clone() for x, d in zip(xs, dims)]
            for i in range(EXAMPLES)
        ]
        return [torch.stack(ys) for ys in zip(*[seeded(case, *row) for row in rows])]

    def through(whole):
        def fn(*inputs):
            given = iter(inputs)
            return pick(whole(*[next(given) if w else x for x, w in zip(args, case.wrt)]), case.of)

        return fn, pick(args, case.wrt), cotangents

    case.differentiable_part(case.operands)
    cotangents = case.like(pick(reference(looped, *args), case.of))
    want = reference(autograd_vjp, *through(looped))
    case.agree(seeded(plait_vjp, *through(case.mapped(case, dims))), want, where_finite=True)


def check_derivative_of_vjp(case, forward):
    """Check the derivative of the VJP, with respect to the point and the cotangent together."""
    fn, inputs = case.differentiable_part(case.operands)
    count, point = len(inputs), (*inputs, *case.cotangents())

    def vjp_by(product):
        return lambda *xs: product(fn, xs[:count], xs[count:])

    if not all(x.isfinite().all() for x in reference(vjp_by(autograd_vjp), *point)):
        raise NotApplicable
    check_derivative(case, vjp_by(plait_vjp), vjp_by(autograd_vjp), point, inputs, forward)


def check_derivative_of_jvp(case, forward):
    """Check the derivative of `<u, J v>`, with respect to the point and the tangent together."""
    (fn, inputs), cotangents = case.differentiable_part(case.operands), case.cotangents()
    count, point = len(inputs), (*inputs, *case.like(inputs))

    def paired(us, vs):
        return (sum((u.conj() * v).real.double().sum() for u, v in zip(us, vs, strict=True)),)

    def by_plait(*xs):
        return paired(cotangents, plait_jvp(fn, xs[:count], xs[count:]))

    def by_autograd(*xs):
        return paired(autograd_vjp(fn, xs[:count], cotangents), xs[count:])

    results = reference(by_autograd, *point)
    if not results[0].isfinite() or any(y.isnan().any() for y in case.results):
        raise NotApplicable
    check_derivative(case, by_plait, by_autograd, point, results, forward)


def check_derivative(case, fn, reference_fn, point, results, forward):
    """Check plait's derivative of `fn` against that of `reference_fn`, whose values are equal."""
    tangents, cotangents = case.like(point), case.like(results)
    if forward:
        got = inner(cotangents, seeded(plait_jvp, fn, point, tangents))
    else:
        got = inner(seeded(plait_vjp, fn, point, cotangents), tangents)
    case.check_bilinear(reference_fn, point, tangents, cotangents, got)


def on_curve(inputs, series, t):
    """Return the point at `t` of the polynomial curve with this series, and its series there."""

    def derivative(terms):
        return (
            sum(term * (t**k / math.factorial(k)) for k, term in enumerate(terms) if k) + terms[0]
        )

    moved = [[derivative((x, *s)[k:]) for k in range(len(s) + 1)] for x, s in zip(inputs, series)]
    return [terms[0] for terms in moved], [terms[1:] for terms in moved]


def check_jet(case):
    """Check each derivative of `<u, f>` along a curve, by autograd or from the order below."""
    (fn, inputs), cotangents = case.differentiable_part(case.operands), case.cotangents()
    reference(autograd_vjp, fn, [x.clone() for x in inputs], cotangents)
    if not all(y.isfinite().all() for y in pick(case.results, case.of)):
        raise NotApplicable
    series = list(zip(*[case.like(inputs) for _ in range(JET_ORDER)]))

    def by_plait(t):
        terms = seeded(plait.jet, fn, *on_curve(inputs, series, t))[1]
        return [inner(cotangents, term) for term in zip(*terms)]

    def by_autograd(order):
        if order > 2 and case.entry.name in COSTLY_IN_AUTOGRAD:
            raise NotApplicable
        t = torch.zeros((), dtype=torch.float64, requires_grad=True)
        point = [y.to(x.dtype) for x, y in zip(inputs, on_curve(inputs, series, t)[0])]
        found = sum((u.conj() * y).real.sum() for u, y in zip(cotangents, fn(*point)))
        for _ in range(order):
            if not found.requires_grad:
                return 0.0, case.tolerance
            (found,) = torch.autograd.grad(found, t, create_graph=True, materialize_grads=True)
        return float(found.detach()), case.tolerance

    def by_differences(order, step=1e-6 if case.tolerance < 1e-6 else 1e-2):
        ends = [
            by_plait(t)[order - 2][0]
            if order > 1
            else inner(cotangents, seeded(fn, *on_curve(inputs, series, t)[0]))[0]
            for t in (step, -step)
        ]
        return (ends[0] - ends[1]) / (2 * step), 1e-5 if step < 1e-3 else 1e-1

    for order, got in enumerate(by_plait(0.0), 1):
        oracles = [functools.partial(oracle, order) for oracle in (by_autograd, by_differences)]
        try:
            require_agreement(f"derivative {order}", got, oracles)
        except NotApplicable:
            if order == 1:
                raise
            return


def filled(x, case):
    """Return a function that makes a constant in place of `x`: ones, or else its first element."""
    shape, dtype, first = x.shape, x.dtype, x.flatten()[0].item()
    if is_differentiable(x) and case.random.random() < 0.5:
        return lambda _: torch.ones(shape, dtype=dtype)
    return lambda _: torch.full(shape, first, dtype=dtype)


def repeated(x, case):
    """Return a function that repeats its argument's first element along some of the axes."""
    dims = [d for d in range(x.ndim) if case.random.random() < 0.6] or range(x.ndim)
    first = tuple(slice(1 if d in dims else None) for d in range(x.ndim))
    if case.random.random() < 0.5:
        return lambda y: y[first].expand(y.shape).contiguous()
    return lambda y: y[first].repeat([n if d in dims else 1 for d, n in enumerate(y.shape)])


class MadeCase(Case):
    """A case whose function first replaces operand `i` by `makers[i](operand)`.

    plait sees how such an operand is made, so it folds it or keeps it as a broadcast.
    """

    def __init__(self, case, makers):
        vars(self).update(vars(case), plain=case, makers=makers)
        self.results = reference(self, *self.operands)
        if self.entry.name.startswith(FACTORISING):
            for example in range(EXAMPLES):
                self.require_well_conditioned(
                    [varied(x, example) for x in self.made(self.operands)]
                )

    def made(self, operands):
        return [self.makers[i](x) if i in self.makers else x for i, x in enumerate(operands)]

    def __call__(self, *operands):
        return self.plain(*self.made(operands))

    def require_well_conditioned(self, operands):
        """Skip the check if PyTorch reports a failure, or its result hangs on the last digits."""
        want = reference(self.plain, *operands)
        if self.entry.name.endswith("_ex") and want[-1].any():
            raise NotApplicable
        for size in self.tolerance * 1e-3, self.tolerance * -1e-3:
            nudged = [
                x * (1 + size * self.like([x])[0].real) if is_differentiable(x) else x
                for x in operands
            ]
            reference(self.agree, reference(self.plain, *nudged), want)


def check_made_operands(check, make, case):
    """Run `check` on operands that the function makes: first all of them, and then half."""
    usable = [i for i, x in enumerate(case.operands) if x.numel()]
    if case.entry.name in WITH_OFFSETS:
        usable = [i for i in usable if is_differentiable(case.operands[i])]
    is_checked = False
    for subset in filter(None, [usable, case.random.sample(usable, len(usable) // 2)]):
        with contextlib.suppress(NotApplicable):
            check(MadeCase(case, {i: make(case.operands[i], case) for i in subset}))
            is_checked = True
    if not is_checked:
        raise NotApplicable


def resized(operands, new_size):
    """Return the operands, cut or repeated so that each size `n` above 1 becomes `new_size[n]`."""
    for x in operands:
        for dim, n in enumerate(x.shape):
            if n > 1:
                x = x.index_select(dim, torch.arange(new_size[n]) % n)
        yield x * (1 - torch.rand(x.shape) / 8).to(x.dtype) if is_differentiable(x) else x


def check_other_sizes(case, product=None):
    """Trace with symbolic sizes, and call with others. Each call must act as eager code does."""
    # With other sizes these calls are malformed, and some of their kernels then corrupt memory.
    if case.entry.name in (*WITH_OFFSETS, "resize_", "resize_as_", "_segment_reduce"):
        raise NotApplicable

    def function(product):
        if product is None:
            return case

        def pulled_back(*operands):
            fn, inputs = case.differentiable_part(operands)
            # These cotangents are insensitive to the rounding of a huge result, such as a product.
            return product(fn, inputs, [y.detach().tanh() + 2 for y in fn(*inputs)])

        return pulled_back

    eager = function(product and autograd_vjp)
    compiled = plait.compile(function(product), "aten", dynamic=True)
    sizes = {n for x in case.operands for n in x.shape}
    want = reference(eager, *case.operands)
    case.agree(seeded(compiled, *case.operands), want, where_finite=bool(product))
    for change in (lambda n: n + 3), (lambda n: case.random.randint(2, n + 4)):
        operands = list(resized(case.operands, {n: change(n) for n in sorted(sizes)}))
        try:
            want = seeded(eager, *operands)
        except Exception:
            require_error(compiled, *operands)
        else:
            if not case.entry.name.startswith(FACTORISING):
                case.agree(seeded(compiled, *operands), want, where_finite=bool(product))
            else:  # repeated rows make a matrix nearly singular
                assert [y.shape for y in compiled(*operands)] == [y.shape for y in want]


def require_error(fn, *args):
    try:
        fn(*args)
    except Exception:
        return
    raise AssertionError("it returns a result where eager code raises")


def require_eager_error(sample, operands):
    """Skip the check unless eager code raises on these operands."""
    try:
        sample(*operands)
    except Exception:
        return
    raise NotApplicable


def check_mapped_error(sample):
    if not sample.operands:
        raise NotApplicable
    batch = [torch.stack([x] * EXAMPLES) for x in sample.operands]
    require_eager_error(sample, [x[0] for x in batch])
    require_error(plait.vmap(sample, randomness="different"), *batch)


def check_gradient_error(sample):
    """Check a gradient that does not need the value of the result."""

    def total(scale, operands):
        return scale + sum(y.real.sum() for y in sample(*operands) if is_differentiable(y))

    require_eager_error(sample, sample.operands)
    require_error(plait.grad(total), torch.ones(()), sample.operands)


def check_compiled_error(sample):
    require_eager_error(sample, sample.operands)
    require_error(plait.compile(lambda *xs: sample(*xs)), *sample.operands)


# Checks of a `Case`.
CHECKS: dict[str, Callable[[Case], None]] = {
    "vmap": check_vmap,
    "vjp": check_vjp,
    "jvp": check_jvp,
    "vmap(vjp)": check_mapped_vjp,
    "vmap(jvp)": check_mapped_jvp,
    "vjp(vjp)": functools.partial(check_derivative_of_vjp, forward=False),
    "jvp(vjp)": functools.partial(check_derivative_of_vjp, forward=True),
    "vjp(jvp)": functools.partial(check_derivative_of_jvp, forward=False),
    "jvp(jvp)": functools.partial(check_derivative_of_jvp, forward=True),
    "jet": check_jet,
    "compile(vmap)": check_compiled_vmap,
    "vjp(vmap)": check_vjp_of_vmap,
    "vmap(autograd.grad)": check_mapped_autograd,
    "compile:sizes": check_other_sizes,
    "compile(vjp):sizes": functools.partial(check_other_sizes, product=plait_vjp),
    "compile(autograd.grad):sizes": functools.partial(check_other_sizes, product=autograd_vjp),
}
CHECKS |= {
    f"{key}:{make.__name__}": functools.partial(check_made_operands, CHECKS[key], make)
    for make in (filled, repeated)
    for key in ("vmap", "vjp", "compile(vmap)")
}
# Checks of a `Sample` on which PyTorch raises.
ERROR_CHECKS: dict[str, Callable[[Sample], None]] = {
    "vmap:errors": check_mapped_error,
    "grad:errors": check_gradient_error,
    "compile:errors": check_compiled_error,
}
ALL_CHECKS = CHECKS | ERROR_CHECKS


def error_samples_of(entry):
    """Return all the samples on which the catalogue expects an error."""
    errors = entry.error_inputs("cpu") if entry.error_inputs_func else ()
    return [Sample(entry, error.sample_input, entry.full_name) for error in errors]


def cases_of(entry, count, dtype=None, seed=0):
    """Return up to `count` samples that PyTorch can run, starting with a non-trivial one."""
    supported = entry.supported_dtypes("cpu")
    dtype = next((d for d in ([dtype] if dtype else DTYPES) if d in supported), None)
    if dtype is None:
        return []
    torch.manual_seed(seed)
    with_grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    with_grad = with_grad and (dtype.is_floating_point or dtype.is_complex)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=with_grad))
    random.Random(f"{entry.full_name}{seed}").shuffle(samples)

    def size(sample):
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        return max((x.numel() for x in leaves if isinstance(x, torch.Tensor)), default=0)

    samples.sort(key=lambda sample: size(sample) > LARGEST_SAMPLE)
    plain = next((i for i, sample in enumerate(samples) if size(sample) > 3), 0)
    cases = []
    for i, sample in enumerate(samples[plain:] + samples[:plain]):
        if len(cases) == count:
            break
        with contextlib.suppress(NotApplicable):
            cases.append(Case(entry, sample, f"{entry.full_name}{seed}{i}"))
    return cases


@contextlib.contextmanager
def plain_random_entries():
    """Stop the catalogue from seeding inside random entries, as the checks seed outside."""
    with mock.patch.object(catalogue, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
        yield


def outcome(check, case):
    """Run a check, and return its verdict and a detail.

    The verdict is one of passed, looped, split, skipped, raised and wrong.
    """
    # plait warns once for each line, and here every entry is called from the same one.
    for cached in batching.batch_graph, source.warn_once, concretization._warnings_for:
        cached.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check(case)
        except NotApplicable:
            return "skipped", ""
        except Exception as error:
            is_wrong = isinstance(error, AssertionError) and _was_raised_outside_plait(error)
            text = " ".join(str(error).split()).split(__file__)[0]
            return "wrong" if is_wrong else "raised", f"{type(error).__name__}: {text[:300]}"
    for verdict, phrase in ("looped", "once for each example"), ("split", "reads a value"):
        if told := [str(w.message) for w in caught if phrase in str(w.message)]:
            return verdict, told[0].splitlines()[0]
    return "passed", ""


def _was_raised_outside_plait(error):
    frame = error.__traceback__
    while frame and not frame.tb_frame.f_globals["__name__"].startswith("plait"):
        frame = frame.tb_next
    return frame is None
