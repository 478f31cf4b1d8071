"""The architecture's rules about who may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import plait

PACKAGE = Path(plait.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
# Imports point to the right only. Everything that is not listed is the top level.
LAYERS = ["top", "tracing", "backends", "transforms", "ops", "ir", "_torch"]
BORROWED_TRANSFORMS = ("torch.func", "torch._functorch", "torch.vmap", "functorch", "torch._dynamo")


def layer(module):
    room = module.removeprefix("plait").lstrip(".").partition(".")[0]
    return LAYERS.index(room) if room in LAYERS else 0


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def dotted_names(path):
    """What a module imports, and the attribute chains that it spells out."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def offences(is_offence, exempt=()):
    return [
        (module, name)
        for path in MODULES
        if not within(module := name_of(path), exempt)
        for name in dotted_names(path)
        if is_offence(module, name)
    ]


def test_imports_point_down():
    assert not offences(
        lambda module, name: within(name, ["plait"]) and layer(name) < layer(module)
    )


def test_private_pytorch_names_stand_in_one_module():
    def is_private(module, name):
        parts = name.partition("(")[0].split(".")
        return parts[0] == "torch" and any(p[0] == "_" and not p.endswith("__") for p in parts)

    assert not offences(is_private, exempt=["plait._torch"])


def test_no_transform_is_handed_to_pytorch():
    def is_borrowed(module, name):
        # `frames` adds a graph that plait has already transformed to one of Dynamo's.
        is_delivery = module == "plait._torch.frames" and within(name, ["torch._dynamo"])
        return within(name, BORROWED_TRANSFORMS) and not is_delivery

    # `compat` names them in order to replace them.
    assert not offences(is_borrowed, exempt=["plait.compat"])


def test_layers_are_told_apart():
    assert layer("plait.api.trees") == layer("plait") < layer("plait.ops.base") < layer("plait.ir")


@pytest.mark.parametrize("heavy", ["torch._dynamo", "llvmlite"])
def test_a_plain_transform_loads_no_compiler(heavy):
    program = (
        "import sys, torch, plait\n"
        "net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())\n"
        "plait.vmap(plait.hessian(lambda x: net(x).sum()))(torch.ones(3, 2))\n"
        f"sys.exit({heavy!r} in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_compiling_a_large_sum_loads_no_algebra_system():
    program = (
        "import sys, torch, plait\n"
        "total = plait.compile(lambda x: x.sum(0))(torch.ones(3000, 3000))\n"
        "sys.exit('sympy' in sys.modules or total.tolist() != [3000] * 3000)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
