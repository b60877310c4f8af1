"""Loads, stores and atomics for all the lanes at once. A lane that is masked off touches no memory."""

from collections.abc import Callable
from typing import NamedTuple

from ti_adstack.backends.llvm import arithmetic
from ti_adstack.backends.llvm.lanes import WIDEST_STRIDE
from ti_adstack.backends.llvm.text import Function, Operand, constant, sequence, tag
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import Type

_CACHE_LINE, _PREFETCH_DISTANCE = 64, 1024  # bytes


class Address(NamedTuple):
    base: Operand
    offset: Operand  # a vector, or that of lane 0
    stride: int | None  # between lanes; None if `offset` is a vector
    mask: Operand | None  # None outside vector code; never empty

    @property
    def is_contiguous(self) -> bool:
        return self.stride is not None and 0 < self.stride <= WIDEST_STRIDE


def offsets(f: Function, address: Address) -> Operand:
    assert address.mask
    if address.stride is None:
        return address.offset
    steps = sequence(address.offset.element, (lane * address.stride for lane in range(address.mask.lanes)))
    return f.binary("add", f.splat(address.offset, address.mask.lanes), steps)


def _spread(f: Function, vector: Operand, stride: int) -> Operand:
    """The lanes `stride` apart, with zeros between."""
    if stride == 1:
        return vector
    picks = (k // stride if k % stride == 0 else vector.lanes for k in range(vector.lanes * stride))
    return f.shuffle(vector, constant(vector.element, 0, vector.lanes), picks)


def prefetch(f: Function, address: Address, element_size: int) -> None:
    """The hardware's own prefetching starts anew at each page, which leaves it behind on several streams at once."""
    assert address.mask and address.stride
    for line in range(0, address.mask.lanes * address.stride * element_size, _CACHE_LINE):
        f.prefetch(f.offset(f.offset(address.base, address.offset), (_PREFETCH_DISTANCE + line) // element_size))


def load(f: Function, address: Address) -> Operand:
    base, offset, stride, mask = address
    if mask is None or stride == 0:
        return f.load(f.offset(base, offset))
    if not (stride and address.is_contiguous):
        return f.masked_load(f.offset(base, offsets(f, address)), mask)
    wide = f.masked_load(f.offset(base, offset), _spread(f, mask, stride))
    return wide if stride == 1 else f.shuffle(wide, wide, range(0, wide.lanes, stride))


def store(f: Function, address: Address, value: Operand) -> None:
    base, offset, stride, mask = address
    if mask is None or stride == 0:
        if mask and value.lanes:
            value = f.extract(
                value, f.binary("sub", constant("i64", 63), f.intrinsic("ctlz", f.bits(mask), constant("i1", 0)))
            )
        f.store(f.offset(base, offset), value)
    elif stride and address.is_contiguous:
        f.masked_store(f.offset(base, offset), _spread(f, f.splat(value, mask.lanes), stride), _spread(f, mask, stride))
    else:
        f.masked_store(f.offset(base, offsets(f, address)), f.splat(value, mask.lanes), mask)


def sum_of_lanes(f: Function, value: Operand, mask: Operand | None) -> Operand:
    if mask is None:
        return value
    return f.reduce("add", f.select(mask, f.splat(value, mask.lanes), constant(value.element, 0, mask.lanes)))


def add(f: Function, address: Address, value: Operand) -> None:
    """No other thread interferes, but lanes may share an element."""
    base, offset, stride, mask = address
    instruction = "fadd" if value.is_float else "add"
    if mask is None or stride == 0:
        pointer = f.offset(base, offset)
        f.store(pointer, f.binary(instruction, f.load(pointer), sum_of_lanes(f, value, mask)))
    elif stride and address.is_contiguous:
        pointer, wide_mask = f.offset(base, offset), _spread(f, mask, stride)
        total = f.binary(instruction, f.masked_load(pointer, wide_mask), _spread(f, f.splat(value, mask.lanes), stride))
        f.masked_store(pointer, total, wide_mask)
    elif value.is_float:
        _scatter(f, "scatter_add", address, value)
    else:
        _each_lane(f, address, value, lambda pointer, term: _atomic(f, "add", pointer, term))


def add_atomically(f: Function, address: Address, value: Operand) -> None:
    base, offset, stride, mask = address
    if mask is None or stride == 0:
        _atomic(f, "fadd" if value.is_float else "add", f.offset(base, offset), sum_of_lanes(f, value, mask))
    elif value.is_float:
        _scatter(f, "scatter_atomic_add", address, value)
    else:
        _each_lane(f, address, value, lambda pointer, term: _atomic(f, "add", pointer, term))


def update_atomically(f: Function, address: Address, value: Operand, operation: Operator, type: Type) -> Operand:
    """The old values."""

    def update(pointer: Operand, operand: Operand) -> Operand:
        if operation in (Operator.EXCHANGE, Operator.ADD) or (operation is not Operator.MUL and not type.is_float):
            prefix = "f" if type.is_float else "u" * (not type.is_signed and operation in (Operator.MIN, Operator.MAX))
            return _atomic(f, "xchg" if operation is Operator.EXCHANGE else prefix + operation, pointer, operand)
        return _compare_and_swap(f, pointer, type, lambda old: arithmetic.apply(f, operation, type, [old, operand]))

    return (
        _each_lane(f, address, value, update) if address.mask else update(f.offset(address.base, address.offset), value)
    )


def _atomic(f: Function, operation: str, pointer: Operand, operand: Operand) -> Operand:
    return f.value(operand.element, 0, f"atomicrmw {operation} {pointer}, {operand} monotonic")


def _compare_and_swap(f: Function, pointer: Operand, type: Type, function: Callable[[Operand], Operand]) -> Operand:
    element, word = pointer.element[:-1], f"i{type.bits}"
    pointer = f.view(pointer, word)

    def attempt(expected: Operand, _: Operand) -> list[Operand]:
        new = f.convert("bitcast", function(f.convert("bitcast", expected, element)), word)
        outcome = f.value(f"{{{word}, i1}}", 0, f"cmpxchg {pointer}, {expected}, {new} monotonic monotonic")
        return [f.value(part, 0, f"extractvalue {outcome}, {k}") for k, part in enumerate((word, "i1"))]

    old, _ = f.loop([f.load(pointer), constant("i1", 0)], lambda _, done: f.binary("xor", done, 1), attempt)
    return f.convert("bitcast", old, element)


def _in_memory(f: Function, vector: Operand, slot: int) -> Operand:
    array = f.scratch(vector.element, vector.lanes, slot)
    f.store(array, vector)
    return array


def _scatter(f: Function, name: str, address: Address, value: Operand) -> None:
    assert address.mask
    f.module.helpers.add("scatter")
    arrays = [
        _in_memory(f, vector, slot)
        for slot, vector in enumerate((offsets(f, address), f.splat(value, address.mask.lanes)))
    ]
    f.call(
        f"adstack_{name}_{tag(value.element)}_{address.offset.element}",
        "void",
        0,
        address.base,
        *arrays,
        f.bits(address.mask),
    )


def _each_lane(f: Function, address: Address, value: Operand, act: Callable[[Operand, Operand], Operand]) -> Operand:
    assert address.mask
    where, values = _in_memory(f, offsets(f, address), 0), _in_memory(f, f.splat(value, address.mask.lanes), 1)

    def visit(remaining: Operand) -> list[Operand]:
        lane = f.intrinsic("cttz", remaining, constant("i1", 1))
        slot = f.offset(values, lane)
        f.store(slot, act(f.offset(address.base, f.load(f.offset(where, lane))), f.load(slot)))
        return [f.binary("and", remaining, f.binary("sub", remaining, 1))]

    f.loop([f.bits(address.mask)], lambda remaining: f.binary("icmp ne", remaining, 0), visit)
    return f.load(values, address.mask.lanes)
