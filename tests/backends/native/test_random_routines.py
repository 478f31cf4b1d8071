import pytest
from backends.native.random_routines import check_seed


@pytest.mark.usefixtures("always_fuse")
@pytest.mark.parametrize("seed", range(6))
def test_routines_among_other_ops_agree_with_aten(seed):
    check_seed(seed)
