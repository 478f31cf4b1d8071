"""Writing LLVM IR as text, which is many times quicker than building it from objects.

Values are the text that names them, such as `%v7` or a constant, and types are LLVM's names.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from plait.backends.native.kernel_ir import BOOL, BYTES, F32, F64, FLOATS

# The text of a value, or an integer that is known at compile time.
LlvmValue = str | int

_INTRINSIC_SUFFIXES: dict[str, str] = {F32: "f32", F64: "f64"}


def vector_type(dtype: str, width: int) -> str:
    """Return the type of `width` elements, which is a scalar type if `width` is 1."""
    return dtype if width == 1 else f"<{width} x {dtype}>"


def storage_type(dtype: str) -> str:
    """Return the type that holds an element in memory. A bool takes a byte."""
    return "i8" if dtype == BOOL else dtype


def constant(value: Any, dtype: str, width: int = 1) -> str:
    """Return a constant with `value` in every lane. Floats are in hex, which is exact."""
    text = "0x" + struct.pack(">d", value).hex() if dtype in FLOATS else str(int(value))
    return text if width == 1 else f"splat ({dtype} {text})"


@lru_cache(maxsize=1024)
def _shuffle_mask(*indices: int) -> str:
    return f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"


class Module:
    """The declarations, constant tables and functions of an LLVM module."""

    # "volatile" keeps LLVM from merging loads, and spares it a search for stores to merge, which
    # takes half its time.
    volatile = "volatile "
    attributes = (
        'noinline nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        ' "tune-cpu"="generic"'
    )
    longest_unrolled_copy = 0

    def __init__(self) -> None:
        self._globals: list[str] = []
        self._declared: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self._tables: dict[str, str] = {}

    def declare(self, declaration: str) -> None:
        self._declared[f"declare {declaration}"] = None

    def add_global(self, definition: str) -> None:
        """Add a global variable, unless it is there already."""
        self._declared[definition] = None

    def table(self, numbers: Sequence[int]) -> str:
        """Add a constant array of int64, unless there is an equal one, and return its name."""
        listed = ", ".join(f"i64 {number}" for number in numbers)
        if listed not in self._tables:
            name = self._tables[listed] = f"@table{len(self._tables)}"
            # LLVM assumes 16 bytes for wide loads, but unless told so declares only 8 in PTX.
            array = f"[{len(numbers)} x i64] [{listed}], align 16"
            self._globals.append(f"{name} = private constant {array}")
        return self._tables[listed]

    def define(
        self, code: "FunctionBody", parameters: str, name: str = "", result: str = "void"
    ) -> str:
        """Add a function and return its name. Without a `name`, it is internal.

        Functions with the same text are defined only once.
        """
        rest = f"({parameters}) #0 {{\nentry:\n" + "\n".join(code.lines) + "\n}"
        if rest not in self._names:
            self._names[rest] = f"@{name or f'unit{len(self._names)}'}"
            self._globals.append(
                f"define {'' if name else 'internal '}{result} {self._names[rest]}{rest}"
            )
        return self._names[rest]

    def own_math_function(self, name: str) -> str | None:
        """Return the module's function that replaces libm's of this name, if it has no libm."""
        return None

    def text(self) -> str:
        """Return the whole module, without a target triple or data layout."""
        attributes = f"attributes #0 = {{ {self.attributes} }}"
        return "\n".join([*self._declared, *self._globals, attributes])


@dataclass
class LoopState:
    """A loop's index and its loop-carried `values`.

    The body reads `values` and replaces them with the next ones. After the loop, they are the last.
    """

    index: str
    values: list[str]


class FunctionBody:
    """Builds the body of one function. Methods append instructions, and return the result."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.block = "entry"
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def assign(self, instruction: str) -> str:
        """Append an instruction that has a result, and return the result's name."""
        self._count += 1
        self.lines.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def emit(self, instruction: str) -> None:
        """Append an instruction as it is."""
        self.lines.append(instruction)

    def start_block(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    # Index arithmetic, folded where the operands are known.

    def add(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self.assign(f"add nsw i64 {a}, {b}")

    def sub(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        return self.add(a, -b) if isinstance(b, int) else self.assign(f"sub nsw i64 {a}, {b}")

    def mul(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        if a == 0 or b == 0:
            return 0
        return a if b == 1 else b if a == 1 else self.assign(f"mul nsw i64 {a}, {b}")

    def smin(self, a: LlvmValue, b: LlvmValue) -> LlvmValue:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.assign(f"select i1 {self.compare('slt', a, b)}, i64 {a}, i64 {b}")

    def compare(self, predicate: str, a: LlvmValue, b: LlvmValue) -> str:
        """Compare two int64 values by one of LLVM's `icmp` predicates."""
        return self.assign(f"icmp {predicate} i64 {a}, {b}")

    def unravel(self, index: LlvmValue, lengths: Sequence[int]) -> list[LlvmValue]:
        """Return the position along each axis, for an index into a row-major array."""
        positions: list[LlvmValue] = []
        position: LlvmValue
        for length in lengths[:0:-1]:
            if isinstance(index, int):
                index, position = divmod(index, length)
            else:  # a GPU divides 32-bit numbers much faster
                narrow = self.assign(f"trunc i64 {index} to i32")
                parts = [self.assign(f"{op} i32 {narrow}, {length}") for op in ("udiv", "urem")]
                index, position = (self.assign(f"zext i32 {x} to i64") for x in parts)
            positions.append(position)
        return [index, *positions[::-1]][: len(lengths)]

    def gep(self, pointer: str, index: LlvmValue, stride: LlvmValue = 1) -> str:
        """Return `pointer` advanced by `index * stride` bytes."""
        offset = self.mul(index, stride)
        return (
            pointer
            if offset == 0
            else self.assign(f"getelementptr i8, ptr {pointer}, i64 {offset}")
        )

    # Memory and vectors.

    def load(self, pointer: str, dtype: str, width: int = 1, aligned: bool = False) -> str:
        alignment = min(64, BYTES.get(dtype, 1) * (width if aligned else 1))
        return self.assign(f"load {vector_type(dtype, width)}, ptr {pointer}, align {alignment}")

    def store(
        self, value: LlvmValue, pointer: str, dtype: str, width: int = 1, aligned: bool = False
    ) -> None:
        alignment = min(64, BYTES.get(dtype, 1) * (width if aligned else 1))
        self.emit(f"store {vector_type(dtype, width)} {value}, ptr {pointer}, align {alignment}")

    def prefetch(self, pointer: str) -> None:
        self.module.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.emit(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def splat(self, value: LlvmValue, dtype: str, width: int) -> str:
        if width == 1:
            return str(value)
        kind = vector_type(dtype, width)
        first = self.assign(f"insertelement {kind} poison, {dtype} {value}, i64 0")
        return self.assign(
            f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer"
        )

    def shuffle(self, a: str, b: str, dtype: str, width: int, indices: Sequence[int]) -> str:
        """Return the elements at `indices` of the two vectors joined, each `width` long."""
        kind = vector_type(dtype, width)
        return self.assign(f"shufflevector {kind} {a}, {kind} {b}, {_shuffle_mask(*indices)}")

    def select(self, test: str, a: str, b: str, dtype: str, width: int) -> str:
        kind = vector_type(dtype, width)
        return self.assign(f"select {vector_type(BOOL, width)} {test}, {kind} {a}, {kind} {b}")

    def add_elements(self, a: str, b: str, dtype: str, width: int) -> str:
        """Add two vectors or scalars of any element type. For bools, that is `or`."""
        op = "fadd contract" if dtype in FLOATS else "or" if dtype == BOOL else "add"
        return self.assign(f"{op} {vector_type(dtype, width)} {a}, {b}")

    def intrinsic(self, name: str, dtype: str, width: int, *args: str) -> str:
        """Call `llvm.<name>`, whose arguments and result all have one type."""
        kind = vector_type(dtype, width)
        suffix = (f"v{width}" if width > 1 else "") + _INTRINSIC_SUFFIXES.get(dtype, dtype)
        self.module.declare(f"{kind} @llvm.{name}.{suffix}({', '.join([kind] * len(args))})")
        listed = ", ".join(f"{kind} {arg}" for arg in args)
        return self.assign(f"call {kind} @llvm.{name}.{suffix}({listed})")

    def any(self, test: str, width: int) -> str:
        """Return whether any lane of `test` is true."""
        if width == 1:
            return test
        bits = self.assign(f"bitcast <{width} x i1> {test} to i{width}")
        return self.assign(f"icmp ne i{width} {bits}, 0")

    def clear(self, pointer: str, size: int) -> None:
        """Zero exactly `size` bytes."""
        with self.for_range(size - size % 64, step=64) as offset:
            self.store("zeroinitializer", self.gep(pointer, offset), "i64", 8)
        if rest := size % 64:
            self.emit(f"store i{rest * 8} 0, ptr {self.gep(pointer, size - rest)}, align 1")

    # Control flow.

    @contextmanager
    def shared(
        self, pointers: Sequence[str], integers: Sequence[LlvmValue] = ()
    ) -> Iterator[tuple["FunctionBody", list[str], list[LlvmValue]]]:
        """Make the `with` block a function of its own, and call it with these arguments.

        It yields that function's body and its names for the arguments. Known integers stay
        constants. Equal functions are compiled once.
        """
        body = FunctionBody(self.module)
        names = [f"%p{i}" for i in range(len(pointers))]
        numbers = [n if isinstance(n, int) else f"%n{i}" for i, n in enumerate(integers)]
        yield body, names, numbers
        body.emit("ret void")
        parameters, arguments = (
            ", ".join([f"ptr {x}" for x in xs] + [f"i64 {n}" for n in ns if isinstance(n, str)])
            for xs, ns in ((names, numbers), (pointers, integers))
        )
        self.emit(f"call void {self.module.define(body, parameters)}({arguments})")

    @contextmanager
    def if_then(self, test: str) -> Iterator[None]:
        """Make the instructions of the `with` block conditional on `test`."""
        then, after = self.new_name(), self.new_name()
        self.emit(f"br i1 {test}, label %{then}, label %{after}")
        self.start_block(then)
        yield
        self.emit(f"br label %{after}")
        self.start_block(after)

    @contextmanager
    def loop(
        self,
        stop: LlvmValue,
        start: LlvmValue = 0,
        step: int = 1,
        carried: Sequence[tuple[str, str]] = (),
    ) -> Iterator[LoopState]:
        """Make the `with` block a loop that runs at least once.

        `carried` holds the type and the first value of each loop-carried variable.
        """
        before, head, after = self.block, self.new_name(), self.new_name()
        self.emit(f"br label %{head}")
        self.start_block(head)
        position = len(self.lines)
        names = [f"%{self.new_name()}" for _ in range(len(carried) + 1)]
        loop = LoopState(names[0], names[1:])
        yield loop
        following = self.assign(f"add nsw i64 {loop.index}, {step}")
        self.emit(f"br i1 {self.compare('slt', following, stop)}, label %{head}, label %{after}")
        self.lines[position:position] = [
            f"{name} = phi {kind} [{first}, %{before}], [{latest}, %{self.block}]"
            for name, (kind, first), latest in zip(
                names, [("i64", start), *carried], [following, *loop.values]
            )
        ]
        self.start_block(after)

    def each_element(self, count: int) -> Iterator[LlvmValue]:
        """Yield the positions of a copy: as a loop's index, or one by one if it is short."""
        if count <= self.module.longest_unrolled_copy:
            yield from range(count)
        else:
            with self.for_range(count) as i:
                yield i

    @contextmanager
    def for_range(
        self, stop: LlvmValue, start: LlvmValue = 0, step: int = 1
    ) -> Iterator[LlvmValue]:
        """Make the `with` block a loop that may run no times, and yield its index.

        If it is known to run exactly once, no loop is written.
        """
        if isinstance(start, int) and isinstance(stop, int) and start < stop:
            if stop <= start + step:
                yield start
            else:
                with self.loop(stop, start, step) as loop:
                    yield loop.index
        else:
            with (
                self.if_then(self.compare("slt", start, stop)),
                self.loop(stop, start, step) as loop,
            ):
                yield loop.index
