"""The report's facts, and its text, JSON and HTML."""

import html.parser
import inspect
import io
import json
import re
import runpy

import numpy as np
import pytest
import taichi as ti
from rich.console import Console
from taichi.lang.kernel_impl import Kernel

import ti_adstack
from ti_adstack.errors import Location
from ti_adstack.reporting import sources

N, STEPS = 8, 500


def field(value=0.5, dtype=ti.f32, needs_grad=True):
    made = ti.field(dtype, N, needs_grad=needs_grad and dtype is ti.f32)
    made.from_numpy(np.broadcast_to(value, N).astype(ti.lang.util.to_numpy_type(dtype)))
    return made


def facts(*call):
    [kernel] = ti_adstack.report(*call).to_dict()["kernels"]
    return kernel


def column(kernel, key):
    return [loop[key] for loop in kernel["loops"]]


def hints(kernel, kind):
    return [hint for hint in kernel["hints"] if hint["kind"] == kind]


def text_at(place):
    return Location(place["file"], place["line"]).text


def pendulum():
    x, y = field(), field(0.0)

    @ti.kernel
    def swing(steps: ti.i32):
        for i in x:
            angle, speed = x[i], 0.0
            for _ in range(steps):
                speed -= 0.1 * ti.sin(angle)
                angle += 0.01 * speed
                angle *= 0.999
            y[i] = angle

    return swing, x, y


def test_a_recurrence_has_its_trips_depths_bytes_and_stocks_need(each_backend, backend):
    swing, _, _ = pendulum()
    kernel = facts(swing, STEPS)
    [loop] = kernel["loops"]
    assert (kernel["name"], kernel["backend"], kernel["launches"]) == ("swing", backend, 0)
    assert text_at(loop) == loop["source"] == "for _ in range(steps):"
    assert (loop["trip_expression"], loop["trips"], loop["trips_basis"]) == ("steps", STEPS, "computed")
    assert loop["variables"] == [{"name": "speed", "depth": STEPS}, {"name": "angle", "depth": 2 * STEPS}]
    assert (loop["strategy"], loop["depth"]) == ("stack", 2 * STEPS)
    assert "recurrence" in loop["reason"]
    assert loop["stack_bytes_per_thread"] == 4 * STEPS  # the adjoint reads `angle` alone
    assert kernel["stack_bytes"] == loop["stack_bytes"] >= 4 * STEPS
    assert 2 * STEPS < kernel["native_ad_stack_size"] < 2 * STEPS + 8
    assert kernel["native_default_overflows"]
    assert facts(swing, 5)["native_default_overflows"] is False


def test_every_inner_loop_is_listed_once_in_source_order(installed):
    x, y = field(), field()

    @ti.func
    def power(base):
        result = 1.0
        for _ in range(3):
            result *= base
        return result

    @ti.kernel
    def sums(rows: ti.i32):
        for i in x:
            total, count = 0.0, 0
            for j, k in ti.ndrange(rows, (2, 7)):
                total += x[j] * k
                for _ in range(4):
                    total += x[i]
            for j in range(40):
                count += j
            y[i] = power(total) + count

    kernel = facts(sums, 2)
    assert column(kernel, "trip_expression") == ["rows * (7 - 2)", "4", "40", "3"]
    assert column(kernel, "trips") == [10, 4, 40, 3]
    assert column(kernel, "depth") == [50, 4, 40, 3]
    assert column(kernel, "strategy") == ["recompute"] * 4
    assert column(kernel, "native_default_overflows")[::3] == [True, False]
    assert "no gradient" in kernel["loops"][2]["reason"]
    assert kernel["stack_bytes"] == 0


@pytest.mark.parametrize("options", [{"memory_budget": "100KB"}, {"strategy": "checkpoint"}])
def test_checkpoints_are_told_from_a_stack(start, options):
    start(**options)
    [loop] = facts(pendulum()[0], 100_000)["loops"]
    assert (loop["strategy"], loop["trips"]) == ("checkpoint", 100_000)
    assert loop["stack_levels"] > 1
    assert loop["stack_bytes_per_thread"] < 4_000
    assert ("budget" in loop["reason"]) == ("memory_budget" in options)


def test_the_native_strategy_is_reported(start):
    start(strategy="native")
    swing, _, _ = pendulum()
    report = ti_adstack.report(swing, 40)
    [kernel] = report.to_dict()["kernels"]
    assert column(kernel, "strategy") == ["native"]
    assert kernel["stack_bytes"] >= 4 * kernel["native_ad_stack_size"] > 4 * 80
    assert "Taichi's own adjoint" in report.adjoint("swing")


def test_trips_that_depend_on_data_are_measured_or_bounded_or_unknown(installed):
    x, y, counts = field(), field(), field(np.arange(N) * 3, ti.i32)

    @ti.kernel
    def ragged():
        for i in x:
            a, total = x[i], 0.0
            for _ in range(counts[i]):
                a = ti.sin(a)
            for j in range(100):
                a = ti.cos(a)
                if j > counts[i]:
                    break
            for j in range(counts[i] + 1):
                total += x[j % N]
            y[i] = a + total

    analysed = facts(ragged)
    assert column(analysed, "trips") == [21, 23, 22]
    assert column(analysed, "trips_basis") == ["measured"] * 3
    assert analysed["native_ad_stack_size"] >= 23

    ragged()
    ragged.grad()
    logged = facts()
    assert column(logged, "trips") == [21, 23, None]
    assert column(logged, "trips_basis") == ["measured", "measured", "unknown"]
    assert logged["stack_bytes"] == analysed["stack_bytes"] > 0


def test_a_small_bound_is_not_counted_by_a_launch(installed):
    x, y = field(), field()

    @ti.kernel
    def early_exit():
        for i in x:
            a = x[i]
            for _ in range(100):
                a = ti.cos(a)
                if a > 0:
                    break
            y[i] = a

    early_exit.grad()
    [loop] = facts()["loops"]
    assert (loop["trips"], loop["trips_basis"]) == (100, "bound")


def test_trips_that_follow_the_kernels_own_writes_are_not_guessed(installed):
    x, y, counts = field(), field(), field(0, ti.i32)

    @ti.kernel
    def own_bound():
        for i in x:
            counts[i] = 50 + i
        for i in x:
            a = x[i]
            for _ in range(counts[i]):
                a = ti.sin(a)
            y[i] = a

    report = ti_adstack.report(own_bound)
    [kernel] = report.to_dict()["kernels"]
    assert (column(kernel, "trips"), column(kernel, "strategy")) == ([None], ["stack"])
    assert kernel["stack_bytes"] is kernel["native_ad_stack_size"] is None
    assert "depends on data" in str(report)
    assert "depends on data" in report.to_html()
    assert not counts.to_numpy().any()


def test_recorded_bytes_are_foreseen(installed):
    x, y, ticket = field(), field(), field(0, ti.i32)

    @ti.kernel
    def scatter():
        for i in x:
            y[ti.atomic_add(ticket[0], 1)] = x[i] ** 2

    assert facts(scatter)["recorded_bytes"] == 4 * N
    assert ticket[0] == 0
    scatter()
    scatter.grad()
    assert facts()["recorded_bytes"] == 4 * N


def test_analysis_needs_no_install_and_changes_nothing(installed):
    ti_adstack.uninstall()
    swing, x, y = pendulum()
    y.grad.fill(1)
    before = inspect.getmembers(Kernel, inspect.isfunction)
    assert column(facts(swing, STEPS), "strategy") == ["stack"]
    assert inspect.getmembers(Kernel, inspect.isfunction) == before
    assert not y.to_numpy().any()
    assert not x.grad.to_numpy().any()
    assert y.grad.to_numpy().all()


def test_a_method_is_analysed_with_its_owner_arrays_and_decorator(installed):
    ti_adstack.uninstall()

    @ti.data_oriented
    class Smoother:
        def __init__(self):
            self.y = field()

        @ti_adstack.differentiable(strategy="checkpoint")
        @ti.kernel
        def run(self, x: ti.types.ndarray()):
            for i in self.y:
                a = x[i]
                for _ in range(x.shape[0]):
                    a = ti.sin(a)
                self.y[i] = a

    try:
        report = ti_adstack.report(Smoother().run, x=ti.ndarray(ti.f32, 64, needs_grad=True))
    finally:
        ti_adstack.uninstall()
    [loop] = report.to_dict()["kernels"][0]["loops"]
    assert (loop["trip_expression"], loop["trips"], loop["strategy"]) == ("x.shape[0]", 64, "checkpoint")


def test_wrong_requests_are_named(installed):
    swing, _, _ = pendulum()
    with pytest.raises(ti_adstack.AdstackError, match="steps"):
        ti_adstack.report(swing)
    with pytest.raises(ti_adstack.AdstackError, match="not a Taichi kernel"):
        ti_adstack.report(len)
    with pytest.raises(ti_adstack.AdstackError, match=r"'swung'.*swing"):
        ti_adstack.report(swing, 1).adjoint("swung")


def test_a_fallback_gives_its_reason(start):
    start()
    y, x = field(), ti.field(ti.f16, N, needs_grad=True)

    @ti.kernel
    def halves():
        for i in x:
            y[i] = x[i] ** 2

    report = ti_adstack.report(halves)
    ti.reset()
    [kernel] = report.to_dict()["kernels"]
    assert kernel["backend"] == "taichi"
    assert re.search("f16|arch=", kernel["backend_reason"])
    assert "x_grad[" in report.adjoint()


def test_a_cut_path_is_hinted_only_where_the_field_is_read(installed):
    x, loss = field(), ti.field(ti.f32, (), needs_grad=True)
    middle, picture, constant = (field(needs_grad=False) for _ in range(3))

    @ti.kernel
    def first():
        for i in x:
            middle[i] = x[i] ** 2
            picture[i] = x[i] * 255
            constant[i] = i

    @ti.kernel
    def second():
        for i in x:
            loss[None] += middle[i] * constant[i]

    with ti.ad.Tape(loss):
        first()
        second()
    writer, reader = ti_adstack.report().to_dict()["kernels"]
    [cut] = hints(writer, "cut_gradient")
    assert text_at(cut) == "middle[i] = x[i] ** 2"
    assert "`middle`" in cut["message"]
    assert "`middle`" in hints(reader, "no_gradient")[0]["message"]
    assert reader["backend"] is None


def test_a_cut_within_one_kernel_is_hinted(installed):
    x, y, middle = field(), field(), field(needs_grad=False)

    @ti.kernel
    def both():
        for i in x:
            middle[i] = x[i] ** 2
            y[i] = middle[i] + x[i]

    both()
    both.grad()
    assert [hint["kind"] for hint in facts()["hints"]] == ["cut_gradient"]


def test_warnings_and_atomics_are_hinted(installed):
    x, y, index = ti.field(ti.f32, 100_000, needs_grad=True), field(), field(np.arange(N), ti.i32)

    @ti.kernel
    def gather():
        for i in index:
            y[i] = x[index[i]] ** 2
        for i in index:
            x[index[i] + 8] = 0.0

    gather()
    with pytest.warns(ti_adstack.AdstackWarning) as given:
        gather.grad()
    kernel = facts()
    assert [hint["line"] for hint in hints(kernel, "warning")] == [warning.lineno for warning in given]
    assert any("`x.grad`" in hint["message"] for hint in hints(kernel, "atomic"))


def run_tape(steps, size):
    state, loss = ti.Vector.field(2, ti.f32, size, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def step():
        for i in state:
            state[i] = ti.sin(state[i])

    @ti.kernel
    def total():
        for i in state:
            loss[None] += state[i].sum()

    with ti.ad.Tape(loss):
        for _ in range(steps):
            step()
        total()


def test_a_tape_is_reported_after_reset_and_uninstall(installed):
    run_tape(steps=3, size=N)
    ti_adstack.uninstall()
    ti.reset()
    report = ti_adstack.report()
    data = json.loads(report.to_json())
    assert data == report.to_dict()
    assert [(kernel["name"], kernel["launches"]) for kernel in data["kernels"]] == [("step", 3), ("total", 1)]
    [tape] = data["tapes"]
    [saved] = tape["saved"]
    assert text_at(tape) == "step()"
    assert (tape["launches"], tape["checkpoints"], tape["replays"]) == (4, 0, 0)
    assert (saved["field"], saved["bytes"], text_at(saved)) == ("state", 3 * N * 8, "state[i] = ti.sin(state[i])")
    assert re.search(r"state +192 B +line \d+ +state\[i\] = ti.sin", str(report))
    assert "saves state, 192 B" in report.to_html()
    assert f"{__file__}:{saved['line']}: state[i] = ti.sin(state[i])" in report.adjoint("step")
    assert "ti.cos(" in report.adjoint("step")
    assert "ti.cos(" not in report.adjoint("total")


def test_a_tape_over_its_budget_shows_checkpoints_and_replays(start):
    start(memory_budget="400KB")
    run_tape(steps=100, size=1000)
    [tape] = ti_adstack.report().to_dict()["tapes"]
    assert tape["checkpoints"] > 0
    assert tape["replays"] > 0
    assert 0 < tape["peak_bytes"] <= tape["budget_bytes"] == 400_000


def test_an_empty_report_says_what_to_do(installed):
    report = ti_adstack.report()
    assert report.to_dict() == {"version": 1, "kernels": [], "other_kernels": [], "tapes": []}
    assert "install()" in str(report)
    assert "install()" in report.to_html()


def test_text_is_plain_ascii_and_only_rich_colours_it(installed, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    report, out = ti_adstack.report(pendulum()[0], STEPS), io.StringIO()
    assert re.search(r"steps = 500 +speed: 500 +stack +[\d.]+ KB", str(report))
    assert all(c == "\n" or " " <= c <= "~" for c in str(report))
    Console(file=out, color_system="standard").print(report)
    assert "\x1b[36mstack" in out.getvalue()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_source_and_file_names_stay_text(installed, tmp_path):
    comment = "# [/bold] :smile: </pre><script>1</script> {{ 7 * 7 }}"
    module = tmp_path / "[red]&lt;.py"
    source = inspect.getsource(pendulum).replace("range(steps):", f"range(steps):  {comment} \x1b[2J")
    module.write_text(source)
    swing, _, _ = runpy.run_path(str(module), {"ti": ti, "field": field})["pendulum"]()
    report = ti_adstack.report(swing, STEPS)
    page = Page(report.to_html())
    assert "script" not in page.tags
    for shown in (str(report), page.text, report.adjoint()):
        assert re.sub(r"\s", "", comment) in re.sub(r"\s", "", shown)  # the table may wrap it
        assert "\x1b" not in shown
        assert module.name in re.sub(r"\s", "", shown)


def test_the_page_is_self_contained_and_leaves_a_notebook_alone(installed):
    report = ti_adstack.report(pendulum()[0], STEPS)
    page, cell = Page(report.to_html()), Page(report._repr_html_())
    assert {"html", "svg", "rect", "details"} <= page.tags
    assert not page.attributes & {"src", "href"}
    assert "angle *= 0.999" in page.text
    assert not cell.tags & {"html", "body"}
    [style] = re.findall(r"<style>(.*)</style>", report._repr_html_(), re.DOTALL)
    selectors = [part.strip() for group in re.findall(r"([^{}]+){", style) for part in group.split(",")]
    assert [s for s in selectors if not s.startswith(".adstack-report")] == ["@media (prefers-color-scheme: dark)"]


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("for j in range(0, self.n)", "self.n"),
        ("for j in range(a + 1, b)", "b - (a + 1)"),
        ("for j in range(i, i + width)", "width"),
        ("for j in range(-r, r + 1)", "r + 1 + r"),
        ("for j in ti.grouped(ti.ndrange(n + 1, (1, m)))", "(n + 1) * (m - 1)"),
        ("for j in ti.ndrange(*shape)", "len(ti.ndrange(*shape))"),
        ("for j in ti.grouped(grid)", "len(grid)"),
        ("while t<end", "while t < end"),
        ("%magic", None),
    ],
)
def test_trip_expressions_use_the_users_names(tmp_path, heading, expected):
    (tmp_path / "loop.py").write_text(f"{heading}:\n    pass\n")
    assert sources.trip_expression(Location(str(tmp_path / "loop.py"), 1)) == expected
