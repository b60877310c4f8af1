"""What generated kernels call where Taichi has no operation with the meaning that the IR gives it."""

import math
from typing import Any

import taichi as ti

from ti_adstack.host import generated, state
from ti_adstack.host.generated import macro, type_of, variable


def _like(model: Any, value: Any) -> Any:
    return ti.cast(value, state.taichi_type(type_of(model)))


@macro
def scale(adjoint: Any, slope: Any) -> Any:
    return ti.select(adjoint == 0, 0, adjoint * slope)


def _truncated(a: Any, b: Any) -> tuple[Any, Any]:
    """Dividing by 0 traps, and so does the least integer by -1. For both, the product is the quotient wanted."""
    traps = variable(ti.select(b == -1, True, b == 0) if type_of(b).is_signed else b == 0)
    quotient = variable(ti.select(traps, a * b, ti.raw_div(a, ti.select(traps, _like(b, 1), b))))
    return quotient, variable(a - b * quotient)


def _floored(a: Any, b: Any) -> tuple[Any, Any]:
    quotient, remainder = _truncated(a, b)
    excess = variable(_like(b, ti.select(remainder > 0, b < 0, ti.select(remainder < 0, b > 0, False))))
    return quotient - excess, remainder + excess * b


@macro
def truncated_div(a: Any, b: Any) -> Any:
    return _truncated(a, b)[0]


@macro
def truncated_mod(a: Any, b: Any) -> Any:
    return _truncated(a, b)[1]


@macro
def floored_div(a: Any, b: Any) -> Any:
    return _floored(a, b)[0]


@macro
def floored_mod(a: Any, b: Any) -> Any:
    return _floored(a, b)[1]


@ti.func
def fmod(a, b):  # type: ignore[no-untyped-def]
    """Long division, in which every subtraction is exact."""
    rest, divisor = ti.abs(a), ti.abs(b)
    if not (rest < math.inf and divisor > 0):
        rest = _nan_like(rest)
    elif rest >= divisor:
        step = divisor
        while step + step <= rest:
            step += step
        while step >= divisor:
            rest = ti.select(rest >= step, rest - step, rest)
            step = step / 2
    return ti.select(a < 0, -rest, rest)


@macro
def _nan_like(model: Any) -> Any:
    return _like(model, math.nan)


def _words(x: Any) -> list[Any]:
    """The bits of `x`, most significant first, in the one width for which every device can count them."""
    bits = type_of(x).bits
    unsigned = ti.cast(x, getattr(ti, f"u{bits}"))
    return [variable(ti.cast(word, ti.i32)) for word in ([unsigned >> 32, unsigned] if bits == 64 else [unsigned])]


@macro
def popcnt(x: Any) -> Any:
    return _like(x, sum(map(ti.math.popcnt, _words(x))))


def _leading_zeros(word: Any) -> Any:
    """On Vulkan, Taichi counts the leading ones of a negative number."""
    return ti.select(word < 0, 0, ti.math.clz(word))


@macro
def clz(x: Any) -> Any:
    high, *low = _words(x)
    count = ti.select(high == 0, 32 + _leading_zeros(low[0]), _leading_zeros(high)) if low else _leading_zeros(high)
    return _like(x, count - max(32 - type_of(x).bits, 0))


@macro
def share_start(count: Any, worker: Any, workers: Any) -> Any:
    """Where a worker's block of `count` iterations starts. Nothing here can overflow."""
    return ti.raw_div(count, workers) * worker + ti.min(ti.raw_mod(count, workers), worker)


@macro
def fence(x: Any, zero: Any) -> Any:
    type = type_of(x)
    bits = getattr(ti, f"i{type.bits}")
    return ti.bit_cast(ti.bit_cast(x, bits) ^ ti.cast(zero, bits), state.taichi_type(type))


@macro
def _from_later_lane(lanes: Any, x: Any, distance: Any) -> Any:
    """A shuffle moves 32 bits."""
    if type_of(x).bits == 32:
        return ti.simt.warp.shfl_down_f32(lanes, x, distance)
    high, low = (
        ti.cast(ti.cast(ti.simt.warp.shfl_down_i32(lanes, word, distance), ti.u32), ti.u64)
        for word in _words(variable(ti.bit_cast(x, ti.i64)))
    )
    return ti.bit_cast(high << 32 | low, ti.f64)


@ti.func
def warp_sum(key, term):  # type: ignore[no-untyped-def]
    """For CUDA, in blocks of whole warps. Threads pool their terms only if all 32 are here, with the same key."""
    total, leads, lanes = term, ti.cast(True, ti.u1), ti.simt.warp.active_mask()
    if ~lanes == 0:
        is_like_first = ti.cast(key == ti.simt.warp.shfl_sync_i32(lanes, key, 0), ti.i32)
        if ti.simt.warp.all_nonzero(lanes, is_like_first):
            for distance in ti.static((16, 8, 4, 2, 1)):
                total = total + _from_later_lane(lanes, total, distance)
            thread = ti.global_thread_idx()
            leads = (thread & 31) == 0
    return total, leads


NAMESPACE: dict[str, Any] = {
    "ti": ti,
    "inf": math.inf,
    "nan": math.nan,
    "svd3": generated.svd3,
    "formatted": generated.formatted,
    "warp_sum": warp_sum,
    "hidden_zero": generated.hidden_zero,
    "fence": fence,
    **{
        function.__name__: function
        for function in (scale, truncated_div, truncated_mod, floored_div, floored_mod, fmod, popcnt, clz, share_start)
    },
}
