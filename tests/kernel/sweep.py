"""Proves the budget against a real kernel, on cgroup v2 and v1, in throwaway guests.

Usage: python tests/kernel/sweep.py [--quick] [--cgroup v2|v1] [--scene NAME]... [--cases]
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
MUST_ADMIT = 0.98
LEAST_CASES = 24


def run_guest(cgroup, mode, scenes):
    guest = [sys.executable, HERE / "guest.py", mode, *scenes]
    options = ["--cgroup", cgroup, "--ram", "1536M", "--nodes", "3", "--timeout", "5000"]
    run = subprocess.run(
        [HERE / "in-vm", *options, "--", *guest], stdout=subprocess.PIPE, text=True
    )
    records = []
    for line in run.stdout.splitlines():
        if line.startswith("{"):
            records.append({"cgroup": cgroup, **json.loads(line)})
        else:
            print(line, file=sys.stderr)
    if run.returncode:
        records.append({"cgroup": cgroup, "failure": f"the guest exited with {run.returncode}"})
    return records


def harmed(job):
    """The kill that ends the search for spare memory comes after the job has survived."""
    return "failure" in job or (not job.get("survived") and (job["oom_kills"] or job["exit"] != 0))


def fits(case):
    """What this very job had room for: its arena, and what it could then take before the kill."""
    return case["bytes"] + case["spare"]


def fault(record):
    if "race" in record:
        if any(map(harmed, record["jobs"])):
            return "a racer was killed or failed"
        if sum(job["admitted"] for job in record["jobs"]) != record["expected"]:
            return "the wrong number of racers was admitted"
    elif "scene" in record:
        if harmed(record):
            return "killed or failed"
        if record["admitted"] and not record.get("written"):
            return "not written in full"
        if not record["admitted"]:
            return "the largest fit was refused"
        if "spare" in record and not record["oom_kills"]:
            return "the limit killed nobody, so it is not real"
        if "spare" in record and record["bytes"] < MUST_ADMIT * fits(record):
            return "more was refused, though it fits"
    elif "dump_to" in record:
        if harmed(record):
            return "killed or failed in its dump or its save"
        if record["snapshot"] < record["rows"]:
            return "the snapshot lacks rows"
        if record["on_disk"] and record["dump"] < record["rows"]:
            return "the dump lacks steps"
    elif record.get("left_over"):
        return "files were left behind"
    return record.get("failure")


def print_table(cases):
    """Prints a row for each scene, with the range of its figures over versions and backings."""

    def spread(values, form):
        ends = [format(end(values), form) for end in (min, max)] if values else []
        return " to ".join(dict.fromkeys(ends))

    print("| Scene | Fits, MiB | Admitted, of that | Of a bare file | Cases | Killed |")
    print("|---|---|---|---|---|---|")
    for scene in dict.fromkeys(case["scene"] for case in cases):
        own = [case for case in cases if case["scene"] == scene]
        edges = [case for case in own if "spare" in case]
        cells = (
            spread([fits(case) >> 20 for case in edges], "d"),
            spread([case["bytes"] / fits(case) for case in edges], ".1%"),
            spread([case["bytes"] / case["bare"] for case in edges if case["bare"]], ".1%"),
            len(own),
            sum(bool(harmed(case)) for case in own),
        )
        print(f"| {scene} | {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few cases on each version, for CI")
    parser.add_argument("--cgroup", choices=("v2", "v1"), help="only this version")
    parser.add_argument("--scene", action="append", default=[], help="only this, from scenes.py")
    parser.add_argument("--cases", action="store_true", help="print every case as JSON too")
    options = parser.parse_args()
    mode = "quick" if options.quick else "full"
    versions = [options.cgroup] if options.cgroup else ["v2", "v1"]
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda cgroup: run_guest(cgroup, mode, options.scene), versions)
    records = [record for run in runs for record in run]
    if options.cases:
        print(*map(json.dumps, records), sep="\n")
    cases = [record for record in records if "scene" in record]
    print_table(cases)
    faults = [f"{problem}: {record}" for record in records if (problem := fault(record))]
    if not (options.quick or options.cgroup or options.scene) and len(cases) < LEAST_CASES:
        faults.append(f"fewer than {LEAST_CASES} cases ran")
    kernels = {record["kernel"] for record in records if "kernel" in record}
    admitted = sum(bool(case.get("admitted")) for case in cases)
    dumps = sum("dump_to" in record for record in records)
    races = sum("race" in record for record in records)
    print(
        f"\nLinux {', '.join(kernels)}: {len(cases)} cases ({admitted} admitted) "
        f"with {races} races and {dumps} dumps, {len(faults)} faults",
        *faults,
        sep="\n",
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
