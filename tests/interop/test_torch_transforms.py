"""Both forms under torch.compile and torch.func, as operators, and inside modules that are copied and saved."""

import copy
import functools
import io
import pickle

import numpy as np
import pytest
import taichi as ti
from programs import F64, Array, Pendulums, dropout, energy, energy_twin, multiply, pendulums_twin

import ti_adstack
from ti_adstack import torch_function
from ti_adstack.interop import functions

torch = pytest.importorskip("torch")
func = torch.func


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.manual_seed(sum(shape))).add(0.2).requires_grad_()


@pytest.fixture(scope="module", autouse=True)
def started(start_for_module):
    start_for_module(F64)


@pytest.fixture(scope="module", params=["kernel", "simulation"])
def pair(request, started):
    """A function of an array (3, 2) and a number, and its twin."""
    if request.param == "kernel":
        function = torch_function(multiply)
        return lambda x, k: function(x, x * x, x.shape, k), lambda x, k: k * x * (x * x).sin()
    world = Pendulums()
    simulation = torch_function(world.simulate, **world.ports)
    return lambda x, k: simulation(x, k, 3), functools.partial(pendulums_twin, torch, steps=3)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_one_compiled_graph_with_several_calls_before_backward(pair):
    def gradients(f, compile=lambda f: f):
        x, k, step = leaf(3, 2), leaf(), compile(lambda x, k: f(f(2 * x, k), k).sum())
        return torch.autograd.grad(step(x, k) * step(3 * x, 2 * k), (x, k))

    torch.testing.assert_close(gradients(pair[0], compiled), gradients(pair[1]))


def test_compiled_with_dynamic_shapes_and_numbers_templates_and_draws():
    @ti.kernel
    def shift(x: Array, out: Array, by: int, gain: float, table: ti.template()):
        for i in x:
            out[i] = gain * x[i] * table[by] * ti.random()

    table, function = ti.field(float, 16), torch_function(shift)
    table.from_numpy(np.arange(16.0))
    step = compiled(lambda x, by, gain: [function(x, x.shape, by, gain, table) for _ in range(2)], dynamic=True)
    for n in range(3, 14):  # more than torch would compile anew
        x = leaf(n)
        first, second = step(x, n, n / 7)
        table[n] = 0
        assert not torch.allclose(first, second) and first.ne(0).all()
        torch.testing.assert_close(torch.autograd.grad((first + second).sum(), x)[0], (first + second) / x)


def test_a_compiled_call_sees_changes_to_a_vector():
    function, offset, x = torch_function(energy), ti.Vector([0.5, 0.25]), leaf(3).detach()
    step = compiled(lambda x: function(x, 2.0, offset, power=np.int64(2)))
    for offset[0] in (0.5, 3.0):
        torch.testing.assert_close(step(x), energy_twin(x, 2.0, offset.to_list(), 2))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.vmap(func.grad(lambda x, k: f(x, k).square().sum(), (0, 1)), (0, None)),
        lambda f: func.grad(lambda x, k: func.vmap(f, (2, None))(x.movedim(0, 2), k).square().sum(), (0, 1)),
        lambda f: func.vmap(func.jacrev(f, (0, 1)), (0, None)),
        lambda f: compiled(func.vmap(func.grad(lambda x, k: f(x, k).square().sum()), (0, None))),
    ],
    ids=["vmap of grad", "grad of vmap", "vmap of jacrev", "compiled"],
)
def test_transforms(pair, transform):
    torch.testing.assert_close(*(transform(f)(leaf(2, 3, 2).detach(), leaf().detach()) for f in pair))


def test_gradcheck(pair):
    assert torch.autograd.gradcheck(pair[0], (leaf(3, 2), leaf()))


def test_opcheck(pair):
    x, k = leaf(3, 2), leaf()
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, k: pair[0](x, k))(x, k).graph
    [node] = graph.find_nodes(op="call_function", target=torch.ops.ti_adstack.run.default)
    name, inputs, seed = torch.fx.map_arg(node.args, lambda given: given.meta["val"])
    inputs = [leaf(*tensor.shape).detach().requires_grad_(0 not in tensor.stride()) for tensor in inputs]
    torch.library.opcheck(node.target, (name, inputs, None if seed is None else torch.tensor(1)))


def test_draws_under_vmap():
    function, x = torch_function(dropout), torch.ones(2, 4)
    for randomness in ("same", "different"):
        gradient, y = func.vmap(func.grad_and_value(lambda v: function(v, 4).sum()), randomness=randomness)(x)
        torch.testing.assert_close(gradient.sum(1), y)
        assert torch.equal(gradient[0], gradient[1]) == (randomness == "same")
    with pytest.raises(ti_adstack.AdstackError, match="inside vmap"):
        func.vmap(lambda v: function(v, 4))(x)


def test_a_module_that_holds_functions_is_copied_and_saved(monkeypatch):
    module, world, saved = torch.nn.Linear(2, 2), Pendulums(), io.BytesIO()
    module.energy, module.simulate = torch_function(energy), torch_function(world.simulate, **world.ports)
    torch.save(module, saved)
    x, arguments = leaf(3, 2), (leaf(3), 2.0, leaf(2), 2)

    def load():
        return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)

    for twin in (copy.deepcopy(module), load()):
        torch.testing.assert_close(twin.simulate(x, 1.0, 2), pendulums_twin(torch, x, 1.0, 2))
    monkeypatch.setattr(functions, "by_handle", {})  # as in another process
    loaded = load()
    torch.testing.assert_close(loaded.energy(*arguments), energy_twin(*arguments))
    with pytest.raises(ti_adstack.AdstackError, match="saved by another process"):
        pickle.loads(pickle.dumps(loaded.simulate))(x, 1.0, 2)
