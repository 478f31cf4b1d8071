"""Imports every module that registers handlers or lowering rules, which fills the registries.

`plait/__init__.py` imports this module. No other module imports one only to register it.
"""

# ruff: noqa: F401

from plait.tracing import autograd
from plait.tracing.aten import (
    caught,
    determinants,
    dispatch,
    dynamic,
    layers,
    masks,
    metadata,
    overrides,
)
from plait.tracing.aten.rules import (
    activations,
    convolution,
    elementwise,
    families,
    indexing,
    layout,
    linalg,
    losses,
    normalisation,
    pooling,
    reductions,
    scattering,
)
from plait.tracing.execute import concretization
from plait.tracing.interop import collectives, operators, replicas
from plait.tracing.rng import sampling
