"""Writing LLVM IR as text, which is many times quicker than building it from objects."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from plait.backends.native.kernel_ir import BOOL, BYTES, F32, F64, FLOATS

# An operand: a register's name, or an integer.
Operand = str | int

_INTRINSIC_SUFFIXES: dict[str, str] = {F32: "f32", F64: "f64"}


def vector(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"<{width} x {dtype}>"


def in_memory(dtype: str) -> str:
    return "i8" if dtype == BOOL else dtype


def constant(value: Any, dtype: str, width: int = 1) -> str:
    text = "0x" + struct.pack(">d", value).hex() if dtype in FLOATS else str(int(value))
    return text if width == 1 else f"splat ({dtype} {text})"


class Module:
    def __init__(self) -> None:
        self._globals: list[str] = []
        self._declared: dict[str, None] = {}
        self._names: dict[str, str] = {}

    def declare(self, declaration: str) -> None:
        self._declared[f"declare {declaration}"] = None

    def table(self, numbers: Sequence[int]) -> str:
        name = f"@table{len(self._globals)}"
        listed = ", ".join(f"i64 {number}" for number in numbers)
        self._globals.append(f"{name} = private constant [{len(numbers)} x i64] [{listed}]")
        return name

    def define(self, code: "Code", parameters: str, name: str = "", result: str = "void") -> str:
        """Add a function and return its name. Private functions with equal text are one."""
        rest = f"({parameters}) #0 {{\nentry:\n" + "\n".join(code.lines) + "\n}"
        if rest not in self._names:
            self._names[rest] = f"@{name or f'unit{len(self._names)}'}"
            self._globals.append(
                f"define {'' if name else 'internal '}{result} {self._names[rest]}{rest}"
            )
        return self._names[rest]

    def text(self) -> str:
        attributes = (
            'attributes #0 = { noinline nounwind "min-legal-vector-width"="512"'
            ' "prefer-vector-width"="512" "tune-cpu"="generic" }'
        )
        return "\n".join([*self._declared, *self._globals, attributes])


@dataclass
class Loop:
    """`values` are carried: the body replaces them, and after the loop they are the last ones."""

    index: str
    values: list[str]


class Code:
    """The body of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.block = "entry"
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def let(self, instruction: str) -> str:
        self._count += 1
        self.lines.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    # Index arithmetic, folded where the operands are known.

    def add(self, a: Operand, b: Operand) -> Operand:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self.let(f"add nsw i64 {a}, {b}")

    def sub(self, a: Operand, b: Operand) -> Operand:
        return self.add(a, -b) if isinstance(b, int) else self.let(f"sub nsw i64 {a}, {b}")

    def mul(self, a: Operand, b: Operand) -> Operand:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        if a == 0 or b == 0:
            return 0
        return a if b == 1 else b if a == 1 else self.let(f"mul nsw i64 {a}, {b}")

    def least(self, a: Operand, b: Operand) -> Operand:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.let(f"select i1 {self.compare('slt', a, b)}, i64 {a}, i64 {b}")

    def compare(self, predicate: str, a: Operand, b: Operand) -> str:
        return self.let(f"icmp {predicate} i64 {a}, {b}")

    def at(self, pointer: str, index: Operand, stride: Operand = 1) -> str:
        """`pointer` moved by `index` times `stride` bytes."""
        offset = self.mul(index, stride)
        return (
            pointer if offset == 0 else self.let(f"getelementptr i8, ptr {pointer}, i64 {offset}")
        )

    # Memory and vectors.

    def load(self, pointer: str, dtype: str, width: int = 1, aligned: bool = False) -> str:
        alignment = min(64, BYTES.get(dtype, 1) * (width if aligned else 1))
        return self.let(f"load {vector(dtype, width)}, ptr {pointer}, align {alignment}")

    def store(
        self, value: Operand, pointer: str, dtype: str, width: int = 1, aligned: bool = False
    ) -> None:
        alignment = min(64, BYTES.get(dtype, 1) * (width if aligned else 1))
        self.do(f"store {vector(dtype, width)} {value}, ptr {pointer}, align {alignment}")

    def prefetch(self, pointer: str) -> None:
        self.module.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def splat(self, value: Operand, dtype: str, width: int) -> str:
        if width == 1:
            return str(value)
        kind = vector(dtype, width)
        first = self.let(f"insertelement {kind} poison, {dtype} {value}, i64 0")
        return self.let(
            f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer"
        )

    def shuffle(self, a: str, b: str, dtype: str, width: int, picks: Sequence[int]) -> str:
        kind, listed = vector(dtype, width), ", ".join(f"i32 {pick}" for pick in picks)
        return self.let(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> <{listed}>")

    def select(self, test: str, a: str, b: str, dtype: str, width: int) -> str:
        kind = vector(dtype, width)
        return self.let(f"select {vector(BOOL, width)} {test}, {kind} {a}, {kind} {b}")

    def plus(self, a: str, b: str, dtype: str, width: int) -> str:
        op = "fadd contract" if dtype in FLOATS else "or" if dtype == BOOL else "add"
        return self.let(f"{op} {vector(dtype, width)} {a}, {b}")

    def intrinsic(self, name: str, dtype: str, width: int, *args: str) -> str:
        kind = vector(dtype, width)
        suffix = (f"v{width}" if width > 1 else "") + _INTRINSIC_SUFFIXES.get(dtype, dtype)
        self.module.declare(f"{kind} @llvm.{name}.{suffix}({', '.join([kind] * len(args))})")
        listed = ", ".join(f"{kind} {arg}" for arg in args)
        return self.let(f"call {kind} @llvm.{name}.{suffix}({listed})")

    def any(self, test: str, width: int) -> str:
        if width == 1:
            return test
        bits = self.let(f"bitcast <{width} x i1> {test} to i{width}")
        return self.let(f"icmp ne i{width} {bits}, 0")

    def clear(self, pointer: str, size: int) -> None:
        """Zero `size` bytes, and no more."""
        with self.each(size - size % 64, step=64) as offset:
            self.store("zeroinitializer", self.at(pointer, offset), "i64", 8)
        if rest := size % 64:
            self.do(f"store i{rest * 8} 0, ptr {self.at(pointer, size - rest)}, align 1")

    # Control flow.

    @contextmanager
    def when(self, test: str) -> Iterator[None]:
        then, after = self.name(), self.name()
        self.do(f"br i1 {test}, label %{then}, label %{after}")
        self.start(then)
        yield
        self.do(f"br label %{after}")
        self.start(after)

    @contextmanager
    def loop(
        self,
        stop: Operand,
        start: Operand = 0,
        step: int = 1,
        carried: Sequence[tuple[str, str]] = (),
    ) -> Iterator[Loop]:
        """A loop that runs at least once. `carried` holds pairs of a type and a first value."""
        before, head, after = self.block, self.name(), self.name()
        self.do(f"br label %{head}")
        self.start(head)
        position = len(self.lines)
        names = [f"%{self.name()}" for _ in range(len(carried) + 1)]
        loop = Loop(names[0], names[1:])
        yield loop
        following = self.let(f"add nsw i64 {loop.index}, {step}")
        self.do(f"br i1 {self.compare('slt', following, stop)}, label %{head}, label %{after}")
        self.lines[position:position] = [
            f"{name} = phi {kind} [{first}, %{before}], [{latest}, %{self.block}]"
            for name, (kind, first), latest in zip(
                names, [("i64", start), *carried], [following, *loop.values]
            )
        ]
        self.start(after)

    @contextmanager
    def each(self, stop: Operand, start: Operand = 0, step: int = 1) -> Iterator[Operand]:
        """A loop that may be empty."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop:
            if stop <= start + step:
                yield start
            else:
                with self.loop(stop, start, step) as loop:
                    yield loop.index
        else:
            with self.when(self.compare("slt", start, stop)), self.loop(stop, start, step) as loop:
                yield loop.index
