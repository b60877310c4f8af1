"""Where the LLVM back end cannot start, gradients are still right. This file is also the process that shows it."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import taichi as ti

import ti_adstack


def forbid_llvmlite():
    sys.modules["llvmlite.binding"] = None


def break_the_linker():
    import llvmlite.binding as llvm

    def refuse(**_):
        raise RuntimeError("no executable memory")

    llvm.create_lljit_compiler = refuse


def differentiate_in_place(is_sparse):
    x, loss = ti.field(ti.f32, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
    (ti.root.pointer if is_sparse else ti.root.dense)(ti.i, 2).dense(ti.i, 2).place(x, x.grad)

    @ti.kernel
    def square():
        for i in range(4):
            x[i] = x[i] * x[i]

    @ti.kernel
    def total():
        for i in range(4):
            loss[None] += x[i]

    start = np.float32([0.5, 1, 1.5, -1])
    for _ in range(2):  # the second round has gradients to clear
        for i, value in enumerate(start):
            x[i] = value
        with ti.ad.Tape(loss):
            square()
            square()
            total()
        np.testing.assert_allclose([x.grad[i] for i in range(4)], 4 * start**3, rtol=1e-6)


def main(fault, is_sparse):
    fault()
    ti.init(arch=ti.cpu, offline_cache=False)
    ti_adstack.install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        differentiate_in_place(is_sparse)
    [warning] = [warning for warning in caught if warning.category is ti_adstack.AdstackWarning]
    assert "the Taichi back end takes over" in str(warning.message)
    assert warning.filename == __file__

    ti_adstack.install(backend="llvm")
    with pytest.raises(ti_adstack.AdstackError, match="cannot start"):
        differentiate_in_place(False)


@pytest.mark.parametrize("arguments", [("forbid_llvmlite", "dense"), ("break_the_linker", "sparse")], ids=" ".join)
def test_the_taichi_back_end_takes_over_with_one_warning(arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, *arguments], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    main(globals()[sys.argv[1]], sys.argv[2] == "sparse")
