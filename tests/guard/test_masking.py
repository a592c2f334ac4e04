"""``on_bad="mask"``: a rollout is delivered with only its bad envs zeroed."""

import contextlib
import io
import multiprocessing
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from guarded import dumps_in, judged, load, stopped_guard, without_scanner
from processes import eventually
from rich.console import Console

import shmbuf
from shmbuf import Field, RingSpec
from shmbuf.buffers.ring import evidence_wait
from shmbuf.cli.top.screen import draw
from shmbuf.cli.top.watcher import Watcher
from shmbuf.format import words
from shmbuf.format.snapshot import RecordWriter
from shmbuf.guard import dumper
from shmbuf.guard.evidence import history
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings
from shmbuf.memory.names import Address
from shmbuf.memory.segment import Segment
from shmbuf.spec.fields import leaves

ENVS, STEPS = 70, 5
FIELDS = {
    "nothing": Field((ENVS, 0)),
    "scale": Field(3),
    "obs": {"body": Field((ENVS, STEPS, 3)), "image": Field((ENVS, STEPS, 7), "uint8")},
    "action": Field((ENVS, STEPS), "int16", bound=100),
    "reward": Field((ENVS, STEPS), "float16", bound=100),
    "done": Field((ENVS, STEPS), "bool"),
    "unchecked": Field((ENVS, STEPS), check=False),
    "last": Field(ENVS, "float64"),
    "step": Field((), "int64"),
}


def masking(**options):
    return {"ring": RingSpec(FIELDS, envs=ENVS, steps=STEPS, on_bad="mask", **options)}


def write(ring, number=1, bad_envs=(), timeout=10):
    with ring.write(timeout=timeout) as slot:
        fill(slot, number, bad_envs)


def fill(slot, number, bad_envs=()):
    for _, array in leaves(slot):
        array[...] = number
    slot["obs"]["body"][list(bad_envs), 2, 1] = np.nan


def assert_masked(slot, number, bad_envs):
    valid = slot.valid
    assert (valid.dtype, valid.shape) == (bool, (ENVS,))
    assert np.flatnonzero(~valid).tolist() == sorted(bad_envs)
    for path, array in leaves(slot):
        by_env = array.shape[:1] == (ENVS,)
        assert ((array[valid] if by_env else array) == array.dtype.type(number)).all(), path
        assert not (by_env and array[~valid].view(np.uint8).any()), path


def read_masked(ring, number, bad_envs, timeout=10):
    with ring.read(timeout=timeout) as slot:
        assert_masked(slot, number, bad_envs)


def assert_dumped(folder, number, bad_envs):
    (path,) = dumps_in(folder)
    dump = load(path)
    assert dump["meta_nan_env_ids"].tolist() == list(bad_envs)
    assert np.isnan(dump["field_obs/body"][-1, :, 1]).all()
    assert (dump["field_action"][-3:] == number).all() and (dump["untimed_last"] == number).all()


@pytest.fixture
def slow_dump(monkeypatch):
    """Within this block a dump begins, and copies nothing."""
    works, evidence = threading.Event(), dumper._copy_evidence
    monkeypatch.setattr(dumper, "_copy_evidence", lambda *given: works.wait() and evidence(*given))
    monkeypatch.setattr(dumper, "_READER_WAIT_SECONDS", 0)

    @contextlib.contextmanager
    def block():
        try:
            yield
        finally:
            works.set()

    return block


def test_each_kind_of_bad_value_masks_its_env_in_every_field(tmp_path):
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        ring = arena.ring()
        with ring.write() as slot:
            fill(slot, 7, [0, 31])
            slot["action"][32, 4], slot["reward"][33, 0] = -101, 101
            slot["last"][[31, 69]] = np.inf
        write(ring, 8)
        with ring.read() as slot:
            assert_masked(slot, 7, [0, 31, 32, 33, 69])
            kept = slot.valid
            with pytest.raises(ValueError, match="read-only"):
                kept[0] = True
        with pytest.raises(shmbuf.Closed):
            _ = slot.valid
        read_masked(ring, 8, [])
        assert (~kept).sum() == 5
        stats = arena.stats()["ring"]
        assert (stats.written, stats.read, stats.quarantined, stats.masked_envs) == (2, 2, 0, 5)
        assert {event.env for event in arena.guard_events()} == {0, 31, 32, 33, 69}


def test_valid_is_all_true_where_nothing_is_masked(tmp_path):
    specs = {
        "dropping": RingSpec(FIELDS, envs=ENVS),
        "plain": RingSpec({"x": Field()}),
        **masking(),
    }
    with without_scanner(specs, mode="observe", dump_dir=tmp_path) as arena:
        with arena.ring("plain").write() as slot:
            assert slot.valid is None
        for ring in (arena.ring("dropping"), arena.ring("ring")):
            with ring.write() as slot:
                fill(slot, 1, [3])
                with pytest.raises(ValueError, match="read-only"):
                    slot.valid[3] = False
            with ring.read() as slot:
                assert slot.valid.tolist() == [True] * ENVS
                assert np.isnan(slot["obs"]["body"][3]).any()
        assert arena.stats()["ring"].masked_envs == 0
        leased = ring.write()
    assert leased.valid.all(), "a lease outlives its arena"
    leased.discard()


def test_what_cannot_be_masked_is_dropped(tmp_path):
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        ring = arena.ring()
        write(ring, 1, range(ENVS))
        with ring.write() as slot:
            fill(slot, 2, [4])
            slot["scale"][1] = np.nan
        write(ring, 3, range(1, ENVS))
        read_masked(ring, 3, range(1, ENVS))
        stats = arena.stats()["ring"]
        assert (stats.read, stats.quarantined, stats.masked_envs) == (1, 2, ENVS - 1)
    assert_dumped(tmp_path, 1, range(ENVS))


def test_a_learner_whose_envs_are_all_bad_is_told(tmp_path):
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        write(arena.ring(), 1, range(ENVS))
        Scanner(arena._ref.session()).scan_round()
        with pytest.raises(shmbuf.BadValue, match="every rollout"):
            arena.ring().read(timeout=0)


def test_halt_masks_nothing(tmp_path):
    with without_scanner(masking(), mode="halt", dump_dir=tmp_path) as arena:
        write(arena.ring(), 1, [5])
        with pytest.raises(shmbuf.BadValue, match="halted"):
            arena.ring().read(timeout=10)
        assert arena.stats()["ring"].masked_envs == 0
    assert_dumped(tmp_path, 1, [5])


@pytest.mark.usefixtures("no_owner_threads")
def test_more_bad_envs_than_the_log_keeps_are_masked_with_no_copy(tmp_path):
    spec = RingSpec({"x": Field((3000, 200))}, envs=3000, on_bad="mask")
    with without_scanner({"ring": spec}, dump_dir=tmp_path) as arena:
        ring, bad = arena.ring(), np.arange(3000) % 3 > 0
        for _ in range(2):
            with ring.write() as slot:
                slot["x"][...] = 1
                slot["x"][bad, -1] = np.nan
        ring.read().discard()
        eventually(lambda: dumps_in(tmp_path) and arena.guard_events()[0].dump)
        tracemalloc.start()
        try:
            with ring.read() as slot:
                assert tracemalloc.get_traced_memory()[1] < 100_000
                assert (slot.valid == ~bad).all() and (slot["x"] == ~bad[:, None]).all()
        finally:
            tracemalloc.stop()
        assert arena.stats()["ring"].masked_envs == 4000


@pytest.mark.exhaustive
@pytest.mark.parametrize("guard_is", ["ahead", "stopped"])
def test_the_dump_has_the_original_values_and_their_history(tmp_path, guard_is):
    with shmbuf.allocate(None, masking(), guard=shmbuf.Guard(dump_dir=tmp_path)) as arena:
        ring = arena.ring()
        with stopped_guard(arena) if guard_is == "stopped" else contextlib.nullcontext():
            write(ring, 1)
            write(ring, 2, [6, 40])
            if guard_is == "ahead":
                judged(arena)
            read_masked(ring, 1, [])
            read_masked(ring, 2, [6, 40])
        assert [event.env for event in judged(arena)] == [6, 40]
    assert_dumped(tmp_path, 2, [6, 40])
    assert load(dumps_in(tmp_path)[0])["field_action"][:, 0].tolist() == [1] * STEPS + [2] * 3


def test_a_slow_dump_costs_a_timeout_and_no_rollout(tmp_path, slow_dump):
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        ring = arena.ring()
        write(ring, 1, [5])
        write(ring, 2)
        with slow_dump():
            for _ in range(10):
                with pytest.raises(shmbuf.Timeout, match="dump is still copying"):
                    ring.read(timeout=0)
            assert len(ring) == 2
        read_masked(ring, 1, [5])
        read_masked(ring, 2, [])
        assert arena.stats()["ring"].findings == 1
    assert_dumped(tmp_path, 1, [5])


def test_ctrl_c_in_the_wait_for_the_dump_loses_nothing(tmp_path, slow_dump, monkeypatch):
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        ring = arena.ring()
        write(ring, 1, [5])
        with slow_dump(), monkeypatch.context() as patch:
            patch.setattr(
                evidence_wait, "dump_needs_evidence", lambda _: signal.raise_signal(signal.SIGINT)
            )
            with pytest.raises(KeyboardInterrupt):
                ring.read()
        read_masked(ring, 1, [5])
    assert_dumped(tmp_path, 1, [5])


def test_closing_during_the_wait_for_the_dump_loses_nothing(tmp_path, slow_dump):
    with without_scanner(masking(), dump_dir=tmp_path) as owner, ThreadPoolExecutor(2) as pool:
        write(owner.ring(), 1, [5])
        with slow_dump():
            peer = shmbuf.attach(owner.name)
            reading = pool.submit(peer.ring().read)
            eventually(lambda: owner._ref.session().segment.control[words.DUMP_HOLDER])
            closing = pool.submit(peer.close)
        closing.result()
        with owner.ring().read(timeout=10) if reading.exception() else reading.result() as slot:
            assert_masked(slot, 1, [5])
        assert isinstance(reading.exception(), shmbuf.Closed | None)


def test_a_stalled_dump_holds_up_no_reader_and_never_shows_zeros(tmp_path, monkeypatch):
    """The dump stalls between finding the bad step and copying it."""
    monkeypatch.setattr(evidence_wait, "_STALL_SECONDS", 0.01)
    stalled, goes_on, prepend = threading.Event(), threading.Event(), history.History.prepend
    monkeypatch.setattr(
        history.History, "prepend", lambda *a: (stalled.set(), goes_on.wait(), prepend(*a))[-1]
    )
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        ring, control = arena.ring(), arena._ref.session().segment.control
        write(ring, 1, [5])
        try:
            ring._state().scan_ahead(lambda: dumper.dump_if_due(arena._ref.session()))
            assert stalled.wait(10)
            read_masked(ring, 1, [5])
        finally:
            goes_on.set()
        eventually(lambda: control[words.DUMP_NEXT_EVENT] or control[words.DUMP_FINISHED])
        assert not dumps_in(tmp_path)
        write(ring, 2, [5])
        read_masked(ring, 2, [5])
    assert_dumped(tmp_path, 2, [5])
    assert len(load(dumps_in(tmp_path)[0])["field_action"]) == 3, "masked steps in its history"


def test_a_snapshot_has_a_bad_rollout_as_it_was_written_or_not_at_all(tmp_path, monkeypatch):
    path, save = tmp_path / "saved", RecordWriter.write
    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        ring = arena.ring()
        write(ring, 1, [5])
        write(ring, 2, [6])

        def read_first(writer, record, *rest):
            if record.kind.name == "SLOT" and len(ring) == 2:
                read_masked(ring, 1, [5])
            return save(writer, record, *rest)

        monkeypatch.setattr(RecordWriter, "write", read_first)
        arena.save(path)
    with shmbuf.restore(None, path, guard=False) as arena:
        dumping = shmbuf.Guard(dump_dir=tmp_path)
        write_settings(arena._ref.session().segment, dumping)
        assert len(arena.ring()) == 1
        read_masked(arena.ring(), 2, [6])


@pytest.mark.exhaustive
def test_an_adopted_arena_masks_what_its_last_owner_left(tmp_path):
    def adopt(folder):
        guard = shmbuf.Guard(dump_dir=tmp_path / folder)
        return shmbuf.allocate("kept", masking(), keep=True, if_exists="adopt", guard=guard)

    with adopt("first") as arena:
        write(arena.ring(), 1, [5])
        write(arena.ring(), 2, [6])
        read_masked(arena.ring(), 1, [5])
        judged(arena)
    with adopt("second") as arena:
        read_masked(arena.ring(), 2, [6])
        assert arena.stats()["ring"].masked_envs == 2
    assert_dumped(tmp_path / "second", 2, [6])


def test_masked_envs_are_shown_and_a_large_share_is_logged_once(tmp_path, caplog):
    console = Console(width=80, file=io.StringIO())
    with without_scanner(masking(slots=1), dump_dir=tmp_path) as arena:
        for _ in range(5):
            write(arena.ring(), 1, range(7))
            read_masked(arena.ring(), 1, range(7))
        console.print(draw(Watcher(Segment.open(Address(arena.directory, arena.name))).report()))
    assert "ring has had 35 envs masked in 5 rollouts" in console.file.getvalue()
    assert len([line for line in caplog.messages if "has masked" in line]) == 1


def envs_bad_in(number):
    return sorted({number % ENVS, 3 * number % ENVS}) if number % 3 else []


def read_all(arena, counts):
    with arena, contextlib.suppress(shmbuf.Closed):
        while True:
            with arena.ring().read(timeout=60) as slot:
                number = int(slot["step"])
                assert_masked(slot, number, envs_bad_in(number))
                with counts.get_lock():
                    counts[0] += 1
                    counts[1] += len(envs_bad_in(number))


def write_many(arena):
    with arena:
        for count in range(3000):
            write(arena.ring(), number := 1 + count % 100, envs_bad_in(number), timeout=60)
            os.sched_yield()


@pytest.mark.exhaustive
@pytest.mark.parametrize("when_full", ["block", "drop_oldest"])
def test_several_readers_mask_beside_the_guard(tmp_path, when_full, monkeypatch):
    monkeypatch.setattr(evidence_wait, "_REPORT_SECONDS", 30)  # so that nothing is logged twice
    fork, guard = multiprocessing.get_context("fork"), shmbuf.Guard(dump_dir=tmp_path)
    counts = fork.Array("q", 2)
    with shmbuf.allocate(None, masking(slots=5, when_full=when_full), guard=guard) as arena:
        peers = [fork.Process(target=read_all, args=(arena, counts), daemon=True) for _ in "ab"]
        peers.append(fork.Process(target=write_many, args=(arena,), daemon=True))
        for peer in peers:
            peer.start()
        for peer in peers:
            peer.join()
        assert [peer.exitcode for peer in peers] == [0, 0, 0]
        stats = arena.stats()["ring"]
        assert [stats.read, stats.masked_envs] == list(counts)
        assert stats.read + stats.dropped == 3000 and not stats.quarantined
        assert when_full == "drop_oldest" or stats.findings == stats.masked_envs
    dump = load(*dumps_in(tmp_path))
    assert np.isnan(dump["field_obs/body"][-1, :, 1]).all() and dump["field_action"].all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_slots_tensors_carry_valid(tmp_path, device):
    torch = pytest.importorskip("torch")
    from shmbuf.integrations.torch import as_tensors

    with without_scanner(masking(), dump_dir=tmp_path) as arena:
        write(arena.ring(), 1, [5])
        with arena.ring().read() as slot:
            tensors = as_tensors(slot, device=device)
    assert (tensors.valid.dtype, tensors.valid.device.type) == (torch.bool, device)
    assert tensors.to("meta").valid.shape == (ENVS,)
    if device == "cpu":
        assert (~tensors.valid).nonzero().tolist() == [[5]]
        assert as_tensors(tensors, copy=True).valid.equal(tensors.valid)
