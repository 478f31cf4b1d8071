"""Each main public function has an example in its docstring, and every example is right."""

import doctest

import pytest
import torch
from write_reference import MODULES

import plait

PUBLIC = {
    f"{module.__name__}.{name}": item
    for module in MODULES
    for name in module.__all__
    if callable(item := getattr(module, name))
}
# Variants and helpers of a function that has an example. Any other name needs its own.
SECONDARY = {
    "plait.FunctionalModule",
    "plait.FunctionalModuleWithBuffers",
    "plait.chunk_vmap",
    "plait.combine_state_for_ensemble",
    "plait.functional_init",
    "plait.functional_init_with_buffers",
    "plait.make_functional_with_buffers",
    "plait.memory_efficient_fusion",
    "plait.replace_all_batch_norm_modules_",
    "plait.aot.aot_module",
    "plait.aot.default_partition",
    "plait.aot.make_boxed_func",
    "plait.aot.memory_efficient_fusion",
    "plait.aot.min_cut_rematerialization_partition",
    "plait.aot.nop",
    "plait.compat.uninstall",
}


def example_of(name):
    scope = {"torch": torch, "plait": plait}
    return doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, None)


def shows_a_result(name):
    examples = example_of(name).examples
    return any(name in each.source for each in examples) and any(each.want for each in examples)


def test_each_main_function_has_an_example():
    assert {name for name in PUBLIC if not shows_a_result(name)} == SECONDARY


@pytest.mark.parametrize("name", [name for name in PUBLIC if example_of(name).examples])
def test_example_prints_what_it_shows(name):
    torch.set_default_dtype(torch.float32)
    report = []
    results = doctest.DocTestRunner(verbose=False).run(example_of(name), out=report.append)
    assert not results.failed, "".join(report)
