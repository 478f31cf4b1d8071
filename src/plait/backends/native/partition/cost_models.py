"""Choosing the cost model for a target."""

from functools import cache

from plait.backends.native.partition.cost import CpuCosts
from plait.backends.native.partition.gpu_cost import GpuCosts
from plait.backends.native.target import Target


@cache
def costs(target: Target) -> CpuCosts | GpuCosts:
    return GpuCosts() if target.is_gpu else CpuCosts(target)
