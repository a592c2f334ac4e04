"""Estimates what the job's heaps will still grow by, for a plan that is given no ``reserve``.

A new worker is taken to be like this process, without its data: a spawned one imports the same
modules again, and a forked one copies the part of them that Python writes to. Each has a model of
the size of the arena's weights.
"""

from __future__ import annotations

import importlib.util
import sys
from typing import NamedTuple

from shmbuf.budget.limits.declared import pretended_limits
from shmbuf.budget.limits.job_usage import job_processes, running_workers
from shmbuf.budget.limits.kernel_files import is_absent, read_table
from shmbuf.support.sizes import MIB
from shmbuf.support.text import format_bytes

# A generous figure for Python with NumPy, for processes that cannot be measured.
INTERPRETER_BYTES = 32 * MIB
# The least that a new interpreter with NumPy and shmbuf holds beyond a forked one. It is 15 MiB
# with Python 3.11 and NumPy 2.
_LEAST_INTERPRETER_BYTES = 10 * MIB
# Importing takes 70 to 115 KiB a module, from NumPy to torch. A heap much larger than that holds
# data.
_MOST_BYTES_PER_MODULE = 160 << 10
# Reference counts and the cycle collector write to this much of what a fork shares.
_COPIED_SHARE = 0.15
# Envs, batches and the allocator's slack, in a process that does not do much.
_WORKING_BYTES = 8 * MIB
# A gradient and Adam's two moments, unless they are on a GPU.
_TRAINING_COPIES = 3
_PYTHON = sys.version_info[:3]
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd")


class _Framework(NamedTuple):
    """The heap that a framework's CPU build takes, beyond that of Python and NumPy."""

    import_bytes: int
    first_use_bytes: int = 0
    # What only training imports, and so no actor has.
    training_module: str = ""
    training_bytes: int = 0


_FRAMEWORKS = {
    "torch": _Framework(128 * MIB, 0, "torch._dynamo", 70 * MIB),  # with the first optimizer
    "jax": _Framework(48 * MIB, 16 * MIB),
}


class Heaps(NamedTuple):
    """An estimate, and in ``basis`` the lines that say how it was made."""

    size_bytes: int = 0
    basis: tuple[str, ...] = ()
    # The estimate as summed RSS, in which a forked worker also counts the pages that it shares.
    resident_bytes: int = 0
    # The part of both that is certain, and so can refuse a plan.
    least_bytes: int = 0


class Program(NamedTuple):
    """What is known of the program whose processes will attach."""

    heap_bytes: int  # the learner's, now
    imports_bytes: int  # what a spawned worker builds up again
    first_use_bytes: int
    learner_growth_bytes: int
    resident_bytes: int
    start_method: str
    basis: tuple[str, ...]
    has_gpu: bool = False
    must_spawn: bool = False  # the program has set spawn, which is never the default


def this_program() -> Program:
    status = read_table("/proc/self/status")
    heap = status.get("RssAnon", INTERPRETER_BYTES)
    loaded = {name: framework for name, framework in _FRAMEWORKS.items() if name in sys.modules}
    trained = sum(f.training_bytes for f in loaded.values() if f.training_module in sys.modules)
    to_train = sum(f.training_bytes for f in loaded.values()) - trained
    imports = min(heap, _MOST_BYTES_PER_MODULE * len(sys.modules))
    method, why = _start_method()
    basis = f"this process holds {format_bytes(heap)}, with {len(sys.modules):,} modules"
    return Program(
        heap,
        max(imports // 2, imports - trained),
        sum(framework.first_use_bytes for framework in loaded.values()),
        to_train,
        status.get("VmRSS", heap),
        "forkserver with preload" if method == "forkserver" and _preloads(loaded) else method,
        (basis + "".join(f", {name} among them" for name in loaded), *why),
        not all(map(is_absent, _GPU_DEVICES)),
        _chosen_start_method() == "spawn",
    )


def typical_program(installed: bool = False) -> Program:
    """Guesses at a trainer that cannot be measured, from the largest framework that is loaded.

    With ``installed``, a framework counts if it could be imported.
    """
    is_there = importlib.util.find_spec if installed else sys.modules.get
    name = next(filter(is_there, _FRAMEWORKS), None)
    framework = _FRAMEWORKS[name] if name else _Framework(0)
    bare = INTERPRETER_BYTES - _WORKING_BYTES
    guess = f"{name}, which is {'installed' if installed else 'loaded'} here" if name else "NumPy"
    return Program(
        bare,
        bare + framework.import_bytes,
        framework.first_use_bytes,
        framework.import_bytes + framework.training_bytes,
        bare + framework.import_bytes,
        "spawn",
        (f"the trainer is taken to use {guess}",),
    )


def _chosen_start_method() -> str | None:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing.get_start_method(allow_none=True) if multiprocessing else None


def _start_method() -> tuple[str, tuple[str, ...]]:
    """Returns the start method that workers will probably use, and any note for the report.

    It goes first by the methods that have been used, since starting any process can set the
    default.
    """
    for method, module in (("forkserver", "popen_forkserver"), ("spawn", "popen_spawn_posix")):
        if f"multiprocessing.{module}" in sys.modules:
            return method, ()
    chosen, default = _chosen_start_method(), "forkserver" if _PYTHON >= (3, 14) else "fork"
    if "multiprocessing.popen_fork" in sys.modules and chosen in (None, default):
        return "fork", ()
    if chosen:
        return chosen, ()
    if default == "forkserver":
        return default, ("no start method is set, so this Python's default is assumed",)
    return "spawn", ("no start method is set, so the costliest is assumed",)


def _preloads(frameworks: dict[str, _Framework]) -> bool:
    """Tells whether the fork server imports the frameworks. Nothing public says so."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    modules = getattr(server, "_preload_modules", ["__main__"])
    packages, main = {name.partition(".")[0] for name in modules}, sys.modules["__main__"]
    is_script = hasattr(main, "__file__") and getattr(main, "__spec__", None) is None
    # Earlier releases ignore the request to preload the script, which is CPython's gh-126631.
    can_preload = _PYTHON >= (3, 14, 1) or (3, 13, 8) <= _PYTHON < (3, 14)
    if "__main__" in packages and is_script and can_preload:
        return True
    return bool(packages - {"__main__"}) and packages >= frameworks.keys()


def estimate_heaps(program: Program, processes: int, weights_bytes: int, elsewhere: bool) -> Heaps:
    """Adds up the learner's growth and the heaps of the workers that have not started yet.

    With ``elsewhere``, no worker has started. The limit's usage then already counts a bare
    interpreter for each process, so those are subtracted.
    """
    least = _least_bytes(program, processes)
    if pretended_limits():
        return Heaps(least, ("no estimate is made under pretend_limits",), least, least)
    waiting = processes - 1 if elsewhere or processes == 1 else processes - 1 - running_workers()
    waiting, working = max(0, waiting), _WORKING_BYTES + program.first_use_bytes
    shares = program.start_method in ("fork", "forkserver with preload")
    each = working + weights_bytes + int(program.imports_bytes * (_COPIED_SHARE if shares else 1))
    learner = working + program.learner_growth_bytes
    learner += 0 if program.has_gpu else _TRAINING_COPIES * weights_bytes
    basis = [*program.basis, f"the learner grows by {format_bytes(learner)}"]
    size = learner + waiting * each
    if waiting:
        basis.append(
            f"{waiting} process(es) yet to start, by {program.start_method}, "
            f"take {format_bytes(each)} each"
        )
        if shares and program.start_method != "fork" and waiting == processes - 1:
            size += program.imports_bytes
            basis.append(f"the fork server takes {format_bytes(program.imports_bytes)}")
    if elsewhere:
        size = max(0, size + program.heap_bytes - processes * INTERPRETER_BYTES)
        basis.append("minus the bare interpreters, which already count as in use")
    resident = learner + waiting * (working + weights_bytes + program.resident_bytes)
    return Heaps(max(size, least), tuple(basis), max(resident, least), least)


def _least_bytes(program: Program, processes: int) -> int:
    """Returns a lower bound on what the workers that have not started yet will take.

    To be safe, every process that the job has now counts as a worker that has started.
    """
    if not program.must_spawn:
        return 0
    is_pretended = any(limit.kind == "memory" for limit in pretended_limits())
    started = 1 if is_pretended else len(job_processes())
    return max(0, processes - started) * _LEAST_INTERPRETER_BYTES
