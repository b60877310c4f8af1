"""`hvp` and `jvp`. The expected values are closed forms, or second differences of the loss in f64."""

import numpy as np
import pytest
import second_order
import taichi as ti
from second_order import VECTOR, Problem

import ti_adstack
from ti_adstack.derivatives.products import jvp
from ti_adstack.errors import NotFiniteError, OptionError, UnsupportedError
from ti_adstack.session.dispatch import dispatcher

F64 = {"default_fp": ti.f64}


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())


def test_loops_in_both_modes(in_f64):
    in_f64()
    problem = Problem(second_order.loops)
    close(problem.by_forward_mode(), problem.slope())
    close(problem.by_hvp(), problem.product())
    [kernel] = [kernel for kernel in ti_adstack.report().to_dict()["kernels"] if kernel["name"] == "run (tangent)"]
    assert [loop["strategy"] for loop in kernel["loops"]] == ["stack", "stack"]


@pytest.mark.parametrize(
    "build",
    [second_order.custom_rule, second_order.sparse, second_order.blocks, second_order.spectral(2, offset=0)],
    ids=["custom rule", "sparse cells", "blocks and a write from Python", "repeated singular values"],
)
def test_rules_are_right_at_second_order(start, build):
    start(F64)
    problem = Problem(build)
    close(problem.by_hvp(), problem.product())


def test_a_frozen_simulation_keeps_to_its_budget_and_reuses_its_commands(start):
    start(F64, memory_budget=12_000)
    problem = Problem(lambda x, loss: ti_adstack.freeze(second_order.in_place(x, loss, steps=200)))
    expected = problem.product(step=2e-5)
    for _ in range(5):
        close(problem.by_hvp(), expected)
    last = dispatcher.metrics.tapes[-1]
    assert last.is_frozen and last.is_repeat
    assert last.statistics.checkpoints and last.statistics.peak_bytes <= 12_000


def test_fields_and_gradients_are_left_as_they_were_even_after_an_exception():
    ti.init(**F64)  # and not installed
    x, loss = ti.Vector.field(2, float, 3, needs_grad=True), ti.field(float, (), needs_grad=True)
    count = ti.field(int, ())
    values, vector = np.arange(6.0).reshape(3, 2), np.array([[1.0, 0], [0, 2], [3, 4]])
    x.from_numpy(values)
    x.grad.fill(7)
    loss[None] = 5

    @ti.kernel
    def square():
        for i in x:
            x[i] = x[i] ** 2
            loss[None] += x[i].norm_sqr()

    def run(fails):
        count[None] += 1
        square()
        assert not fails

    try:
        [product] = ti_adstack.hvp(run, False, loss=loss, inputs=[x], vectors=[vector])
        close(product, 12 * values**2 * vector)
        close(jvp(square, outputs=[x], inputs=[x], vectors=[vector])[0], 2 * values * vector)
        with pytest.raises(AssertionError):
            ti_adstack.hvp(run, True, loss=loss, inputs=[x], vectors=[vector])
        assert (x.to_numpy() == values).all() and (x.grad.to_numpy() == 7).all()
        assert (loss[None], loss.grad[None], count[None]) == (5, 0, 0)
    finally:
        ti_adstack.uninstall()


@pytest.mark.parametrize("kind", ["ndarray", pytest.param("tensor", marks=pytest.mark.cpu_only)])
def test_arrays(start, backend, kind):
    start(F64, backend=backend)
    values, vector = np.arange(6.0).reshape(3, 2), np.array([[1.0, 0], [0, 2], [3, 4]])
    if kind == "tensor":
        torch = pytest.importorskip("torch")
        x, loss = torch.tensor(values, requires_grad=True), torch.zeros(1, dtype=torch.float64, requires_grad=True)
    else:
        x, loss = ti.ndarray(ti.types.vector(2, float), 3, needs_grad=True), ti.ndarray(float, 1, needs_grad=True)
        x.from_numpy(values)

    @ti.kernel
    def cube(x: ti.types.ndarray(ti.types.vector(2, float)), loss: ti.types.ndarray()):
        for i in x:
            loss[0] += x[i][0] ** 2 * x[i][1]

    (a, b), (da, db) = values.T, vector.T
    for _ in range(2):
        [product] = ti_adstack.hvp(cube, x, loss, loss=loss, inputs=[x], vectors=[vector])
        close(product, np.stack([2 * b * da + 2 * a * db, 2 * a * da], axis=1))
    assert x.grad is None if kind == "tensor" else not x.grad.to_numpy().any()


def test_bad_arguments_are_refused(installed):
    x, plain, loss = ti.field(float, 2, needs_grad=True), ti.field(float, 2), ti.field(float, (), needs_grad=True)
    for inputs, vectors, reason in [
        ([x], [], "a vector for each"),
        ([x], [np.zeros(3)], r"shape \(2,\)"),
        ([plain], [np.zeros(2)], "input 0 has no gradient"),
        ([x, x], [np.zeros(2)] * 2, "twice"),
    ]:
        with pytest.raises(OptionError, match=reason):
            ti_adstack.hvp(lambda: None, loss=loss, inputs=inputs, vectors=vectors)


def test_what_has_no_second_derivative_names_its_line(start):
    start(F64)
    x, loss = second_order.field(4), second_order.field()
    unmoved = ti.field(float, ())

    @ti.func
    def clipped(v):
        return v * v

    @ti_adstack.custom_derivative(clipped)
    @ti.func
    def _(v, result, gradient):
        return ti.min(gradient * 2 * v, 1.0)

    @ti.kernel
    def clip():
        loss[None] += clipped(x[0])

    @ti.kernel
    def point():
        _, vectors = ti.sym_eig(ti.Matrix([[1 + x[0], x[1]], [x[1], 1.0]]))
        loss[None] += vectors[0, 0]

    @ti.kernel
    def leak():
        unmoved[None] = x[0]

    block = ti.ad.grad_replaced(lambda: leak())
    for function, kind, text in [
        (clip, UnsupportedError, "clipped(x[0])"),
        (point, NotFiniteError, "ti.sym_eig"),
        (block, UnsupportedError, "unmoved[None] = x[0]"),
    ]:
        with pytest.raises(kind) as caught:
            ti_adstack.hvp(function, loss=loss, inputs=[x], vectors=[VECTOR])
        assert text in caught.value.where.text


def test_the_twins_of_a_matrix_field_share_a_few_trees_and_too_many_are_refused(installed, monkeypatch):
    x, loss = ti.Matrix.field(4, 4, float, 2, needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += x[i].norm_sqr()

    vector, trees = np.arange(32.0).reshape(2, 4, 4), ti.lang.impl.get_runtime().prog.get_snode_tree_size
    with monkeypatch.context() as patch:
        patch.setattr(ti_adstack.limits, "MAX_TREES", 1)
        with pytest.raises(ti_adstack.errors.LimitError, match="SNode trees"):
            ti_adstack.hvp(energy, loss=loss, inputs=[x], vectors=[vector])
    close(ti_adstack.hvp(energy, loss=loss, inputs=[x], vectors=[vector])[0], 2 * vector)
    assert trees() < 16
