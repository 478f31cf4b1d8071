"""Calling LLVM itself, through llvmlite."""

import os
from functools import cache
from typing import Any

from plait.backends.native.target import Target, host
from plait.ir.threads import new_lock

lock = new_lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@cache
def llvm() -> Any:
    """Return `llvmlite.binding`. Hold `lock` while using it."""
    from llvmlite import binding  # slow to import, and many programs never compile

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def target_machine(target: Target, opt: int) -> Any:
    if target.triple != host().triple:  # the other targets' code would take 10 MB of memory
        llvm().initialize_all_targets()
        llvm().initialize_all_asmprinters()
    return (
        llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(target.cpu, target.features, opt=opt, reloc="pic", codemodel="small")
    )


def parsed(text: str, target: Target, machine: Any) -> Any:
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'
    # A context of its own frees the module's constants along with it.
    module = llvm().parse_assembly(header + text, llvm().create_context())
    module.verify()
    return module
