"""Builds the C tests in several ways, and runs each."""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from private_build import edited

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ROOT / "shmbuf" / "_native"
WITHOUT_PYTHON = [path for path in sorted(NATIVE.rglob("*.c")) if path.parent.name != "binding"]
SOURCES = [*WITHOUT_PYTHON, *sorted(Path(__file__).resolve().parent.glob("*.c"))]
FLAGS = [
    *("-std=c11", "-D_GNU_SOURCE", "-g", "-pthread", "-Wall", "-Wextra", "-Wshadow", "-Werror"),
    "-Wno-unused-parameter",  # as in setup.py
    *(f"-iquote{folder}" for folder in sorted({NATIVE, *(path.parent for path in WITHOUT_PYTHON)})),
]
_MOST_SECONDS = 300


class Way(NamedTuple):
    compiler: str
    flags: str
    launcher: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()


WAYS = {
    "native": Way("gcc", "-O3"),
    "address": Way("gcc", "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"),
    # ThreadSanitizer does not model fences, and GCC warns of each. Its fixed shadow memory can
    # clash with a randomized address space.
    "thread": Way("gcc", "-O1 -fsanitize=thread -Wno-tsan", ("setarch", "-R"), ("race-free",)),
    "aarch64": Way("aarch64-linux-gnu-gcc", "-O3 -static", ("qemu-aarch64",)),
}

# On x86 these compile to the same instructions, so only ThreadSanitizer can tell.
WEAKENED = {
    "[commit]": (
        "store_release(&counter->position,",
        "store_relaxed(&counter->position,",
    ),
    "[hand-over]": (
        "atomic_compare_exchange_strong(&slot->state, &from, to)",
        "atomic_compare_exchange_strong_explicit(&slot->state, &from, to, 0, 0)",
    ),
    "[done]": ("load_acquire(&pool.done)", "load_relaxed(&pool.done)"),
    "[signal]": (
        "atomic_compare_exchange_weak(signal, &old, (old | 1) + 1)",
        "atomic_compare_exchange_weak_explicit(signal, &old, (old | 1) + 1, 0, 0)",
    ),
}


def compiled(way, source, folder):
    target = folder / f"{source.parent.name}-{source.stem}.o"
    subprocess.run(
        [way.compiler, *FLAGS, *way.flags.split(), "-c", source, "-o", target], check=True
    )
    return target


def link_and_run(way, objects, folder):
    program = folder / "tests"
    command = [way.compiler, "-pthread", *way.flags.split(), *objects, "-lm", "-o", program]
    subprocess.run(command, check=True)
    return subprocess.run(
        [*way.launcher, program, *way.arguments],
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
        timeout=_MOST_SECONDS,
    )


def weakening_is_reported(label, objects, folder):
    source, text = edited(WITHOUT_PYTHON, *WEAKENED[label])
    (weakened := folder / f"weakened_{source.name}").write_text(text)
    others = [file for file, origin in zip(objects, SOURCES, strict=True) if origin != source]
    way = WAYS["thread"]
    done = link_and_run(way, [*others, compiled(way, weakened, folder)], folder)
    reported = "ThreadSanitizer: data race" in done.stderr
    print(f"  with {label} relaxed: {'a race is reported' if reported else 'NOTHING IS REPORTED'}")
    return reported


def passes(name):
    way, folder = WAYS[name], ROOT / "build" / "native-tests" / name
    if missing := [tool for tool in (way.compiler, *way.launcher[:1]) if not shutil.which(tool)]:
        sys.exit(f"{name} needs {' and '.join(missing)}; see docs/development.md")
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(lambda source: compiled(way, source, folder), SOURCES))
    done = link_and_run(way, objects, folder)
    if done.returncode:
        print(f"{name}: FAILED with status {done.returncode} after\n{done.stdout}{done.stderr}")
        return False
    levels = sorted({line.split()[-1].strip("()") for line in done.stdout.splitlines()})
    print(f"{name}: {len(done.stdout.splitlines())} passed ({', '.join(levels)})")
    return name != "thread" or all(weakening_is_reported(x, objects, folder) for x in WEAKENED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=f"of {', '.join(WAYS)}; default all")
    names = parser.parse_args().ways or list(WAYS)
    if unknown := set(names) - WAYS.keys():
        parser.error(f"no such way: {', '.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    return int(sum(not passes(name) for name in names) > 0)


if __name__ == "__main__":
    sys.exit(main())
