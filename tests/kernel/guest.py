"""Runs in the guest, outside any limit: plays the cases, and prints a line of JSON for each."""

import contextlib
import errno
import json
import logging
import mmap
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path

from scenes import (
    DISK,
    FORK,
    LIMIT,
    MIB,
    OOM_SCORE,
    SCENES,
    TOP,
    Group,
    Scene,
    heap,
    hide_cgroups,
    mount_disk,
    oom_kills,
    play_cases,
    scene,
    slurm_node,
)

WORKERS = 3
ROW_BYTES = 4096
BACKINGS = ("shm", "anonymous")
# Where the arena is also compared with a plain file, which has none of a job's other costs.
WITH_BARE_FILE = ("limit on a parent",)
SMALL_LIMIT = 320 * MIB  # for the races and the dumps, which seek no edge
SPARE_STEP = MIB // 4


def specs_for(rows):
    import shmbuf

    fields = {"obs": shmbuf.Field(ROW_BYTES, "uint8")}
    return {"replay": shmbuf.ReplaySpec(fields, rows, writers=WORKERS)}


@cache
def bare_file_fits(name):
    """Grows a plain file, touched by as many processes, until the kernel kills. No arena."""
    import shmbuf

    reached = FORK.RawValue("q", 0)
    kills = oom_kills()

    def touch(view, orders):
        while True:
            offset = orders.recv()
            view[offset : offset + MIB : mmap.PAGESIZE] = bytes(MIB // mmap.PAGESIZE)
            orders.send(None)

    def grow():
        shmbuf.collect_garbage()
        file = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
        os.ftruncate(file, 2 * LIMIT)
        view = mmap.mmap(file, 0)
        pipes = [FORK.Pipe() for _ in range(WORKERS)]
        for _, theirs in pipes:
            FORK.Process(target=touch, args=(view, theirs)).start()
        for offset in range(0, 2 * LIMIT, MIB):
            os.posix_fallocate(file, offset, MIB)
            for ours, _ in pipes:
                ours.send(offset)
            for ours, _ in pipes:
                ours.recv()
            if oom_kills() > kills:
                return
            reached.value = offset + MIB

    with scene(SCENES[name]) as job:
        grower = job.start(grow)
        while grower.is_alive() and oom_kills() == kills:
            grower.join(0.1)
    assert oom_kills() > kills, "the limit killed nobody, so it is not real"
    return reached.value


def fill_lane(ready, orders):
    """A worker: writes its lane in full, then samples widely, to build all its page tables."""
    import numpy as np

    import shmbuf

    block = np.full((32, ROW_BYTES), 7, np.uint8)
    ready.release()
    if not (rows := orders.recv()):
        return
    with shmbuf.attach("case") as arena:
        replay = arena.replay()
        for _ in range(0, rows, len(block)):
            replay.add({"obs": block})
        ready.release()
        orders.recv()
        for _ in range(40):
            assert (replay.sample(32, timeout=60)["obs"][:, -1] == 7).all()
        ready.release()
        orders.recv()


def start_saving(arena):
    """Writes only a snapshot's first 16 MiB, since with so little cache it goes at a crawl."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, before[1]))
    try:
        arena.save(DISK / "checkpoint")
    except OSError as error:
        assert error.errno == errno.EFBIG
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def use_up_the_rest(outcome):
    """Finds how much more the running job would have survived, by taking it until the kill."""
    kills, file = oom_kills(), os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
    outcome.send({"survived": True, "spare": 0})
    for offset in range(0, LIMIT, SPARE_STEP):
        os.posix_fallocate(file, offset, SPARE_STEP)
        if oom_kills() > kills:
            return
        outcome.send({"spare": offset + SPARE_STEP})


def train(backing, outcome, context=FORK):
    """The job: starts its workers, asks for the arena, and has all of it written and read."""
    import shmbuf

    warnings.simplefilter("ignore", shmbuf.BudgetWarning)
    os.environ["SHMBUF_BACKING"], kills = backing, oom_kills()
    ready = context.Semaphore(0)
    pipes = [context.Pipe() for _ in range(WORKERS)]
    workers = [context.Process(target=fill_lane, args=(ready, theirs)) for _, theirs in pipes]

    def tell(order, wait=True):
        for ours, _ in pipes:
            ours.send(order)
        if wait:
            wait_for_workers()

    def wait_for_workers():
        for _ in workers:
            while not ready.acquire(timeout=0.5):
                if died := [worker.exitcode for worker in workers if worker.exitcode]:
                    outcome.send({"failure": f"workers exited with {died}"})
                    os._exit(1)

    for worker in workers:
        worker.start()
    wait_for_workers()
    refusals = []
    for rows in candidates():
        specs = specs_for(rows)
        outcome.send({"bytes": shmbuf.plan(specs).segment_bytes, "admitted": False})
        try:
            arena = shmbuf.allocate("case", specs)
        except shmbuf.BudgetExceeded as error:
            refusals.append(str(error).splitlines()[0])
            outcome.send({"refusals": refusals})
            continue
        with arena:
            assert arena.backing == backing
            outcome.send({"admitted": True})
            tell(rows // WORKERS)
            tell(None)
            outcome.send({"written": len(arena.replay()) >= rows // WORKERS * WORKERS})
            if os.environ.get("SHMBUF_HUGE_PAGES") == "0":
                start_saving(arena)
            if context is FORK and oom_kills() == kills:
                use_up_the_rest(outcome)
            return tell(None, wait=False)
    tell(0, wait=False)


def candidates():
    """Yields rows to ask for: too many, and then the largest fit, whose headroom can drift."""
    import shmbuf

    def largest(share):
        return shmbuf.largest_fit(specs_for(WORKERS), share=share, reserve=0)

    yield int(1.03 * largest(1))
    yield from map(largest, (1, 0.999, 0.998, 0.996, 0.99))


def watch(job, function, *arguments, copies=1):
    """Runs a job to its end, and gathers what it reported and what the kernel did."""
    kills = oom_kills()
    pipes = [FORK.Pipe() for _ in range(copies)]
    jobs = [job.start(function, *arguments, theirs) for _, theirs in pipes]
    reports, deadline, running = [{} for _ in jobs], time.monotonic() + 600, True
    while running:
        time.sleep(0.2)
        running = any(p.is_alive() for p in jobs) and oom_kills() == kills
        running &= time.monotonic() < deadline
        for report, (ours, _) in zip(reports, pipes, strict=True):
            while ours.poll():
                report |= ours.recv()
    return [
        {"oom_kills": oom_kills() - kills, "exit": process.exitcode, **report}
        for process, report in zip(jobs, reports, strict=True)
    ]


def sweep(name, backing):
    bare = bare_file_fits(name) if name in WITH_BARE_FILE else None
    with scene(SCENES[name]) as job:
        [report] = watch(job, train, backing)
    return {"scene": name, "bare": bare, **report}


def race(backing, declared):
    """Two allocators at once, each of 60% of the limit, which they may be unable to see."""
    import shmbuf

    together = FORK.Barrier(2)

    def allocate(outcome):
        warnings.simplefilter("ignore", shmbuf.BudgetWarning)
        os.environ["SHMBUF_BACKING"] = backing
        if declared:
            hide_cgroups()
        specs = specs_for(int(0.6 * SMALL_LIMIT) // ROW_BYTES)
        together.wait()
        try:
            with shmbuf.allocate(None, specs, memory_limit=SMALL_LIMIT if declared else None):
                outcome.send({"admitted": True})
                together.wait()
        except shmbuf.BudgetExceeded:
            outcome.send({"admitted": False})
            together.wait()

    with scene(Scene(limit=SMALL_LIMIT)) as job:
        return {"expected": 1, "jobs": watch(job, allocate, copies=2)}


def beside_another_slurm_job(size, expected):
    """The other job holds more than ours asked for, which is no reason to refuse a small arena."""
    import shmbuf

    def allocate(size, outcome):
        warnings.simplefilter("ignore", shmbuf.BudgetWarning)
        os.environ |= {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "96"}
        outcome.send({"admitted": False})
        with contextlib.suppress(shmbuf.BudgetExceeded):
            shmbuf.allocate(None, specs_for(size // ROW_BYTES)).close()
            outcome.send({"admitted": True})

    def as_a_job(size, outcome):
        """Leaves this program's family, to which the neighbour belongs, as slurmstepd's would."""
        (process := FORK.Process(target=allocate, args=(size, outcome))).start()
        process.join()

    with scene(Scene(heap, slurm_node)) as job:
        return {"expected": expected, "jobs": watch(job, as_a_job, size)}


def growing_neighbour(backing):
    """A heap appears after the first chunk, and leaves too little for the rest."""
    import shmbuf
    from shmbuf.budget.admission import Admission

    def allocate(outcome):
        warnings.simplefilter("ignore", shmbuf.BudgetWarning)
        os.environ["SHMBUF_BACKING"] = backing
        recheck, held = Admission.recheck, []

        def grow_then_recheck(admission, reserved_bytes):
            if reserved_bytes and not held:
                held.append(heap(SMALL_LIMIT // 2))
            recheck(admission, reserved_bytes)

        Admission.recheck = grow_then_recheck
        try:
            shmbuf.allocate(None, specs_for(int(0.7 * SMALL_LIMIT) // ROW_BYTES))
            outcome.send({"admitted": True})
        except shmbuf.BudgetExceeded:
            outcome.send({"admitted": False} if held else {"failure": "refused before the race"})

    with scene(Scene(limit=SMALL_LIMIT)) as job:
        return {"expected": 0, "jobs": watch(job, allocate)}


def dump_and_save(folder):
    """A guarded plan at 90% of the limit meets its first NaN, and is then saved."""
    import numpy as np

    import shmbuf

    envs, image = 5, shmbuf.Field((3, 128, 128))

    def specs(steps):
        fields = {"obs": image, "next_obs": image}
        return {"replay": shmbuf.ReplaySpec(fields, steps * envs, envs_per_writer=envs)}

    def job_itself(outcome):
        warnings.simplefilter("ignore", shmbuf.BudgetWarning)
        obs = np.ones((envs, *image.shape), np.float32)
        options = {"guard": shmbuf.Guard(dump_dir=folder, history=1000), "processes": 1}
        steps = 1
        while shmbuf.plan(specs(steps + 1), **options).memory_bytes <= 0.9 * SMALL_LIMIT:
            steps += 1
        with shmbuf.allocate(None, specs(steps), **options) as arena:
            replay = arena.replay()
            for step in range(steps):
                obs[:, 0, 0, 0] = np.nan if step == steps - 1 else 1
                replay.add({"obs": obs, "next_obs": obs})
            replay.get([steps * envs - 1])
            while not (dump := arena.guard_events()[0].dump):
                time.sleep(0.1)
            arena.save(DISK / "snapshot")
            outcome.send({"rows": 2 * obs.nbytes * steps, "dump": dump.stat().st_size})

    with scene(Scene(limit=SMALL_LIMIT)) as job:
        [report] = watch(job, job_itself)
    saved = (DISK / "snapshot").stat().st_size if (DISK / "snapshot").exists() else 0
    (DISK / "snapshot").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    return {
        "dump_to": str(folder),
        "on_disk": folder.is_relative_to(DISK),
        "snapshot": saved,
        **report,
    }


def cold_start():
    """Fresh interpreters, whose own code is file cache under the limit, at the very edge."""
    kills = oom_kills()
    job = Group(TOP / "cold", SMALL_LIMIT)
    Path("/proc/sys/vm/drop_caches").write_text("3")
    command = [sys.executable, __file__, "cold"]
    run = subprocess.run(command, preexec_fn=job.enter, stdout=subprocess.PIPE, timeout=600)
    job.remove()
    report = {key: value for line in run.stdout.splitlines() for key, value in json.loads(line)}
    return {
        "scene": "spawned workers",
        "oom_kills": oom_kills() - kills,
        "exit": run.returncode,
        **report,
    }


class _Printed:
    def send(self, report):
        print(json.dumps(list(report.items())), flush=True)


def all_cases():
    cases = {f"{name}, {x}": partial(sweep, name, x) for name in SCENES for x in BACKINGS}
    for backing in BACKINGS:
        cases[f"two allocators, {backing}"] = partial(race, backing, declared=False)
        cases[f"two ranks under a declared limit, {backing}"] = partial(
            race, backing, declared=True
        )
        cases[f"growing neighbour, {backing}"] = partial(growing_neighbour, backing)
    return cases | {
        "dump to a disk": partial(dump_and_save, DISK / "dumps"),
        "dump to memory": partial(dump_and_save, Path("/dev/shm/dumps")),
        "small job in slurmd's cgroup": partial(beside_another_slurm_job, 16 * MIB, expected=1),
        "large job in slurmd's cgroup": partial(beside_another_slurm_job, 96 * MIB, expected=0),
        "files left over": lambda: {"left_over": os.listdir("/dev/shm")},
    }


def main(only, skipped):
    def play(cases):
        words = json.loads(only) or [""]
        play_cases({x: cases[x] for x in cases if any(word in x for word in words)}, skipped)

    (TOP / "cgroup.procs").write_text("0")
    OOM_SCORE.write_text("-1000")  # when a NUMA node is full, the kernel may kill outside the job
    mount_disk()
    play({"spawned workers": cold_start})  # while no process outside the limit holds NumPy's pages
    import shmbuf

    # Whatever a job loads on first use is loaded here, once, and not after every fork.
    with shmbuf.allocate(None, specs_for(WORKERS)) as arena:
        arena.replay().add_one({"obs": memoryview(bytes(ROW_BYTES))})
        arena.replay().sample(1)
    shmbuf.largest_fit(specs_for(WORKERS))
    play(all_cases())


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # every case would tell that memory is running out
    if sys.argv[1] == "cold":
        train("shm", _Printed(), multiprocessing.get_context("spawn"))
    else:
        main(*sys.argv[1:])
