"""Telling the user's code from that of Python, PyTorch and plait."""

import functools
import os
import re
import sys
import sysconfig
from enum import Enum, auto
from types import CodeType, FunctionType
from typing import Any

import torch

from plait._torch import python_state
from plait.ir.source import is_library_file
from plait.tracing.guards.conditions import class_dict, instance_dict

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The libraries that PyTorch and plait depend on. They hold much state, and none of the user's.
_DEPENDENCY = re.compile(
    r"-packages[/\\](numpy|scipy|sympy|mpmath|networkx|llvmlite|torchgen)[/\\]"
)
# The libraries that report on a program. What they read does not reach its results.
_REPORTING = re.compile(
    r"[/\\](logging|warnings|_py_warnings|traceback|linecache|tqdm|rich|loguru|tensorboard)\b"
)


class Author(Enum):
    """Whose code a file holds, which decides whether its reads count."""

    USER = auto()  # they count. This includes installed packages
    LIBRARY = auto()  # Python, PyTorch and their dependencies: that depends on the caller
    PLAIT = auto()  # they do not count
    IGNORED = auto()  # neither its reads count, nor those of the libraries that it calls


@functools.lru_cache(maxsize=4096)
def author_of(file: str) -> Author:
    """Return whose code `file` holds."""
    if is_library_file(file) and not file.startswith(_TORCH):
        return Author.PLAIT
    is_installed = "-packages" in file
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and not is_installed
    inside = file.rpartition("-packages")[2].removeprefix(_STANDARD_LIBRARY[:-1])
    if (is_standard or is_installed) and _REPORTING.match(inside):
        return Author.IGNORED
    if file.startswith(_TORCH) and python_state.is_stateless_file(file.removeprefix(_TORCH)):
        return Author.IGNORED
    is_library = is_standard or file.startswith(_TORCH) or _DEPENDENCY.search(file)
    return Author.LIBRARY if is_library else Author.USER


def author_of_code(code: CodeType, scope: dict[str, Any]) -> Author:
    """Return whose `code` is. Generated code, such as a dataclass's, goes by its globals."""
    file = code.co_filename
    if file != "<string>":
        return author_of(file)
    return Author.IGNORED if "_tuple_new" in scope else author_of(str(scope.get("__file__", file)))


def author_of_function(function: Any) -> Author | None:
    """Return whose `function` is, or None if it is not a Python function."""
    is_function = type(function) is FunctionType
    return author_of_code(function.__code__, function.__globals__) if is_function else None


def file_of_module(module: Any) -> str:
    """Return the file of a module, or else of its package. A built-in module counts as frozen."""
    table = instance_dict(module) or {}
    name, file = str(table.get("__name__")), table.get("__file__")
    parent = sys.modules.get(name.rpartition(".")[0])
    if type(file) is str and (os.path.isabs(file) or parent is None):
        return file
    if name in sys.builtin_module_names:
        return "<frozen>"
    return "" if parent is None or parent is module else file_of_module(parent)


def file_of_class(kind: type) -> str:
    """Return the file of the module that defines a class."""
    return file_of_module(sys.modules.get(str(class_dict(kind).get("__module__"))))


def is_installed(file: str) -> bool:
    """Return whether `file` is part of Python or of a package, and not of the user's program."""
    return "-packages" in file or author_of(file) is not Author.USER


def is_plaits(kind: type) -> bool:
    """Return whether plait defines the class `kind`."""
    return str(class_dict(kind).get("__module__")).startswith("plait.")
