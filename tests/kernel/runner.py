"""Runs cases in guests, and shows each result as it comes.

A guest's program prints a line of JSON for each case, with the case's name under "case". Its last
argument is the JSON list of the cases that it may skip.
"""

import compileall
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VERSIONS = ("v2", "v1")
_LONGEST_SECONDS = 4 * 3600  # of the host. A guest gives up on a case by its own clock.


def add_options(parser):
    parser.add_argument("--quick", action="store_true", help="only a few cases")
    parser.add_argument("--cgroup", action="append", choices=VERSIONS, help="only this version")
    parser.add_argument(
        "--log", type=Path, help="append each case here as JSON, and skip those that passed there"
    )


def run_guests(commands, machine, fault, log):
    """Returns the records and their faults. ``commands`` has a program for each cgroup version."""
    for folder in (ROOT / "shmbuf", HERE):  # a guest would compile them anew in each process
        compileall.compile_dir(folder, quiet=1)

    def run(cgroup):
        return list(_run_guest(cgroup, commands[cgroup], machine, fault, log))

    with ThreadPoolExecutor() as pool:
        records = [record for records in pool.map(run, commands) for record in records]
    faults = [f"{text}: {x}" for x in records if (text := x.get("failure") or fault(x))]
    return [record for record in records if "case" in record], faults


def _run_guest(cgroup, command, machine, fault, log):
    about = {"cgroup": cgroup, "program": command[0]}
    logged = map(json.loads, log.read_text().splitlines()) if log and log.exists() else ()
    passed = [x for x in logged if about.items() <= x.items() and not fault(x)]
    yield from passed
    line = [HERE / "in-vm", "--cgroup", cgroup, "--timeout", str(_LONGEST_SECONDS), *machine, "--"]
    line += ["env", f"PYTHONPATH={ROOT}", "OPENBLAS_NUM_THREADS=1", sys.executable]
    line += [HERE / command[0], *command[1:], json.dumps([record["case"] for record in passed])]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as guest:
        for text in guest.stdout:
            if not text.startswith("{"):
                sys.stderr.write(text)
                continue
            record = about | json.loads(text)
            sys.stderr.write(f"{cgroup}, {record['case']}: {fault(record) or 'passed'}\n")
            if log:
                with log.open("a") as file:
                    file.write(json.dumps(record) + "\n")
            yield record
    if guest.returncode:
        yield about | {"failure": f"the guest exited with {guest.returncode}"}


def conclude(records, faults):
    """Prints the last lines, and returns the exit status."""
    kernels = ", ".join({record["kernel"] for record in records})
    print(f"\nLinux {kernels}: {len(records)} cases, {len(faults)} faults", *faults, sep="\n")
    return 1 if faults or not records else 0
