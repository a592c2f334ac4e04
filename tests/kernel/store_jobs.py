"""Proves a store under real memory limits, and on an ext4 that fills up or loses power."""

import argparse
import json
import sys

import runner

LIMITED = ["three times the limit, shm", "three times the limit, anonymous"]
DISKS = [
    *("others fill the disk, with a capacity", "others fill the disk, with none"),
    *("the disk is full at once, with a capacity", "the disk is full at once, with none"),
    "the power goes",
]
CASES = {"v2": LIMITED + DISKS, "v1": LIMITED}
QUICK = {"v2": [LIMITED[1], *DISKS], "v1": [LIMITED[0]]}


def fault(record):
    return "the job was killed" if record["oom_kills"] else record.get("failure", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    runner.add_options(parser)
    options = parser.parse_args()
    commands = {
        cgroup: ["store_guest.py", json.dumps((QUICK if options.quick else CASES)[cgroup])]
        for cgroup in options.cgroup or runner.VERSIONS
    }
    records, faults = runner.run_guests(commands, ["--ram", "1G"], fault, options.log)
    for record in records:
        print(f"{record['cgroup']}, {record['case']}: {record.get('summary')}")
    return runner.conclude(records, faults)


if __name__ == "__main__":
    sys.exit(main())
