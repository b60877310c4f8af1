"""Updates of elements that other threads may be updating too, for all the lanes at once."""

import math
from collections.abc import Callable

from ti_adstack.backends.llvm import arithmetic
from ti_adstack.backends.llvm.access import Address, offsets
from ti_adstack.backends.llvm.rows import Columns
from ti_adstack.backends.llvm.text import Function, Operand, constant, sequence, tag
from ti_adstack.ir.nodes import Number
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import Type


def add(f: Function, address: Address, columns: Columns) -> None:
    for position, term in columns.items():
        value = f.convert("fpext", term, address.base.element[:-1])
        _add(f, address._replace(base=f.offset(address.base, position)), value)


def _add(f: Function, address: Address, value: Operand) -> None:
    base, _, stride, mask, _ = address
    if mask is None or stride == 0:
        total = f.reduce("add", f.or_zero(value, mask)) if mask else value
        _instruction(f, "fadd" if value.is_float else "add", address.pointer(f), total)
    elif value.is_float:
        f.module.helpers.add("scatter")
        arrays = f.in_memory(offsets(f, address), 0), f.in_memory(f.splat(value, mask.lanes), 1)
        name = f"adstack_scatter_atomic_add_{tag(value.element)}_{address.offset.element}"
        f.call(name, "void", 0, base, *arrays, f.bits(mask))
    else:
        _lane_by_lane(f, address, value, lambda pointer, term: _instruction(f, "add", pointer, term))


def update(
    f: Function, address: Address, value: Operand, operation: Operator, type: Type, is_alone: Operand
) -> Operand:
    """The old values."""

    def combine(old: Operand, operand: Operand) -> Operand:
        return operand if operation is Operator.EXCHANGE else arithmetic.apply(f, operation, type, [old, operand])

    def plainly(pointer: Operand, operand: Operand) -> Operand:
        old = f.load(pointer)
        f.store(pointer, combine(old, operand))
        return old

    def atomically(pointer: Operand, operand: Operand) -> Operand:
        if operation in (Operator.MUL, Operator.MIN, Operator.MAX):
            return _compare_and_swap(f, pointer, type, lambda old: combine(old, operand))
        name = "xchg" if operation is Operator.EXCHANGE else "f" * type.is_float + operation
        return _instruction(f, name, pointer, operand)

    def one(pointer: Operand, operand: Operand) -> Operand:
        return f.branch(is_alone, lambda: [plainly(pointer, operand)], lambda: [atomically(pointer, operand)])[0]

    mask, neutral = address.mask, _neutral(operation, type)
    if mask is None:
        return one(address.pointer(f), value)
    if address.stride != 0 or neutral is None:
        return _lane_by_lane(f, address, value, one)
    # The lanes share the element, so they make one update, and each sees it as the lanes before it would have left it.
    lanes, nothing = mask.lanes, constant(value.element, neutral, mask.lanes)
    so_far = f.select(mask, f.splat(value, lanes), nothing)
    for distance in (2**k for k in range(lanes.bit_length() - 1)):
        so_far = combine(f.shuffle(nothing, so_far, range(lanes - distance, 2 * lanes - distance)), so_far)
    old = f.splat(one(address.pointer(f), f.extract(so_far, constant("i32", lanes - 1))), lanes)
    is_first = f.binary("icmp eq", sequence("i64", range(lanes)), f.splat(f.first_lane(mask), lanes))
    return f.select(is_first, old, combine(old, f.shuffle(nothing, so_far, range(lanes - 1, 2 * lanes - 1))))


def _neutral(operation: Operator, type: Type) -> Number | None:
    """The operand that changes nothing, of the operations whose result does not depend on grouping."""
    if type.is_float:
        return {Operator.MIN: math.inf, Operator.MAX: -math.inf}.get(operation)
    if type.bits == 1:
        return None
    low, high = type.range
    return {Operator.MIN: high, Operator.MAX: low, Operator.MUL: 1, Operator.AND: -1, Operator.EXCHANGE: None}.get(
        operation, 0
    )


def _instruction(f: Function, operation: str, pointer: Operand, operand: Operand) -> Operand:
    return f.value(operand.element, 0, f"atomicrmw {operation} {pointer}, {operand} monotonic")


def _compare_and_swap(f: Function, pointer: Operand, type: Type, function: Callable[[Operand], Operand]) -> Operand:
    """An update that changes nothing writes nothing, which is how most minima and maxima end."""
    element, word = pointer.element[:-1], f"i{8 * type.size}"
    pointer = f.view(pointer, word)

    def attempt(expected: Operand, _: Operand) -> list[Operand]:
        new = f.convert("bitcast", function(f.convert("bitcast", expected, element)), word)

        def swap() -> list[Operand]:
            outcome = f.value(f"{{{word}, i1}}", 0, f"cmpxchg {pointer}, {expected}, {new} monotonic monotonic")
            return [f.value(part, 0, f"extractvalue {outcome}, {k}") for k, part in enumerate((word, "i1"))]

        return f.branch(f.binary("icmp ne", new, expected), swap, lambda: [expected, constant("i1", 1)])

    first = f.value(word, 0, f"load atomic {word}, {pointer} monotonic, align {type.size}")
    old, _ = f.loop([first, constant("i1", 0)], lambda _, done: f.binary("xor", done, 1), attempt)
    return f.convert("bitcast", old, element)


def _lane_by_lane(f: Function, address: Address, value: Operand, act: Callable[[Operand, Operand], Operand]) -> Operand:
    assert address.mask
    where, values = f.in_memory(offsets(f, address), 0), f.in_memory(f.splat(value, address.mask.lanes), 1)

    def visit(lane: Operand) -> None:
        slot = f.offset(values, lane)
        f.store(slot, act(f.offset(address.base, f.load(f.offset(where, lane))), f.load(slot)))

    f.each_lane(f.bits(address.mask), visit)
    return f.load(values, address.mask.lanes)
