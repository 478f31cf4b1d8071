"""Check PyTorch's version. `plait` imports this first, before it uses any private name."""

import torch

TESTED = ("2.13", "2.14")


def check_torch(version: str) -> None:
    # This is an error, not a warning: a changed internal can make derivatives silently wrong.
    if ".".join(version.split(".")[:2]) not in TESTED:
        raise ImportError(
            f"plait needs PyTorch {' or '.join(TESTED)}, but {version} is installed. It relies on "
            "PyTorch's internals, which change between versions. "
            f"Run: pip install 'torch=={TESTED[-1]}.*'"
        )


check_torch(torch.__version__)
