"""Installs a Python from conda-forge under build/, and prints its path. Name its version."""

import asyncio
import sys
from pathlib import Path

import rattler

BUILD = Path(__file__).resolve().parents[2] / "build"


async def install(version, prefix):
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [f"python={version}"], virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=False)


def conda_python(version):
    prefix = BUILD / f"python{version}"
    if not (python := prefix / "bin" / "python").exists():
        asyncio.run(install(version, prefix))
    return python


if __name__ == "__main__":
    print(conda_python(sys.argv[1]))
