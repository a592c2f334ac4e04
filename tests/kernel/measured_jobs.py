"""Holds ``shmbuf measure`` against the kernel's own peak, in throwaway guests.

Each job moves itself to a new cgroup before it starts Python, so that the cgroup's peak is the
job's alone. The command measures it from outside, as a user without privileges.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial

import runner

MIB = 1 << 20
TOLERANCE = 0.1
HOLD_SECONDS = 1.5
OOM_LIMIT = 400 * MIB
SCENES = ("fork", "spawn", "anonymous", "untouched", "orphans", "short-lived", "out of memory")
QUICK = ("orphans", "out of memory")


def heap(mebibytes):
    return mmap.mmap(-1, mebibytes * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def allocate(**options):
    import shmbuf

    spec = shmbuf.ReplaySpec({"x": shmbuf.Field(4096, "uint8")}, 256 * 256, writers=3)
    return shmbuf.allocate(None, {"replay": spec}, reserve=0, **options)


def act(replay, together, inherited=None):
    _own = heap(40)
    for _ in range(64):
        replay.add({"x": memoryview(bytes(MIB)).cast("B", (256, 4096))})
    if inherited:
        inherited[: 16 * MIB : 4096] = bytes(4096)
    together.wait()
    time.sleep(HOLD_SECONDS)


def train(method, **options):
    context, model = multiprocessing.get_context(method), heap(80)
    with allocate(**options) as arena:
        arguments = arena.replay(), context.Barrier(3), model if method == "fork" else None
        actors = [context.Process(target=act, args=arguments) for _ in range(3)]
        for actor in actors:
            actor.start()
        for actor in actors:
            actor.join()
            assert actor.exitcode == 0


def in_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid


def play(scene):
    if scene in ("untouched", "out of memory"):  # huge pages would be in the owner's RSS
        os.environ["SHMBUF_HUGE_PAGES"] = "0"
    if scene in ("fork", "spawn", "anonymous"):
        backing = "anonymous" if scene == "anonymous" else "shm"
        train("spawn" if scene == "spawn" else "fork", backing=backing)
    elif scene == "untouched":
        with allocate():
            time.sleep(HOLD_SECONDS)
    elif scene == "orphans":
        _shared = heap(150)
        for _ in range(3):
            in_child(lambda: in_child(lambda: (time.sleep(1), heap(60), time.sleep(HOLD_SECONDS))))
    elif scene == "short-lived":
        _shared = heap(150)
        for _ in range(30):
            os.waitpid(in_child(lambda: subprocess.run(["true"])), 0)
        for _ in range(8):
            os.waitpid(in_child(lambda: (heap(100), time.sleep(0.5))), 0)
    else:
        with allocate():
            heaps = []
            while True:
                heaps.append(heap(8))
                time.sleep(0.05)  # a faster leak ends between two samples


def measured(scene):
    from scenes import TOP, V2, Group

    group = Group(TOP / "measured", OOM_LIMIT if scene == "out of memory" else None)
    job = ["sh", "-c", f'echo 0 >{group.path}/cgroup.procs && exec "$@"', "sh"]
    job += [sys.executable, __file__, "--play", scene]
    measure = ["setpriv", "--bounding-set=-all", sys.executable, "-m", "shmbuf", "measure"]
    done = subprocess.run([*measure, "--json", "--", *job], stdout=subprocess.PIPE)
    peak = (group.path / ("memory.peak" if V2 else "memory.max_usage_in_bytes")).read_text()
    group.remove()
    return {"kernels_peak": int(peak), **json.loads(done.stdout)}


def in_guest(scenes, skipped):
    from scenes import TOP, play_cases

    (TOP / "cgroup.procs").write_text("0")
    play_cases({scene: partial(measured, scene) for scene in scenes}, skipped)


def fault(record):
    killed = record["case"] == "out of memory"
    if (record["exit_status"], bool(record["oom_kills"])) != (137 * killed, killed):
        return f"exited with {record['exit_status']} after {record['oom_kills']} OOM kills"
    if abs(record["peak_bytes"] / record["kernels_peak"] - 1) > TOLERANCE:
        return "too far from the kernel's peak"
    return None


def print_table(records):
    print("| cgroup | Job | The kernel's peak | shmbuf measure | Difference |\n" + "|---" * 5 + "|")
    for record in records:
        ours, kernels = record["peak_bytes"], record["kernels_peak"]
        cells = f"{kernels >> 20} MiB | {ours >> 20} MiB | {ours / kernels - 1:+.1%}"
        print(f"| {record['cgroup']} | {record['case']} | {cells} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    runner.add_options(parser)
    parser.add_argument("--play", help=argparse.SUPPRESS)
    parser.add_argument("--guest", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_known_args()[0]  # `make test-kernel` gives it the sweep's too
    if options.play:
        return play(options.play)
    if options.guest:
        return in_guest(options.guest[:-1], options.guest[-1])
    command = "measured_jobs.py", "--guest", *(QUICK if options.quick else SCENES)
    commands = dict.fromkeys(options.cgroup or runner.VERSIONS, command)
    records, faults = runner.run_guests(commands, ["--ram", "1280M"], fault, options.log)
    print_table(records)
    return runner.conclude(records, faults)


if __name__ == "__main__":
    sys.exit(main())
