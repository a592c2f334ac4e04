"""Holds the plan's estimate of the heaps against real trainers' peaks, and prints a table.

The peak is what the kernel could not reclaim: the arena, and every process's page tables and share
of anonymous memory. The plan's figure is the same sum when it is made, plus all that it expects.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from shmbuf.budget.limits.kernel_files import read_table

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
PROGRAMS = {
    "sac": ("examples/sac.py", "--max-updates", "1000", "--evaluate-every", "500"),
    "appo": ("examples/appo.py", "--max-updates", "40"),
    "sb3": ("bench/heap_programs/sb3_sac.py",),
    "atari": ("bench/heap_programs/atari_dqn.py",),
    "numpy": ("bench/heap_programs/numpy_actors.py",),
}
# Every program chooses this start method, and is run as a copy that has another in its place.
CHOICE = 'multiprocessing.set_start_method("forkserver")'
# Prints the plan's figures, and waits while the job is measured.
PAUSE_AT_PLAN = """
    from shmbuf.budget.admission import Admission
    def admitted(admission, plan, *rest, original=Admission.__init__):
        heaps = plan.to_dict()["heaps"]["estimate_bytes"]
        input(f"planned {plan.segment_bytes} {plan.memory_bytes} {heaps}\\n")
        original(admission, plan, *rest)
    Admission.__init__ = admitted"""


def private_bytes(job):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (job, *job.children(recursive=True)):
            total += read_table(f"/proc/{process.pid}/smaps_rollup").get("Pss_Anon", 0)
            total += read_table(f"/proc/{process.pid}/status").get("VmPTE", 0)
    return total


def measure(program, method):
    """Returns the arena's footprint, what was in use, the estimate and the peak."""
    path, *arguments = PROGRAMS[program]
    source = (ROOT / path).read_text()
    assert CHOICE in source, f"{path} no longer chooses its start method"
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as mount,
    ):
        copy = Path(folder, "program.py")
        copy.write_text(
            source.replace(CHOICE, CHOICE.replace("forkserver", method) + PAUSE_AT_PLAN)
        )
        job = psutil.Popen(
            [sys.executable, copy, *arguments],
            cwd=folder,
            env=os.environ | {"SHMBUF_DIR": mount},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            planned = next(line for line in job.stdout if line.startswith("planned"))
            arena, footprint, estimate = map(int, planned.split()[1:])
            in_use = peak = private_bytes(job)
            print(file=job.stdin, flush=True)
            while job.poll() is None:
                peak = max(peak, arena + private_bytes(job))
                time.sleep(0.25)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        output = job.stdout.read()
        assert "updates" in output, f"{program} did not train: {output}"
    return footprint, in_use, estimate, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", action="append", choices=PROGRAMS)
    parser.add_argument("--method", action="append", choices=("fork", "spawn", "forkserver"))
    options = parser.parse_args()
    print("| Program | Start method | Arena | In use | Estimate | Their sum | Real peak | Error |")
    print("|---|---|---|---|---|---|---|---|")
    for program in options.program or PROGRAMS:
        for method in options.method or ("fork", "spawn", "forkserver"):
            *parts, peak = measure(program, method)
            sizes = " | ".join(f"{size / MIB:,.0f}" for size in (*parts, sum(parts), peak))
            print(f"| {program} | {method} | {sizes} | {sum(parts) / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
