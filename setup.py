"""Compiles csrc/ to the LLVM bitcode that the CPU back end links into its kernels.

The compiler is the clang inside the ``ziglang`` package, so no system compiler or header is needed.
Every kind of install runs it. After editing csrc/, rebuild in place with ``pip install -e .``, or,
where setuptools and ``ziglang==0.9.1`` are installed::

    python setup.py build_bitcode --inplace
"""

import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

SOURCES = Path("csrc")
BITCODE = Path("ti_adstack/executor/bitcode")

ELEMENT_TYPES = {"f32": "float", "f64": "double"}
LANE_COUNTS = (1, 2, 4, 8, 16, 32, 64)

# The JIT retargets every module. The vector modules need an ABI that passes any vector by value (see simd.h).
NEUTRAL_TARGET = "--target=wasm64"

# Module name -> its source file and its own flags.
MODULES = {
    name: [f"{SOURCES / name}.cpp"]
    for name in ("scatter", "pool", "commands", "copies", "sparse", "builtins", "assembly")
} | {
    f"{name}_{tag}x{lanes}": [
        f"{SOURCES / name}.cpp",
        NEUTRAL_TARGET,
        f"-DELEMENT={element}",
        f"-DLANES={lanes}",
        f"-DTAG={tag}",
    ]
    for name in ("math", "svd")
    for tag, element in ELEMENT_TYPES.items()
    for lanes in LANE_COUNTS
}

CLANG = [sys.executable, "-m", "ziglang", "clang"]
COMPILE_FLAGS = [
    *("-std=c++17", "-O2", "-Wall", "-Wextra", "-nostdinc", "-fvisibility=default"),
    *("-fno-exceptions", "-fno-rtti", "-fno-math-errno", "-fno-stack-protector", "-fomit-frame-pointer"),
    # Modules link only if they agree on the size of wchar_t, and Windows differs from the neutral target.
    "-fno-short-wchar",
    # The vector width is the JIT's choice, not that of the machine that builds.
    *("-fno-vectorize", "-fno-slp-vectorize"),
]

# Left in, these would tie the helpers to the baseline CPU and split their 512-bit vectors.
TARGET_ATTRIBUTES = re.compile(r' "(?:target-cpu|target-features|tune-cpu|min-legal-vector-width)"="[^"]*"')


def compile_bitcode(arguments: list[str], output: Path, triple: str | None) -> None:
    target = [NEUTRAL_TARGET] if NEUTRAL_TARGET in arguments else [f"--target={triple}"] if triple else []
    emit_text = [*CLANG, *COMPILE_FLAGS, *target, "-S", "-emit-llvm", *arguments, "-o", "-"]
    text = subprocess.check_output(emit_text, text=True)
    assemble = [*CLANG, "-x", "ir", "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-", "-o", str(output)]
    subprocess.run([*assemble, *target], input=TARGET_ATTRIBUTES.sub("", text), text=True, check=True)


class BuildBitcode(Command):
    description = "compile csrc/ to LLVM bitcode"
    user_options: ClassVar = [
        ("inplace", "i", "write into the source tree"),
        ("triple=", None, "the platform to build for, if not this one"),
    ]
    boolean_options: ClassVar = ["inplace"]

    def initialize_options(self) -> None:
        self.build_lib = None
        self.inplace = False
        self.triple = None
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self) -> None:
        folder = BITCODE if self.inplace or self.editable_mode else self.build_lib / BITCODE
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as workers:
            list(workers.map(lambda name: compile_bitcode(MODULES[name], folder / f"{name}.bc", self.triple), MODULES))

    def get_source_files(self) -> list[str]:
        return [str(path) for path in sorted(SOURCES.glob("*.*"))]

    def get_outputs(self) -> list[str]:
        return list(self.get_output_mapping())

    def get_output_mapping(self) -> dict[str, str]:
        files = [BITCODE / f"{name}.bc" for name in MODULES]
        return {str(self.build_lib / file): str(file) for file in files}


class Build(build):
    sub_commands: ClassVar = [*build.sub_commands, ("build_bitcode", None)]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class PlatformWheel(bdist_wheel):
    """The bitcode belongs to one architecture, but to no version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2].replace("universal2", platform.machine())


setup(
    distclass=NativeDistribution,
    cmdclass={"build": Build, "build_bitcode": BuildBitcode, "bdist_wheel": PlatformWheel},
)
