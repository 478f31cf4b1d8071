"""The architecture's rules about who may import what."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import plait

PACKAGE = Path(plait.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
# A folder may import only the rows below its own. A module belongs to the longest matching row.
ROWS = [
    "plait",
    "plait.api",
    "plait.jit",
    "plait.tracing",
    "plait.tracing.numbers",
    "plait.tracing.interop",
    "plait.tracing.rng",
    "plait.tracing.aten",
    "plait.tracing.aten.rules",
    "plait.tracing.execute",
    "plait.tracing.guards",
    "plait.tracing.core",
    "plait.backends",
    "plait.backends.native.backend",
    "plait.backends.native.spectra",
    "plait.backends.native.devices",
    "plait.backends.native.cpu",
    "plait.backends.native.cuda",
    "plait.backends.native.launching",
    "plait.backends.native.llvm",
    "plait.backends.native.schedule",
    "plait.backends.native.partition",
    "plait.backends.native.scalarize",
    "plait.backends.native",
    "plait.backends.aten",  # every other back end falls back on it
    "plait.backends.aten_fusions",
    "plait.backends.selects",
    "plait.backends.donation",
    "plait.backends.batch_minor",
    "plait.backends.recordable",
    "plait.backends.specialization",
    "plait.backends.calls",
    "plait.transforms.sparsity",
    "plait.transforms.laplacian",
    "plait.transforms.taylor",
    "plait.transforms.solvers",
    "plait.transforms.control",
    "plait.transforms",
    "plait.transforms.rewrites",
    "plait.ops",
    "plait.ir",
    "plait._torch",
]
BORROWED_TRANSFORMS = ("torch.func", "torch._functorch", "torch.vmap", "functorch", "torch._dynamo")


def row(name):
    return ROWS.index(max((each for each in ROWS if within(name, [each])), key=len))


def name_of(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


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


def imported_modules(path):
    """The modules of plait that a module imports, also inside its functions."""
    modules = set(map(name_of, MODULES))
    names = [name for name in dotted_names(path) if within(name, ["plait"])]
    return {max((each for each in modules if within(name, [each])), key=len) for name in names}


def test_every_folder_has_a_row():
    assert {name_of(path.with_name("__init__.py")) for path in MODULES} <= set(ROWS)
    assert set(ROWS) <= set(map(name_of, MODULES))


def test_imports_point_down():
    assert not offences(lambda module, name: within(name, ["plait"]) and row(name) < row(module))


def test_no_modules_import_each_other():
    imports = {name_of(path): imported_modules(path) - {name_of(path)} for path in MODULES}
    assert "plait.ir.graph" in imports["plait.ir.builder"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle


def test_tests_have_the_shape_of_the_source():
    tests = Path(__file__).parent
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    folders.discard(Path("cuda"))  # what needs the device, from any package
    assert [folder for folder in folders if not (PACKAGE / folder).is_dir()] == []


def test_each_class_name_has_one_meaning():
    names = Counter(
        node.name.lstrip("_")
        for path in MODULES
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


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


def test_rows_are_told_apart():
    assert row("plait.api.loops") < row("plait.tracing.capture") < row("plait.tracing.core.trees")
    assert row("plait.backends.inductor") < row("plait.backends.aten.build")


@pytest.mark.parametrize("heavy", ["torch._dynamo", "llvmlite"])
def test_a_plain_transform_loads_no_compiler(heavy):
    program = (
        "import sys, torch, plait\n"
        "net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())\n"
        "plait.vmap(plait.hessian(lambda x: net(x).sum()))(torch.ones(3, 2))\n"
        f"sys.exit({heavy!r} in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_compiling_a_large_sum_or_a_remainder_loads_no_algebra_system():
    program = (
        "import sys, torch, plait\n"
        "total = plait.compile(lambda x: x.sum(0))(torch.ones(3000, 3000))\n"
        "plait.compile(lambda i, n: i % n + i // n)(torch.arange(5), torch.tensor(3))\n"
        "sys.exit('sympy' in sys.modules or total.tolist() != [3000] * 3000)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
