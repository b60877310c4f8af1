"""Fields whose gradients lie in other cells than their own, so that a write does not activate the gradient's cell."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import last_tape

import ti_adstack


def blocks(parent, count=4):
    return parent.pointer(ti.i, count).dense(ti.i, 4)


def in_two_trees(field, other):
    blocks(ti.root).place(field)
    blocks(ti.root).place(field.grad, other)


def field_is_dense(field, other):
    ti.root.dense(ti.i, 16).place(field)
    blocks(ti.root).place(field.grad, other)


def in_sibling_pointers(field, other):
    top = ti.root.pointer(ti.i, 2)
    blocks(top, 2).place(field)
    blocks(top, 2).place(field.grad, other)


def in_sibling_masks(field, other):
    top = ti.root.pointer(ti.i, 2)
    top.bitmasked(ti.i, 8).place(field)
    top.bitmasked(ti.i, 8).place(field.grad, other)


def gradient_is_deeper(field, other):
    top = ti.root.pointer(ti.i, 2)
    top.dense(ti.i, 8).place(field)
    blocks(top, 2).place(field.grad, other)


LAYOUTS = [in_two_trees, field_is_dense, in_sibling_pointers, in_sibling_masks, gradient_is_deeper]
W = 0.5
SLOPE = 6 * (6 * W + 2) * np.cos(3 * W**2 + 2 * W)
CURVATURE = 36 * np.cos(3 * W**2 + 2 * W) - 6 * (6 * W + 2) ** 2 * np.sin(3 * W**2 + 2 * W)


@ti.data_oriented
class Program:
    """loss = 6 sin(3 w² + 2 w), by way of six elements of `a`."""

    def __init__(self, layout):
        self.a, self.other = ti.field(float), ti.field(float)
        self.w, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        layout(self.a, self.other)
        self.w[None] = W

    @ti.kernel
    def put(self):
        for i in range(6):
            self.a[i] = 3 * self.w[None] ** 2

    @ti.kernel
    def put_backward(self):
        for i in range(6):
            self.w.grad[None] += 6 * self.w[None] * self.a.grad[i]

    @ti.kernel
    def add(self):
        for i in range(6):
            self.a[i] += 2 * self.w[None]

    @ti.kernel
    def score(self):
        for i in range(6):
            self.loss[None] += ti.sin(self.a[i])

    @ti.kernel
    def count_others(self):
        for _ in self.other:
            self.loss[None] += self.w[None]

    def step(self):
        self.put()
        self.add()
        self.score()

    def block_for_put(self):
        block = ti.ad.grad_replaced(lambda: self.put())
        ti.ad.grad_for(block)(lambda: self.put_backward())
        return block


@pytest.mark.slow_on_taichi
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_gets_the_gradient_of_a_later_read_and_no_loop_visits_its_cell(in_f64, layout):
    in_f64()
    p = Program(layout)
    with ti.ad.Tape(p.loss):
        p.count_others()
        p.step()
    assert_allclose(p.w.grad[None], SLOPE)
    assert not p.a.grad.to_numpy().any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_so_it_does_in_bare_calls(start, layout):
    start({"default_fp": ti.f64})
    p = Program(layout)
    p.step()
    p.loss.grad[None] = 1
    for kernel in (p.score, p.add, p.put):
        kernel.grad()
    assert_allclose(p.w.grad[None], SLOPE)


@pytest.mark.parametrize("layout", [in_two_trees, in_sibling_masks])
def test_a_grad_for_function_finds_it(start, layout):
    start({"default_fp": ti.f64})
    p = Program(layout)
    put = p.block_for_put()
    with ti.ad.Tape(p.loss):
        put()
        p.add()
        p.score()
    assert_allclose(p.w.grad[None], SLOPE)


@pytest.mark.parametrize("calls_grad", [False, True])
def test_no_loop_visits_the_cells_that_were_lent_to_it(start, calls_grad):
    start({"default_fp": ti.f64})
    p = Program(in_two_trees)
    p.other[12] = 1  # which activates four cells

    @ti.ad.grad_replaced
    def block():
        p.count_others()
        p.put()

    @ti.ad.grad_for(block)
    def block_backward():
        p.put.grad() if calls_grad else p.put_backward()
        p.count_others.grad()

    with ti.ad.Tape(p.loss):
        p.count_others()
        block()
        p.add()
        p.score()
    assert_allclose(p.w.grad[None], SLOPE + 2 * 4)


@pytest.mark.parametrize("budget", [None, 2000])
def test_a_parameter_keeps_its_gradient_in_a_tree_that_the_tape_empties(start, budget):
    start({"default_fp": ti.f64}, memory_budget=budget)
    weights, grid, top = ti.field(float), ti.field(float), ti.root.pointer(ti.i, 4)
    loss = ti.field(float, (), needs_grad=True)
    ti.root.dense(ti.i, 16).place(weights)
    top.dense(ti.i, 4).place(grid, grid.grad, weights.grad)
    weights.fill(W)

    @ti.kernel
    def scatter(first: int):
        for i in range(first, first + 4):
            grid[i] += 3 * weights[i]

    @ti.kernel
    def gather():
        for i in grid:
            loss[None] += grid[i] ** 2

    with ti.ad.Tape(loss):
        for t in range(80):
            top.deactivate_all()
            scatter(t % 4 * 4)
            gather()
        top.deactivate_all()
    assert_allclose(weights.grad.to_numpy(), 20 * 18 * W)
    assert bool(last_tape()["checkpoints"]) == bool(budget)


@pytest.mark.parametrize("layout", [field_is_dense, in_sibling_pointers])
def test_second_derivatives_pass_through_it(start, layout):
    start({"default_fp": ti.f64})
    p = Program(layout)
    found = ti_adstack.hvp(p.step, loss=p.loss, inputs=[p.w], vectors=[np.ones(())])
    assert_allclose(found[0], CURVATURE)
