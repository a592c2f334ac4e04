"""Runs in the guest, outside any limit: plays the cases, and prints a line of JSON for each."""

import contextlib
import json
import mmap
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

from scenes import DISK, FORK, LIMIT, MIB, SCENES, TOP, Group, heap, mount_disk, oom_kills, scene

WORKERS = 3
ROW_BYTES = 4096
# Sizes as shares of what really fits. "edge" is the largest that the budget admits.
FULL = dict.fromkeys(SCENES, (0.5, 0.949, "edge", 0.97, 0.985, 1.0, 1.02, 1.1, 1.5))
QUICK = {"limit on a parent": (0.949, "edge", 1.05)}


def specs_for(rows):
    import shmbuf

    fields = {"obs": shmbuf.Field(ROW_BYTES, "uint8")}
    return {"replay": shmbuf.ReplaySpec(fields, rows, writers=WORKERS)}


def really_fits(name):
    """Grows a plain file, touched by as many processes, until the kernel kills. No shmbuf."""
    reached = FORK.RawValue("q", 0)
    kills = oom_kills()

    def touch(view, orders):
        while True:
            offset = orders.recv()
            view[offset : offset + MIB : mmap.PAGESIZE] = bytes(MIB // mmap.PAGESIZE)
            orders.send(None)

    def grow():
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

    with scene(name) as job:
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


def train(size, outcome, context=FORK):
    """The job: starts its workers, asks for the arena, and has all of it written and read."""
    import shmbuf

    warnings.simplefilter("ignore", shmbuf.BudgetWarning)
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
    for rows in candidates(size):
        specs = specs_for(rows)
        outcome.send({"bytes": shmbuf.plan(specs).segment_bytes, "admitted": False})
        with contextlib.suppress(shmbuf.BudgetExceeded), shmbuf.allocate("case", specs) as arena:
            outcome.send({"admitted": True})
            tell(rows // WORKERS)
            tell(None)
            outcome.send({"written": len(arena.replay()) == rows // WORKERS * WORKERS})
            return tell(None, wait=False)
    tell(0, wait=False)


def candidates(size):
    """Rows to ask for. At the edge, headroom drifts between the answer and the allocation."""
    import shmbuf

    empty = shmbuf.plan(specs_for(WORKERS)).segment_bytes
    if size != "edge":
        yield (size - empty) // (ROW_BYTES + 2)
        return
    for share in (1, 0.998, 0.995, 0.99):
        yield shmbuf.largest_fit(specs_for(WORKERS), share=share)


def watch(job, function, *arguments, copies=1):
    """Runs a job to its end, and gathers what it reported and what the kernel did."""
    kills = oom_kills()
    pipes = [FORK.Pipe() for _ in range(copies)]
    jobs = [job.start(function, *arguments, theirs) for _, theirs in pipes]
    deadline = time.monotonic() + 300
    while any(p.is_alive() for p in jobs) and oom_kills() == kills and time.monotonic() < deadline:
        time.sleep(0.05)
    reports = []
    for process, (ours, _) in zip(jobs, pipes, strict=True):
        report = {"oom_kills": oom_kills() - kills, "exit": process.exitcode}
        while ours.poll():
            report |= ours.recv()
        reports.append(report)
    return reports


def emit(**case):
    print(json.dumps(case), flush=True)


def sweep(name, shares):
    fits = really_fits(name)
    for share in shares:
        with scene(name) as job:
            [report] = watch(job, train, share if share == "edge" else int(share * fits))
        emit(scene=name, share=share, really_fits=fits, **report)


def race():
    """Two allocators at once, each of 60% of the limit."""
    import shmbuf

    together = FORK.Barrier(2)

    def allocate(outcome):
        together.wait()
        try:
            with shmbuf.allocate(None, specs_for(int(0.6 * LIMIT) // ROW_BYTES)):
                outcome.send({"admitted": True})
                together.wait()
        except shmbuf.BudgetExceeded:
            outcome.send({"admitted": False})
            together.wait()

    with scene("alone") as job:
        emit(race="two allocators", expected=1, jobs=watch(job, allocate, copies=2))


def growing_neighbour():
    """A heap appears after the first chunk, and leaves too little for the rest."""
    import shmbuf
    from shmbuf.budget import Admission

    def allocate(outcome):
        recheck, held = Admission.recheck, []

        def grow_then_recheck(admission, reserved_bytes):
            if reserved_bytes and not held:
                held.append(heap(LIMIT // 2))
            recheck(admission, reserved_bytes)

        Admission.recheck = grow_then_recheck
        try:
            shmbuf.allocate(None, specs_for(int(0.7 * LIMIT) // ROW_BYTES))
            outcome.send({"admitted": True})
        except shmbuf.BudgetExceeded:
            outcome.send({"admitted": False} if held else {"failure": "refused before the race"})

    with scene("alone") as job:
        emit(race="growing neighbour", expected=0, jobs=watch(job, allocate))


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
        while shmbuf.plan(specs(steps + 1), **options).memory_bytes <= 0.9 * LIMIT:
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

    with scene("alone") as job:
        [report] = watch(job, job_itself)
    saved = (DISK / "snapshot").stat().st_size if (DISK / "snapshot").exists() else 0
    emit(dump_to=str(folder), on_disk=folder.is_relative_to(DISK), snapshot=saved, **report)
    (DISK / "snapshot").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def cold_start():
    """Fresh interpreters, whose own code is file cache under the limit, at the very edge."""
    kills = oom_kills()
    job = Group(TOP / "cold", LIMIT)
    Path("/proc/sys/vm/drop_caches").write_text("3")
    command = [sys.executable, __file__, "cold"]
    run = subprocess.run(command, preexec_fn=job.enter, stdout=subprocess.PIPE, timeout=600)
    job.remove()
    report = {key: value for line in run.stdout.splitlines() for key, value in json.loads(line)}
    emit(
        scene="spawned workers",
        share="edge",
        oom_kills=oom_kills() - kills,
        exit=run.returncode,
        **report,
    )


class _Printed:
    def send(self, report):
        print(json.dumps(list(report.items())), flush=True)


def main(mode):
    if mode == "cold":
        import multiprocessing

        return train("edge", _Printed(), multiprocessing.get_context("spawn"))
    (TOP / "cgroup.procs").write_text("0")
    emit(kernel=os.uname().release)
    mount_disk()
    if mode == "full":
        cold_start()  # first, while no process outside the limit holds NumPy's pages
    import shmbuf

    # Whatever a job loads on first use is loaded here, once, and not after every fork.
    with shmbuf.allocate(None, specs_for(WORKERS)) as arena:
        arena.replay().add_one({"obs": memoryview(bytes(ROW_BYTES))})
        arena.replay().sample(1)
    for name, shares in (FULL if mode == "full" else QUICK).items():
        sweep(name, shares)
    dump_and_save(DISK / "dumps")
    if mode == "full":
        dump_and_save(Path("/dev/shm/dumps"))
    for _ in range(2 if mode == "full" else 0):
        race()
        growing_neighbour()
    emit(left_over=os.listdir("/dev/shm"))


if __name__ == "__main__":
    main(sys.argv[1])
