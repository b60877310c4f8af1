import functools
import weakref

import numpy as np
import pytest
import taichi as ti
from programs import F64, Pendulums, pendulums_twin

import ti_adstack
from ti_adstack import torch_function
from ti_adstack.session.dispatch import dispatcher

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
twin = functools.partial(pendulums_twin, torch)


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.manual_seed(sum(shape))).add(0.2).requires_grad_()


def assert_same_gradients(ours, expected, inputs):
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, expected)))


def test_several_calls_and_several_backward_passes_while_the_fields_move_on(start):
    start(F64)
    ti_adstack.uninstall()
    world, x, k = Pendulums(), leaf(3, 2), leaf()
    function = torch_function(world.carry_on, **world.ports)
    for steps in (4, 4, 4, 6):  # later rounds reuse the commands of earlier ones
        world.v.fill(0.5)
        world.dt[None] = 0.1
        first = function(x, k, steps)
        world.v.fill(-1)
        world.dt[None] = 0.2
        second = function(first, 2 * k, steps=3)
        loss, pullbacks = (
            second.square().sum() + first.sum(),
            [weakref.ref(y.grad_fn.kept.pullback) for y in (first, second)],
        )
        first = twin(x, k, steps, v=0.5)
        expected = torch.autograd.grad(twin(first, 2 * k, 3, 0.2, -1).square().sum() + first.sum(), (x, k))
        for field in (world.x, world.v, world.dt, world.x.grad, world.v.grad):
            field.fill(7)
        for retain in (True, True, False):
            torch.testing.assert_close(torch.autograd.grad(loss, (x, k), retain_graph=retain), expected)
        assert all(np.all(f.to_numpy() == 7) for f in (world.x, world.v, world.dt, world.x.grad, world.v.grad))
        assert all(pullback() is None for pullback in pullbacks)


def test_a_long_simulation_keeps_to_the_budget(start):
    start(F64, memory_budget=2**16)
    world, x, k = Pendulums(64), leaf(64, 2), leaf()
    function = torch_function(ti_adstack.freeze(world.simulate), **world.ports)
    for _ in range(3):
        result = function(x, k, 200)
        torch.autograd.grad(result.sum(), x, retain_graph=True)
        assert_same_gradients(result, twin(x, k, 200), (x, k))
        statistics = dispatcher.metrics.tapes[-1].statistics
        assert statistics.checkpoints and statistics.peak_bytes <= 2**16 < 200 * x.nbytes


def test_ndarrays_time_axes_blocked_layouts_and_writes_from_python(start, backend):
    start(F64, backend=backend)
    begin, path, count = (
        ti.ndarray(float, 4, needs_grad=True),
        ti.field(float, (6, 4), needs_grad=True),
        ti.field(int, ()),
    )
    end = ti.field(float, needs_grad=True)
    ti.root.dense(ti.i, 2).dense(ti.i, 2).place(end, end.grad)

    @ti.kernel
    def advance(t: int, source: ti.types.ndarray(), weights: ti.types.ndarray()):
        for i in end:
            path[t, i] = weights[t] * ti.sin(source[i] if t == 0 else path[ti.max(t - 1, 0), i])
            end[i] = path[t, i]
        count[None] = t

    def simulate(weights):
        begin[0] = 0.25
        for t in range(6):
            advance(t, begin, weights)

    function, x, weights = torch_function(simulate, [begin], [end, path, count]), leaf(4), leaf(6).detach()
    for _ in range(2):
        last, rows, steps = function(x, weights)
        expected = [torch.cat([torch.tensor([0.25]), x[1:]])]
        for weight in weights:
            expected.append(weight * expected[-1].sin())
        assert steps == 5 and not steps.requires_grad
        assert_same_gradients(last * rows, expected[-1] * torch.stack(expected[1:]), x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_draws_follow_torchs_generator(start, use_reentrant):
    start(F64)
    x, noise, given = ti.field(float, 8, needs_grad=True), ti.field(float, 8), torch.ones(8, requires_grad=True)

    @ti.kernel
    def draw():
        for i in noise:
            noise[i] = ti.random()

    @ti.kernel
    def shake():
        for i in x:
            x[i] *= noise[i] + ti.random()

    function = torch_function(lambda: (draw(), shake()), [x], [x])
    torch.manual_seed(1)
    y = checkpoint(lambda v: function(v) ** 2, given, use_reentrant=use_reentrant)
    y.sum().backward()
    torch.testing.assert_close(given.grad, 2 * y.float())
    assert not torch.allclose(function(given) ** 2, y)
    torch.manual_seed(1)
    assert torch.equal(function(given) ** 2, y)


def test_refusals(start):
    start(F64)
    world, x, k, steps = Pendulums(), leaf(3, 2), leaf(), [3]
    function = torch_function(world.simulate, **world.ports)

    def refusal(call):
        with pytest.raises(ti_adstack.AdstackError) as raised:
            call()
        assert raised.value.where.file == __file__
        return raised.value.reason

    assert "has the shape (3, 2), and got (2, 3)" in refusal(lambda: function(x.T, k, 1))
    assert "has 2 inputs" in refusal(lambda: function(x))
    assert "own arguments" in refusal(lambda: function(x, k, k))
    assert "take fields and ndarrays" in refusal(lambda: torch_function(world.simulate, [x], [world.x]))
    assert "no outputs" in refusal(lambda: torch_function(world.simulate, [world.x]))
    assert "listed twice" in refusal(lambda: torch_function(world.simulate, [world.k] * 2, [world.x])(k, k, 1))
    assert "its field has none" in refusal(lambda: torch_function(world.simulate, [world.dt], [world.x])(k, 1))
    with ti.ad.Tape(world.k):
        assert "inside a Tape" in refusal(lambda: function(x, k, 1))

    loss = torch_function(lambda: world.simulate(steps[0]), **world.ports)(x, k).sum()
    loss.backward(retain_graph=True)
    steps[0] = 4
    assert "gave other results" in refusal(loss.backward)

    loss = function(x, k, 1).sum()
    start(F64)
    assert "ti.init or ti.reset" in refusal(loss.backward)
    assert "ti.init or ti.reset" in refusal(lambda: function(x, k, 1))


def test_sparse_cells_and_floats_that_pass_through_python(start):
    start(F64)
    x, grid, total = ti.field(float, 4, needs_grad=True), ti.field(float), ti.field(float, (), needs_grad=True)
    blocks = ti.root.pointer(ti.i, 8)
    blocks.dense(ti.i, 4).place(grid)
    ti.root.lazy_grad()

    @ti.kernel
    def splat() -> float:
        for i in x:
            grid[ti.cast(x[i] * 20, int)] += x[i] ** 2
        result = 0.0
        for i in grid:
            result += ti.sin(grid[i])
        return result

    def simulate():
        blocks.deactivate_all()
        total[None] = splat() ** 2

    def expected(x):
        return x.new_zeros(32).index_add(0, (x * 20).long(), x * x).sin().sum() ** 2

    function, given = torch_function(simulate, [x], [total]), leaf(4)
    result = function(given) * function(given / 2)
    result.backward(retain_graph=True)
    assert_same_gradients(result, expected(given) * expected(given / 2), given)
