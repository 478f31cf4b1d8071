import pytest
import torch
from backends.native.harness import assert_matches_aten, graph_of

from plait.backends.native.cpu import compiled, jit
from plait.ops import pointwise as p
from plait.ops.contraction import matmul


@pytest.mark.usefixtures("always_fuse")
def test_kernels_with_products_of_one_shape_share_their_code():
    compiled.compiled.cache_clear()
    jit._shared_file.cache_clear()
    tensors, misses = [torch.randn(200, 32), torch.randn(32, 32) / 6], []
    for activation in p.tanh, p.exp:
        assert_matches_aten(graph_of(lambda x, w, f=activation: f(matmul(x, w)), *tensors), tensors)
        misses.append(jit._shared_file.cache_info().misses)
    assert 0 < misses[0] == misses[1]
