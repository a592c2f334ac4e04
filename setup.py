"""Builds the C extension. Everything else is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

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

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
