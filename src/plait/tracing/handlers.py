"""Imports every module that registers handlers or lowering rules, which fills the registries.

`plait/__init__.py` imports this module. No other module of `tracing` imports one only to register
it, so registration causes no import cycle.
"""

# ruff: noqa: F401

from plait.tracing import autograd, observers
from plait.tracing.aten import (
    assertions,
    attention,
    boolean_ops,
    cuda_operators,
    determinants,
    dispatch,
    dynamic_shapes,
    encoder,
    fused_optimizers,
    integers,
    layers,
    linalg_errors,
    metadata,
    overrides,
    resampling,
    size_overrides,
    size_products,
    sparse_rules,
)
from plait.tracing.aten.rules import (
    activations,
    batching,
    convolution,
    elementwise,
    grid_sampling,
    indexing,
    layout,
    linalg,
    losses,
    matrix_functions,
    normalisation,
    order,
    pooling,
    preconditions,
    reductions,
    scattering,
)
from plait.tracing.interop import collectives, custom_ops, data_parallel, sync_batch_norm
from plait.tracing.rng import sampling
