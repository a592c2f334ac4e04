"""Proves the budget against a real kernel, on cgroup v2 and v1, in throwaway guests.

Usage: python tests/kernel/sweep.py [--quick] [--cgroup v2|v1] [--cases]
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
MUST_ADMIT = 0.95
LEAST_CASES = 100


def run_guest(cgroup, mode):
    guest = [sys.executable, HERE / "guest.py", mode]
    options = ["--cgroup", cgroup, "--ram", "1280M", "--shm", "1G", "--timeout", "3000"]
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
    return job["oom_kills"] or job["exit"] != 0 or "failure" in job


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
        if not record["admitted"] and record["share"] == "edge":
            return "the largest fit was refused"
        if not record["admitted"] and record["bytes"] < MUST_ADMIT * record["really_fits"]:
            return "refused, though it fits"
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
    print("| cgroup | Scene | Really fits | Largest admitted | Smallest refused | Cases | Killed |")
    print("|---|---|---|---|---|---|---|")
    for cgroup, scene in dict.fromkeys((case["cgroup"], case["scene"]) for case in cases):
        own = [case for case in cases if (case["cgroup"], case["scene"]) == (cgroup, scene)]
        cells = ["", "", ""]
        if fits := own[0].get("really_fits"):
            admitted = [case["bytes"] / fits for case in own if case.get("admitted")]
            refused = [case["bytes"] / fits for case in own if case.get("admitted") is False]
            shares = max(admitted, default=0), min(refused, default=0)
            cells = [f"{fits >> 20} MiB", *(f"{share:.1%}" for share in shares)]
        killed = sum(bool(harmed(case)) for case in own)
        print(f"| {cgroup} | {scene} | {' | '.join(cells)} | {len(own)} | {killed} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few cases on each version, for CI")
    parser.add_argument("--cgroup", choices=("v2", "v1"), help="only this version")
    parser.add_argument("--cases", action="store_true", help="print every case as JSON too")
    options = parser.parse_args()
    mode = "quick" if options.quick else "full"
    versions = [options.cgroup] if options.cgroup else ["v2", "v1"]
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda cgroup: run_guest(cgroup, mode), versions)
    records = [record for run in runs for record in run]
    if options.cases:
        print(*map(json.dumps, records), sep="\n")
    cases = [record for record in records if "scene" in record]
    print_table(cases)
    faults = [f"{problem}: {record}" for record in records if (problem := fault(record))]
    if not (options.quick or options.cgroup) and len(cases) < LEAST_CASES:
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
