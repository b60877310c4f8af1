import concurrent.futures
import functools
import sys
import threading

import numpy as np
import pytest
import taichi as ti
from programs import F64, Array, Pendulums, dropout, energy, energy_twin, iterate_in_place, multiply, pendulums_twin

import ti_adstack
from ti_adstack import jax_function

jax = pytest.importorskip("jax")
jnp = jax.numpy


def uniform(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.2, 1.2, shape).astype(np.float32)


def assert_close(ours, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-6), ours, expected)


def test_a_kernel_under_jit_vmap_grad_and_scan(installed):
    function = jax_function(multiply)

    def gradients(multiply):
        def loss(a, b, gain):
            last, each = jax.lax.scan(lambda h, row: (multiply(h, row, gain), multiply(h, h, 0.5).sum()), a, b)
            return last.sum() + each.sum()

        batched = jax.vmap(jax.value_and_grad(loss, (0, 1, 2)), (0, None, 0))
        return jax.jit(batched)(uniform(2, 3), uniform(4, 3), uniform(2))

    ours = gradients(lambda a, b, gain: function(a, b, (np.int64(3),), gain))
    assert_close(ours, gradients(lambda a, b, gain: gain * a * jnp.sin(b)))


def test_writes_in_place_integers_and_returned_values(start):
    start(F64)
    ti_adstack.uninstall()
    with jax.enable_x64():
        x, trips = jnp.linspace(0.2, 1, 3), np.arange(3, dtype=np.int32)

        def loss(x, stiffness, offset):
            moved, total, count = jax_function(iterate_in_place)(x, trips, (), 1)
            return total * count[0] + jax_function(energy)(moved, stiffness, offset, 3)

        def twin(x, stiffness, offset):
            for k in range(2):
                x = jnp.where(k < trips, jnp.sin(x) + 0.5 * x**2, x)
            return (x**2).sum() * 3 + energy_twin(x, stiffness, offset, 3)

        assert_close(*(jax.jit(jax.grad(f, (0, 1, 2)))(x, 1.5, jnp.array([0.3, 0.4])) for f in (loss, twin)))


def test_a_simulation_under_jit_vmap_jacrev_and_scan(installed):
    world = Pendulums()

    def jacobians(simulate):
        def chain(x, k):
            return jax.lax.scan(lambda x, _: (simulate(x, k, 4), None), x, length=3)[0].sum(0)

        return jax.jit(jax.vmap(jax.jacrev(chain, (0, 1)), (0, None)))(uniform(2, 3, 2), 0.8)

    assert_close(
        jacobians(jax_function(world.simulate, **world.ports)), jacobians(functools.partial(pendulums_twin, jnp))
    )


def test_pullbacks_outlive_changes_to_the_fields_and_are_then_let_go(installed):
    world, x = Pendulums(), uniform(3, 2)
    function, pullbacks = jax_function(world.simulate, **world.ports), {}
    for dt in (0.1, 0.3):
        world.dt[None] = dt
        pullbacks[dt] = jax.vjp(lambda x: function(x, 0.8, steps=5), x)[1]
    for dt in (0.1, 0.3, 0.1):
        assert_close(pullbacks[dt](x), jax.vjp(functools.partial(pendulums_twin, jnp, k=0.8, steps=5, dt=dt), x)[1](x))

    step = jax.jit(jax.grad(lambda x: (jax.checkpoint(lambda x: function(x, 0.8, 2))(x) ** 2).sum()))
    for _ in range(20):
        step(x)
    assert not function._tickets._waiting and len(function._tickets._pulled) <= 5
    with pytest.raises(Exception, match="kept for this pullback is gone"):
        jax.block_until_ready(pullbacks[0.1](x))


def test_calls_that_jax_runs_later_on_another_thread(installed):
    world, x, large = Pendulums(), uniform(3, 2), jnp.ones((700, 700)) / 700
    slow = jax.jit(lambda x: x * (large @ (large * x[0, 0] / x[0, 0]) @ large)[0].sum())
    has_begun, has_written = threading.Event(), threading.Event()

    def simulate(waits):
        has_begun.set()
        has_written.wait(0.2 * waits)
        world.simulate(2)

    def loss(x):
        total = 0
        for dt in (0.1, 0.3):
            world.dt[None] = dt
            total += function(slow(x), 0.8, False).sum()
        world.dt[None] = 0.5
        return total

    function = jax_function(simulate, **world.ports)
    expected = jax.grad(lambda x: sum(pendulums_twin(jnp, x, 0.8, 2, dt).sum() for dt in (0.1, 0.3)))(x)
    for _ in range(2):
        assert_close(jax.grad(loss)(x), expected)

    compiled = jax.jit(lambda x: function(x, 0.8, True))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        has_written.set()
        compiled(x).block_until_ready()
        has_begun.clear(), has_written.clear()
        result = pool.submit(lambda: compiled(x).block_until_ready())
        has_begun.wait()
        world.dt[None] = 9  # waits for its turn
        has_written.set()
        assert_close(result.result(), pendulums_twin(jnp, x, 0.8, 2, 0.5))


def test_draws_follow_the_key(installed):
    function, x, keys = jax_function(dropout), np.ones(8, np.float32), jax.random.split(jax.random.key(0))

    def loss(x, key):
        y = jax.checkpoint(lambda x: function(x, 8, rng=key) ** 2)(x)
        return y.sum(), y

    gradients, y = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))(x, keys)
    assert_close(gradients, 2 * y)
    assert_close(function(x, 8, rng=keys[1]) ** 2, y[1])
    assert not np.allclose(y[0], y[1])
    assert not np.allclose(function(x, 8), function(x, 8))
    with pytest.warns(ti_adstack.AdstackWarning, match="the same random numbers"):
        jax.block_until_ready(jax.jit(lambda x: function(x, 8))(x))


@pytest.mark.cpu_only
def test_denormal_numbers_are_treated_as_in_a_plain_launch(installed):
    @ti.kernel
    def scale(x: Array, factor: Array, out: Array):
        for i in x:
            out[i] = x[i] * factor[i]

    x = np.tile(np.array([1000, 0x0DA24260], np.uint32).view(np.float32), 2**16)  # a denormal number, and 1e-30
    factor, expected = np.tile(np.float32([1e30, 1e-10]), 2**16), np.empty_like(x)
    scale(x, factor, expected)
    assert expected[0] > 0
    function = jax_function(scale)
    results = jax.jit(lambda x, y: [function(v, factor, x.shape) for v in (x, y)])(x, x.copy())
    assert all(np.array_equal(np.asarray(result).view(np.uint32), expected.view(np.uint32)) for result in results)


def test_on_another_device_arrays_pass_through_the_host(installed, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x = uniform(3)
    assert_close(jax.grad(lambda b: jax_function(multiply)(x, b, 3, 2.0).sum())(x), 2 * x * np.cos(x))


def test_refusals(installed, monkeypatch):
    function, world, x = jax_function(multiply), Pendulums(), uniform(3)
    with pytest.raises(ti_adstack.AdstackError, match="no second derivative") as raised:
        jax.hessian(lambda x: function(x, x, 3, 1.0).sum())(x)
    assert raised.value.where.file == __file__
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: function(x, x, 3, 1.0), (x,), (x,))
    with pytest.raises(ti_adstack.AdstackError, match="own arguments"):
        jax.grad(lambda n: jax_function(world.simulate, **world.ports)(uniform(3, 2), 1.0, n).sum())(2.0)
    ti_adstack.install(strategy="native")
    with pytest.raises(Exception, match="Taichi's own adjoint"):
        jax.block_until_ready(jax.grad(lambda x: function(x, x, 3, 1.0).sum())(x))
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ti_adstack.AdstackError, match="extra `jax`"):
        jax_function(multiply)
