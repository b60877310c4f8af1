"""What programs written for the first release rely on. Names, parameters, flags and keys may only be added."""

import inspect
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import taichi as ti

import ti_adstack
from ti_adstack import cli, errors

SIGNATURES = {
    "install": lambda **options: ...,
    "uninstall": lambda: ...,
    "differentiable": lambda kernel=None, /, **options: ...,
    "report": lambda kernel=None, /, *args, **keywords: ...,
    "gradcheck": lambda function, /, *args, loss=None, inputs=None, rtol=None, step=None: ...,
    "custom_derivative": lambda function: ...,
    "Report.to_dict": lambda self: ...,
    "Report.to_json": lambda self: ...,
    "Report.to_html": lambda self: ...,
    "Report.adjoint": lambda self, name=None: ...,
}
ERRORS = ["OptionError", "UnsupportedError", "BudgetError", "OverwriteError", "LimitError", "NotFiniteError"]
OPTIONS = {
    "strategy": ["auto", "recompute", "stack", "checkpoint", "native"],
    "backend": ["auto", "llvm", "taichi"],
    "memory_budget": [None, 1000, "512MB", "512 mb", "0.5GiB"],
    "deterministic": [False, True],
    "check_finite": [False, True],
}

# A type, a set of values, a list with the form of its items, or a dictionary with the form of each value.
PLACE = {"file": str, "line": int}
STACKS = {"stack_bytes": int, "stack_bytes_per_thread": int}
STOCK = {"native_ad_stack_size": int, "native_default_overflows": bool}
LOOP = {
    **PLACE,
    **STACKS,
    **STOCK,
    "source": str,
    "trip_expression": str,
    "trips": int,
    "trips_basis": {"computed", "measured", "bound", "unknown"},
    "variables": [{"name": str, "depth": int}],
    "depth": int,
    "strategy": {"recompute", "stack", "checkpoint", "native"},
    "reason": str,
    "stack_levels": int,
}
KERNEL = {
    **PLACE,
    **STACKS,
    **STOCK,
    "name": str,
    "source": str,
    "launches": int,
    "backend": {"llvm", "taichi"},
    "backend_reason": {None},
    "recorded_bytes": int,
    "loops": [LOOP],
    "hints": [{**PLACE, "kind": {"cut_gradient", "no_gradient", "warning", "atomic"}, "message": str}],
}
TAPE = {
    **PLACE,
    **dict.fromkeys(["launches", "budget_bytes", "saved_bytes", "peak_bytes", "checkpoints", "replays"], int),
    "saved": [{**PLACE, "field": str, "source": str, "bytes": int}],
}
REPORT = {"version": {1}, "kernels": [KERNEL], "tapes": [TAPE]}

SCRIPT = """\
import sys
import taichi as ti

ti.init(arch=ti.cpu, offline_cache=False)
x, loss, plain = ti.field(ti.f32, 8, needs_grad=True), ti.field(ti.f32, (), needs_grad=True), ti.field(ti.f32, 8)

@ti.kernel
def climb(n: ti.i32):
    for i in x:
        a = x[i]
        for _ in range(n):
            a = ti.sin(a)
        x[i] = a
        plain[i] = a
        loss[None] += a * plain[i]

with ti.ad.Tape(loss):
    climb(int(sys.argv[1]))
"""


def assert_has_form(value, form, path="report"):
    if isinstance(form, dict):
        for key, inner in form.items():
            assert key in value, f"{path} lacks {key}"
            assert_has_form(value[key], inner, f"{path}.{key}")
    elif isinstance(form, list):
        assert type(value) is list and value, path
        for item in value:
            assert_has_form(item, form[0], path)
    else:
        assert value in form if isinstance(form, set) else type(value) is form, path


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters_and_gains_only_optional_ones(name):
    owner, _, member = name.rpartition(".")
    assert (owner or member) in ti_adstack.__all__
    function = getattr(getattr(ti_adstack, owner, ti_adstack), member)
    now = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    then = inspect.signature(SIGNATURES[name]).parameters
    assert [p for p in now if p.name in then] == list(then.values())
    assert all(p.default is not p.empty for p in now if p.name not in then)
    assert all(p.kind is p.KEYWORD_ONLY for p in now[: len(then)] if p.name not in then)


def test_torch_function_takes_its_kernel_first_or_by_name(installed):
    torch = pytest.importorskip("torch")

    @ti.kernel
    def scale(x: ti.types.ndarray(), out: ti.types.ndarray(), gain: float):
        for i in x:
            out[i] = gain * x[i]

    for function in (ti_adstack.torch_function(scale), ti_adstack.torch_function(kernel=scale)):
        x = torch.ones(3, requires_grad=True)
        function(x, x.shape, 2.0).sum().backward()
        assert x.grad.tolist() == [2, 2, 2]


def test_errors_keep_their_bases_and_attributes():
    assert {"AdstackError", "AdstackWarning", "torch_function"} <= set(ti_adstack.__all__)
    assert all(issubclass(getattr(errors, name), ti_adstack.AdstackError) for name in ERRORS)
    assert issubclass(errors.OptionError, ValueError) and issubclass(ti_adstack.AdstackWarning, UserWarning)
    with pytest.raises(errors.OptionError) as raised:
        ti_adstack.gradcheck("simulate")
    error = raised.value
    assert (error.where.file, error.where.line) == (__file__, raised.tb.tb_lineno)
    assert error.reason in str(error) and error.fix in str(error)


def test_install_and_differentiable_take_every_option(installed):
    @ti.kernel
    def idle():
        pass

    for name, values in OPTIONS.items():
        for value in values:
            ti_adstack.install(**{name: value})
            assert ti_adstack.differentiable(**{name: value})(idle) is idle
        with pytest.raises(errors.OptionError):
            ti_adstack.install(**{name: "other"})


def test_the_summary_of_gradcheck_and_the_forms_of_a_report(installed):
    x, y = ti.field(ti.f32, 4, needs_grad=True), ti.field(ti.f32, 4, needs_grad=True)
    x.from_numpy(np.float32([1, 2, 3, 4]))

    @ti.kernel
    def square():
        for i in x:
            y[i] = x[i] ** 2

    summary = ti_adstack.gradcheck(square)
    assert (summary.inputs, summary.launches, summary.unresolved) == (("x",), 1, ())
    assert 0 < summary.resolution < 0.01
    report = ti_adstack.report(square)
    assert isinstance(report, ti_adstack.Report) and json.loads(report.to_json()) == report.to_dict()
    for text in (str(report), report.to_html(), report._repr_html_(), report.adjoint(), report.adjoint("square")):
        assert "square" in text


def test_the_command_line_its_variables_and_its_json(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = "--strategy stack --backend llvm --memory-budget 2MiB --deterministic --check-finite"
    files = "--json out.json --html out.html --adjoint out.py --max-stack-bytes 0"
    done = subprocess.run(
        [sys.executable, "-m", "ti_adstack", "report", *flags.split(), *files.split(), "script.py", "50"],
        cwd=tmp_path,
        env=os.environ | {"TI_ADSTACK_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 3, done.stderr
    assert any((tmp_path / "cache").iterdir())
    assert all("climb" in (tmp_path / name).read_text(encoding="utf-8") for name in ("out.html", "out.py"))
    report = json.loads((tmp_path / "out.json").read_text())
    assert_has_form(report, REPORT)
    [kernel], [tape] = report["kernels"], report["tapes"]
    [loop] = kernel["loops"]
    assert (kernel["name"], kernel["launches"], kernel["native_default_overflows"]) == ("climb", 1, True)
    assert (loop["line"], loop["trip_expression"], loop["trips"], loop["stack_levels"]) == (11, "n", 50, 1)
    assert (tape["launches"], tape["budget_bytes"]) == (1, 2 * 2**20)


@pytest.mark.parametrize(("source", "status"), [("", 0), ("raise SystemExit(7)", 7), (None, 2)])
def test_run_takes_the_options_and_gives_the_scripts_status(source, status, tmp_path, monkeypatch, start):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if source is not None:
        (tmp_path / "script.py").write_text(source)
    flags = "--strategy native --backend taichi --memory-budget 1GB --deterministic --check-finite"
    with pytest.raises(SystemExit) as raised:
        sys.exit(cli.main(["run", *flags.split(), str(tmp_path / "script.py")]))
    assert raised.value.code == status


@pytest.mark.cpu_only
def test_the_variable_that_names_an_instruction_set(start, monkeypatch):
    monkeypatch.setenv("TI_ADSTACK_CPU", "other")
    start(backend="llvm")
    x = ti.field(ti.f32, 4, needs_grad=True)

    @ti.kernel
    def double():
        for i in range(2):
            x[i + 2] = 2 * x[i]

    with pytest.raises(errors.OptionError, match="sse2 and avx2"):
        double.grad()
