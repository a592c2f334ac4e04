"""Measures what each call and background task takes, beside the arena and what it returns.

Usage: python tests/memory/memory_audit.py SCENE SCALE, which prints JSON: for each task, its peak
and what the plan counts for it. The peak is the kernel's, so it covers the native code too.
"""

import collections
import contextlib
import json
import mmap
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np
from processes import wait_out_slow_dumps

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.budget.footprint import Footprint, Usage
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings
from shmbuf.persistence.loading import open_snapshot

MIB = 1 << 20
# With these the heap follows what is in use, and no call can hide in what an earlier one freed.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "NUMPY_MADVISE_HUGEPAGE": "0",
}


def status_bytes(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) << 10


def array_bytes(result):
    if isinstance(result, np.ndarray):
        return result.nbytes
    if isinstance(result, shmbuf.Batch):
        extras = [result.ids, result.weights, result.discounts, result.mask, result.step_ids]
        return array_bytes([*result.values(), *extras])
    if isinstance(result, dict):
        return array_bytes(list(result.values()))
    return sum(map(array_bytes, result)) if isinstance(result, list | tuple) else 0


def other_specs(specs):
    """Specs that a snapshot must be converted to, each with the name of that task."""
    specs = {
        key: replace(spec, fields={**spec.fields, "added": Field()})
        for key, spec in specs.items()
        if getattr(spec, "fields", None)
    }
    yield "restore with a field added", specs
    if replay := specs.get("replay"):
        envs = replay.envs_per_writer * 3 // 4 + 1
        episodes = replace(replay.episodes, store_once=False)
        regrouped = replace(replay, writers=2, envs_per_writer=envs, episodes=episodes)
        yield "restore into other lanes", {"replay": regrouped}


class Audit:
    def __init__(self, specs, stack):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.arena = stack.enter_context(shmbuf.allocate(None, specs))
        self.session = self.arena._ref.session()
        write_settings(self.session.segment, shmbuf.Guard(dump_dir=self.folder))
        np.frombuffer(self.session.segment.mapping, np.uint8)[:: mmap.PAGESIZE].max()
        footprint = Footprint(specs, Usage(1, 0, True))
        self.parts = {part.name: part.size_bytes for part in footprint.parts}
        # The kernel counts a huge page of the arena again for each mapping that touches it.
        self.parts["second mapping"] = 2 * MIB
        self.figures = {}

    def __call__(self, task, call, part=None):
        Path("/proc/self/clear_refs").write_text("5")  # this process's peak starts anew
        before = status_bytes("VmRSS")
        result = call()
        peak = status_bytes("VmHWM") - before - array_bytes(result)
        self.figures[task] = {"peak": max(0, peak), "planned": self.parts.get(part, 0)}

    def common_tasks(self):
        arena, path = self.arena, self.folder / "snapshot"
        self("guard_events", arena.guard_events)
        self("stats", lambda: (arena.stats(flat=True), arena.peers()))
        self("maintenance", lambda: time.sleep(0.25))
        self("attach", lambda: shmbuf.attach(arena.name).close(), "second mapping")
        self("save", lambda: arena.save(path), "saving")
        if any(getattr(spec, "pooled", False) for spec in arena.specs.values()):
            self.convert("restore", path, arena.specs)
        else:
            self("restore", lambda: shmbuf.restore(None, path).close(), "arena file")
        for task, specs in other_specs(arena.specs):
            self.convert(task, path, specs, {key: {"added": 0} for key in specs})

    def convert(self, task, path, specs, fill=None):
        with open_snapshot(path, specs, fill) as snapshot:
            usage = Usage(1, 0, False, restoring=snapshot.staging_bytes)
        counted = ("arena file", "private staging", "saving", "converting")
        self.parts[task] = sum(n for name, n, _ in Footprint(specs, usage).parts if name in counted)
        self(task, lambda: shmbuf.restore(None, path, specs=specs, fill=fill).close(), task)

    def scan(self):
        scanner = Scanner(self.session)
        while scanner.scan_round():
            pass

    def dump(self, call):
        self("dump", call, "dump")
        assert list(self.folder.glob("nan_dump_latest.npz")), "no dump was made"


def replay_scene(stack, shape, envs, steps, batch, latent=None, **options):
    """With a latent, which is mutable, the priorities are shared too."""
    fields = {"obs": Field(shape), "next_obs": Field(shape), "reward": Field()}
    fields |= {"latent": Field(latent, mutable=True)} if latent else {}
    spec = ReplaySpec(
        {**fields, "terminated": Field(dtype="bool")},
        envs * steps,
        envs_per_writer=envs,
        priority=Priority(samplers=4 if latent else 1),
        episodes=Episodes(truncated=None, store_once=True, mean_length=4),
        **options,
    )
    audit = Audit({"replay": spec, "batches": BatchSpec("replay", batch)}, stack)
    replay = audit.arena.replay(seed=0)
    rows = {name: np.ones((envs, *field.shape), "f4") for name, field in fields.items()}

    def add(count):
        for step in range(count):
            replay.add({**rows, "terminated": np.full(envs, step % 4 == 3)})

    audit("add", lambda: add(steps), "private staging")
    audit("sample", lambda: replay.sample(batch))
    audit("sample n-step", lambda: replay.sample(batch, n_step=3))
    audit("sample_sequences", lambda: replay.sample_sequences(batch, 2))
    audit("sample_episodes", lambda: replay.sample_episodes(batch))
    audit("update_priorities", lambda: replay.update_priorities(np.arange(batch), np.ones(batch)))
    audit("sample with threads", lambda: replay.sample(batch, threads=4))
    if latent:
        everything = np.arange(replay.added)
        latents = {"latent": np.ones((len(everything), *fields["latent"].shape), "f4")}
        audit("update", lambda: replay.update(everything, latents))
        latents = {"latent": latents["latent"].astype("f8")}
        audit("update float64", lambda: replay.update(everything, latents))
    audit("scan", audit.scan)
    rows["reward"][::2] = np.nan
    add(4)
    audit.dump(lambda: (audit.scan(), audit.arena.guard_events()))
    ids = replay.added - 1 - np.arange(2 * batch)
    audit("get", lambda: replay.get(ids))

    def export():
        """Only one chunk is held at a time, and the largest counts as returned."""
        return np.empty(max(map(array_bytes, replay.export())), np.uint8)

    audit("export", export)
    batches = audit.arena.batches(timeout=30)
    audit(
        "batches", lambda: collections.deque((next(batches) for _ in "123"), 0), "private staging"
    )
    return audit


def ring_scene(stack, shape, envs, steps):
    fields = {"obs": Field((envs, steps, *shape)), "reward": Field((envs, steps))}
    audit = Audit({"ring": RingSpec(fields, slots=3, envs=envs, steps=steps)}, stack)
    ring = audit.arena.ring()

    def write(value):
        with ring.write() as slot:
            slot["obs"][:], slot["reward"][:], slot["reward"][:, -1] = 1, 1, value

    audit("write", lambda: write(1))
    audit("read", lambda: ring.read().discard())
    write(np.nan)
    write(1)
    audit.dump(lambda: (ring.read().discard(), audit.arena.guard_events()))
    write(1)
    return audit


def weights_scene(stack, size):
    audit = Audit({"policy": WeightsSpec({"w": Field(size)})}, stack)
    weights, own, wide = audit.arena.weights(), np.ones(size, "f4"), np.ones(size)
    audit("publish", lambda: weights.publish({"w": own}))
    audit("publish float64", lambda: weights.publish({"w": wide}))
    audit("read", weights.read)
    audit("read_into", lambda: weights.read_into({"w": own}))
    return audit


SCENES = {
    "narrow rows": lambda stack, scale: replay_scene(stack, (2,), 2000, 100 * scale, 256),
    "pool": lambda stack, scale: replay_scene(
        stack, (8,), 100, 600 * scale, 256, writers=8, pooled=True
    ),
    "elastic": lambda stack, scale: replay_scene(
        stack, (8,), 100, 600 * scale, 256, writers=8, min_capacity=60_000 * scale
    ),
    "latents": lambda stack, scale: replay_scene(stack, (2,), 100, 40 * scale, 256, latent=512),
    "elastic latents": lambda stack, scale: replay_scene(
        stack, (2,), 2000, 100 * scale, 256, latent=2, min_capacity=200_000 * scale
    ),
    "images": lambda stack, scale: replay_scene(stack, (3, 64, 64), 8, 20 * scale, 16),
    "huge rows": lambda stack, scale: replay_scene(stack, (200_000 * scale,), 1, 8, 1),
    "long rollouts": lambda stack, scale: ring_scene(stack, (3, 64, 64), 4, 10 * scale),
    "many envs": lambda stack, scale: ring_scene(stack, (2,), 8192 * scale, 4),
    "weights": lambda stack, scale: weights_scene(stack, 500_000 * scale),
}


def measure(make):
    with contextlib.ExitStack() as stack:
        audit = make(stack)
        audit.common_tasks()
        return audit.figures


if __name__ == "__main__":
    wait_out_slow_dumps()
    # What the first calls import and cache is the same for any buffer, and is not measured.
    measure(lambda stack: replay_scene(stack, (2,), 2, 8, 1, latent=1))
    print(json.dumps(measure(lambda stack: SCENES[sys.argv[1]](stack, int(sys.argv[2])))))
