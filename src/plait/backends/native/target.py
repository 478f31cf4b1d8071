"""The processor that code is generated for."""

from functools import cache
from typing import NamedTuple

import torch


class Target(NamedTuple):
    """LLVM's names for a processor, and the properties of it that scheduling needs."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # vector registers
    has_fma: bool = True
    device: torch.device = torch.device("cpu")  # of the tensors that kernels take

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def accumulators(self) -> int:
        """How many registers a loop may fill with running sums. The rest hold its operands."""
        return self.registers * 3 // 4

    @property
    def converts_int64_vectors(self) -> bool:
        """Whether one instruction converts a vector between floats and 64-bit integers."""
        return self.vector_bytes == 64 or not self.triple.startswith("x86_64")


def gpu(device: torch.device) -> Target:
    """Return the target for a CUDA device, on which each thread computes one example.

    The driver compiles PTX for whichever GPU it has, so one old architecture serves all later ones.
    A thread may have 255 registers, but the fewer it takes, the more threads run at once.
    """
    return Target("nvptx64-nvidia-cuda", "sm_70", "+ptx63", 8, 64, device=device)


@cache
def host() -> Target:
    """Return the target for this machine."""
    from llvmlite import binding

    triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them
        features = binding.FeatureMap()
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features.flatten(), 16, 32)
    if features.get("avx512f"):
        return Target(triple, cpu, features.flatten(), 64, 32)
    vector_bytes = 32 if features.get("avx2") else 16
    return Target(triple, cpu, features.flatten(), vector_bytes, 16, bool(features.get("fma")))
