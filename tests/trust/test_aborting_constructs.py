"""Kernels on which Taichi's compiler would end the process are compiled by ti_adstack, whatever `forward` says."""

import pytest
from isolation import run_script

POWERS = """
ti.init(arch=ti.cpu, default_fp=ti.f64, offline_cache=False, advanced_optimization={is_optimised})
ti_adstack.install(forward="taichi")
held = ti.field(float, ())
ti.field(float, (), needs_grad=True)  # a program with no gradient is left to Taichi

@ti.kernel
def constant(x: float, n: int) -> float:
    return (x**2) ** 3

@ti.kernel
def large(x: float, n: int) -> float:
    return (x**33) ** 33

@ti.kernel
def varying(x: float, n: int) -> float:
    return (x**n) ** n

@ti.kernel
def through_variables(x: float, n: int) -> float:
    first = 1 * x**n
    held[None] = ti.cast(first, float)
    return held[None] ** n

@ti.kernel
def shifted(x: float, n: int) -> float:
    return ti.bit_shr(n**n, 1)

@ti.kernel
def apart(x: float, n: int) -> float:
    return x**n + (x + 1) ** n + (x**2) ** 0.5

x, n = 1.01, 3
wanted = [x**6, x**1089, x**9, x**9, 13, x**3 + (x + 1) ** 3 + x]
got = [kernel(x, n) for kernel in (constant, large, varying, through_variables, shifted, apart)]
np.testing.assert_allclose(got, wanted, rtol=1e-12)
print(*sorted(k["name"] for k in ti_adstack.report().to_dict()["other_kernels"] if k["forward"] == "ti_adstack"))
"""


@pytest.mark.parametrize(
    ("is_optimised", "ours"),
    [(True, "large shifted through_variables varying"), (False, "constant large shifted through_variables varying")],
)
def test_a_whole_power_of_a_whole_power(tmp_path, is_optimised, ours):
    assert run_script(tmp_path, POWERS.format(is_optimised=is_optimised)).splitlines()[-1] == ours
