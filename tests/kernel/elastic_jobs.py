"""Proves that an elastic buffer saves a job that a fixed one gets killed, on cgroup v2 and v1."""

import argparse
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
AXES = {
    "cgroup": ("v2", "v1"),
    "backing": ("shm", "anonymous"),
    "pressure": ("leak", "late workers", "lowered limit", "large files", "two runs"),
    "hindrance": ("none", "GIL held", "writer stopped", "reader stopped", "guard stopped"),
}
QUICK = (
    ("v2", "anonymous", "late workers", "GIL held"),
    ("v1", "shm", "lowered limit", "guard stopped"),
)
MIN_ROWS = 1024


def run_guest(cgroup, cases):
    own = [dict(zip(list(AXES)[1:], rest, strict=True)) for at, *rest in cases if at == cgroup]
    guest = [sys.executable, HERE / "elastic_guest.py", json.dumps(own)]
    options = ["--cgroup", cgroup, "--ram", "1G", "--timeout", str(300 + 180 * len(own))]
    run = subprocess.run(
        [HERE / "in-vm", *options, "--", *guest], stdout=subprocess.PIPE, text=True
    )
    records = []
    for line in run.stdout.splitlines():
        if line.startswith("{"):
            records.append({"cgroup": cgroup, **json.loads(line)})
        else:
            print(line, file=sys.stderr)
    return records


def fault(record):
    elastic, fixed = record["elastic"], record["fixed"]
    if failure := elastic.get("failure") or fixed.get("failure"):
        return failure
    if elastic["killed"]:
        return "the job was killed"
    if not (fixed["killed"] and fixed.get("was_running")):
        return "the pressure was not what killed the control"
    faults = {
        "nothing was given back": not elastic["given_back"] or elastic["after"] > elastic["before"],
        "it went under its minimum": elastic["held"] < MIN_ROWS,
        "it blames another limit": elastic["limited_by"] != "cgroup",
        "it took file cache for pressure": elastic.get("kept_beside_cache", 1) < 0.9,
        "the runs' shares are unfair": elastic.get("gap", 0) > 48 << 20,
        "the runs oscillate": elastic.get("churn", 0) > 0.02,
        "it did not grow back": elastic.get("regrown", 1 << 60) < 0.7 * elastic["before"],
    }
    return ", ".join(text for text, found in faults.items() if found)


def print_table(records):
    def spread(own, key):
        sizes = [x["elastic"][key] >> 20 for x in own if key in x["elastic"]] or ["-"]
        return " to ".join(dict.fromkeys(map(str, (min(sizes), max(sizes)))))

    print("| Pressure | Cases | Before, MiB | After, MiB | Killed, elastic | Killed, fixed |")
    print("|---|---|---|---|---|---|")
    for pressure in dict.fromkeys(record["pressure"] for record in records):
        own = [record for record in records if record["pressure"] == pressure]
        killed = (sum(x[kind]["killed"] for x in own) for kind in ("elastic", "fixed"))
        cells = (pressure, len(own), spread(own, "before"), spread(own, "after"), *killed)
        print(f"| {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one case on each version, for CI")
    parser.add_argument("--cases", action="store_true", help="print every case as JSON too")
    for axis, choices in AXES.items():
        parser.add_argument(f"--{axis}", action="append", choices=choices, help="only this")
    options = parser.parse_args()
    chosen = itertools.product(*(getattr(options, axis) or AXES[axis] for axis in AXES))
    cases = [case for case in chosen if case in QUICK or not options.quick]
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda at: run_guest(at, cases), dict.fromkeys(case[0] for case in cases))
    records = [record for run in runs for record in run]
    if options.cases:
        print(*map(json.dumps, records), sep="\n")
    print_table(records)
    faults = [f"{problem}: {record}" for record in records if (problem := fault(record))]
    if len(records) < max(1, len(cases)):
        faults.append(f"only {len(records)} of {len(cases)} cases ran")
    kernels = ", ".join({record["kernel"] for record in records})
    print(f"\nLinux {kernels}: {len(records)} cases, {len(faults)} faults", *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
