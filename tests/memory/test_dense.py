"""Copies of boxes and of scattered elements, against numpy's own indexing."""

import itertools

import numpy as np
import pytest

from ti_adstack.ir.nodes import Digit
from ti_adstack.memory.dense import DenseMemory, Direction, row_major
from ti_adstack.memory.spans import Span

SHAPE = (6, 8)
LAYOUTS = {
    "row-major": row_major(SHAPE),
    "column-major": [Digit(0, 1, 0, 1), Digit(1, 1, 0, 6)],
    "one component of three": [Digit(0, 1, 0, 24), Digit(1, 1, 0, 3)],
    "blocks": [Digit(0, 3, 0, 24), Digit(1, 4, 0, 12), Digit(0, 1, 3, 4), Digit(1, 1, 4, 1)],
}


@pytest.fixture(autouse=True, params=[True, False], ids=["machine code", "numpy"])
def each_way(request, monkeypatch):
    monkeypatch.setattr("ti_adstack.memory.dense.has_machine_code", lambda: request.param)


def positions(layout):
    index = np.indices(SHAPE)
    return sum(index[d.axis] // d.divisor % (d.modulus or 99) * d.stride for d in layout)


def span_of(array):
    return Span(array, array.ctypes.data)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_box_is_saved_cleared_and_restored_alone(layout, dtype):
    for box in itertools.product([(0, 6), (2, 5), (4, 5)], [(0, 8), (3, 7), (1, 2)]):
        memory, at = (np.arange(144) % 100 + 1).astype(dtype), positions(layout)[tuple(slice(*span) for span in box)]
        before, packed = memory.copy(), np.zeros(at.size + 1, dtype)
        dense = DenseMemory(memory.ctypes.data, memory.itemsize, SHAPE, layout, 1)
        dense.copy(Direction.SAVE, box, span_of(packed))()
        assert packed.tolist() == [*before[at].ravel(), 0]
        dense.copy(Direction.CLEAR, box, None)()
        assert np.flatnonzero(memory == 0).tolist() == sorted(at.ravel())
        dense.copy(Direction.RESTORE, box, span_of(packed))()
        assert memory.tolist() == before.tolist()


def test_threads_share_a_large_box():
    memory = np.arange(701 * 1001, dtype=np.int64).reshape(701, 1001)
    packed = np.zeros((700, 999), np.int64)
    dense = DenseMemory(memory.ctypes.data, 8, memory.shape, row_major(memory.shape), 3)
    dense.copy(Direction.SAVE, ((1, 701), (1, 1000)), span_of(packed))()
    np.testing.assert_array_equal(packed, memory[1:, 1:-1])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_scattered_elements_go_back_to_their_indices(layout):
    memory, values, indices = np.zeros(144), np.array([1.0, 2.0, 3.0]), np.int32([[5, 6], [-1, 0], [1, 3]])
    DenseMemory(memory.ctypes.data, 8, SHAPE, layout, 1).scatter(span_of(values), span_of(indices), 3)()
    assert {k: memory[k] for k in np.flatnonzero(memory)} == {positions(layout)[5, 6]: 1, positions(layout)[1, 3]: 3}
