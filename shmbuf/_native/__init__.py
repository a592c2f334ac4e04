"""What Python cannot do: atomics, futex waits, and the copy, gather and scan kernels."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"shmbuf needs Linux, for its tmpfs, futexes and cgroups, and this is {sys.platform}. "
        "Run it in a Linux container, a virtual machine or WSL2."
    )

from shmbuf._native._core import *  # noqa: F403
