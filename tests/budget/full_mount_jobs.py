"""Random elastic buffers that shrink on a small mount, which a neighbour then fills.

There, a touch of a page that was given back is a SIGBUS. Every value follows from its row's id.
"""

import contextlib
import faulthandler
import logging
import mmap
import os
import signal
import tempfile
import time
import traceback

import numpy as np
from elastic_kit import UNBOUNDED, let_grow, look, vise
from processes import eventually

import shmbuf
from shmbuf import Field, _native
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.cli.top.watcher import Watcher
from shmbuf.format import words
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings
from shmbuf.peers.arena_ref import open_live

MOUNT_OPTIONS = "size=32m"
PATIENCE = 60
# What a program may do about SIGBUS after its first read.
HANDLERS = [
    lambda: None,
    faulthandler.enable,
    lambda: signal.signal(signal.SIGBUS, lambda number, frame: None),
    lambda: signal.signal(signal.SIGBUS, signal.SIG_DFL),
    lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS]),
]


def random_spec(rng, widths):
    def maybe(chance=0.5):
        return bool(rng.random() < chance)

    width, writers, envs = int(rng.choice(widths)), *map(int, rng.integers(1, 4, 2))
    obs = Field(width, compress=width > 1 and maybe(0.3))
    fields = {"id": Field(dtype="int64"), "obs": obs, "next_obs": obs, "reward": Field()}
    fields |= {"terminated": Field(dtype="bool"), "extra": Field()}
    fields["latent"] = Field(int(rng.choice([1, width])), mutable=maybe())
    episodes = shmbuf.Episodes(
        truncated=None, store_once=maybe(), stack={"obs": 3} if maybe(0.3) else None
    )
    return shmbuf.ReplaySpec(
        fields,
        min(40_000, (8 << 20) // (12 * width)) // (writers * envs) * writers * envs,
        min_capacity=16 * writers * envs,
        writers=writers,
        envs_per_writer=envs,
        episodes=episodes,
        priority=shmbuf.Priority(samplers=int(rng.integers(1, 3))) if maybe(0.7) else None,
    )


class Job:
    def __init__(self, stack, seed, widths):
        logging.getLogger("shmbuf").setLevel(logging.CRITICAL)
        self.rng = rng = np.random.default_rng(seed)
        self.spec = spec = random_spec(rng, widths)
        print(f"seed {seed}: {spec}", flush=True)
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.limit = stack.enter_context(vise(stepped=True))
        specs = {"replay": spec, "batches": shmbuf.BatchSpec("replay", 16, 2, n_step=2)}
        self.arena = shmbuf.allocate(None, specs, backing="shm", guard=False, cushion=0)
        stack.enter_context(self.arena)
        self.session = self.arena._ref.session()
        self.replay = self.arena.replay("replay", seed=seed)
        self.lanes = [self.arena.replay("replay", lane=lane) for lane in range(spec.writers)]
        self.ends, self.step = [0] * spec.writers, None
        self.neighbour = os.open("/dev/shm/neighbour", os.O_CREAT | os.O_RDWR | os.O_TRUNC)
        stack.callback(os.close, self.neighbour)
        stack.callback(self.free_the_mount)
        self.threads = int(rng.integers(1, 3))
        if rng.random() < 0.6:
            write_settings(self.session.segment, shmbuf.Guard(dump_dir=self.folder))
        self.ids, self.cursor = np.zeros(1, np.int64), self.replay.cursor()

    def add(self, lane=None, rows=None):
        spec, rng = self.spec, self.rng
        lane = int(rng.integers(spec.writers)) if lane is None else lane
        rows = int(rng.integers(1, spec.capacity // 8)) if rows is None else rows
        start, count = self.ends[lane], -(-rows // spec.envs_per_writer) * spec.envs_per_writer
        self.ends[lane] += count
        ids = np.arange(start, start + count) * spec.writers + lane
        step = spec.writers * spec.envs_per_writer
        ends = ids // step % 7 == 6
        rows = {
            "id": ids,
            "obs": self.widened("obs", ids),
            "next_obs": self.widened("obs", np.where(ends, -ids, ids + step)),
            "latent": self.widened("latent", ids),
            "reward": np.ones(count),
            "terminated": ends,
            "extra": np.where(ids % 101 == 100, np.nan, 0),
        }
        self.lanes[lane].add(rows, valid=ids % 89 != 88)

    def widened(self, name, numbers):
        return np.repeat(np.float32(numbers)[:, None], self.spec.fields[name].shape[0], axis=1)

    def fill(self):
        let_grow(self.replay)
        goal = sum(self.ends) + self.spec.capacity * self.rng.uniform(0.5, 1.5)
        while sum(self.ends) < goal:
            self.add()
        self.ids = np.concatenate([chunk.ids for chunk in self.replay.export(fields="id")])
        self.ids = self.rng.permutation(self.ids)[:2000]

    def leave_a_lane_idle(self):
        """The last lane gets a few rows that no sampler has seen, and that will be given back."""
        self.add(self.spec.writers - 1, rows=self.spec.capacity // 50)
        self.add(0, rows=int(self.spec.capacity * self.rng.uniform(0.5, 0.9)))

    def wait_for_own_threads(self):
        """Waits for the dump and the packer. A shrink would take either for a stopped reader."""
        self.arena.guard_events()
        eventually(lambda: self.step is None or self.arena.stats()["batches"].held)

    def shrink(self, share):
        self.limit.set(int(share * self.arena.stats()["replay"].reserved_bytes))
        look(self.arena)
        self.limit.set(UNBOUNDED)

    def fill_the_mount(self):
        for piece in (1 << 20, 4096):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(self.neighbour, os.fstat(self.neighbour).st_size, piece)
        assert os.statvfs("/dev/shm").f_bfree == 0

    def free_the_mount(self):
        os.ftruncate(self.neighbour, 0)

    def check(self, batch, real=...):
        ids = batch["id"][real]
        assert (ids % 89 != 88).all(), "an invalid row"
        newest = batch["obs"][real][..., -1, :] if self.spec.episodes.stack else batch["obs"][real]
        assert (newest == ids[..., None]).all(), "a wrong observation"
        assert (np.floor(batch["latent"][real]) == ids[..., None]).all(), "a wrong update"
        step = self.spec.writers * self.spec.envs_per_writer
        following = np.abs(batch["next_obs"][real].reshape(*ids.shape, -1)[..., -1]) - ids
        assert np.isin(following, step * np.arange(4)).all(), "a wrong next observation"

    def sample(self, **options):
        batch = self.replay.sample(300, threads=self.threads, timeout=PATIENCE, **options)
        assert (batch["id"] == batch.ids).all()
        self.check(batch)

    def sample_n_step(self):
        self.sample(n_step=3)

    def sample_sequences(self):
        batch = self.replay.sample_sequences(100, 3, burn_in=1, stride=2, timeout=PATIENCE)
        self.check(batch, batch.mask)

    def sample_episodes(self):
        for episode in self.replay.sample_episodes(100, timeout=PATIENCE):
            self.check(episode)

    def batches(self):
        self.step = next(self.arena.batches("batches", timeout=PATIENCE))
        for minibatch in self.step:
            self.check(minibatch)

    def get(self):
        batch = self.replay.get(self.ids)
        assert len(set(batch.ids.tolist())) == len(batch.ids), "a row came twice"
        if len(batch.ids):
            self.check(batch)

    def export(self, since=None):
        for chunk in (export := self.replay.export(since=since)):
            self.check(chunk)
        self.cursor = export.cursor

    def export_since(self):
        self.export(self.cursor)

    def update(self):
        if self.spec.fields["latent"].mutable:
            self.replay.update(self.ids, {"latent": self.widened("latent", self.ids + 0.5)})

    def update_priorities(self):
        if self.spec.priority:
            self.replay.update_priorities(self.ids, self.ids % 5 + 1)

    def save(self):
        self.arena.save(self.snapshot(), timeout=PATIENCE)

    def snapshot(self):
        return os.path.join(self.folder, "snapshot")

    def check_snapshot(self):
        self.free_the_mount()
        with shmbuf.restore(None, self.snapshot(), guard=False, backing="anonymous") as restored:
            for chunk in restored.replay("replay").export():
                self.check(chunk)

    def stats(self):
        assert 0 < len(self.replay) == self.arena.stats()["replay"].held

    def top(self):
        Watcher(open_live(self.session.segment.address, 0, other_users=False)).report()

    def scan_and_dump(self):
        Scanner(self.arena._ref.session()).scan_round()

    def read_as_a_dump_does(self):
        storage = self.replay._state().storage
        run, places = RowRange(storage, 0, 0, self.ends[0]), self.ids // self.spec.writers
        run.are_bad(places), run.are_valid(places)
        for number, column in enumerate(storage.form.columns):
            run.raw(number, places, slice(0, column.field.nbytes))

    def break_episodes(self):
        self.lanes[-1].break_episodes()

    def add_and_try_to_grow(self):
        let_grow(self.replay)
        self.add()

    def is_in_a_read(self):
        segment = self.session.segment
        peers = segment.array(segment.layout.regions["peers"], "uint64")
        return peers.reshape(-1, words.PEER_BYTES // 8)[:, words.PEER_READS :][:, :2].any()


READS = [
    *(Job.sample, Job.sample_n_step, Job.sample_sequences, Job.sample_episodes, Job.get),
    *(Job.export, Job.update, Job.update_priorities, Job.save, Job.read_as_a_dump_does),
]
CALLS = [
    *READS,
    *(Job.batches, Job.export_since, Job.stats, Job.top, Job.scan_and_dump),
    *(Job.break_episodes, Job.add_and_try_to_grow, Job.add_and_try_to_grow),
]


def call_everything_after_a_shrink(seed):
    """With no peer stopped, no call may so much as touch a page that was given back."""
    with contextlib.ExitStack() as stack:
        job = Job(stack, seed, widths=[1, 1, 16, 16, 300, 1500])
        for share in job.rng.choice([0, 0.5, 0.8], 2):
            job.free_the_mount()
            job.fill()
            job.sample()
            job.leave_a_lane_idle()
            job.wait_for_own_threads()
            job.shrink(share)
            assert job.arena.stats()["replay"].given_back_bytes
            job.fill_the_mount()
            for call in job.rng.permutation(CALLS):
                call(job)
                assert not _native.sigbus_survived(), f"{call.__name__} touched a hole"
        job.check_snapshot()


def _read_until_told(job, read, set_handler, progress):
    try:
        signal.alarm(2 * PATIENCE)  # under a handler that only returns, a fault repeats for ever
        read(job)
        set_handler()
        while progress[0] >= 0:
            read(job)
            progress[1:] = progress[1] + 1, _native.sigbus_survived()
        job.sample()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _stop_in_a_read(job, reader, progress):
    """Gives up after a while, since some reads have nothing to do under some specs."""
    while progress[1] == 0:
        assert os.waitpid(reader, os.WNOHANG) == (0, 0), "the reader has ended"
        time.sleep(0.001)
    for _ in range(200):
        os.kill(reader, signal.SIGCONT)
        time.sleep(job.rng.uniform(0, 0.001))
        os.kill(reader, signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(reader, os.WUNTRACED)[1]), "the reader has ended"
        if job.is_in_a_read():
            return


def resume_a_reader_after_a_shrink(seed):
    """Returns how often the reader touched a page that was given back."""
    progress = np.frombuffer(mmap.mmap(-1, 24), np.int64)  # the order to end, reads, and touches
    with contextlib.ExitStack() as stack:
        job = Job(stack, seed, widths=[16, 300, 1500])
        job.fill()
        read = READS[seed % len(READS)]
        if (reader := os.fork()) == 0:
            _read_until_told(job, read, HANDLERS[job.rng.integers(len(HANDLERS))], progress)
        try:
            _stop_in_a_read(job, reader, progress)
            before = os.statvfs("/dev/shm").f_bfree
            job.shrink(0)
            assert os.statvfs("/dev/shm").f_bfree > before, "it kept its memory for the reader"
            job.fill_the_mount()
        except BaseException:
            os.kill(reader, signal.SIGKILL)
            raise
        progress[0] = -1
        os.kill(reader, signal.SIGCONT)
        status = os.waitstatus_to_exitcode(os.waitpid(reader, 0)[1])
        assert status == 0, f"{read.__name__} ended with {status}"
        job.sample()
        if read is Job.save:
            job.check_snapshot()
    return int(progress[2])
