"""Composable function transforms for PyTorch."""

from plait.api.compiling import compile, memory_efficient_fusion
from plait.api.gradients import grad, grad_and_value, jvp, vjp
from plait.api.jacobians import hessian, jacfwd, jacrev
from plait.api.mapping import vmap
from plait.api.modules import FunctionalModule, functional_call, make_functional
from plait.api.physics import laplacian, value_grad_laplacian

__version__ = "0.1.0"

__all__ = [
    "FunctionalModule",
    "compile",
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "laplacian",
    "make_functional",
    "memory_efficient_fusion",
    "value_grad_laplacian",
    "vjp",
    "vmap",
]
