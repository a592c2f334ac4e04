"""Proves the budget against a real kernel, on cgroup v2 and v1, in throwaway guests."""

import argparse
import json
import sys

import runner

MUST_ADMIT = 0.98
QUICK = ("limit on a parent, shm", "pod with leftovers, anonymous", "dump to a disk", "left over")


def harmed(job):
    """The kill that ends the search for spare memory comes after the job has survived."""
    return "failure" in job or (not job.get("survived") and (job["oom_kills"] or job["exit"] != 0))


def fits(case):
    """What this very job had room for: its arena, and what it could then take before the kill."""
    return case["bytes"] + case["spare"]


def fault(record):
    if "jobs" in record:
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
    return None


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
    parser = argparse.ArgumentParser(description=__doc__)
    runner.add_options(parser)
    parser.add_argument("--only", action="append", default=[], help="cases with this in their name")
    options = parser.parse_args()
    only = QUICK if options.quick else options.only
    commands = dict.fromkeys(options.cgroup or runner.VERSIONS, ("guest.py", json.dumps(only)))
    machine = ["--ram", "1536M", "--nodes", "3"]
    records, faults = runner.run_guests(commands, machine, fault, options.log)
    print_table([record for record in records if "scene" in record])
    return runner.conclude(records, faults)


if __name__ == "__main__":
    sys.exit(main())
