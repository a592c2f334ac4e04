"""Builds the C extension. Everything else is in pyproject.toml."""

import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit(
        f"shmbuf needs Linux, and this is {sys.platform}. "
        "Install it in a Linux container, a virtual machine or WSL2."
    )
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "shmbuf does not support free-threaded Python: its threads rely on the GIL. Install it "
        "with a standard build, such as python3.13 and not python3.13t."
    )

# A container often sees all of its host's cores, but has the memory for only a few compilers.
COMPILERS = min(4, len(os.sched_getaffinity(0)))


class ParallelBuild(build_ext):
    """Compiles several files at once. setuptools does that only for separate extensions."""

    def build_extensions(self) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: Any) -> list[str]:
            for path in self.compiler.object_filenames(sources, output_dir=self.build_temp):
                self.mkpath(os.path.dirname(path))  # or the threads would race to make it
            with ThreadPoolExecutor(COMPILERS) as pool:
                return list(pool.map(lambda path: compile_serially([path], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


core = Extension(
    "shmbuf._native._core",
    sources=sorted(glob("shmbuf/_native/**/*.c", recursive=True)),
    depends=sorted(glob("shmbuf/_native/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1")],
    libraries=["m", "dl"],
    extra_compile_args=[
        *("-std=c11", "-O3", "-fvisibility=hidden", "-fno-math-errno"),
        *("-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter"),
        f"-isystem{numpy.get_include()}",
    ],
    py_limited_api=True,
)

setup(
    ext_modules=[core],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
