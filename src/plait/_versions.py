"""The check of PyTorch's version. It is imported first, before any private name is touched."""

import torch

TESTED = "2.13"


def check_torch(version: str) -> None:
    # A warning would not do: where an internal has changed, derivatives can be silently wrong.
    if ".".join(version.split(".")[:2]) != TESTED:
        raise ImportError(
            f"plait needs PyTorch {TESTED}, but {version} is installed. It relies on PyTorch's "
            f"internals, which change between versions. Run: pip install 'torch=={TESTED}.*'"
        )


check_torch(torch.__version__)
