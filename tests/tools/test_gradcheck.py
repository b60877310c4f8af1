import re

import numpy as np
import pytest
import taichi as ti

import ti_adstack
from ti_adstack import gradcheck


def field(shape=(), low=None, high=None, needs_grad=True):
    made = ti.field(float, shape, needs_grad=needs_grad)
    if low is not None:
        made.from_numpy(np.random.default_rng(1).uniform(low, high, shape).astype(made.to_numpy().dtype))
    return made


def failure(*args, **keywords):
    with pytest.raises(ti_adstack.AdstackError) as raised:
        gradcheck(*args, **keywords)
    assert raised.value.where.file == __file__
    return raised.value


@ti.kernel
def add_squares(y: ti.template(), loss: ti.template()):
    for i in y:
        loss[None] += y[i] ** 2


def sine_block(x, y, factor=1.0, only=-1):
    """y = sin(x), with a hand-written gradient that is off by `factor`, everywhere or in one element."""

    @ti.kernel
    def forward():
        for i in x:
            y[i] = ti.sin(x[i])

    @ti.kernel
    def backward():
        for i in x:
            x.grad[i] += y.grad[i] * ti.cos(x[i]) * (factor if only < 0 or only == i else 1.0)

    @ti.ad.grad_replaced
    def sine():
        forward()

    @ti.ad.grad_for(sine)
    def sine_grad():
        backward()

    return sine


@ti.func
def kinked(x):
    return ti.max(x, 0.0) + ti.abs(x - 0.3) * ti.min(x, 0.7)


@ti.func
def stepped(x):
    return x * x + ti.floor(5 * x)


@ti.func
def rippled(x):
    return ti.sin(300 * x)


@ti.func
def cancelling(x):
    return ti.sqrt(x * x + 1e4) - 100 + x


@ti.func
def singular(x):
    return ti.log(ti.abs(x)) + ti.sqrt(1 - x * x)


@pytest.mark.parametrize(
    ("float_type", "function"),
    [*((ti.f32, f) for f in (kinked, stepped, rippled, cancelling, singular)), (ti.f64, kinked)],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_right_gradients_pass(start, float_type, function):
    start({"default_fp": float_type})
    x, y, loss = field(5000, -1, 1), field(5000), field()

    @ti.kernel
    def apply():
        for i in x:
            y[i] = function(x[i])
            loss[None] += y[i]

    summary = gradcheck(apply)
    assert summary and summary.inputs == ("x",)
    if function is not stepped:
        assert gradcheck(apply, loss=loss)


def test_inputs_exactly_on_a_kink_raise_no_alarm(start):
    start()
    x, y = field(300, 0.5, 1), field(300)
    x.from_numpy(x.to_numpy() * (np.arange(300) % 3 == 0))

    @ti.kernel
    def rectify():
        for i in x:
            y[i] = ti.max(0.0, x[i])

    assert gradcheck(rectify)


@pytest.mark.parametrize(
    ("float_type", "count", "factor", "only"),
    [(ti.f64, 9, 1.0001, 4), (ti.f32, 2000, 1.02, -1), (ti.f32, 20_000, 0.5, 13_579)],
    ids=str,
)
def test_wrong_block_is_named_with_its_element(start, float_type, count, factor, only):
    start({"default_fp": float_type})
    x, y, z, loss = field(count, 0.3, 1.2), field(count), field(count), field()
    right, wrong = sine_block(x, y), sine_block(y, z, factor, only)

    def forward():
        right()
        wrong()
        add_squares(z, loss)

    error = failure(forward, loss=loss)
    assert "launch 2 of 3, the block `sine`" in error.reason and "grad_for" in error.fix
    assert error.where.text == "wrong()"
    index, claimed, measured = re.search(
        r"For `x\[(\d+)\]` the gradient is (\S+), .* give (\S+)", error.reason
    ).groups()
    assert only in (-1, int(index))
    value = x[int(index)]
    exact = np.sin(2 * np.sin(value)) * np.cos(value)
    np.testing.assert_allclose([float(claimed), float(measured)], [exact * factor, exact], rtol=2e-3)


def test_small_error_shows_through_a_large_f32_sum(start):
    start()
    x, loss = field(100_000, 0.5, 1.5), field()

    @ti.func
    def cube(x):
        return x**3

    @ti_adstack.custom_derivative(cube)
    @ti.func
    def cube_grad(x, y, dy):
        return 3.1 * x * x * dy

    @ti.kernel
    def total():
        for i in x:
            loss[None] += cube(x[i])

    error = failure(total, loss=loss)
    assert "the kernel `total`" in error.reason and "custom derivative" in error.fix


def test_field_without_gradient_is_named(start):
    start()
    x, middle, loss = field(10, 1, 2), field(10, needs_grad=False), field()

    @ti.kernel
    def double():
        for i in x:
            middle[i] = 2 * x[i]

    error = failure(lambda: (double(), add_squares(middle, loss)), loss=loss)
    assert "launch 2 of 2, the kernel `add_squares`" in error.reason
    assert "cut at `middle`" in error.fix


@pytest.mark.filterwarnings("ignore::ti_adstack.AdstackWarning")
def test_value_that_python_cuts_off_is_noticed(start):
    start()
    x, y, loss = field(1, 1, 2), field(1), field()

    def forward():
        add_squares(x, loss)
        y[0] = float(x[0])
        add_squares(y, loss)

    assert "Python" in failure(forward, loss=loss).fix
    assert y[0] == 0


@pytest.mark.parametrize("install", [True, False])
def test_random_draws_and_updates_in_place_leave_no_trace(start, install):
    start()
    if not install:
        ti_adstack.uninstall()
    launch = ti.lang.kernel_impl.Kernel.launch_kernel

    @ti.data_oriented
    class Walk:
        def __init__(self):
            self.x = ti.Vector.field(2, float, (4, 3), offset=(-2, 0), needs_grad=True)
            self.rate, self.loss, self.steps = field((), 0.5, 1), field((), 1, 2), ti.field(int, ())

        @ti.kernel
        def step(self, size: float):
            self.steps[None] += 1
            for i, j in self.x:
                self.x[i, j] += size * ti.sin(self.x[i, j] * self.rate[None]) * ti.random()

        @ti.kernel
        def jitter(self):
            for i, j in self.x:
                self.x[i, j] += ti.random()

        @ti.kernel
        def measure(self):
            for i, j in self.x:
                self.loss[None] += self.x[i, j].norm_sqr()

        def run(self, count):
            for _ in range(count):
                self.step(0.3)
                self.jitter()
            self.measure()

    walk = Walk()
    walk.x.fill(0.7), walk.x.grad.fill(5), walk.loss.grad.fill(3)
    everything = [walk.x, walk.x.grad, walk.rate, walk.rate.grad, walk.loss, walk.loss.grad, walk.steps]
    before = [part.to_numpy() for part in everything]

    def fails():
        walk.run(1)
        raise KeyError

    assert set(gradcheck(walk.step, 0.3).inputs) == {"self.x[0]", "self.x[1]", "self.rate"}
    summary = gradcheck(walk.run, 3, loss=walk.loss, inputs=[walk.rate])
    assert (summary.inputs, summary.launches) == (("self.rate",), 7)
    assert ("install()" in str(summary)) != install
    with pytest.raises(KeyError):
        gradcheck(fails, loss=walk.loss)
    for part, values in zip(everything, before, strict=True):
        np.testing.assert_array_equal(part.to_numpy(), values)
    assert ti.lang.kernel_impl.Kernel.launch_kernel is launch


def test_block_that_replays_into_scratch_fields_passes(start):
    start()
    x, scratch, loss = field((6, 8), 0.2, 1), field(8), field()

    @ti.kernel
    def clear():
        for i in scratch:
            scratch[i], scratch.grad[i] = 0.0, 0.0

    @ti.kernel
    def scatter(t: int):
        for i in scratch:
            scratch[i // 2] += x[t, i] ** 2

    @ti.kernel
    def gather(t: int):
        for i in scratch:
            x[t + 1, i] = ti.sin(scratch[i // 2] + x[t, i])

    @ti.kernel
    def measure():
        for i in scratch:
            loss[None] += x[5, i]

    @ti.ad.grad_replaced
    def step(t):
        clear(), scatter(t), gather(t)

    @ti.ad.grad_for(step)
    def step_grad(t):
        clear(), scatter(t), gather.grad(t), scatter.grad(t)

    assert gradcheck(lambda: ([step(t) for t in range(5)], measure()), loss=loss).inputs == ("x",)


def test_sparse_fields(start):
    start()
    x, y, loss = ti.field(float), ti.field(float), field()
    blocks = [ti.root.pointer(ti.i, 8) for _ in range(2)]
    blocks[0].dense(ti.i, 2).place(x), blocks[1].dense(ti.i, 2).place(y)
    ti.root.lazy_grad()
    for i in (10, 11):
        x[i] = i / 10
    right, wrong = sine_block(x, y), sine_block(x, y, 1.1, 10)

    @ti.kernel
    def active_blocks(block: ti.template()) -> int:
        count = 0
        for _ in block:
            count += 1
        return count

    assert gradcheck(lambda: (right(), add_squares(y, loss)), loss=loss)
    assert "`x[10]`" in failure(lambda: (wrong(), add_squares(y, loss)), loss=loss).reason
    assert [active_blocks(block) for block in blocks] == [1, 0]
    np.testing.assert_allclose(x.to_numpy()[8:12], [0, 0, 1.0, 1.1])


@pytest.mark.parametrize("kind", ["ndarray", "tensor"])
def test_arrays(start, kind):
    start()
    values = np.linspace(0.1, 1, 10, dtype=np.float32).reshape(5, 2)
    if kind == "tensor":
        torch = pytest.importorskip("torch")
        x, loss = torch.tensor(values, requires_grad=True), torch.zeros(1, requires_grad=True)
    else:
        x, loss = ti.ndarray(ti.math.vec2, 5, needs_grad=True), ti.ndarray(float, 1, needs_grad=True)
        x.from_numpy(values)

    @ti.kernel
    def total(points: ti.types.ndarray(ti.math.vec2, 1), out: ti.types.ndarray(), cut: ti.template()):
        for i in points:
            out[0] += points[i].norm()
            if ti.static(cut) and i == 3:
                out[0] += ti.bit_cast(ti.bit_cast(points[i].y, ti.i32), ti.f32)

    assert gradcheck(total, x, loss, False, loss=loss).inputs == ("points",)
    assert "`points[3, 1]`" in failure(total, x, loss, True).reason
    np.testing.assert_array_equal(x.detach() if kind == "tensor" else x.to_numpy(), values)
    assert x.grad is None if kind == "tensor" else not x.grad.to_numpy().any()


def test_function_that_makes_its_own_temporaries(start):
    start()
    x, loss = ti.ndarray(float, 4, needs_grad=True), field()
    x.fill(0.5)

    @ti.kernel
    def square(source: ti.types.ndarray(), target: ti.types.ndarray()):
        for i in source:
            target[i] = source[i] ** 2
            loss[None] += source[i]

    def forward():
        first, second = (ti.ndarray(float, 4, needs_grad=True) for _ in range(2))
        square(x, first), square(first, second), square(second, first)
        loss.to_numpy()

    assert gradcheck(forward, loss=loss).inputs == ("source",)


def test_refuses_to_pass_when_it_has_seen_nothing(start):
    start()
    x, constant, loss, other = field(4, 1, 2), field(4, 1, 2, needs_grad=False), field(), field()

    @ti.kernel
    def root(shift: float):
        for i in x:
            loss[None] += ti.sqrt(x[i] - shift)

    @ti.kernel
    def chaos():
        for i in x:
            value = x[i] / 3
            for _ in range(60):
                value = 3.9 * value * (1 - value)
            loss[None] += value

    assert "forward pass gives a NaN" in failure(root, 5.0).reason
    assert "nothing to check" in failure(lambda: None).reason
    assert "nothing to check" in failure(add_squares, constant, loss).reason
    assert "does not depend" in failure(add_squares, x, other, loss=loss).reason
    assert "too rough" in failure(chaos).reason
    x[2] = 0.5
    assert "`x[2]` is not finite" in failure(root, 0.5).reason


def test_bad_arguments(start):
    start()
    x, loss = field(4, 1, 2), field()
    assert "cannot call" in failure(None).reason
    assert "`loss` must" in failure(add_squares, x, loss, loss=x).reason
    assert "rtol=-1" in failure(add_squares, x, loss, rtol=-1).reason
    with ti.ad.Tape(loss):
        assert "Tape of its own" in failure(add_squares, x, loss).reason
