"""Importing this installs the pretend device, as `pytest -p pretend_cuda.plugin` does.

Inductor needs Triton for CUDA, so plait's ATen back end stands in for it on graphs that use the
device. Lane kernels get the stand-in for the driver.
"""

import stand_in_driver
import torch

import pretend_cuda
from plait.backends import aten, inductor

pretend_cuda.install()
_installation = stand_in_driver.installed(on_wait=torch.cuda.synchronize)
_installation.__enter__()
build_with_inductor = inductor.build


def build(graph):
    on_device = any(x.type.device.type == "cuda" for x in (*graph.inputs, *graph.outputs))
    return aten.build(graph) if on_device else build_with_inductor(graph)


inductor.build = build
