"""Programs written for torch.func and functorch run on plait."""

import importlib
import subprocess
import sys

import pytest
import torch
from oracles import check

import plait
from plait import aot, compat

NAMES = [
    ("torch", "vmap", plait.vmap),
    ("torch", "cond", plait.cond),
    ("torch.func", "jacfwd", plait.jacfwd),
    ("torch.func", "functional_call", plait.functional_call),
    ("functorch", "make_fx", plait.make_fx),
    ("functorch.experimental", "chunk_vmap", plait.chunk_vmap),
    ("functorch.experimental.control_flow", "cond", plait.cond),
    ("functorch.compile", "aot_function", aot.aot_function),
    ("functorch.compile", "memory_efficient_fusion", plait.memory_efficient_fusion),
]


@pytest.fixture
def installed():
    compat.install()
    yield
    compat.uninstall()


@pytest.mark.parametrize(("path", "name", "ours"), NAMES, ids=[f"{p}.{n}" for p, n, _ in NAMES])
def test_a_name_is_replaced_and_restored(path, name, ours):
    module = importlib.import_module(path)
    original = getattr(module, name)
    compat.install()
    compat.install()
    replaced = getattr(module, name)
    compat.uninstall()
    assert replaced is ours is not original is getattr(module, name)


@pytest.mark.parametrize(
    "path", ["torch.func", "functorch", "functorch.einops", "functorch.experimental"]
)
def test_every_function_that_plait_also_has_is_replaced(installed, path):
    theirs = vars(importlib.import_module(path))
    shared = [name for name in plait.__all__ if callable(theirs.get(name))]
    assert shared
    assert [name for name in shared if not theirs[name].__module__.startswith("plait.")] == []


def test_no_name_is_added():
    paths = "torch", "torch.func", "functorch", "functorch.experimental"
    modules = [importlib.import_module(path) for path in paths]
    compat.install()  # it imports submodules, which become attributes
    compat.uninstall()
    before = [set(vars(module)) for module in modules]
    compat.install()
    during = [set(vars(module)) for module in modules]
    compat.uninstall()
    assert during == before
    own = {"associative_scan", "jacrev_and_value", "jacfwd_and_value", "jet", "tree"}
    own |= {"root", "fixed_point", "linear_solve"}
    assert own <= set(plait.__all__) - during[1]


def test_control_flow_takes_pytorchs_keywords(installed):
    from functorch.experimental import control_flow
    from torch._higher_order_ops.scan import scan

    x = torch.rand(4) + 0.1
    (doubled,) = torch.while_loop(
        cond_fn=lambda x: x.sum() < 50, body_fn=lambda x: (2 * x,), carried_inputs=(x,)
    )
    check(doubled, x * 2 ** (50 / x.sum()).log2().ceil())
    check(scan(combine_fn=lambda c, x: (c + x, c + x), init=x[0] * 0, xs=x)[1], x.cumsum(0))
    check(control_flow.map(torch.add, x, x), x[:, None] + x)


def test_torch_compile_still_works(installed):
    x = torch.randn(3)
    fn = torch.compile(lambda x: torch.func.grad(torch.sum)(x) * x.sin(), backend="aot_eager")
    check(fn(x), x.sin())


def test_functorchs_names_still_warn_that_they_are_deprecated(installed):
    import functorch

    with pytest.warns(FutureWarning, match="Please use `torch.vmap`"):
        mapped = functorch.vmap(torch.sin)
    assert repr(mapped).startswith("<plait.vmap")


def test_partitioner_serves_both_plait_and_pytorch(installed):
    from functorch import compile as names

    for wrap in names.aot_function, names.compiled_function:
        x = torch.randn(3, requires_grad=True)
        cut = names.min_cut_rematerialization_partition
        wrap(lambda x: x.sin(), names.nop, partition_fn=cut)(x).sum().backward()
        check(x.grad, x.cos())


SCRIPT = """
import sys, functorch, sibling
from torch.func import grad
print(__name__, sys.argv[1:], grad.__module__.split(".")[0], functorch.__version__)
sys.exit(3)
"""


@pytest.mark.parametrize(("folder", "target"), [("..", ["job/run.py"]), (".", ["-m", "run"])])
def test_running_a_program(tmp_path, folder, target):
    job = tmp_path / "job"
    job.mkdir()
    (job / "run.py").write_text(SCRIPT)
    (job / "sibling.py").touch()
    command = [sys.executable, "-m", "plait", *target, "--help"]
    done = subprocess.run(command, cwd=job / folder, capture_output=True, text=True)
    assert done.stdout == f"__main__ ['--help'] plait {torch.__version__}\n", done.stderr
    assert done.returncode == 3


@pytest.mark.parametrize("arguments", [[], ["-m"], ["no_such_script.py"]])
def test_bad_arguments_show_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module("plait.__main__").main(arguments)
    assert "usage:" in capsys.readouterr().err
