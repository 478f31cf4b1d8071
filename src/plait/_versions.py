"""The check of PyTorch's version. It is imported first, before any private name is touched."""

import torch

TESTED = ("2.13", "2.14")


def check_torch(version: str) -> None:
    # A warning would not do: where an internal has changed, derivatives can be silently wrong.
    if ".".join(version.split(".")[:2]) not in TESTED:
        raise ImportError(
            f"plait needs PyTorch {' or '.join(TESTED)}, but {version} is installed. It relies on "
            "PyTorch's internals, which change between versions. "
            f"Run: pip install 'torch=={TESTED[-1]}.*'"
        )


check_torch(torch.__version__)
