"""Composable function transforms for PyTorch."""

from plait import _versions, aot, compat, debug, distributed, tree  # noqa: F401  (the first checks PyTorch)
from plait.api import flex_attention, recurrent, torch_control  # noqa: F401  (they register patches)
from plait.api.associative import associative_scan
from plait.api.branches import cond, switch
from plait.api.compiling import compile, memory_efficient_fusion
from plait.api.explaining import explain
from plait.api.gradients import grad, grad_and_value, jvp, linearize, vjp
from plait.api.inspection import debug_unwrap, functionalize, make_fx
from plait.api.jacobians import hessian, jacfwd, jacfwd_and_value, jacrev, jacrev_and_value
from plait.api.jets import jet
from plait.api.loops import scan, while_loop
from plait.api.mapping import chunk_vmap, vmap
from plait.api.modules import functional_call, replace_all_batch_norm_modules_, stack_module_state
from plait.api.physics import (
    divergence,
    hessdiag,
    hvp,
    jacdiag,
    laplacian,
    sparse_hessian,
    sparse_jacobian,
    value_grad_laplacian,
)
from plait.api.rearranging import rearrange
from plait.api.solvers import fixed_point, linear_solve, root
from plait.api.stateless import (
    FunctionalModule,
    FunctionalModuleWithBuffers,
    combine_state_for_ensemble,
    functional_init,
    functional_init_with_buffers,
    make_functional,
    make_functional_with_buffers,
)
from plait.tracing import handlers  # noqa: F401  (it fills the tracer's registries)

__version__ = "0.1.0"

__all__ = [
    "FunctionalModule",
    "FunctionalModuleWithBuffers",
    "aot",
    "associative_scan",
    "chunk_vmap",
    "combine_state_for_ensemble",
    "compat",
    "compile",
    "cond",
    "debug",
    "debug_unwrap",
    "distributed",
    "divergence",
    "explain",
    "fixed_point",
    "functional_call",
    "functional_init",
    "functional_init_with_buffers",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessdiag",
    "hessian",
    "hvp",
    "jacdiag",
    "jacfwd",
    "jacfwd_and_value",
    "jacrev",
    "jacrev_and_value",
    "jet",
    "jvp",
    "laplacian",
    "linear_solve",
    "linearize",
    "make_functional",
    "make_functional_with_buffers",
    "make_fx",
    "memory_efficient_fusion",
    "rearrange",
    "replace_all_batch_norm_modules_",
    "root",
    "scan",
    "sparse_hessian",
    "sparse_jacobian",
    "stack_module_state",
    "switch",
    "tree",
    "value_grad_laplacian",
    "vjp",
    "vmap",
    "while_loop",
]
