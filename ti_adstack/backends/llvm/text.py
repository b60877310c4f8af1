"""Writes LLVM IR as text. Pointers are typed, which every supported LLVM reads."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ti_adstack.ir.nodes import Number
from ti_adstack.ir.types import Type


class Operand(NamedTuple):
    element: str  # "float", "i32", "float*" and so on
    lanes: int  # 0 for a scalar
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    @property
    def is_all_true(self) -> bool:
        return self == constant("i1", 1, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def element_of(type: Type) -> str:
    return {32: "float", 64: "double"}[type.bits] if type.is_float else f"i{type.bits}"


def tag(element: str, lanes: int = 0) -> str:
    """The spelling of a type in the name of an intrinsic."""
    if element.endswith("*"):
        return f"{f'v{lanes}' if lanes else ''}p0{tag(element[:-1])}"
    return (f"v{lanes}" if lanes else "") + {"float": "f32", "double": "f64"}.get(element, element)


def constant(element: str, number: Number, lanes: int = 0) -> Operand:
    if element in ("float", "double"):
        name = "0x" + struct.pack(">d", number).hex()
    else:
        half = 2 ** (int(element[1:]) - 1)
        name = str((int(number) + half) % (2 * half) - half)
    if lanes:
        is_zero = name in ("0", "0x" + "0" * 16)
        name = "zeroinitializer" if is_zero else f"<{', '.join([f'{element} {name}'] * lanes)}>"
    return Operand(element, lanes, name)


def sequence(element: str, numbers: Iterable[int]) -> Operand:
    return _sequence(element, tuple(numbers))


@functools.lru_cache(maxsize=1024)
def _sequence(element: str, numbers: tuple[int, ...]) -> Operand:
    entries = [str(constant(element, number)) for number in numbers]
    return Operand(element, len(entries), f"<{', '.join(entries)}>")


class Module:
    def __init__(self, vector_bits: int = 128) -> None:
        self.vector_bits = vector_bits  # of the processor's registers
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, Function] = {}
        self.helpers: set[str] = set()
        self.shared: dict[str, str] = {}  # the text of each function that is compiled apart, for all modules

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *map(str, self.functions.values())])


class Function:
    def __init__(self, module: Module, name: str, params: Sequence[str], attributes: str = "") -> None:
        self.module, self.name, self.attributes = module, name, attributes
        self.params = [Operand(type, 0, f"%arg{k}") for k, type in enumerate(params)]
        self.entry: list[str] = []  # allocations, and values that the whole function shares
        self.lines: list[str] = []
        self.block = "start"
        self._numbers = itertools.count()
        self._scratch: dict[tuple[str, int, int], Operand] = {}
        module.functions[name] = self

    def __str__(self) -> str:
        heading = f"define void @{self.name}({', '.join(map(str, self.params))}) {self.attributes} {{"
        return "\n".join([heading, *self.entry, "br label %start", "start:", *self.lines, "ret void", "}"])

    def fresh(self, element: str, lanes: int = 0) -> Operand:
        return Operand(element, lanes, f"%v{next(self._numbers)}")

    def value(self, element: str, lanes: int, instruction: str) -> Operand:
        result = self.fresh(element, lanes)
        self.lines.append(f"{result.name} = {instruction}")
        return result

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        lines, self.lines = self.lines, self.entry
        yield
        self.lines = lines

    # Arithmetic

    def binary(self, instruction: str, a: Operand, b: Operand | Number) -> Operand:
        b = b if isinstance(b, Operand) else constant(a.element, b, a.lanes)
        return self.value("i1" if "cmp " in instruction else a.element, a.lanes, f"{instruction} {a}, {b.name}")

    def add(self, a: Operand, b: Operand) -> Operand:
        return self.binary("fadd" if a.is_float else "add", a, b)

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.value(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def convert(self, instruction: str, a: Operand, element: str) -> Operand:
        return (
            a
            if a.element == element
            else self.value(element, a.lanes, f"{instruction} {a} to {vector_type(element, a.lanes)}")
        )

    def call(self, name: str, element: str, lanes: int, *args: Operand, flags: str = "") -> Operand:
        result = vector_type(element, lanes)
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(arg.type for arg in args)})"
        instruction = f"call {flags} {result} @{name}({', '.join(map(str, args))})"
        if element != "void":
            return self.value(element, lanes, instruction)
        self.lines.append(instruction)
        return Operand("void", 0, "")

    def call_shared(self, function: "Function", *args: Operand) -> None:
        if function.name not in self.module.shared:
            self.module.shared[function.name] = str(function.module)
        self.call(function.name, "void", 0, *args)

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        first = args[0]
        return self.call(f"llvm.{name}.{tag(first.element, first.lanes)}", first.element, first.lanes, *args)

    # Vectors

    def splat(self, a: Operand, lanes: int) -> Operand:
        if a.lanes == lanes:
            return a
        if a.is_constant:
            return Operand(a.element, lanes, f"<{', '.join([str(a)] * lanes)}>")
        single = self.value(a.element, 1, f"insertelement <1 x {a.element}> undef, {a}, i32 0")
        return self.value(
            a.element, lanes, f"shufflevector {single}, {single.type} undef, <{lanes} x i32> zeroinitializer"
        )

    def shuffle(self, a: Operand, b: Operand, picks: Iterable[int]) -> Operand:
        order = sequence("i32", picks)
        return self.value(a.element, order.lanes, f"shufflevector {a}, {b}, {order}")

    def part(self, a: Operand, start: int, count: int) -> Operand:
        return a if count == a.lanes else self.shuffle(a, a, range(start, start + count))

    def concatenate(self, vectors: Sequence[Operand]) -> Operand:
        """Their number is a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = self.concatenate(vectors[: len(vectors) // 2]), self.concatenate(vectors[len(vectors) // 2 :])
        return self.shuffle(low, high, range(2 * low.lanes))

    def or_zero(self, a: Operand, mask: Operand) -> Operand:
        return self.select(mask, self.splat(a, mask.lanes), constant(a.element, 0, mask.lanes))

    def extract(self, a: Operand, lane: Operand) -> Operand:
        return self.value(a.element, 0, f"extractelement {a}, {lane}") if a.lanes else a

    def bits(self, mask: Operand) -> Operand:
        return self.convert("zext", self.value(f"i{mask.lanes}", 0, f"bitcast {mask} to i{mask.lanes}"), "i64")

    def first_lane(self, mask: Operand) -> Operand:
        return self.intrinsic("cttz", self.bits(mask), constant("i1", 1))

    def last_lane(self, mask: Operand) -> Operand:
        return self.binary("sub", constant("i64", 63), self.intrinsic("ctlz", self.bits(mask), constant("i1", 1)))

    def any(self, mask: Operand) -> Operand:
        return self.binary("icmp ne", self.bits(mask), 0) if mask.lanes else mask

    def all(self, mask: Operand) -> Operand:
        return self.binary("icmp eq", self.bits(mask), 2**mask.lanes - 1)

    def reduce(self, operation: str, a: Operand) -> Operand:
        start = [constant(a.element, -0.0)] if a.is_float else []
        name = f"llvm.vector.reduce.{'f' * a.is_float}{operation}.{tag(a.element, a.lanes)}"
        return self.call(name, a.element, 0, *start, a, flags="reassoc" * a.is_float)

    # Memory

    def allocate(self, element: str, count: int) -> Operand:
        with self.at_entry():
            return self.value(f"{element}*", 0, f"alloca {element}, i32 {count}, align 64")

    def scratch(self, element: str, count: int, slot: int = 0) -> Operand:
        """Memory for passing arguments, which every call shares."""
        if (element, count, slot) not in self._scratch:
            self._scratch[element, count, slot] = self.allocate(element, count)
        return self._scratch[element, count, slot]

    def in_memory(self, vector: Operand, slot: int) -> Operand:
        array = self.scratch(vector.element, vector.lanes, slot)
        self.store(array, vector)
        return array

    def offset(self, pointer: Operand, index: Operand | int) -> Operand:
        if index == 0:
            return pointer
        index = index if isinstance(index, Operand) else constant("i64", index)
        return self.value(pointer.element, index.lanes, f"getelementptr {pointer.element[:-1]}, {pointer}, {index}")

    def view(self, pointer: Operand, element: str, lanes: int = 0) -> Operand:
        return self.convert("bitcast", pointer, vector_type(element, lanes) + "*")

    def load(self, pointer: Operand, lanes: int = 0) -> Operand:
        element = pointer.element[:-1]
        return self.value(
            element, lanes, f"load {vector_type(element, lanes)}, {self.view(pointer, element, lanes)}, align 1"
        )

    def store(self, pointer: Operand, a: Operand) -> None:
        self.lines.append(f"store {a}, {self.view(pointer, a.element, a.lanes)}, align 1")

    def prefetch(self, pointer: Operand) -> None:
        """For reading data, into every level of the cache."""
        self.call("llvm.prefetch.p0i8", "void", 0, self.view(pointer, "i8"), *(constant("i32", k) for k in (0, 3, 1)))

    def masked_load(self, pointer: Operand, mask: Operand) -> Operand:
        """From consecutive elements, or from a vector of pointers."""
        element, lanes = pointer.element[:-1], mask.lanes
        name, source = self._masked("gather" if pointer.lanes else "load", pointer, element, lanes)
        return self.call(name, element, lanes, source, constant("i32", 1), mask, constant(element, 0, lanes))

    def masked_store(self, pointer: Operand, a: Operand, mask: Operand) -> None:
        name, destination = self._masked("scatter" if pointer.lanes else "store", pointer, a.element, a.lanes)
        self.call(name, "void", 0, a, destination, constant("i32", 1), mask)

    def _masked(self, action: str, pointer: Operand, element: str, lanes: int) -> tuple[str, Operand]:
        data = tag(element, lanes)
        if pointer.lanes:
            return f"llvm.masked.{action}.{data}.{tag(pointer.element, lanes)}", pointer
        return f"llvm.masked.{action}.{data}.p0{data}", self.view(pointer, element, lanes)

    # Control flow

    def branch(
        self, condition: Operand, then: Callable[[], Sequence[Operand]], otherwise: Callable[[], Sequence[Operand]]
    ) -> list[Operand]:
        labels, end = [self._label(), self._label()], self._label()
        self.lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        outcomes = []
        for label, arm in zip(labels, (then, otherwise), strict=True):
            self._begin(label)
            values = arm()
            outcomes.append([(value, self.block) for value in values])
            self.lines.append(f"br label %{end}")
        self._begin(end)
        return [self.value(pair[0][0].element, pair[0][0].lanes, _phi(pair)) for pair in zip(*outcomes, strict=True)]

    def when(self, condition: Operand, then: Callable[[], object], otherwise: Callable[[], object] = tuple) -> None:
        def run(arm: Callable[[], object]) -> Sequence[Operand]:
            arm()
            return ()

        self.branch(condition, lambda: run(then), lambda: run(otherwise))

    def loop(
        self, inits: Sequence[Operand], test: Callable[..., Operand], body: Callable[..., Sequence[Operand]]
    ) -> list[Operand]:
        """`while test(*state): state = body(*state)`."""
        before, head, inside, end = self.block, self._label(), self._label(), self._label()
        self.lines.append(f"br label %{head}")
        self._begin(head)
        state, position = [self.fresh(init.element, init.lanes) for init in inits], len(self.lines)
        self.lines.append("")
        self.lines.append(f"br {test(*state)}, label %{inside}, label %{end}")
        self._begin(inside)
        steps = zip(state, inits, body(*state), strict=True)
        self.lines[position] = "\n".join(
            f"{v.name} = {_phi([(init, before), (step, self.block)])}" for v, init, step in steps
        )
        self.lines.append(f"br label %{head}")
        self._begin(end)
        return state

    def count(self, start: Operand, end: Operand, body: Callable[[Operand], object], step: int = 1) -> None:
        def trip(index: Operand) -> list[Operand]:
            body(index)
            return [self.binary("add", index, step)]

        self.loop([start], lambda index: self.binary("icmp slt", index, end), trip)

    def each_lane(self, bits: Operand, body: Callable[[Operand], object]) -> None:
        def visit(remaining: Operand) -> list[Operand]:
            body(self.intrinsic("cttz", remaining, constant("i1", 1)))
            return [self.binary("and", remaining, self.binary("sub", remaining, 1))]

        self.loop([bits], lambda remaining: self.binary("icmp ne", remaining, 0), visit)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label


def _phi(incoming: Sequence[tuple[Operand, str]]) -> str:
    return f"phi {incoming[0][0].type} {', '.join(f'[{value.name}, %{block}]' for value, block in incoming)}"
