"""PyTorch's backward formulas, traced because the function calls `autograd.grad` itself."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check, finite_difference, loop

from plait import grad, jvp, vmap

FUNCTIONS = {
    "det": torch.det,
    "slogdet": lambda a: a.slogdet()[1],
    "slogdet_of_transpose": lambda a: a.T.slogdet()[1],
    "solve": lambda a: torch.linalg.solve(a, torch.ones(3)),
    "layer_norm": lambda a: F.layer_norm(a, (3,)),
    "activations": lambda a: F.silu(a) * F.mish(a) * F.gelu(a) * F.logsigmoid(a),
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_formulas_have_their_own_derivatives(fn):
    def slope(a, create_graph=False):
        return torch.autograd.grad(fn(a.requires_grad_()).sin().sum(), a, None, True, create_graph)[
            0
        ]

    def curvature(a):
        return torch.autograd.grad((slope(a, True) * v).sum(), a, create_graph=True)[0]

    a, v = 0.3 * torch.randn(3, 3) + torch.eye(3), torch.randn(3, 3)
    check(vmap(slope)(a.repeat(2, 1, 1)), loop(slope, [a.clone(), a.clone()]))
    check(jvp(slope, (a.clone(),), (v,))[1], curvature(a.clone()))
    third = grad(lambda a: (curvature(a) * v).sum())(a.clone())
    check(third, finite_difference(curvature, a, v, 1e-4), 1e-5)


def test_complex_svd_refuses_only_a_loss_that_depends_on_the_phase():
    def invariant(a):
        u, _, vh = torch.linalg.svd(a)
        return (u @ vh).real.sin().sum()

    a = torch.randn(3, 3, dtype=torch.complex128, requires_grad=True)
    check(grad(invariant)(a.detach()), torch.autograd.grad(invariant(a), a)[0])
    with pytest.raises(RuntimeError, match="phase"):
        grad(lambda a: torch.linalg.svd(a).U.imag.sum())(a.detach())
