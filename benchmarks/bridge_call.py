"""The cost of one small call through PyTorch and JAX, forward and backward, on the CPU.

A kernel is compared with a raw launch of it and of its `grad` on stock Taichi, and a simulation with the same launches
under `ti.ad.Tape`. Everything that is compared takes turns in one process.
"""

import argparse
import statistics
import time

import jax
import numpy as np
import taichi as ti
import torch

import ti_adstack

SIZE, STEPS, CALLS = 64, 100, 20


@ti.kernel
def scale(x: ti.types.ndarray(), out: ti.types.ndarray(), gain: float):
    for i in x:
        out[i] = gain * ti.sin(x[i])


@ti.kernel
def repeat(x: ti.types.ndarray(), out: ti.types.ndarray(), gain: float):
    for i in x:
        value = x[i]
        for _ in range(int(4 * x[i])):
            value = ti.sin(value)
        out[i] = gain * value


@ti.kernel
def thrice(x: ti.types.ndarray(), out: ti.types.ndarray(), gain: float):
    for i in x:
        out[i] = gain * ti.sin(ti.sin(ti.sin(x[i])))


@ti.kernel
def overwrite(x: ti.types.ndarray(), out: ti.types.ndarray(), gain: float):
    for i in x:
        out[i] = ti.sin(x[i])
    for i in x:
        out[i] = ti.sin(out[i])
    for i in x:
        out[i] = gain * ti.sin(out[i])


@ti.kernel
def jitter(x: ti.types.ndarray(), out: ti.types.ndarray(), gain: float):
    for i in x:
        out[i] = gain * ti.sin(x[i]) + ti.random()


def kernel_calls(kernel, on_stock, values):
    """Each returns its gradient."""
    raw, out, x = (torch.tensor(values, requires_grad=True) for _ in range(3))
    ones, function, in_jax = torch.ones(SIZE), ti_adstack.torch_function(kernel), ti_adstack.jax_function(kernel)
    key, array = jax.random.key(0), jax.numpy.asarray(values)
    gradient = jax.jit(jax.value_and_grad(lambda x: in_jax(x, x.shape, 2.0, rng=key).sum()))

    def stock():
        raw.grad, out.grad = None, ones.clone()
        on_stock(raw, out, 2.0)
        on_stock.grad(raw, out, 2.0)
        return raw.grad

    def through_torch():
        x.grad = None
        function(x, x.shape, 2.0).backward(ones)
        return x.grad

    return {"stock, raw": stock, "torch": through_torch, "JAX": lambda: jax.block_until_ready(gradient(array))[1]}


def simulation_calls(values):
    ti_adstack.install()
    x, loss = ti.field(ti.f32, SIZE, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def step():
        for i in x:
            x[i] = ti.sin(x[i])

    @ti.kernel
    def total():
        for i in x:
            loss[None] += x[i]

    def simulate():
        for _ in range(STEPS):
            step()

    function, in_jax = (bridge(simulate, [x], [x]) for bridge in (ti_adstack.torch_function, ti_adstack.jax_function))
    start, array = torch.tensor(values, requires_grad=True), jax.numpy.asarray(values)
    gradient = jax.jit(jax.value_and_grad(lambda x: in_jax(x).sum()))

    def taped():
        x.from_numpy(values)
        with ti.ad.Tape(loss):
            simulate()
            total()
        return x.grad.to_numpy()

    return {
        "our Tape": taped,
        "torch": lambda: torch.autograd.grad(function(start).sum(), start)[0],
        "JAX": lambda: jax.block_until_ready(gradient(array))[1],
    }


def slope_of_sines(values, counts):
    state, slope = values.astype(np.float64), 1.0
    for done in range(np.max(counts)):
        state, slope = np.sin(state), slope * np.where(done < counts, np.cos(state), 1)
    return slope


def compare(title, calls, expected, rounds):
    times = {name: [] for name in calls}
    for name, call in [*calls.items()] * 2:
        np.testing.assert_allclose(call(), expected, rtol=1e-4, err_msg=name)
    for name, call in [*calls.items()] * rounds:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times[name].append((time.perf_counter() - start) / CALLS)
    medians = {name: statistics.median(found) for name, found in times.items()}
    print(title)
    for name, median in medians.items():
        print(f"  {name:<12}{median * 1e6:8.0f} µs{median / next(iter(medians.values())):8.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--threads", type=int, default=1, help="more make Taichi's own small launches slower")
    options = parser.parse_args()
    ti.init(arch=ti.cpu, cpu_max_num_threads=options.threads)
    values = np.linspace(0.1, 1, SIZE, dtype=np.float32)
    for title, kernel, on_stock, sines in (
        (f"One kernel on {SIZE} elements", scale, scale, 1),
        ("With a loop whose length is in the data", repeat, repeat, (4 * values).astype(int)),
        ("With overwritten values to record, which stock gets wrong and runs without", overwrite, thrice, 3),
        ("With a draw, which stock cannot differentiate and runs without", jitter, scale, 1),
    ):
        compare(title, kernel_calls(kernel, on_stock, values), 2 * slope_of_sines(values, sines), options.rounds)
    compare(
        f"A simulation of {STEPS} launches", simulation_calls(values), slope_of_sines(values, STEPS), options.rounds
    )


if __name__ == "__main__":
    main()
