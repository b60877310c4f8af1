"""Memory that borders on pages which the process may not touch, so that a stray access is a crash."""

import contextlib
import ctypes
import mmap
import random
import sys
from unittest import mock

import numpy as np

from ti_adstack.executor.commands import NativeCommand
from ti_adstack.memory import spans
from ti_adstack.memory.heap import Heap, Lease
from ti_adstack.memory.spans import Layout, Span

PAGE, PAGE_NOACCESS = mmap.PAGESIZE, 1


def guarded(values, at_end=True):
    """A copy whose last element, or else whose first, is next to such a page."""
    size = -(-values.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + size):
        page, length = ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(PAGE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(page, length, PAGE_NOACCESS, ctypes.byref(ctypes.c_uint32()))
        else:
            assert ctypes.CDLL(None).mprotect(page, length, 0) == 0
    copy = np.ndarray(values.shape, values.dtype, memory, PAGE + (size - values.nbytes if at_end else 0))
    copy[...] = values
    return copy


def poisoned(count, dtype):
    """NaNs, or the integer -1."""
    return np.full(count * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)


@contextlib.contextmanager
def all_memory_guarded(seed=0):
    """Each buffer, copy and block of arguments of the LLVM back end gets pages of its own, and no padding."""
    rng, placed = random.Random(seed), {}
    make_layout, place, make_command = Layout.__init__, Layout.place, NativeCommand.__init__

    def span_of(values):
        copy = guarded(values, at_end=rng.random() < 0.7)
        return Span(copy, copy.ctypes.data)

    def note_counts(layout, counts, where):
        make_layout(layout, counts, where)
        layout.counts = dict(counts)

    def place_apart(layout, groups):
        found = place(layout, groups)
        for buffer, count in getattr(layout, "counts", {}).items():
            owner, address, offset = found[buffer]
            key = address, count, owner.dtype
            if key not in placed:  # a Tape expects the same memory when it is given the same spans
                placed[key] = span_of(owner[offset : offset + count]), owner
            found[buffer] = placed[key][0]
        return found

    def lease_apart(heap, type, count):
        return Lease(span_of(poisoned(count, type.numpy)))

    def guard_block(command, words, held):
        make_command(command, words, held)
        command.words = guarded(np.array(words, np.uint64))
        command.address = command.words.ctypes.data

    with (
        mock.patch.multiple(Layout, __init__=note_counts, place=place_apart),
        mock.patch.object(Heap, "_from_chunk", lease_apart),
        mock.patch.object(NativeCommand, "__init__", guard_block),
        mock.patch.object(spans.allocate_on_host, "__defaults__", (poisoned,)),
    ):
        yield
