"""A Tape that is refused on the way down, after some of its adjoints have run."""

import pytest
import taichi as ti
from simulations import field

from ti_adstack.errors import BudgetError


@pytest.fixture
def refuse_after(start):
    """refuse_after(function) runs `function(loss)` on a Tape whose earlier launch proves to need too deep a stack."""
    start({"default_fp": ti.f64}, memory_budget=6000, strategy="stack")
    x, trips, loss = field([0.0] * 4), ti.field(int, ()), field(0.0)
    trips[None] = 5000

    @ti.kernel
    def iterate():
        for i in x:
            u, k = x[i], 0
            while k < trips[None]:
                u, k = ti.sin(u) * u + 0.5, k + 1
            loss[None] += u

    def run(function):
        with pytest.raises(BudgetError), ti.ad.Tape(loss):
            iterate()
            function(loss)

    return run


def test_a_cell_that_python_read_stays_inactive(refuse_after):
    masked, cells = ti.field(float), ti.root.bitmasked(ti.i, 8)
    cells.place(masked, masked.grad)

    @ti.kernel
    def is_active(i: int) -> int:
        return ti.is_active(cells, [i])

    def read(loss):
        loss[None] += 2 * masked[3]

    refuse_after(read)
    assert (is_active(3), masked.grad[3]) == (0, 0)


def test_what_a_grad_for_function_added_is_taken_back(refuse_after):
    q, unused, calls = field([0.0] * 4), ti.field(float, (), needs_grad=True), []

    @ti.kernel
    def add_five():
        q.grad[2] += 5
        unused.grad[None] += 1

    @ti.ad.grad_replaced
    def block(loss):
        loss[None] += 3 * q[1] + 5 * q[2]

    @ti.ad.grad_for(block)
    def block_backward(loss):
        q.grad[1] += 3
        add_five()
        calls.append(q.grad.to_numpy().tolist())

    refuse_after(block)
    assert calls == [[0, 3, 5, 0]]
    assert not q.grad.to_numpy().any()
    assert unused.grad[None] == 0
