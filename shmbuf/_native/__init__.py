"""What Python cannot do: atomics, futex waits, and the copy, gather and scan kernels."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"shmbuf needs Linux, for its tmpfs, futexes and cgroups, and this is {sys.platform}. "
        "Run it in a Linux container, a virtual machine or WSL2."
    )

try:
    from shmbuf._native._core import *  # noqa: F403
except ModuleNotFoundError as error:
    if error.name != f"{__name__}._core":
        raise
    raise ImportError(
        "this is shmbuf's source folder, where its C extension has not been built. Run Python from "
        "another folder to use an installed shmbuf, or build it here with `pip install -e .`"
    ) from None
