"""Finding what each line of a code object reads, and how it uses the value.

The analysis is conservative. Where it does not recognise an instruction, the value counts as read
in full.
"""

import dis
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Access(Enum):
    """What code does with a value that it loads."""

    ANY = auto()
    SIZE = auto()  # `len(x)`, or an array's `x.shape`
    WRITE = auto()  # `x.append(y)`, `x[k] = y`, `x += 1`, or a `next(x)` whose result is dropped
    RELOAD = auto()  # the same code has just stored the value


class Subscript(NamedTuple):
    """The use `x[key]`, with the use of its result. A `key` of `...` is computed."""

    key: Any
    use: "Use"


@dataclass(frozen=True)
class Member:
    """The use `x.name`, to load, call or assign that attribute."""

    name: str


class NameChain(NamedTuple):
    """An expression such as `self.config.name`."""

    variable: str
    attributes: tuple[str, ...]


@dataclass(frozen=True)
class Argument:
    """The use `callee(..., x, ...)`. It counts as `Access.ANY` unless the callee is known."""

    callee: NameChain
    position: int


Use = Access | Subscript | Member | Argument


Text = tuple[NameChain | str, ...]  # a string, as the parts that are formatted and joined


class Lookup(NamedTuple):
    """A `getattr(owner, name)` in any spelling. None stands for a more complex expression."""

    owner: NameChain | None
    name: Text | None  # also None where every attribute is read, as by `vars`


class LineReads(NamedTuple):
    """What one line reads. A name's kind is "attribute", "global", "cell" or "module"."""

    names: list[tuple[str, str, Use]]  # the kind, the name and the use
    lookups: list[Lookup]


class _Bytecode(NamedTuple):
    """An instruction, without the differences between Python's versions."""

    op: str
    value: Any  # for a call, whether it has keyword arguments
    pops: int | None  # known for the instructions that push one value and do not jump
    line: int
    offset: int
    is_target: bool


_OPS = {
    **dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"], "cell"),
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"], "global"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"], "attribute"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["CALL", "CALL_KW"], "call"),
    "BINARY_SUBSCR": "item",
}
_VARIABLES = ("local", "cell", "global")
_STORES = {"cell": "STORE_DEREF", "global": "STORE_GLOBAL", "attribute": "STORE_ATTR"}
_SKIPPED = {"EXTENDED_ARG", "PRECALL", "KW_NAMES", "PUSH_NULL", "NOP", "NOT_TAKEN"}
_EXPRESSIONS = (
    "BINARY_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_VALUE", "COMPARE_OP", "IS_OP", "LIST_EXTEND",
    "MAKE_FUNCTION",
)  # fmt: skip
# The methods of built-in containers and files that tell the caller nothing about the contents.
WRITING_METHODS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "flush", "insert",
    "update", "write",
})  # fmt: skip
# The attributes through which code gets at all the others.
ALL_ATTRIBUTES = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})
_GETTERS = ("__getattribute__", "__getattr__", "attrgetter", "methodcaller")
_ADD = 0  # the argument of `BINARY_OP`
_OPEN_SCOPE = frozenset({"locals", "vars", "eval", "exec"})


@lru_cache(maxsize=8192)
def reads_by_line(code: CodeType) -> dict[int, LineReads]:
    """Return what each line of `code` reads. Lines that read nothing are left out."""
    return _LineAnalysis(code).lines()


@lru_cache(maxsize=8192)
def receiver_uses(code: CodeType) -> frozenset[Use]:
    """Return the uses that a method's `code` makes of its first argument."""
    if not code.co_argcount or "super" in code.co_names:
        return frozenset([Access.ANY])
    return frozenset(_LineAnalysis(code).variable_uses(code.co_varnames[0]))


@lru_cache(maxsize=8192)
def parameter_use(code: CodeType, position: int) -> Use:
    """Return the use that `code` makes of a positional parameter, if it has only one."""
    if position >= code.co_argcount or "super" in code.co_names:
        return Access.ANY
    uses = _LineAnalysis(code).variable_uses(code.co_varnames[position])
    return uses.pop() if len(uses) == 1 else Access.ANY


@lru_cache(maxsize=8192)
def is_only_called(code: CodeType, name: str) -> bool:
    """Return whether `code` does nothing with a global but call it."""
    analysis = _LineAnalysis(code)
    loads = [i for i, step in enumerate(analysis.steps) if step[:2] == ("global", name)]
    return all(analysis.is_called(*analysis.operands(i)) for i in loads)


def last_use(use: Use) -> Use:
    """Return the use of the innermost item, after any subscripts."""
    return last_use(use.use) if isinstance(use, Subscript) else use


def format_fields(text: str) -> list[str]:
    """Return the attributes that `text.format(...)` reads, such as `rate` for `"{0.rate}"`."""
    return [name for field in re.findall(r"{[^}]*", text) for name in re.findall(r"\.(\w+)", field)]


def _instructions(code: CodeType) -> list[_Bytecode]:
    found, line, is_target, has_keywords = [], code.co_firstlineno, False, False
    for each in dis.get_instructions(code):
        line = (each.positions and each.positions.lineno) or line
        is_target |= each.is_jump_target
        has_keywords |= each.opname in ("KW_NAMES", "CALL_KW")
        if each.opname in _SKIPPED:
            continue
        name, parts = each.opname, [(each.opname, each.argval)]
        if name.count("_FAST") == 2:  # two instructions in one
            parts = list(zip(re.findall("[A-Z]+_FAST", name), each.argval))
        for name, value in parts:
            op = "local" if name.startswith("LOAD_FAST") else _OPS.get(name, name)
            op = "item" if name == "BINARY_OP" and each.argrepr == "[]" else op
            pops: int | None = None
            if op in (*_VARIABLES, "constant"):
                pops = 0
            elif op == "attribute":
                pops = 3 if name == "LOAD_SUPER_ATTR" else 1
            elif op == "call":
                pops = value + 1 + (name == "CALL_KW")
                value, has_keywords = has_keywords, False
            elif name.startswith(_EXPRESSIONS):
                pops = 1 - dis.stack_effect(each.opcode, each.arg)
            elif each.opcode in dis.hasjrel:
                op = "jump"
            found.append(_Bytecode(op, value, pops, line, each.offset, is_target))
            is_target = False
    return found


class _LineAnalysis:
    """The analysis of one code object. Instructions are referred to by their position."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.steps = code, _instructions(code)
        self.has_open_scope = not _OPEN_SCOPE.isdisjoint(code.co_names)
        bytecode: Any = dis.Bytecode(code)
        self.jumps = [(step.offset, step.value) for step in self.steps if step.op == "jump"]
        self.handlers = bytecode.exception_entries
        self.jumps += [(entry.start, entry.target) for entry in self.handlers]
        self.loads: dict[str, list[int]] = {}  # of each local variable
        self.stores: dict[str, list[int]] = {}  # of each attribute
        self.known: dict[int, Use] = {}  # the uses of values, by the instruction that pushes them
        for i, step in enumerate(self.steps):
            if step.op == "local":
                self.loads.setdefault(step.value, []).append(i)
            elif step.op == "STORE_ATTR":
                self.stores.setdefault(step.value, []).append(i)
            elif step.op == "global" and step.value in ("len", "next"):
                arguments, end = self.operands(i)
                if self.is_called(arguments, end) and len(arguments) == 1:
                    if step.value == "len":
                        self.known[end - 1] = Access.SIZE
                    elif self.op(end + 1) == "POP_TOP":
                        self.known[end - 1] = Access.WRITE
        for i, step in enumerate(self.steps):
            if step.op in (*_VARIABLES, "attribute") and self.op(i + 1) != "attribute":
                self.note_arguments(i)
        stored = (i for i, x in enumerate(self.steps) if x.op == "attribute")
        self.updates = {self.update_store(i) for i in stored if self.steps[i].value in self.stores}

    def note_arguments(self, i: int) -> None:
        """If instruction `i` pushes a function that is then called, note its arguments' uses."""
        arguments, end = self.operands(i)
        if not self.is_called(arguments, end) or self.steps[end].value:
            return
        callee = self.chain(self.span_of(i))
        if callee is not None and not any(x.is_target for x in self.steps[i + 1 : end + 1]):
            for position, span in enumerate(arguments):
                self.known.setdefault(span[-1], Argument(callee, position))

    def lines(self) -> dict[int, LineReads]:
        lines: dict[int, LineReads] = {}
        for i, step in enumerate(self.steps):
            names, lookups = self.names(i), self.lookups(i)
            if names or lookups:
                reads = lines.setdefault(step.line, LineReads([], []))
                reads.names.extend(names)
                reads.lookups.extend(lookups)
        return lines

    def variable_uses(self, name: str) -> set[Use]:
        """Return the uses of a variable, in this code and in the functions that it defines."""
        steps = enumerate(self.steps)
        loads = [i for i, x in steps if x.op in ("local", "cell") and x.value == name]
        # Python 3.13 loads a cell itself as a local, to make a closure of it.
        is_cell = name in (*self.code.co_cellvars, *self.code.co_freevars)
        uses = {self.use(i) for i in loads if not is_cell or self.op(i) == "cell"}
        for inner in self.code.co_consts:
            if isinstance(inner, CodeType) and name in inner.co_freevars:
                uses |= _LineAnalysis(inner).variable_uses(name)
        return uses | {Access.ANY} if self.has_open_scope else uses

    def op(self, i: int) -> str:
        return self.steps[i].op if 0 <= i < len(self.steps) else ""

    def is_in_try(self, i: int) -> bool:
        """Return whether an exception from instruction `i` may be caught in this code."""
        return any(entry.start <= self.steps[i].offset < entry.end for entry in self.handlers)

    def names(self, i: int) -> list[tuple[str, str, Use]]:
        """Return the names that instruction `i` reads."""
        op, value = self.steps[i][:2]
        if op == "global" and value in _OPEN_SCOPE:
            cells = [("cell", name, Access.ANY) for name in self.code.co_freevars]
            return [(op, value, Access.ANY), *cells]
        if op == "attribute" and self.steps[i - 1][:2] == ("COPY", 1):  # as in `x.count += 1`
            return [(op, value, Access.WRITE)]
        if op in _STORES:
            return [(op, value, Access.RELOAD if self.is_reload(i) else self.use(i))]
        if op == "IMPORT_NAME":
            level = self.steps[i - 2].value if self.op(i - 2) == "constant" else 0
            return [("module", "." * level + value, Access.ANY)]
        attributes: Sequence[str] = ()
        if op == "MATCH_CLASS":
            attributes = ["__match_args__", *self.steps[i - 1].value]
        elif op == "DELETE_ATTR" and self.is_in_try(i):
            attributes = [value]
        elif op == "constant" and type(value) is str and "format" in self.code.co_names:
            attributes = format_fields(value)
        return [("attribute", name, Access.ANY) for name in attributes]

    def lookups(self, i: int) -> list[Lookup]:
        """Return the attributes that instruction `i` reads by reflection."""
        op, value = self.steps[i][:2]
        if op == "attribute" and value in ALL_ATTRIBUTES:
            owner = None if self.steps[i].is_target else self.chain(self.span_of(i - 1))
            return self.dict_lookups(owner, i) if value == "__dict__" else [Lookup(owner, None)]
        is_builtin = op == "global" and value in ("getattr", "hasattr", "vars", "dir")
        if not is_builtin and not (op in ("global", "attribute") and value in _GETTERS):
            return []
        arguments, end = self.operands(i)
        if not self.is_called(arguments, end):
            return [Lookup(None, None)]
        if value in ("attrgetter", "methodcaller"):
            named = arguments if value == "attrgetter" else arguments[:1]
            return [Lookup(None, self.text(x)) for x in named]
        if not arguments:
            return []
        if value in ("vars", "dir"):
            return self.dict_lookups(self.chain(arguments[0]), end)
        owner, name = self.chain(arguments[0]), self.text(arguments[len(arguments) > 1])
        if len(arguments) == 1:  # the method is bound
            is_super = ("global", "super") in [x[:2] for x in self.steps[max(i - 3, 0) : i]]
            owner = NameChain(self.code.co_varnames[0], ()) if is_super else None
        return self.dict_lookups(owner, end) if name == ("__dict__",) else [Lookup(owner, name)]

    def dict_lookups(self, owner: NameChain | None, i: int) -> list[Lookup]:
        """Return what is read of the `__dict__` of `owner`, which instruction `i` pushes."""
        use, (above, end) = self.use(i), self.operands(i)
        if use is Access.WRITE:
            return []
        if not isinstance(use, Subscript):
            return [Lookup(owner, None)]
        if type(use.key) is str:
            return [Lookup(owner, (use.key,))]
        above = self.operands(end)[0] if self.op(end) == "attribute" else above
        return [Lookup(owner, self.text(above[0]) if above else None)]

    def span_of(self, i: int) -> range:
        """Return the instructions up to `i` that load a value and then attributes of it."""
        start = i
        while self.op(start) == "attribute":
            start -= 1
        return range(start, i + 1)

    def chain(self, span: range) -> NameChain | None:
        first, *rest = [self.steps[i] for i in span]
        if first.op in _VARIABLES and all(x.op == "attribute" and not x.is_target for x in rest):
            return NameChain(first.value, tuple(x.value for x in rest))
        return None

    def text(self, span: range) -> Text | None:
        """Return the parts of a string such as `name`, `name + "_scale"` or `f"layer{i}"`."""
        parts: list[NameChain | str] = []
        for i in span:
            op, value = self.steps[i][:2]
            last = parts[-1] if parts else None
            is_plain = op == "FORMAT_SIMPLE" or (op == "FORMAT_VALUE" and value == (None, False))
            if op in _VARIABLES or (op == "constant" and type(value) is str):
                parts.append(value if op == "constant" else NameChain(value, ()))
            elif op == "attribute" and isinstance(last, NameChain) and self.chain(self.span_of(i)):
                parts[-1] = last._replace(attributes=(*last.attributes, value))
            elif op == "BINARY_OP" and value == _ADD:
                if self.op(i + 1).startswith("FORMAT"):  # a sum of numbers, as in `f"{i + j}"`
                    return None
            elif not is_plain and op != "BUILD_STRING":
                return None
        return tuple(parts)

    def key(self, span: range) -> Any:
        """Return the string or integer that these instructions push, or `...` if it is computed."""
        op, value = self.steps[span[0]][:2]
        return value if len(span) == 1 and op == "constant" and type(value) in (str, int) else ...

    def operands(self, i: int) -> tuple[list[range], int]:
        """Return the values pushed above that of instruction `i`, and where the search stopped.

        That is the instruction that pops the value, or an earlier one that is no plain expression.
        """
        starts: list[int] = []
        end = i + 1
        while end < len(self.steps) and (pops := self.steps[end].pops) is not None:
            if pops > len(starts):
                break
            starts = starts[: len(starts) - pops + 1] if pops else [*starts, end]
            end += 1
        return list(map(range, starts, [*starts[1:], end])), end

    def is_called(self, above: list[range], end: int) -> bool:
        """Return whether a value is the function of a call, given its `operands`."""
        return self.op(end) == "call" and self.steps[end].pops == len(above) + 1

    def use(self, i: int) -> Use:
        """Return the use of the value that instruction `i` pushes."""
        if i not in self.known:
            self.known[i] = Access.ANY  # for a variable that is assigned to itself
            self.known[i] = self.find_use(i)
        return self.known[i]

    def find_use(self, i: int) -> Use:
        above, end = self.operands(i)
        op, value = self.steps[end][:2] if end < len(self.steps) else ("", "")
        if not above and op == "attribute":
            return self.method_use(end)
        if not above and op == "STORE_ATTR":
            return Member(value)
        if not above and (op, value) == ("COPY", 1) and self.op(end + 1) == "attribute":
            return Member(self.steps[end + 1].value)  # as in `x.count += 1`
        if not above and op == "STORE_FAST" and not self.has_open_scope:
            uses = {self.use(j) for j in self.loads.get(value, ())}
            use = uses.pop() if len(uses) == 1 else Access.ANY
            # A callee is looked up on the line of the load, and may be another by that of the call.
            return Access.ANY if isinstance(last_use(use), Argument) else use
        if not above and op == "CONTAINS_OP" and self.chain(span := self.span_of(i)):
            key = self.key(range(span.start - 1, span.start))
            if type(key) is str and not self.steps[span.start].is_target:  # as in `"rate" in x`
                return Subscript(key, Access.ANY)
        if len(above) != 1:
            return Access.ANY
        if op == "item":
            return Subscript(self.key(above[0]), self.use(end))
        if op == "DELETE_SUBSCR" and self.is_in_try(end):  # it tells whether the item was there
            return Subscript(self.key(above[0]), Access.ANY)
        if op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            return Access.WRITE
        if [x[:2] for x in self.steps[end : end + 2]] == [("COPY", 2)] * 2:  # as in `x[k] += 1`
            return Subscript(self.key(above[0]), Access.WRITE)
        return Access.ANY if self.update_store(i) is None else Access.WRITE

    def update_store(self, i: int) -> int | None:
        """If instruction `i` is the load in a statement like `x.n = x.n + 1`, return the store."""
        load, (above, end) = self.steps[i], self.operands(i)
        if len(above) != 1 or self.op(end) != "BINARY_OP" or load.op not in _STORES:
            return None
        store = end + 1
        if load.op == "attribute":
            target, store = self.operands(end)
            owner = None if load.is_target else self.chain(self.span_of(i - 1))
            if owner is None or len(target) != 1 or self.chain(target[0]) != owner:
                return None
        return store if self.steps[store][:2] == (_STORES[load.op], load.value) else None

    def method_use(self, i: int) -> Use:
        """Return the use of a value whose attribute instruction `i` loads."""
        name = self.steps[i].value
        if name in WRITING_METHODS:
            return Access.WRITE
        if name in ("shape", "ndim", "size", "dtype"):
            return Access.SIZE
        if name in ("get", "setdefault"):
            arguments, end = self.operands(i)
            if arguments and self.is_called(arguments, end):
                return Subscript(self.key(arguments[0]), self.use(end))
        return Member(name) if self.steps[i].pops == 1 else Access.ANY

    def is_reload(self, i: int) -> bool:
        """Return whether instruction `i` loads an `x.name` that every path to it has assigned.

        After an update, such as `x.n = x.n + 1`, the load still depends on the first value.
        """
        load, owner = self.steps[i], self.steps[i - 1]
        if load.op != "attribute" or load.is_target or owner.op not in _VARIABLES:
            return False
        for j in self.stores.get(load.value, ()):
            if j > i or self.steps[j - 1][:2] != owner[:2] or self.steps[j].is_target:
                continue
            start, end = self.steps[j].offset, load.offset
            is_skipped = any(start < to <= end and not start < at <= end for at, to in self.jumps)
            between = self.steps[j + 1 : i]
            is_rebound = any(x.op.startswith("STORE") and x.value == owner.value for x in between)
            if not is_skipped and not is_rebound and j not in self.updates:
                return True
        return False
