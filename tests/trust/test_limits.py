"""Past each stated limit comes a refusal, under a cap on memory and time, with gradients untouched."""

import pytest
from isolation import run_script

import ti_adstack
from ti_adstack import limits
from ti_adstack.host.arrays import OwnNdarray
from ti_adstack.ir.types import F64
from ti_adstack.memory.spans import allocate_on_host
from ti_adstack.options import parse_size

SCRIPT = """
import sys

ti_adstack.install({options})
ti.init(arch=ti.cpu, offline_cache=False, unrolling_limit=0, cpu_max_num_threads=2)
x, y = ti.field(ti.f32, 4, needs_grad=True), ti.field(ti.f32, 4, needs_grad=True)
x.fill(0.5)
y.grad.fill(1)

@ti.kernel
def kernel(n: ti.i32):
    for i in x:
        v = x[i]
{body}
        y[i] = v

if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2)
try:
    {call}
except ti_adstack.AdstackError as error:
    assert not x.grad.to_numpy().any() and (y.grad.to_numpy() == 1).all() and (x.to_numpy() == 0.5).all()
    print(error)
else:
    print("gradient", x.grad[0])
"""


def outcome(folder, lines, options="", call="kernel.grad(1)"):
    body = "\n".join(" " * 8 + line for line in lines)
    return run_script(folder, SCRIPT.format(body=body, options=options, call=call), timeout=120)


def nest(depth):
    return [" " * k + f"for j{k} in range(n):" for k in range(depth)] + [" " * depth + "v = v * v"]


def test_the_deepest_nest_works(tmp_path):
    assert "gradient 1.0" in outcome(tmp_path, nest(limits.MAX_LOOP_NESTING - 1))


def test_a_deeper_nest(tmp_path):
    assert f"nested more than {limits.MAX_LOOP_NESTING} loops" in outcome(tmp_path, nest(limits.MAX_LOOP_NESTING))


@pytest.mark.slow
def test_a_kernel_of_too_many_operations(tmp_path):
    lines = ["m = ti.Matrix.zero(ti.f32, 16, 16) + v * ti.Matrix(np.arange(256.0).reshape(16, 16).tolist())"]
    lines += [f"for _ in ti.static(range({limits.MAX_OPERATIONS // 2000})):", " m = " + "ti.sin(" * 8 + "m" + ")" * 8]
    assert f"limit is {limits.MAX_OPERATIONS:,}" in outcome(tmp_path, [*lines, "v = m.sum()"])


def test_a_stack_too_large_to_index(tmp_path):
    lines = ["for _ in range(n):", " v = v * v"]
    assert "the limit for one launch is 2**31" in outcome(tmp_path, lines, "strategy='stack'", "kernel.grad(2**31 - 1)")


def test_a_record_too_large_to_index(tmp_path):
    lines = ["for j in range(n):", " x[(i + j // n) % 4] = ti.sin(x[(i + j // n) % 4])"]
    call = "with ti.ad.Tape(ti.field(ti.f32, (), needs_grad=True), clear_gradients=False): kernel(2**30)"
    assert "the limit for one launch is 2**31" in outcome(tmp_path, lines, call=call)


def test_a_while_loop_that_never_ends(tmp_path):
    assert "2**31 trips" in outcome(tmp_path, ["while n > 0:", " v = v * v"])


@pytest.mark.parametrize(
    ("text", "size"), [("512MB", 512e6), ("512 mb", 512e6), ("0.5GiB", 2**29), (" 2 k ", 2000), (4096, 4096)]
)
def test_budgets_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stratgy": "auto"}, "Did you mean 'strategy'"),
        ({"backend": "cuda"}, "auto, llvm, taichi"),
        ({"memory_budget": "lots"}, "'lots' is not a size"),
        *(({"memory_budget": size}, "not a size") for size in (-1, 1e30, float("inf"), 10**400, "1e999")),
        ({"memory_budget": float("nan")}, "not a size"),
        ({"deterministic": "yes"}, "True or False"),
    ],
)
def test_a_bad_option_is_named_with_the_choices(options, message):
    for switch in (ti_adstack.install, ti_adstack.differentiable):
        with pytest.raises(ti_adstack.AdstackError, match=message):
            switch(**options)


def test_an_allocation_that_fails_is_an_error_of_ours(installed):
    for allocate in (
        lambda: allocate_on_host(F64, 2**57),
        lambda: allocate_on_host(F64, 2**62),
        lambda: OwnNdarray(F64, 2**40),
    ):
        with pytest.raises(ti_adstack.AdstackError, match="could not be allocated"):
            allocate()
