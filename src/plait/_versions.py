"""The check of PyTorch's version. It is imported first, before any private name is touched."""

import re
import warnings

import torch

TESTED = ((2, 13),)


def check_torch(version: str) -> None:
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if found in TESTED:
        return
    names = " and ".join(f"{major}.{minor}" for major, minor in TESTED)
    major, minor = TESTED[-1]
    message = (
        f"plait is tested with PyTorch {names}, but {version} is installed. plait relies on "
        f"PyTorch's internals, which change. Install a tested one: "
        f"pip install 'torch=={major}.{minor}.*'"
    )
    if found < TESTED[0]:
        raise ImportError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)


check_torch(torch.__version__)
