"""Switching on and off, and the comings and goings of Taichi's programs and trees."""

import contextlib
import itertools
import sys

import numpy as np
import pytest
import taichi as ti
from isolation import run_script
from numpy.testing import assert_allclose
from stages import STEPS, Swings
from taichi.lang import _ndarray, kernel_impl
from taichi.lang.field import SNodeHostAccessor

import ti_adstack

X = np.linspace(0.5, 1.5, 7, dtype=np.float32)


def define():
    """Stock Taichi gets this kernel's gradient wrong, so a right one is ours."""

    @ti.kernel
    def cube(x: ti.template(), loss: ti.template()):
        for i in x:
            x[i] = x[i] ** 3
            loss[None] += x[i]

    return cube


def new_fields():
    x = ti.field(ti.f32, len(X), needs_grad=True)
    x.from_numpy(X)
    return x, ti.field(ti.f32, (), needs_grad=True)


def is_right(kernel, fields=None):
    x, loss = fields or new_fields()
    with ti.ad.Tape(loss):
        kernel(x, loss)
    return np.allclose(x.grad.to_numpy(), 3 * X**2)


def test_install_lasts_through_reset_and_init_for_kernels_old_and_new(start):
    old = define()
    ti.init(arch=ti.cpu, offline_cache=False)
    fields = new_fields()
    assert not is_right(old, fields)
    ti_adstack.install()
    fields[0].from_numpy(X)
    assert is_right(old, fields)
    for _ in range(2):
        ti.reset()
        ti.init(arch=ti.cpu, offline_cache=False)
        assert is_right(old)
        assert is_right(define())
    ti_adstack.uninstall()
    assert not is_right(old)


def test_uninstall_leaves_taichi_exactly_as_it_was(start):
    owners = [kernel_impl.Kernel, kernel_impl.Func, ti.ad.Tape, ti.Ndarray, SNodeHostAccessor]
    owners += [_ndarray.NdarrayHostAccessor, ti._lib.core, ti._lib.core.ASTBuilder, ti.lang.impl, ti._funcs]
    ti_adstack.uninstall()
    ti.init(arch=ti.cpu, offline_cache=False)
    before = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    start()
    assert is_right(define())
    ti_adstack.uninstall()
    assert [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners] == before
    assert "setter" not in vars(SNodeHostAccessor)


def test_nothing_of_ours_keeps_an_old_program_alive(each_backend):
    """Collected later, it would free memory that the next program is using."""
    program = ti.lang.impl.get_runtime().prog
    references = sys.getrefcount(program)
    assert is_right(define())
    assert sys.getrefcount(program) == references


def test_the_decorator_works_alone_and_sees_what_other_kernels_overwrite(start):
    ti.init(arch=ti.cpu, offline_cache=False)
    decorated, plain = ti_adstack.differentiable(define()), define()
    ti_adstack.uninstall()
    x, loss = new_fields()
    with ti.ad.Tape(loss):
        decorated(x, loss)
        x.copy_from(new_fields()[0])
    assert_allclose(x.grad.to_numpy(), 3 * X**2, rtol=1e-6)
    assert not is_right(plain)


def test_the_decorators_options_win_on_a_method(start):
    start(backend="llvm")

    @ti.data_oriented
    class Model:
        @ti_adstack.differentiable(backend="taichi")
        @ti.kernel
        def cube(self, x: ti.template(), loss: ti.template()):
            for i in x:
                x[i] = x[i] ** 3
                loss[None] += x[i]

    assert is_right(Model().cube)
    assert [kernel["backend"] for kernel in ti_adstack.report().to_dict()["kernels"]] == ["taichi"]


def build_tree():
    builder, x = ti.FieldsBuilder(), ti.field(ti.f32, needs_grad=True)
    builder.dense(ti.i, len(X)).place(x, x.grad)
    tree = builder.finalize()
    x.from_numpy(X)
    return x, tree


def test_a_tree_that_takes_the_place_of_a_destroyed_one(each_backend):
    kernel, loss = define(), new_fields()[1]
    for _ in range(3):
        x, tree = build_tree()
        assert is_right(kernel, (x, loss))
        tree.destroy()
        with pytest.raises(ti_adstack.AdstackError, match="destroyed"):
            kernel.grad(x, loss)
        ti.field(ti.f32, 1000).fill(1)  # takes the freed memory and the tree's number


@pytest.mark.parametrize("end", ["destroy", "reset"])
def test_fields_that_go_while_their_tape_is_open(installed, end):
    (x, tree), loss = build_tree(), new_fields()[1]
    with pytest.raises(ti_adstack.AdstackError, match="are gone"), ti.ad.Tape(loss):
        define()(x, loss)
        tree.destroy() if end == "destroy" else ti.reset()


def test_uninstall_with_a_tape_open_waits_for_its_end(installed):
    kernel, (x, loss) = define(), new_fields()
    with ti.ad.Tape(loss):
        kernel(x, loss)
        ti_adstack.uninstall()
        kernel(x, loss)
    assert_allclose(x.grad.to_numpy(), 3 * X**2 + 9 * X**8, rtol=1e-5)
    assert not is_right(kernel)


def test_an_exception_inside_a_tape_leaves_no_gradient_and_no_trace(installed):
    kernel, (x, loss) = define(), new_fields()
    with pytest.raises(KeyError), ti.ad.Tape(loss):
        kernel(x, loss)
        raise KeyError
    assert not x.grad.to_numpy().any()
    assert_allclose(x.to_numpy(), X**3, rtol=1e-6)
    assert is_right(kernel)


def test_a_fault_in_a_kernel_in_any_round(start):
    start({"default_fp": ti.f64, "debug": True})
    swings = Swings("plain")

    @ti.kernel
    def check():
        assert swings.other[0] == 0, "blown"

    def simulate():
        for _ in range(STEPS):
            swings.advance()
            check()
        swings.score(1.0)

    for run, fails in itertools.product([simulate, ti_adstack.freeze(simulate)], [1, 0, 0, 0, 1, 0]):
        swings.rewind()
        swings.other[0] = fails
        with (
            pytest.raises(AssertionError, match="blown") if fails else contextlib.nullcontext(),
            ti.ad.Tape(swings.loss),
        ):
            run()
        swings.check_whole() if fails else swings.check_right()


@pytest.mark.slow
def test_both_disk_caches_serve_a_second_process_whose_kernel_differs_in_a_constant(tmp_path):
    source = """
        import os
        ti_adstack.install(backend=os.environ["BACKEND"])
        ti.init(arch=ti.cpu, offline_cache=True, offline_cache_file_path=os.environ["TI_ADSTACK_CACHE"] + "/taichi")
        gain = float(os.environ["GAIN"])
        padding = ti.field(ti.f32, int(gain) * 1000)
        x, loss = ti.field(ti.f32, 40, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
        x.fill(1)

        @ti.kernel
        def cube():
            for i in x:
                x[i] = gain * x[i] ** 3
                loss[None] += x[i]

        with ti.ad.Tape(loss):
            cube()
        assert (x.grad.to_numpy() == 3 * gain).all() and (x.to_numpy() == gain).all()
    """
    for backend in ("llvm", "taichi"):
        for gain in "225":
            run_script(tmp_path, source, BACKEND=backend, GAIN=gain, TI_ADSTACK_CACHE=str(tmp_path / "cache"))
    assert any((tmp_path / "cache").glob("objects-*/*"))
    assert any((tmp_path / "cache" / "taichi").rglob("*.tic"))


def test_a_mistake_in_a_real_function_is_raised_as_on_stock(installed):
    @ti.real_func
    def add(a: ti.i32, b: ti.i32):
        return a + b

    @ti.kernel
    def run():
        add(30, 2)

    with pytest.raises(ti.TaichiCompilationError, match="return value must be annotated"):
        run()


def test_an_unsupported_taichi_is_named(monkeypatch):
    ti_adstack.uninstall()
    monkeypatch.setattr(ti, "__version__", (1, 6, 0))
    with pytest.raises(ti_adstack.AdstackError, match=r"1\.7\.0 to 1\.7\.4.*1\.6\.0"):
        ti_adstack.install()


def test_a_later_tape_clears_no_gradient_in_a_destroyed_tree(tmp_path):
    run_script(
        tmp_path,
        """
        ti.init(arch=ti.cpu, offline_cache=False)
        ti_adstack.install()
        w, loss = (ti.field(float, (), needs_grad=True) for _ in range(2))

        @ti.kernel
        def add(source: ti.template()):
            for i in source:
                loss[None] += source[i] + w[None]

        for is_sparse in (False, True):
            a, builder = ti.field(float), ti.FieldsBuilder()
            (builder.pointer(ti.i, 1) if is_sparse else builder).dense(ti.i, 2**16).place(a, a.grad)
            tree, a[0] = builder.finalize(), 1
            with ti.ad.Tape(loss):
                add(a)
            tree.destroy()
            with ti.ad.Tape(loss):
                loss[None] += 3 * w[None]
            assert w.grad[None] == 3
        """,
    )
