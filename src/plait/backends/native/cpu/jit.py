"""Compiling LLVM IR to object code, and loading object code as a function, inside this process."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.target import Target, host
from plait.ir.threads import new_lock

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_lock = new_lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def _llvm() -> Any:
    from llvmlite import binding  # slow to import, and many programs never compile

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _machine(target: Target) -> Any:
    if target.triple != host().triple:  # the other targets' code would take 10 MB of memory
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    # The text is already simplified, so no IR pass runs, and more effort here gains nothing.
    return (
        _llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(target.cpu, target.features, opt=1, reloc="pic", codemodel="small")
    )


def _parsed(text: str, target: Target, machine: Any) -> Any:
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'
    # A context of its own frees the module's constants along with it.
    module = _llvm().parse_assembly(header + text, _llvm().create_context())
    module.verify()
    return module


def assemble(text: str, target: Target) -> bytes:
    """Compile LLVM IR to object code for `target`."""
    with _lock:
        machine = _machine(target)
        module = _parsed(text, target, machine)
        # LLVM's scheduler would undo `instruction_order.py`, and spill more. Its switch is global.
        _llvm().set_option("plait", "-enable-misched=false")
        try:
            with module:
                return machine.emit_object(module)
        finally:
            _llvm().set_option("plait", "-enable-misched=true")


def link(code: bytes, target: Target) -> Callable[[bytes], int]:
    """Load object code and return its entry point. Damaged `code` would crash the process."""
    with _lock:
        llvm, machine = _llvm(), _machine(target)
        empty = llvm.parse_assembly(f'target triple = "{target.triple}"')
        # llvmlite's memory manager keeps code and constants within reach of 32-bit offsets.
        engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        function = _SIGNATURE(engine.get_function_address(ENTRY))
    function.engine = engine  # type: ignore[attr-defined]  # it owns the code's memory
    return function


def try_out() -> None:
    """Raise unless this process can compile a function and call it."""
    with _lock:
        _llvm().check_jit_execution()
    text = f"define i64 @{ENTRY}(ptr %table) {{ ret i64 7 }}"
    if link(assemble(text, host()), host())(b"") != 7:
        raise RuntimeError("its code gives a wrong result")
