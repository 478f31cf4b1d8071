"""The keys under which compiled kernels are stored on disk."""

import hashlib
from functools import cache
from pathlib import Path

import llvmlite

from plait.backends import native
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.scalarize.registry import SCALARIZATION_RULES
from plait.backends.native.target import Target

_SOURCE = Path(native.__file__).parent


def cache_key(kernel_ir: object, target: Target) -> str:
    """Return a key that changes with the kernel, the processor and the compiler."""
    return hashlib.sha256(repr((_compiler_version(), target, kernel_ir)).encode()).hexdigest()


def has_only_own_rules(kernel_ir: KernelIR) -> bool:
    """Return whether `_compiler_version` covers the source of every rule that the kernel uses.

    If not, the kernel must stay off the disk, where an edit of the rule would leave it stale.
    """
    rules = {
        SCALARIZATION_RULES[instruction.kind].function for instruction in kernel_ir.instructions
    }
    return all(Path(rule.__code__.co_filename).is_relative_to(_SOURCE) for rule in rules)


@cache
def _compiler_version() -> str:
    """Return a hash of llvmlite's version and of every source file of the native back end."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(_SOURCE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
