"""Proves that an elastic buffer saves a job that a fixed one gets killed, on cgroup v2 and v1."""

import argparse
import itertools
import json
import sys

import runner

AXES = {
    "backing": ("shm", "anonymous"),
    "pressure": ("leak", "late workers", "lowered limit", "large files", "two runs"),
    "hindrance": ("none", "GIL held", "writer stopped", "reader stopped", "guard stopped"),
}
QUICK = {
    "v2": ("anonymous", "late workers", "GIL held"),
    "v1": ("shm", "lowered limit", "guard stopped"),
}
MIN_ROWS = 1024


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
    runner.add_options(parser)
    for axis, choices in AXES.items():
        parser.add_argument(f"--{axis}", action="append", choices=choices, help="only this")
    options = parser.parse_args()
    chosen = list(itertools.product(*(getattr(options, axis) or AXES[axis] for axis in AXES)))
    # A run that is cut short has then seen every pressure on both backings.
    chosen.sort(key=lambda case: AXES["hindrance"].index(case[2]))
    commands = {
        cgroup: ["elastic_guest.py", json.dumps([QUICK[cgroup]] if options.quick else chosen)]
        for cgroup in options.cgroup or runner.VERSIONS
    }
    records, faults = runner.run_guests(commands, ["--ram", "1G"], fault, options.log)
    print_table(records)
    return runner.conclude(records, faults)


if __name__ == "__main__":
    sys.exit(main())
