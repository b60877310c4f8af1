"""Writes from Python between the launches of a Tape."""

import gc
import weakref

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal
from simulations import field

import ti_adstack
from ti_adstack.session.dispatch import dispatcher

pytestmark = pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")

X = np.linspace(0.5, 1.5, 5)
DATA = np.arange(15.0).reshape(3, 5) / 7


@ti.kernel
def couple(x: ti.template(), w: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2 * w[i]


@ti.kernel
def couple_array(x: ti.template(), w: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2 * w[i]


def write_elements(target, values):
    for i, value in enumerate(values):
        target[i] = value


def copy_from(target, values):
    source = ti.field(ti.f64, 5) if isinstance(target, ti.Field) else ti.ndarray(ti.f64, 5)
    source.from_numpy(values)
    target.copy_from(source)


WRITES = {"elements": write_elements, "from_numpy": lambda t, values: t.from_numpy(values), "copy_from": copy_from}


@pytest.mark.parametrize("kind", ["field", "ndarray"])
def test_data_that_changes_between_launches(in_f64, kind):
    in_f64()
    x, loss = field(X), field(0.0)
    w, kernel = (ti.field(ti.f64, 5), couple) if kind == "field" else (ti.ndarray(ti.f64, 5), couple_array)
    with ti.ad.Tape(loss):
        for write, values in zip(WRITES.values(), DATA, strict=True):
            write(w, values)
            kernel(x, w, loss)
        write_elements(w, DATA[0])
        kernel(x, w, loss)
        w.fill(4)
        kernel(x, w, loss)
        w.fill(9)
    assert_allclose(x.grad.to_numpy(), 2 * X * (DATA.sum(axis=0) + DATA[0] + 4))
    assert_array_equal(w.to_numpy(), np.full(5, 9))


def test_an_f32_ndarray_that_taichi_fills_without_a_kernel(installed):
    x, loss, w = field(X), field(0.0), ti.ndarray(ti.f32, 5)
    with ti.ad.Tape(loss):
        for value in (1, 2, 5):
            w.fill(value)
            couple_array(x, w, loss)
    assert_allclose(x.grad.to_numpy(), 2 * X * 8)


@pytest.mark.parametrize("budget", [None, 2000])
@pytest.mark.parametrize("kind", ["numpy", "tensor", "views"])
def test_an_array_that_python_refills_unseen(start, kind, budget):
    start(memory_budget=budget)
    x, loss, memory = field(X), field(0.0), np.zeros(6)
    views = [memory[:5], memory[1:]] if kind == "views" else [memory[:5]]
    if kind == "tensor":
        views = [pytest.importorskip("torch").from_numpy(views[0])]
    total = 0
    with ti.ad.Tape(loss):
        for step in range(4):
            memory[:] = np.arange(6) + step
            for view in views:
                couple_array(x, view, loss)
                total = total + np.asarray(view)
        memory[:] = -1
    assert_allclose(x.grad.to_numpy(), 2 * X * total)
    assert_array_equal(memory, np.full(6, -1))


def test_a_write_cuts_the_gradient_only_if_an_earlier_launch_touched_the_element(in_f64):
    in_f64()
    x, w, loss = field(X), field(np.ones(5), needs_grad=False), field(0.0)

    @ti.kernel
    def first_two():
        for i in range(2):
            loss[None] += x[i] ** 3

    with ti.ad.Tape(loss):
        x[0] = 2.0  # an input, set inside the Tape
        first_two()
        x[1] = 3.0  # replaces a value that was used
        x[4] = 4.0  # an input that nothing has touched yet
        couple(x, w, loss)
    assert_allclose(x.grad.to_numpy(), [3 * 2**2 + 2 * 2, 3 * X[1] ** 2, 2 * X[2], 2 * X[3], 2 * 4])
    assert_array_equal(x.to_numpy(), [2, 3, X[2], X[3], 4])


def test_components_of_a_vector_field_with_an_offset(in_f64):
    in_f64()
    v, loss = ti.Vector.field(2, ti.f64, 3, offset=-1, needs_grad=True), field(0.0)
    v.fill(2)

    @ti.kernel
    def areas():
        for i in v:
            loss[None] += v[i].x * v[i].y ** 2

    with ti.ad.Tape(loss):
        areas()
        v[-1] = [5, 7]
        v[1].y = 3
        areas()
    assert_allclose([list(v.grad[i]) for i in (-1, 0, 1)], [[4, 8], [8, 16], [4 + 9, 8]])


def test_a_tensor_with_a_gradient_that_python_overwrites(installed):
    torch = pytest.importorskip("torch")
    x, loss, w = field(X), field(0.0), torch.ones(5, dtype=torch.float64, requires_grad=True)
    with ti.ad.Tape(loss):
        couple_array(x, w, loss)
        with torch.no_grad():
            w[2] = 3
        couple_array(x, w, loss)
    assert_allclose(x.grad.to_numpy(), 2 * X * [2, 2, 4, 2, 2])
    assert_allclose(w.grad.numpy(), X**2 * [2, 2, 1, 2, 2])


def test_inputs_that_are_set_in_any_order_keep_their_gradient(installed):
    controls, loss = field(np.zeros(400)), field(0.0)

    @ti.kernel
    def use(k: ti.i32):
        loss[None] += controls[k] ** 2

    with ti.ad.Tape(loss):
        for k in np.random.default_rng(0).permutation(400).tolist():
            controls[k] = k
            use(k)
    assert_allclose(controls.grad.to_numpy(), 2 * np.arange(400))


def test_inputs_that_a_counter_in_a_field_selects_keep_their_gradient(installed):
    controls, clock, loss = field(np.zeros(5)), field(0, needs_grad=False), field(0.0)

    @ti.kernel
    def use():
        loss[None] += controls[clock[None]] ** 2

    with pytest.warns(ti_adstack.AdstackWarning, match="may have touched"), ti.ad.Tape(loss):
        for t in range(5):
            clock[None], controls[t] = t, X[t]
            use()
    assert_allclose(controls.grad.to_numpy(), 2 * X)


def test_a_few_scattered_writes_fit_a_budget_far_below_their_field(start):
    start(memory_budget="20KB")
    values = np.linspace(0, 1, 20_000)
    x, w, loss = field(values), field(values, needs_grad=False), field(0.0)
    with ti.ad.Tape(loss):
        couple(x, w, loss)
        for i in range(0, 20_000, 200):
            w[i] = 5
    assert_allclose(x.grad.to_numpy(), 2 * values**2)
    assert (w.to_numpy()[::200] == 5).all()


def test_a_tensor_that_a_block_computes_in_torch(installed):
    torch = pytest.importorskip("torch")
    x, loss = field(X), field(0.0)
    w = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    angle = torch.tensor(X, requires_grad=True)
    angle.grad = torch.zeros_like(angle)

    @ti.ad.grad_replaced
    def grow(rate):
        w.data[:] = torch.exp(rate * angle.data)

    @ti.ad.grad_for(grow)
    def _(rate):
        angle.grad += w.grad * rate * w.data
        w.grad.zero_()

    with ti.ad.Tape(loss):
        for rate in (1, 2, 3):
            grow(rate)
            couple(x, x, loss)
            couple_array(x, w, loss)
    assert_allclose(angle.grad.numpy(), sum(X**2 * rate * np.exp(rate * X) for rate in (1, 2, 3)))


def test_a_tensor_whose_memory_is_replaced_is_refused(installed):
    torch = pytest.importorskip("torch")
    x, loss, w = field(X), field(0.0), torch.ones(5, dtype=torch.float64)
    with pytest.raises(ti_adstack.AdstackError, match="`w` was given other memory"), ti.ad.Tape(loss):
        for _ in range(3):
            couple_array(x, w, loss)
            w.data = w.data * 2
    assert not x.grad.to_numpy().any()
    assert_array_equal(w.numpy(), np.full(5, 8))


def test_a_write_to_a_field_that_no_kernel_uses_activates_its_neighbours(installed):
    used, unused = ti.field(ti.f64), ti.field(ti.f64)
    ti.root.pointer(ti.i, 5).place(used, unused)
    x, loss, used[0] = field(X), field(0.0), 1

    @ti.kernel
    def over_cells():
        for i in used:
            loss[None] += x[i] ** 2

    with ti.ad.Tape(loss):
        over_cells()
        unused[3] = 1
        over_cells()
    assert_allclose(x.grad.to_numpy(), 2 * X * [2, 0, 0, 1, 0])


def test_a_write_to_a_field_whose_gradient_has_no_offset(installed):
    x = ti.field(ti.f64)
    ti.root.dense(ti.i, 5).place(x, offset=-2)
    ti.root.lazy_grad()
    loss = field(0.0)

    @ti.kernel
    def double_and_sum():
        for i in x:
            x[i] *= 2
            loss[None] += x[i]

    with ti.ad.Tape(loss):
        double_and_sum()
        x[-1] = x[2] = 0.5
        double_and_sum()
    assert_array_equal(x.grad.to_numpy(), [6, 2, 6, 6, 2])


def test_a_read_only_view_whose_base_changes(installed):
    x, loss, base = field(X), field(0.0), np.ones(5)
    view = np.broadcast_to(base, 5)
    with ti.ad.Tape(loss):
        for _ in range(2):
            couple_array(x, view, loss)
            base += 1
    assert_allclose(x.grad.to_numpy(), 2 * X * 3)
    assert_array_equal(base, np.full(5, 3))


@ti.kernel
def copy_out(x: ti.template(), w: ti.types.ndarray()):
    for i in x:
        w[i] = x[i]


@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_write_to_a_tensor_that_was_first_met_detached(installed, is_leaf):
    torch = pytest.importorskip("torch")
    x, ones, loss = field(X), field(np.ones(5), needs_grad=False), field(0.0)
    w = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    with ti.ad.Tape(loss):
        couple_array(ones, w.detach().requires_grad_(is_leaf), loss)
        copy_out(x, w)
        with torch.no_grad():
            w[:2] = 0
        couple_array(ones, w, loss)
    assert_array_equal(x.grad.to_numpy(), [0, 0, 1, 1, 1])


def test_a_write_that_changes_nothing_in_a_tensor_warns(installed):
    torch = pytest.importorskip("torch")
    x, loss, w = field(np.zeros(5)), field(0.0), torch.zeros(5, dtype=torch.float64, requires_grad=True)
    with pytest.warns(ti_adstack.AdstackWarning, match="values that it held already"), ti.ad.Tape(loss):
        copy_out(x, w)
        with torch.no_grad():
            w[:2] = 0
        couple_array(x, w, loss)


def test_a_last_write_to_the_loss_warns(installed):
    x, loss = field(X), field(0.0)
    with pytest.warns(ti_adstack.AdstackWarning, match="`loss` off from every launch"), ti.ad.Tape(loss):
        couple(x, x, loss)
        loss[None] = float(loss[None]) + 0.5


def test_a_last_write_to_a_tensor_loss_warns(installed):
    torch = pytest.importorskip("torch")
    x, loss = field([2.0]), torch.zeros(1, dtype=torch.float64, requires_grad=True)
    with pytest.warns(ti_adstack.AdstackWarning, match="off from every launch"), ti.ad.Tape(loss):
        copy_out(x, loss)
        with torch.no_grad():
            loss += 0.5


@pytest.mark.parametrize("write", [write_elements, WRITES["from_numpy"], lambda target, values: target.fill(values[0])])
def test_a_parameter_that_is_set_to_the_same_values_before_each_launch(installed, write):
    x, w, loss = field(X), field(np.zeros(5)), field(0.0)
    for second, uses in [(0.9, 3), (0.9, 3), (0.8, 1), (0.9, 3)]:
        with ti.ad.Tape(loss):
            for value in (0.9, second, second):
                write(w, np.full(5, value))
                couple(x, w, loss)
        assert_allclose(w.grad.to_numpy(), uses * X**2)


def test_views_of_one_array_are_one_store_and_later_rounds_repeat_the_first(installed):
    x, loss, table = field(X), field(0.0), np.zeros((3, 6))
    for shift in range(3):
        with ti.ad.Tape(loss):
            for t in range(3):
                table[:] = np.arange(6) + 10 * t + shift + 1
                couple_array(x, table[t, 1:], loss)
            table[:] = -1
        assert_allclose(x.grad.to_numpy(), 2 * X * (3 * (np.arange(1, 6) + shift + 1) + 30))
        assert (table == -1).all()
    assert dispatcher.metrics.tapes[-1].is_repeat


def test_later_rounds_repeat_launches_whose_small_arrays_are_new_each_time(installed):
    x, loss, kept = field(X), field(0.0), []
    for shift in range(4):
        kept += [DATA[t % 3] + shift + t for t in range(6)]
        with ti.ad.Tape(loss):
            for w in kept[-6:]:
                couple_array(x, w, loss)
        assert_allclose(x.grad.to_numpy(), 2 * X * sum(kept[-6:]))
    assert dispatcher.metrics.tapes[-1].is_repeat


def test_a_launch_keeps_no_numpy_array_alive(installed):
    x, loss, w = field(X), field(0.0), np.ones(5)
    with ti.ad.Tape(loss):
        couple_array(x, w, loss)
    w = weakref.ref(w)
    gc.collect()
    assert w() is None


def test_a_round_trip_through_numpy_warns_and_logging_does_not(installed):
    x, w, loss = field(X), field(X), field(0.0)
    with ti.ad.Tape(loss):
        for values in DATA:
            w.from_numpy(values)
            couple(x, w, loss)
            assert x.to_numpy().sum() > 0
    with pytest.warns(ti_adstack.AdstackWarning, match=r"(?s)left Taichi at.*cumsum"), ti.ad.Tape(loss):
        values = x.to_numpy()
        w.from_numpy(np.cumsum(values))
        couple(x, w, loss)
    with pytest.warns(ti_adstack.AdstackWarning, match="`w` is a copy"), ti.ad.Tape(loss):
        couple_array(x, x.to_numpy(), loss)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_torch_operation_between_two_kernels_warns(installed):
    torch = pytest.importorskip("torch")
    x, loss = field(X), field(0.0)
    w, other = (torch.zeros(5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    with ti.ad.Tape(loss):
        copy_out(x, w)
        couple_array(x, other.cos(), loss)
    with pytest.warns(ti_adstack.AdstackWarning, match="torch made `w` from a tensor"), ti.ad.Tape(loss):
        copy_out(x, w)
        couple_array(x, 2 * w.sin(), loss)


def test_a_parameter_in_blocks_is_compared_through_a_kernel(installed):
    x, loss, w = field(np.ones(4)), field(0.0), ti.field(ti.f64)
    ti.root.dense(ti.i, 2).dense(ti.i, 2).place(w, w.grad)
    with ti.ad.Tape(loss):
        for value in (2, 2, 3):
            w.fill(value)
            couple(x, w, loss)
    assert_allclose(w.grad.to_numpy(), 2)
