"""Turns LLVM IR text into machine code in this process, by way of the disk cache."""

import enum
import functools
import hashlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from ti_adstack.errors import OptionError
from ti_adstack.executor import cache

_BITCODE = Path(__file__).with_name("bitcode")
_library_numbers = itertools.count()
_linking = threading.RLock()  # so that racing first calls create one linker

# JITLink keeps the sections of an object together, as the small code model requires. llvmlite lacks it on Windows,
# where the older linker takes ELF objects and may put their sections any distance apart.
_HAS_JIT_LINK = sys.platform != "win32"
_TRIPLE = llvm.get_process_triple() + ("" if _HAS_JIT_LINK else "-elf")
_ADDRESSING = {"reloc": "pic", "codemodel": "small"} if _HAS_JIT_LINK else {"reloc": "static", "codemodel": "large"}
# Builtins that replace what the process exports, which the linker would otherwise prefer.
_REPLACEMENTS = ("printf",) if sys.platform == "win32" else ()

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@dataclass(frozen=True)
class Processor:
    cpu: str
    features: str
    vector_bits: int
    has_fma: bool


class Effort(enum.Enum):
    QUICK = enum.auto()  # for very large bodies: it skips the code generator's slowest passes
    USUAL = enum.auto()  # a few passes, since ours have shared and moved what they can; more make no vector code faster
    THOROUGH = enum.auto()  # all of -O1, which keeps in a register what one trip of a loop stores and the next loads


class Compiled:
    """Machine code, which is unloaded with this object. Its pickle loads it in another process."""

    def __init__(self, code: bytes, entry: str, shared: Mapping[str, str]) -> None:
        self._parts = code, entry, shared
        with _linking:
            functions = [_shared(name, body, target()) for name, body in shared.items()]
            replacements = [(name, _builtins()[name]) for name in _REPLACEMENTS]
            self._library = _load(code, (entry,), [_builtins(), *functions], replacements)
        self.address: int = self._library[entry]

    def __reduce__(self) -> tuple:
        return Compiled, self._parts


_NAMED_TARGETS = {"sse2": Processor("x86-64", "", 128, False), "avx2": Processor("x86-64-v3", "", 256, True)}


def target() -> Processor:
    """The host, or the older CPU that TI_ADSTACK_CPU names."""
    return _target(os.environ.get("TI_ADSTACK_CPU", ""))


def compile_module(
    text: str,
    entry: str,
    *,
    helpers: Sequence[str] = (),
    shared: Mapping[str, str] | None = None,
    inline_helpers: bool = True,
    effort: Effort = Effort.USUAL,
) -> Compiled:
    """Compiles `text`, which has no triple or data layout, for `target()`.

    `helpers` names the bitcode modules from csrc/ that it calls. Their maths functions are inlined if
    `inline_helpers` is set. `shared` has the text of other functions that it calls, each of which is compiled once.
    """
    code = _object_code(text, (entry,), sorted(set(helpers)), target(), inline_helpers=inline_helpers, effort=effort)
    return Compiled(code, entry, shared or {})


def start() -> None:
    """Loads what all compiled code needs. It raises if this process cannot."""
    with _linking:
        _builtins()


def load_helper(name: str, exports: Sequence[str]) -> llvm.ResourceTracker:
    """Loads a bitcode module by itself. The result maps `exports` to addresses and keeps the code alive."""
    code = _object_code("", None, [name], _target(""))
    with _linking:
        return _load(code, exports)


@functools.cache
def _target(name: str) -> Processor:
    features = llvm.get_host_cpu_features()
    if not name:
        vector_bits = 512 if features.get("avx512f") else 256 if features.get("avx2") else 128
        has_fma = features.get("fma", "x86" not in _TRIPLE)
        return Processor(llvm.get_host_cpu_name(), features.flatten(), vector_bits, has_fma)
    if name not in _NAMED_TARGETS:
        raise OptionError(f"TI_ADSTACK_CPU is {name!r}; the choices are {' and '.join(_NAMED_TARGETS)}")
    if not features.get(name):
        raise OptionError(f"TI_ADSTACK_CPU is {name!r}, which this CPU does not support")
    return _NAMED_TARGETS[name]


@functools.cache
def _machine(cpu: Processor, quick: bool) -> llvm.TargetMachine:
    features = cpu.features
    if quick and cpu.vector_bits == 256:
        # Where LLVM thinks AVX2 gathers slow it expands each into branches, which takes quadratic time.
        features = f"+fast-gather,{features}".rstrip(",")
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu.cpu, features, opt=1 if quick else 2, **_ADDRESSING
    )


@functools.cache
def _bitcode(name: str) -> bytes:
    return (_BITCODE / f"{name}.bc").read_bytes()


@functools.cache
def _toolchain() -> bytes:
    """Identifies the compiler. The pass pipeline is this file's source."""
    versions = (llvmlite.__version__, llvm.llvm_version_info, _TRIPLE)
    return repr(versions).encode() + hashlib.sha256(Path(__file__).read_bytes()).digest()


def _object_code(
    text: str,
    exports: Sequence[str] | None,
    helpers: Sequence[str],
    cpu: Processor,
    *,
    inline_helpers: bool = False,
    effort: Effort = Effort.USUAL,
) -> bytes:
    def build() -> bytes:
        machine = _machine(cpu, effort is Effort.QUICK)
        context = llvm.create_context()
        with _retarget(llvm.parse_assembly(text, context), machine) as module:
            module.verify()
            for name in helpers:
                module.link_in(_helper(name, cpu, machine, context))
            if exports is not None:
                _internalise(module, exports, inline_helpers)
            _optimise(module, machine, effort)
            return machine.emit_object(module)

    options = repr((exports, cpu, inline_helpers, effort)).encode()
    return cache.get_or_build([_toolchain(), options, text.encode(), *map(_bitcode, helpers)], build)


def _helper(name: str, cpu: Processor, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    """Loads a module of csrc/, with its multiply-adds fused always or never.

    LLVM would decide for each, by which operands are constants.
    """
    module, text = _retarget(llvm.parse_bitcode(_bitcode(name), context), machine), ""
    for function in list(module.functions):
        if match := re.fullmatch(r"llvm\.fmuladd\.((?:v(\d+))?f(\d+))", function.name):
            tag, lanes, element = match[1], match[2], "float" if match[3] == "32" else "double"
            type, function.name = f"<{lanes} x {element}>" if lanes else element, f"muladd.{name}.{tag}"
            operands = f"{type} %a, {type} %b, {type} %c"
            fused = f"%sum = call {type} @llvm.fma.{tag}({operands})"
            body = fused if cpu.has_fma else f"%product = fmul {type} %a, %b\n%sum = fadd {type} %product, %c"
            text += f"declare {type} @llvm.fma.{tag}({operands})\n"
            text += f"define {type} @{function.name}({operands}) alwaysinline {{\n{body}\nret {type} %sum\n}}\n"
    module.link_in(_retarget(llvm.parse_assembly(text, context), machine))
    return module


def _retarget(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return module


def _internalise(module: llvm.ModuleRef, exports: Sequence[str], inline_helpers: bool) -> None:
    for function in module.functions:
        if function.is_declaration or function.name in exports:
            continue
        function.linkage = "internal"
        if function.name.startswith("adstack_") and b"noinline" not in b" ".join(function.attributes):
            function.add_function_attribute("alwaysinline" if inline_helpers else "noinline")


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, effort: Effort) -> None:
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    if effort is Effort.THOROUGH:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    passes.run(module, builder)


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(use_jit_link=_HAS_JIT_LINK)


@functools.cache
def _builtins() -> llvm.ResourceTracker:
    return load_helper("builtins", ("__powisf2", *_REPLACEMENTS))


@functools.cache
def _shared(name: str, text: str, cpu: Processor) -> llvm.ResourceTracker:
    return _load(_object_code(text, (name,), (), cpu), (name,))


def _load(
    code: bytes,
    exports: Sequence[str],
    dependencies: Sequence[llvm.ResourceTracker] = (),
    addresses: Sequence[tuple[str, int]] = (),
) -> llvm.ResourceTracker:
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    for name, address in addresses:
        builder.import_symbol(name, address)
    for dependency in dependencies:
        builder.add_jit_library(dependency.name)
    builder.add_current_process()
    for name in exports:
        builder.export_symbol(name)
    return builder.link(_linker(), f"adstack{next(_library_numbers)}")
