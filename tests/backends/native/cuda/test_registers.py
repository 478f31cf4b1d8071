import pytest
from backends.native.cuda.registers import measure_job


@pytest.mark.parametrize(
    "name",
    ["cluster Hessians", "Lorenz Jacobians", "elastic stress", "kinetic gradients, 2 particles"],
)
def test_a_small_example_is_one_kernel_that_stays_in_registers(name):
    kernels, usages = measure_job(name)
    assert kernels == 1 and [usage.stack_bytes for usage in usages] == [0, 0]


@pytest.mark.parametrize("name", ["spline tables", "LSTM gradients", "private step"])
def test_a_benchmark_is_right_and_assembles(name):
    assert all(0 < usage.registers <= 255 for usage in measure_job(name).usages)
