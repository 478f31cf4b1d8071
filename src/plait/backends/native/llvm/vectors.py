"""Vectors and arrays of vectors whose Python operators emit LLVM IR, for writing routines."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from plait.backends.native.kernel_ir import BOOL, BYTES, F32, ElementType
from plait.backends.native.llvm.arithmetic import compare
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, constant, vector_type
from plait.backends.native.scalarize.opcodes import COMPARISONS, LT, Opcode


class Vector:
    """An LLVM value of `width` lanes, with the operators of `Expr`. Its arithmetic is on floats."""

    def __init__(self, code: FunctionBody, text: str, dtype: ElementType, width: int) -> None:
        self.code, self.text, self.dtype, self.width = code, text, dtype, width
        self.kind = vector_type(dtype, width)

    def holding(self, text: str, dtype: ElementType | None = None) -> Vector:
        """Return the LLVM value `text` as a vector of this width, and by default of this type."""
        return Vector(self.code, text, dtype or self.dtype, self.width)

    def like(self, other: Vector | float) -> Vector:
        if isinstance(other, Vector):
            return other
        rounded = float(np.float32(other)) if self.dtype == F32 else other
        return self.holding(constant(rounded, self.dtype, self.width))

    def binary(self, instruction: str, other: Vector | float) -> Vector:
        """Emit an LLVM instruction with two operands of this type."""
        operands = f"{self.kind} {self.text}, {self.like(other).text}"
        return self.holding(self.code.assign(f"{instruction} {operands}"))

    def apply(self, op: Opcode, *others: Vector | float) -> Vector:
        """Emit a comparison, or an opcode that has the name of an LLVM intrinsic."""
        code, args = self.code, [self.like(x).text for x in others]
        if op in COMPARISONS:
            return self.holding(compare(code, op, self.text, args[0], self.dtype, self.width), BOOL)
        name = op.name.lower()
        return self.holding(code.intrinsic(name, self.dtype, self.width, self.text, *args))

    def where(self, a: Vector | float, b: Vector | float) -> Vector:
        typed = a if isinstance(a, Vector) else b
        assert isinstance(typed, Vector)
        choices = typed.like(a).text, typed.like(b).text
        return typed.holding(self.code.select(self.text, *choices, typed.dtype, self.width))

    def bitcast(self, dtype: ElementType) -> Vector:
        kind = vector_type(dtype, self.width)
        return self.holding(self.code.assign(f"bitcast {self.kind} {self.text} to {kind}"), dtype)

    def __add__(self, other: Vector | float) -> Vector:
        return self.binary("fadd contract", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self.binary("fsub contract", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self.binary("fmul contract", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __neg__(self) -> Vector:
        return self.holding(self.code.assign(f"fneg {self.kind} {self.text}"))

    def __abs__(self) -> Vector:
        return self.holding(self.code.intrinsic("fabs", self.dtype, self.width, self.text))

    def __lt__(self, other: Vector | float) -> Vector:
        return self.apply(LT, other)

    def __gt__(self, other: Vector | float) -> Vector:
        return self.like(other).apply(LT, self)

    def __and__(self, other: Vector | int) -> Vector:
        return self.binary("and", other)

    def __or__(self, other: Vector | int) -> Vector:
        return self.binary("or", other)


@dataclass(frozen=True)
class LaneArray:
    """Vectors of `width` lanes in memory, `pitch` bytes apart. Indexing emits a load or a store."""

    code: FunctionBody
    pointer: str
    dtype: ElementType
    width: int
    pitch: int

    def advanced(self, index: LlvmValue, stride: int = 1) -> LaneArray:
        """Return the array that starts at element `index * stride`."""
        return replace(self, pointer=self.code.gep(self.pointer, index, stride * self.pitch))

    def constant(self, value: float) -> Vector:
        return Vector(self.code, "", self.dtype, self.width).like(value)

    def _at(self, index: LlvmValue) -> str:
        alignment = min(64, BYTES[self.dtype] * self.width)
        return f"ptr {self.code.gep(self.pointer, index, self.pitch)}, align {alignment}"

    def __getitem__(self, index: LlvmValue) -> Vector:
        kind = vector_type(self.dtype, self.width)
        text = self.code.assign(f"load {self.code.module.volatile}{kind}, {self._at(index)}")
        return Vector(self.code, text, self.dtype, self.width)

    def __setitem__(self, index: LlvmValue, value: Vector) -> None:
        stored = f"{self.code.module.volatile}{value.kind} {value.text}"
        self.code.emit(f"store {stored}, {self._at(index)}")
