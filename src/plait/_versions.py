"""Check the installation. `plait` imports this first, before it uses any private name."""

import warnings

import torch

OLDEST, NEWEST = "2.11", "2.14"  # the tested versions of PyTorch


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def check_torch(version: str) -> None:
    """Raise for a version of PyTorch that is too old, and warn of one that is untested."""
    if _release(version) < _release(OLDEST):
        raise ImportError(
            f"plait needs PyTorch {OLDEST} or newer, but {version} is installed. "
            f"Run: pip install 'torch>={OLDEST}'"
        )
    if _release(version) > _release(NEWEST):
        warnings.warn(
            f"plait is untested with PyTorch {version}. It relies on PyTorch's internals, which "
            f"change between versions. If something fails, run: pip install 'torch=={NEWEST}.*'",
            stacklevel=2,
        )


check_torch(torch.__version__)
