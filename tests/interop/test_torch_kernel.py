import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import taichi as ti
from programs import F64, Array, dropout, energy, energy_twin, iterate_in_place, multiply

import ti_adstack
from ti_adstack import torch_function

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.manual_seed(sum(shape))).add(0.2).requires_grad_()


@ti.kernel
def normalise(x: Array, out: Array, total: Array):
    for i in x:
        out[i] = ti.exp(x[i])
        total[None] += ti.exp(x[i])
    for i in x:
        out[i] = out[i] / total[None]


@pytest.fixture(params=["llvm", "taichi", "not installed"])
def each_setting(start, request):
    start(F64, backend="taichi" if request.param == "taichi" else "auto")
    if request.param == "not installed":
        ti_adstack.uninstall()


def test_passes_torchs_gradcheck_with_writes_in_place_and_integers(each_setting):
    function, x, trips = torch_function(iterate_in_place), leaf(4), torch.arange(4, dtype=torch.int32)
    before = x.detach().clone()
    assert torch.autograd.gradcheck(lambda x, total: function(x, trips, total, 1)[:2], (x, leaf()))
    result, total, count = function(x, trips, (), 1)
    assert torch.equal(x, before)
    assert count.tolist() == [6] and count.dtype == torch.int32 and not count.requires_grad
    torch.testing.assert_close(total, result.square().sum())


@ti.kernel
def sweep(x: Array, trips: Array, gain: float) -> float:
    total = 0.0
    for i in range(trips.shape[0]):
        for j in range(trips[i]):
            x[i, j % 2] = gain * ti.sin(x[i, j % 2] + x[i, 1 - j % 2])
        total += x[i, 0]
    return total


def test_later_calls_that_record_are_not_planned_again_however_long_they_loop(start, monkeypatch):
    start(F64)
    function, x, gain = torch_function(sweep), leaf(3, 2), leaf()

    def twin(trips):
        pair = list(x.unbind(1))
        for j in range(int(trips.max())):
            pair[j % 2] = torch.where(j < trips, gain * (pair[0] + pair[1]).sin(), pair[j % 2])
        return torch.stack(pair, 1), pair[0].sum()

    def gradients(run, *lengths):
        results = [run(torch.tensor([1, length, 2], dtype=torch.int32)) for length in lengths]
        return results, torch.autograd.grad(sum(state.square().sum() + total for state, total in results), (x, gain))

    torch.testing.assert_close(gradients(lambda trips: function(x, trips, gain), 3), gradients(twin, 3))
    monkeypatch.delattr("ti_adstack.interop.kernel_operation.Launch")
    lengths = 3, 40, 0, 90, 5
    torch.testing.assert_close(gradients(lambda trips: function(x, trips, gain), *lengths), gradients(twin, *lengths))


def test_native_strategy_with_saved_tensors_that_move(start):
    start(F64, strategy="native")
    a, b = leaf(3), leaf(3)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        result = torch_function(multiply)(2 * a, b, 3, 1.5)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (a, b)) for y in (result, 3 * a * b.sin())))


def test_results_that_the_kernel_reads_back(start):
    start(F64)
    x = leaf(5)
    result, _ = torch_function(normalise)(x, x.shape, ())
    torch.testing.assert_close(*(torch.autograd.grad(y[1], x) for y in (result, x.softmax(0))))


def test_matches_torch_for_views_shared_inputs_and_a_second_backward(start):
    start(F64)
    function = torch_function(multiply)

    def gradients(multiply):
        a, b, constant = leaf(3, 4), leaf(3), leaf(4, 3).detach()
        hidden = multiply(a.T, b.expand(4, 3), 2.0)
        loss = multiply(hidden, hidden, 1.5).T.mul(a).sum() + multiply(a, a, 1).sum()
        loss = loss + multiply(constant, hidden, torch.tensor(3.0)).sum() + multiply(a[:, ::2], a[:, 1::2], 1).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        assert constant.grad is None
        return loss, a.grad, b.grad

    torch.testing.assert_close(
        gradients(lambda a, b, gain: function(a, b, gain=gain, out=a.shape)),
        gradients(lambda a, b, gain: gain * a * b.sin()),
    )


def test_each_forward_call_keeps_its_own_draws(each_setting):
    function, x = torch_function(dropout), leaf(6)
    first, second = function(x, 6), function(x, x)
    seed = torch.ones_like(x)
    torch.autograd.backward([first, second], [seed, seed])
    assert not torch.allclose(first, second)
    assert seed.eq(1).all()
    torch.testing.assert_close(x.grad, (first + second) / x)


def test_method_over_vector_elements_in_f32(start):
    start()

    @ti.data_oriented
    class Spring:
        def __init__(self):
            self.rest = ti.field(float, ())

        @ti.kernel
        def pull(self, x: ti.types.ndarray(ti.math.vec3, 1), force: ti.types.ndarray(ti.math.vec3, 1)):
            for i in x:
                force[i] = x[i] * (x[i].norm() - self.rest[None])

    spring, x = Spring(), leaf(5, 3).detach().float().requires_grad_()
    spring.rest[None] = 0.5
    function = torch_function(spring.pull)
    results = function(x, x.shape), x * (x.norm(dim=1, keepdim=True) - 0.5)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))
    with torch.no_grad():
        torch.testing.assert_close(function(x, x.shape), results[1])
    assert function(x[:0], (0, 3)).shape == (0, 3)


def test_torch_sees_which_tensors_the_gradient_needs(start):
    start(F64)
    function, a = torch_function(multiply), leaf(3)
    hidden = a * 1
    result = function(hidden, a, 3, 1.0)
    result.mul_(2).sum().backward(retain_graph=True)
    torch.testing.assert_close(a.grad, 2 * (a.sin() + a * a.cos()))
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_inputs_are_not_copied_and_are_freed_by_backward(start):
    start(F64)
    hidden, saved = leaf(3) * 1, []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()) or tensor, lambda t: t
    ):
        result = torch_function(multiply)(hidden, hidden, 3, 1.0)
    assert set(saved) == {hidden.data_ptr()}
    storage = weakref.ref(hidden.untyped_storage())
    del hidden
    assert storage() is not None
    result.sum().backward()
    gc.collect()
    assert storage() is None


def test_refusals(start):
    start(F64)
    function, x, weights = torch_function(multiply), leaf(3), ti.field(float, 3, needs_grad=True)

    @ti.kernel
    def weigh(x: Array, out: Array):
        for i in x:
            out[i] = weights[i] * x[i]

    def refusal(call):
        with pytest.raises(ti_adstack.AdstackError) as raised:
            call()
        assert raised.value.where.file == __file__
        return raised.value.reason

    assert "`gain` of `multiply` has the shape ()" in refusal(lambda: function(x, x, 3, x))
    assert "tensor on meta" in refusal(lambda: function(x, x.to("meta"), 3, 1))
    assert "`b` of `multiply` is an array" in refusal(lambda: function(x, [1.0, 2.0, 3.0], 3, 1))
    assert "field `weights`" in refusal(lambda: torch_function(weigh)(x, 3))
    result = function(x, x, 3, 1)
    start(F64)
    assert "ti.init or ti.reset" in refusal(result.sum().backward)


def test_the_kernel_may_be_passed_by_either_name(start):
    start(F64)
    x = leaf(3)
    for function in (torch_function(kernel=multiply), torch_function(function=multiply)):
        assert torch.allclose(function(x, x, 3, 1), x * x.sin())
    with pytest.raises(ti_adstack.AdstackError, match="one kernel or function"):
        torch_function(multiply, kernel=multiply)


def test_arrays_on_the_host_are_copied_to_taichis_device_and_numbers_are_not(start):
    from ti_adstack.interop.torch_tensors import Tensors

    start(F64)
    framework = Tensors()
    framework.device, framework.is_on_host = torch.device("meta"), False
    operation = SimpleNamespace(is_by_value=lambda n: n == 1)
    array, number = framework.on_device(operation, [leaf(3), leaf()])
    assert (array.device.type, array.requires_grad, number.device.type) == ("meta", True, "cpu")


def test_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ti_adstack.AdstackError, match=r"extra `torch`"):
        torch_function(multiply)


def test_importing_the_package_leaves_the_frameworks_alone():
    check = "import sys, ti_adstack; sys.exit('torch' in sys.modules or 'jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_one_tensor_as_an_input_and_as_what_is_updated(start):
    start(F64)

    @ti.kernel
    def gate(x: Array, out: Array):
        for i in x:
            out[i] *= ti.sin(x[i])

    x = leaf(4)
    torch_function(gate)(x, x).sum().backward()
    torch.testing.assert_close(x.grad, x.sin() + x * x.cos())


def test_later_calls_with_other_floats_shapes_and_aliases(each_setting):
    function = torch_function(multiply)
    for n, gain, is_shared in [(3, 1.0, True), (3, 2.0, False), (3, -0.5, False), (3, 4, True), (5, 1.5, False)]:
        a = leaf(n)
        b = a if is_shared else leaf(2 * n)[::2]
        results = function(a, b, n, gain), gain * a * b.sin()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (a, b)) for y in results))
        torch.testing.assert_close(function(a.detach(), b.detach(), n, gain), results[1])


@pytest.mark.parametrize("size", [2, 2**15])
def test_a_field_that_changes_before_the_backward_pass(start, size):
    start(F64)
    ti_adstack.uninstall()
    gain, x = ti.field(float, size), leaf(size)

    @ti.kernel
    def scale(x: Array, out: Array):
        for i in x:
            out[i] = gain[i] * x[i]

    function, results = torch_function(scale), []
    for change in (lambda: gain.fill(2), lambda: None, lambda: gain.__setitem__(1, 5), lambda: None):
        change()
        results.append(function(x, size))
    if size > 2:
        assert len({id(result.grad_fn.kept.constants) for result in results}) == 2
    gain.from_numpy(np.full(size, 9.0))
    sum(results).sum().backward()
    assert x.grad[:2].tolist() == [8, 14]
    assert np.all(gain.to_numpy() == 9)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_draws_follow_torchs_generator(installed, use_reentrant):
    function, x = torch_function(dropout), torch.ones(16, requires_grad=True)
    torch.manual_seed(1)
    y = checkpoint(lambda v: function(v, v.shape) ** 2, x, use_reentrant=use_reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y)
    torch.manual_seed(1)
    assert torch.equal(function(x.detach(), 16) ** 2, y)
    before = torch.get_rng_state()
    torch_function(multiply)(x, x, 16, 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_numbers_as_tensors_and_returned_values(start):
    start(F64)
    function, inputs = torch_function(energy), (leaf(4), leaf(), leaf(2))
    for power in (3, torch.tensor(2), 3):
        results = function(*inputs, power), energy_twin(*inputs, power)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y**2, inputs) for y in results))


def test_narrow_floats_are_widened(installed):
    layer, x, function = torch.nn.Linear(3, 3), leaf(3).detach().float(), torch_function(multiply)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            hidden = layer(x)
            results = function(hidden, x, (np.int64(3),), 2.0), 2 * hidden.float() * x.sin()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight, retain_graph=True) for y in results))
