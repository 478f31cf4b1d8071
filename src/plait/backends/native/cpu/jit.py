"""Compiling LLVM IR to object code, and loading object code as a function, inside this process."""

import ctypes
import marshal
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from plait.backends.native.cpu.driver import ENTRY
from plait.backends.native.cpu.subroutines import split_module
from plait.backends.native.llvm.binding import llvm, lock, parsed, target_machine
from plait.backends.native.target import Target, host

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


def _machine(target: Target) -> Any:
    # The text is already simplified, so no IR pass runs, and more effort here gains nothing.
    return target_machine(target, opt=1)


def assemble(text: str, target: Target) -> bytes:
    """Compile LLVM IR for `target`. Return an object file, followed by those of its subroutines."""
    # On other targets, LLVM's loader may not let a call reach code that is far away.
    can_share = target.triple.startswith("x86_64") and "linux" in target.triple
    main, subroutines = split_module(text) if can_share else (text, {})
    files = marshal.dumps({name: _shared_file(each, target) for name, each in subroutines.items()})
    return _object_file(main, target) + files + len(files).to_bytes(8, "little")


@lru_cache(maxsize=256)
def _shared_file(text: str, target: Target) -> bytes:
    return _object_file(text, target)


def _object_file(text: str, target: Target) -> bytes:
    with lock:
        machine = _machine(target)
        module = parsed(text, target, machine)
        # LLVM's scheduler would undo `instruction_order.py`, and spill more. Its switch is global.
        llvm().set_option("plait", "-enable-misched=false")
        try:
            with module:
                return machine.emit_object(module)
        finally:
            llvm().set_option("plait", "-enable-misched=true")


def link(code: bytes, target: Target) -> Callable[[bytes], int]:
    """Load what `assemble` made and return its entry point. Damaged `code` would crash."""
    end = -8 - int.from_bytes(code[-8:], "little")
    with lock:
        engines = []
        for name, file in marshal.loads(code[end:-8]).items():
            engines.append(_shared_engine(file, target))
            llvm().add_symbol(name, engines[-1].get_function_address(name))
        engines.append(_engine(code[:end], target))
        function = _SIGNATURE(engines[-1].get_function_address(ENTRY))
    function.engines = engines  # type: ignore[attr-defined]  # they own the code's memory
    return function


def _engine(file: bytes, target: Target) -> Any:
    machine = _machine(target)
    empty = llvm().parse_assembly(f'target triple = "{target.triple}"')
    # llvmlite's memory manager keeps code and constants within reach of 32-bit offsets.
    engine = llvm().create_mcjit_compiler(empty, machine, use_lmm=True)
    engine.add_object_file(llvm().ObjectFileRef.from_data(file))
    engine.finalize_object()
    return engine


_shared_engine = lru_cache(maxsize=64)(_engine)


def try_out() -> None:
    """Raise unless this process can compile a function and call it."""
    with lock:
        llvm().check_jit_execution()
    text = f"define i64 @{ENTRY}(ptr %table) {{ ret i64 7 }}"
    if link(assemble(text, host()), host())(b"") != 7:
        raise RuntimeError("its code gives a wrong result")
