"""Generated code and the executor stay inside the memory that they are given."""

import ctypes
import os
import sys

import pytest
from guard_pages import all_memory_guarded

from ti_adstack.ir.types import F32
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.spans import allocate_on_host

from .checker import Case

pytestmark = pytest.mark.cpu_only


@pytest.mark.skipif(sys.platform == "win32", reason="it relies on EFAULT")
def test_the_guards_are_in_place(tmp_path):
    def can_read(address):
        try:
            return os.write(file.fileno(), (ctypes.c_char * 1).from_address(address)) == 1
        except OSError:
            return False

    with all_memory_guarded(), (tmp_path / "sink").open("wb") as file:
        leases = [Heap(allocate_on_host).lease(F32, 5) for _ in range(20)]
        edges = {tuple(can_read(lease.span.address + k) for k in (-1, 0, 19, 20)) for lease in leases}
    assert edges == {(True, True, True, False), (False, True, True, True)}


def test_random_programs_between_guard_pages(checker):
    cases = [("arrays", 3, "guarded-budget"), ("arrays", 1, "guarded-lanes")]
    outcomes = [checker.check(Case.numbered(mode, 0, number, setting)) for mode, number, setting in cases]
    assert [outcome.status for outcome in outcomes] == ["passed"] * 2, list(map(str, outcomes))
