import functools

import pytest
import taichi as ti
from programs import F64, Array, Pendulums, dropout, energy, multiply, pendulums_twin

import ti_adstack
from ti_adstack import torch_function

torch = pytest.importorskip("torch")
func = torch.func


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.manual_seed(sum(shape))).add(0.2).requires_grad_()


@ti.kernel
def normalise(x: Array, gain: Array, out: Array):
    for i, j in x:
        out[i, j] = ti.exp(gain[None] * x[i, j])
    for i, j in x:
        out[i, j] = out[i, j] / (1 + out[i, j])


@pytest.fixture(scope="module", autouse=True)
def started(start_for_module):
    start_for_module(F64)


@pytest.fixture(scope="module", params=["kernel", "simulation"])
def pair(request, started):
    """A function of an array (2, 2) and a number, and its twin."""
    if request.param == "kernel":
        function = torch_function(normalise)
        return lambda x, k: function(x, k, x.shape), lambda x, k: (k * x).sigmoid()
    world, mask = Pendulums(2), torch.tensor([[0.0, 1.0], [1.0, 1.0]])

    def simulate():
        world.x[0][0] = 0
        world.simulate(2)

    return torch_function(simulate, **world.ports), lambda x, k: pendulums_twin(torch, x * mask, k, 2)


def test_gradgradcheck_and_forward_mode(pair):
    inputs = leaf(2, 2), leaf()
    assert torch.autograd.gradcheck(pair[0], inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(pair[0], inputs, check_fwd_over_rev=True, fast_mode=True)


def test_a_tangent_of_the_cotangent_when_forward_mode_begins_after_the_call(pair):
    forward_ad, inputs = torch.autograd.forward_ad, (leaf(2, 2), leaf())

    def tangents(function):
        result = function(*inputs)
        with forward_ad.dual_level():
            cotangent = forward_ad.make_dual(torch.ones_like(result), leaf(*result.shape).detach())
            return [forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(result, inputs, cotangent)]

    torch.testing.assert_close(*map(tangents, pair))


def test_jvp_and_hessian(pair):
    inputs = leaf(2, 2).detach(), leaf().detach()
    with torch.no_grad():
        torch.testing.assert_close(*(func.jvp(f, inputs, inputs) for f in pair))
    torch.testing.assert_close(*(func.hessian(lambda x, k, f=f: f(x, k).square().sum(), (0, 1))(*inputs) for f in pair))


def test_a_gradient_penalty_sees_the_draws_and_the_fields_of_its_call():
    world, function, x = Pendulums(2), torch_function(dropout), leaf(4)
    simulate = torch_function(world.simulate, **world.ports)
    noisy = function(x, 4)
    results = simulate(noisy.view(2, 2), 0.8, 2), pendulums_twin(torch, (x * (noisy / x).detach()).view(2, 2), 0.8, 2)
    world.dt[None] = 5
    gradients = [torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] for y in results]
    torch.testing.assert_close(*(torch.autograd.grad(gradient.square().sum(), x) for gradient in gradients))


def test_a_simulation_whose_forces_come_from_an_energy():
    x, potential = ti.field(float, 2, needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def add_energy():
        for i in x:
            potential[None] += ti.cos(x[i])

    @ti.kernel
    def descend():
        for i in x:
            x[i] -= 0.5 * x.grad[i]

    def simulate():
        for _ in range(2):
            with ti.ad.Tape(potential):
                add_energy()
            descend()

    def twin(x):
        return functools.reduce(lambda x, _: x + 0.5 * x.sin(), range(2), x)

    start = leaf(2)
    for _ in range(2):
        results = [f(f(start)).sum() for f in (torch_function(simulate, [x], [x]), twin)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y, start) for y in results))


def test_refusals():
    x = leaf(2)

    def derivative(y, order):
        for _ in range(order):
            [y] = torch.autograd.grad(y.sum(), x, create_graph=True)

    with pytest.raises(ti_adstack.AdstackError, match="cannot be differentiated again"):
        derivative(torch_function(multiply)(x, x, 2, 1.0), 3)
    with pytest.raises(ti_adstack.AdstackError, match="neither tangents nor second derivatives"):
        derivative(torch_function(energy)(x, 1.0, (0.0, 0.0), 3), 2)
