from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ti_adstack.executor import jit

MASKED = """
declare <16 x float> @llvm.masked.load.v16f32.p0v16f32(<16 x float>*, i32, <16 x i1>, <16 x float>)
declare void @llvm.masked.store.v16f32.p0v16f32(<16 x float>, <16 x float>*, i32, <16 x i1>)
declare <16 x float> @llvm.masked.gather.v16f32.v16p0f32(<16 x float*>, i32, <16 x i1>, <16 x float>)
declare void @llvm.masked.scatter.v16f32.v16p0f32(<16 x float>, <16 x float*>, i32, <16 x i1>)

define void @swap(<16 x float>* %row, float* %table, <16 x i32>* %indices) {
  %index = load <16 x i32>, <16 x i32>* %indices, align 4
  %on = icmp sge <16 x i32> %index, zeroinitializer
  %cells = getelementptr float, float* %table, <16 x i32> %index
  %a = call <16 x float> @llvm.masked.load.v16f32.p0v16f32(<16 x float>* %row, i32 4, <16 x i1> %on, <16 x float> undef)
  %b = call <16 x float> @llvm.masked.gather.v16f32.v16p0f32(
      <16 x float*> %cells, i32 4, <16 x i1> %on, <16 x float> zeroinitializer)
  call void @llvm.masked.store.v16f32.p0v16f32(<16 x float> %b, <16 x float>* %row, i32 4, <16 x i1> %on)
  call void @llvm.masked.scatter.v16f32.v16p0f32(<16 x float> %a, <16 x float*> %cells, i32 4, <16 x i1> %on)
  ret void
}"""


def compile_map(source, result, expression, declarations=""):
    """A loop that stores `expression` of each %x."""
    text = f"""
        {declarations}
        define void @map(i64 %count, {result}* %out, {source}* %in) {{
        start:
          br label %loop
        loop:
          %i = phi i64 [0, %start], [%next, %loop]
          %from = getelementptr {source}, {source}* %in, i64 %i
          %to = getelementptr {result}, {result}* %out, i64 %i
          %x = load {source}, {source}* %from
          %y = {expression}
          store {result} %y, {result}* %to
          %next = add i64 %i, 1
          %more = icmp ult i64 %next, %count
          br i1 %more, label %loop, label %end
        end:
          ret void
        }}"""
    return jit.compile_module(text, "map")


def test_named_targets(cpu):
    assert jit.target().vector_bits in {"host": (128, 256, 512), "avx2": (256,), "sse2": (128,)}[cpu]


def test_unknown_target_names_the_choices(monkeypatch):
    monkeypatch.setenv("TI_ADSTACK_CPU", "avx3")
    with pytest.raises(ValueError, match="sse2 and avx2"):
        jit.target()


@pytest.mark.parametrize("effort", jit.Effort)
def test_masked_memory_operations(cpu, effort, call):
    row, table = np.arange(32, dtype=np.float32).reshape(2, 16)
    index = np.where(np.arange(16) % 3, np.arange(16)[::-1], -(2**30)).astype(np.int32)
    on = index >= 0
    expected_row, expected_table = row.copy(), table.copy()
    expected_row[on], expected_table[index[on]] = table[index[on]], row[on]
    call(jit.compile_module(MASKED, "swap", effort=effort), row, table, index)
    np.testing.assert_array_equal([row, table], [expected_row, expected_table])


@pytest.mark.parametrize(
    ("expression", "declaration", "reference"),
    [
        ("call float @llvm.floor.f32(float %x)", "declare float @llvm.floor.f32(float)", np.floor),
        ("frem float %x, 0.75", "", lambda x: np.fmod(x, 0.75)),
        (
            "call float @llvm.powi.f32.i32(float %x, i32 -3)",
            "declare float @llvm.powi.f32.i32(float, i32)",
            lambda x: x**-3,
        ),
    ],
)
def test_library_calls_resolve(cpu, expression, declaration, reference, call):
    x = np.linspace(-3, 3, 10, dtype=np.float32)
    out = np.empty_like(x)
    call(compile_map("float", "float", expression, declaration), len(x), out, x)
    np.testing.assert_allclose(out, reference(x), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_half_conversions(cpu, element, dtype, call):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = np.empty(len(halves), dtype)
    call(compile_map("half", element, f"fpext half %x to {element}"), len(halves), wide, halves)
    np.testing.assert_array_equal(wide, halves.astype(dtype))

    ties = (wide[1:] + wide[:-1]) / 2
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), ties * 1.0001, [65519, 65520, 1e30, 1e-30]], dtype=dtype)
    narrow = np.empty(len(x), np.float16)
    call(compile_map(element, "half", f"fptrunc {element} %x to half"), len(x), narrow, x)
    np.testing.assert_array_equal(narrow, x.astype(np.float16))


def test_a_frame_of_many_pages(call):
    """Windows grows a stack one page at a time, so the function must call the system's probe."""
    text = """
        define void @far(i64* %out, i64 %index) {
          %frame = alloca i64, i32 40000, align 64
          %cell = getelementptr i64, i64* %frame, i64 %index
          store volatile i64 7, i64* %cell
          %kept = load volatile i64, i64* %cell
          store i64 %kept, i64* %out
          ret void
        }"""
    out = np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as fresh_stack:
        fresh_stack.submit(call, jit.compile_module(text, "far"), out, 0).result()
    assert out[0] == 7


def test_corrupt_object_is_recompiled(cache_folder, call):
    for _ in range(2):
        out = np.zeros(1)
        call(compile_map("double", "double", "fmul double %x, %x"), 1, out, np.array([3.0]))
        assert out[0] == 9
        for path in cache_folder.glob("*/*"):
            path.write_bytes(path.read_bytes()[:200])


def test_bad_modules_raise():
    with pytest.raises(RuntimeError, match="parsing"):
        jit.compile_module("not IR", "main")
    with pytest.raises(RuntimeError, match="main"):
        jit.compile_module("declare void @absent()\ndefine void @main() {\n call void @absent()\n ret void\n}", "main")
