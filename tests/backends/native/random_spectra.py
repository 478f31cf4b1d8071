"""Seeded matrices that are hard for `eigh` and `svd`, and a comparison of errors with LAPACK's.

For a longer sweep, run `python tests/backends/native/random_spectra.py 200`.
"""

import random
import sys

import torch

from plait.backends.native import backend as native
from plait.ir import Type
from plait.tracing.capture import capture
from plait.transforms.simplify import simplify

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_EACH = 6  # matrices of one kind


def hard_matrices(rows, columns, dtype, is_hermitian):
    """A stack of matrices of each kind, along a first axis."""
    wide, least = torch.promote_types(dtype, torch.float64), min(rows, columns)

    def normal(rows=rows, columns=columns):
        return torch.randn(_EACH, rows, columns, dtype=wide)

    def with_values(values):
        u = torch.linalg.qr(normal(rows, least)).Q
        return u * values @ (u if is_hermitian else torch.linalg.qr(normal(columns, least)).Q).mH

    def powers(*shape):
        return 10 ** (60 * torch.rand(_EACH, *shape, dtype=torch.float64) - 30)

    r = torch.rand(_EACH, 1, least, dtype=torch.float64)
    spectra = [r, (3 * r).ceil(), 1 + 0 * r, 1 + 1e-5 * r, 1 + 1e-13 * r, r.round(), 1e-18**r]
    tiny, huge = torch.finfo(dtype).tiny * 1e3, torch.finfo(dtype).max / 1e3
    scales = [0, tiny, huge, powers(1, columns), powers(rows, 1), powers(rows, columns)]
    scales.append(torch.rand(_EACH, rows, columns) < 0.2)
    kinds = [*map(with_values, spectra), *(normal() * scale for scale in scales)]
    a = torch.stack([*kinds, 0 * normal() + 1, normal().real.round().to(wide)])
    return ((a + a.mH) / 2 if is_hermitian else a).to(dtype)


def factorise(a, form):
    """`(u, values, vh)`. `form` is "L" or "U" for `eigh`, and "reduced" or "full" for `svd`."""
    if form in ("reduced", "full"):
        return list(torch.linalg.svd(a, form == "full"))
    values, vectors = torch.linalg.eigh(a.tril() if form == "L" else a.triu(), form)
    return [vectors, values, vectors.mH]


def traced(fn, *tensors):
    """The flat graph of `fn`, which returns a list of tensors and captures none."""
    return simplify(capture(lambda *xs: (fn(*xs), None), list(tensors)).graph)


def errors(a, factors, is_hermitian):
    """For each kind of matrix, the worst residual, loss of orthogonality and error in a value."""
    wide, norm = torch.promote_types(a.dtype, torch.float64), torch.linalg.matrix_norm
    scale = a.abs().amax((-2, -1), keepdim=True).double().clamp_min(1e-307)
    a, u, values, vh = (
        a / scale,
        factors[0].to(wide),
        factors[1] / scale[..., 0],
        factors[2].to(wide),
    )
    least, size = values.shape[-1], norm(a).clamp_min(1e-300)
    residual = norm(u[..., :least] * values[..., None, :] @ vh[..., :least, :] - a) / size
    skew = sum(norm(x.mH @ x - torch.eye(x.shape[-1])) for x in (u, vh.mH))
    exact = torch.linalg.eigvalsh(a) if is_hermitian else torch.linalg.svdvals(a)
    return torch.stack([residual, skew, (values - exact).abs().amax(-1) / size]).amax(-1)


def check(form, rows, columns, dtype, target=None):
    """Assert that a kernel's errors are within ten times LAPACK's, or ten roundings."""
    is_hermitian = form in ("L", "U")
    a = hard_matrices(rows, columns, dtype, is_hermitian)
    graph = traced(lambda a: factorise(a, form), a)
    kernels = [part for part in native.parts(graph, target) if hasattr(part, "kernel_ir")]
    assert any(node.op.name == "Jacobi" for part in kernels for node in part.graph.nodes)
    got, want = native.build(graph, target)(a), factorise(a, form)
    assert list(map(Type.of, got)) == list(map(Type.of, want))
    eps = torch.finfo(dtype).eps  # LAPACK gives NaN for a few of the graded matrices
    bound = 10 * errors(a, want, is_hermitian).nan_to_num(10 * eps).clamp_min(eps)
    assert (errors(a, got, is_hermitian) <= bound).all(), (form, rows, columns, dtype)


def check_seed(seed, largest=16, target=None):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    form, (rows, columns) = (
        ("L", "reduced", "U", "full")[seed % 4],
        choices.choices(range(1, largest + 1), k=2),
    )
    check(form, rows, rows if form in ("L", "U") else columns, choices.choice(DTYPES), target)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        try:
            check_seed(seed)
        except torch.linalg.LinAlgError as error:  # LAPACK itself fails on a few of these
            print(f"seed {seed}: {error}")
