"""The dump is streamed, and holds up no call: on a hung disk, and beside a stopped guard."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import psutil
import pytest
from guarded import dumps_in, load, without_scanner
from processes import eventually, running

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, ReplaySpec, RingSpec
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.guard import dumper
from shmbuf.guard.evidence import history, spool
from shmbuf.guard.evidence import replay as lane_evidence
from shmbuf.guard.scanner import Scanner
from shmbuf.spec.fields import leaves
from shmbuf.support import atomic_write


@pytest.fixture
def tiny_spool(monkeypatch):
    """Small evidence then takes the ways of a huge one: many pieces, and most of them on disk."""

    def shrink(piece_bytes=64):
        for module in (spool, history):
            monkeypatch.setattr(module, "PIECE_BYTES", piece_bytes)
        monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 50)

    return shrink


@pytest.fixture
def hung_disk(monkeypatch):
    """No file of the dump opens within this block, so a call that waited for one would hang."""
    works, opening = threading.Event(), atomic_write.PartFile.__init__
    monkeypatch.setattr(
        atomic_write.PartFile,
        "__init__",
        lambda *given: (works.wait(60) and opening(*given)) or None,
    )

    @contextlib.contextmanager
    def hang():
        try:
            yield
        finally:
            works.set()

    return hang


def noise(rng, fields, *leading):
    return {name: rng.random((*leading, *field.shape), "f4") for (name,), field in leaves(fields)}


@pytest.mark.parametrize("piece_bytes", [7, 64, 500, 4000, 1 << 19])
def test_a_lane_is_dumped_alike_in_pieces_of_any_size(tmp_path, tiny_spool, piece_bytes):
    tiny_spool(piece_bytes)
    rng, steps, envs = np.random.default_rng(0), 30, 4
    fields = {"obs": Field((5, 7)), "next_obs": Field((5, 7)), "reward": Field()}
    rows = noise(rng, fields, steps, envs)
    rows["terminated"] = rng.random((steps, envs)) < 0.2
    rows["terminated"][-1] = True
    going_on = ~rows["terminated"][:-1]
    rows["next_obs"][:-1][going_on] = rows["obs"][1:][going_on]
    rows["reward"][-1, [0, 2, 3]] = np.nan
    episodes = Episodes(truncated=None, store_once=True)
    fields["terminated"] = Field(dtype="bool")
    spec = ReplaySpec(fields, 23 * envs, envs_per_writer=envs, episodes=episodes)
    with without_scanner({"replay": spec}, dump_dir=tmp_path, history=20) as arena:
        for step in range(steps):
            arena.replay().add({name: array[step] for name, array in rows.items()})
        list(arena.replay().export())
        dump = load(arena.guard_events()[0].dump)
    for name, array in rows.items():
        np.testing.assert_array_equal(dump[f"field_{name}"], array[-20:, [0, 2, 3]], name)
    assert len(os.listdir(tmp_path)) == 2


ROLLOUT = {
    "obs": Field((4, 6, 9)),
    "reward": Field((4, 6)),
    "last": Field((4, 30)),
    "all": Field(25),
}


def publish(arena, rollout):
    with arena.ring().write(timeout=30) as slot:
        for name, array in rollout.items():
            slot[name] = array


@pytest.mark.parametrize("piece_bytes", [7, 64, 400, 1 << 19])
def test_a_ring_is_dumped_alike_in_pieces_of_any_size(tmp_path, tiny_spool, piece_bytes):
    tiny_spool(piece_bytes)
    rng = np.random.default_rng(0)
    rollouts = [noise(rng, ROLLOUT) for _ in range(3)]
    rollouts[2]["obs"][[1, 3], 4, 2] = np.inf
    specs = {"ring": RingSpec(ROLLOUT, envs=4, steps=6)}
    with without_scanner(specs, dump_dir=tmp_path, history=14) as arena:
        for rollout in rollouts:
            publish(arena, rollout)
        Scanner(arena._ref.session()).scan_round()
        dump = load(arena.guard_events()[0].dump)
    for name in ("obs", "reward"):
        whole = np.concatenate([rollout[name][[1, 3]] for rollout in rollouts], axis=1)
        np.testing.assert_array_equal(dump[f"field_{name}"], whole.swapaxes(0, 1)[3:17])
    np.testing.assert_array_equal(dump["untimed_last"], rollouts[2]["last"][[1, 3]])
    np.testing.assert_array_equal(dump["untimed_all"], [rollouts[2]["all"]] * 2)


X = {"x": Field(20)}
REPLAY = {"replay": ReplaySpec(X, 50), "batches": BatchSpec("replay", 500)}


def add_to_a_nan(arena):
    x = np.repeat(np.arange(50.0)[:, None], 20, axis=1)
    x[-1, 1] = np.nan
    arena.replay().add({"x": x})


def test_a_writer_that_catches_up_with_the_copy_costs_only_the_oldest_steps(
    tmp_path, tiny_spool, monkeypatch
):
    tiny_spool(400)
    read = RowRange.raw

    def overtaken(*arguments):
        writer.add_one({"x": np.full(20, -1.0)})
        return read(*arguments)

    monkeypatch.setattr(RowRange, "raw", overtaken)
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        writer = arena.replay()
        add_to_a_nan(arena)
        writer.get([49])
        steps = load(arena.guard_events()[0].dump)["field_x"][:, 0, 0].tolist()
    assert 10 < len(steps) < 50 and steps == list(range(50 - len(steps), 50))


@pytest.mark.parametrize("onset", [0, 1, 400_000, 998_000, 999_990])
def test_the_onset_is_found_among_a_million_bad_rows_by_looking_at_few(onset):
    looks = []
    assert lane_evidence._onset(lambda step: looks.append(step) or step >= onset, 10**6, 0) == onset
    assert len(looks) < 1100 and min(looks) >= 0


def test_readers_go_on_while_the_disk_hangs_and_closing_waits_for_the_dump(
    tmp_path, tiny_spool, hung_disk
):
    tiny_spool()
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        reader = shmbuf.attach(arena.name)
        with dumper._Dumper.of(arena._ref.session()).mutex:
            with hung_disk():
                add_to_a_nan(arena)
                for _ in range(3):
                    assert np.isfinite(reader.replay().sample(999, timeout=0)["x"]).all()
                    assert np.isfinite(next(reader.batches(timeout=30)).whole["x"]).all()
                assert dumps_in(tmp_path) == []
            reader.close()
            assert load(*dumps_in(tmp_path))["field_x"][:, 0, 0].tolist() == list(range(50))


def test_a_bad_slot_is_kept_from_writers_until_a_hung_dump_has_copied_it(
    tmp_path, tiny_spool, hung_disk
):
    tiny_spool()
    rng = np.random.default_rng(0)
    bad, good = noise(rng, ROLLOUT), noise(rng, ROLLOUT)
    bad["reward"][2, 5] = np.nan
    specs = {"ring": RingSpec(ROLLOUT, slots=2, envs=4, steps=6)}
    with without_scanner(specs, dump_dir=tmp_path) as arena:
        with hung_disk():
            publish(arena, bad)
            for _ in range(4):
                publish(arena, good)
                with arena.ring().read(timeout=0) as slot:
                    np.testing.assert_array_equal(slot["reward"], good["reward"])
        dump = load(arena.guard_events()[0].dump)
        for _ in range(2):  # both slots are free again
            publish(arena, good)
    np.testing.assert_array_equal(dump["field_obs"][:, 0], bad["obs"][2])


@pytest.mark.parametrize(
    ("owner", "stage", "taken_over"),
    [(dumper, "_copy_evidence", True), (dumper, "write_dump", False)],
)
def test_a_guard_that_is_stopped_in_mid_dump_holds_up_nobody_and_there_is_one_dump(
    tmp_path, owner, stage, taken_over
):
    def guard():
        go_on = getattr(owner, stage)

        def stop_first(*arguments, **options):
            signal.raise_signal(signal.SIGSTOP)
            return go_on(*arguments, **options)

        setattr(owner, stage, stop_first)
        Scanner(arena._ref.session()).scan_round()

    with without_scanner(REPLAY, dump_dir=tmp_path) as arena, contextlib.ExitStack() as stack:
        add_to_a_nan(arena)
        with dumper._Dumper.of(arena._ref.session()).mutex:
            peer = stack.enter_context(running(guard))
            eventually(lambda: psutil.Process(peer.pid).status() == psutil.STATUS_STOPPED)
        arena.replay().sample(999, timeout=0)
        assert (arena.guard_events()[0].dump is not None) == taken_over
        os.kill(peer.pid, signal.SIGCONT)
        peer.join()
        assert [arena.guard_events()[0].dump] == dumps_in(tmp_path)


def test_a_program_that_catches_bad_value_and_ends_has_its_dump_from_a_slow_disk(tmp_path):
    program = """
        import os, sys, time, numpy, shmbuf
        os.fdatasync = lambda descriptor: time.sleep(0.5)
        ring = shmbuf.attach(sys.argv[1]).ring()
        with ring.write() as slot:
            slot["x"][:] = numpy.nan
        try:
            ring.read(timeout=0)
        except shmbuf.BadValue:
            sys.exit(3)
    """
    with (
        without_scanner({"ring": RingSpec(X)}, mode="halt", dump_dir=tmp_path) as arena,
        dumper._Dumper.of(arena._ref.session()).mutex,
    ):
        command = [sys.executable, "-c", textwrap.dedent(program), arena.name]
        assert subprocess.run(command).returncode == 3
        assert np.isnan(load(*dumps_in(tmp_path))["field_x"]).all()


def test_a_dump_to_a_tmpfs_is_cut_to_fit_the_memory_that_is_free(shm_dir):
    from shmbuf.testing import pretend_limits

    specs = {"replay": ReplaySpec({"x": Field(1 << 18)}, 16)}
    with without_scanner(specs, dump_dir=f"{shm_dir}/dumps") as arena:
        x = np.repeat(np.arange(16, dtype="f4")[:, None], 1 << 18, axis=1)
        x[-1, 1] = np.nan
        arena.replay().add({"x": x})
        with pretend_limits(memory_limit="100MiB", memory_used="78MiB"):
            arena.replay().get([15])
            dump = load(arena.guard_events()[0].dump)
    assert dump["field_x"][:, 0, 0].tolist() == [11, 12, 13, 14, 15]


@pytest.mark.parametrize("way", ["restored", "adopted"])
@pytest.mark.usefixtures("no_guard_process")
def test_bad_weights_from_before_the_guard_are_not_handed_out(tmp_path, caplog, way):
    specs, guard = {"policy": shmbuf.WeightsSpec(X)}, shmbuf.Guard(dump_dir=tmp_path)
    with shmbuf.allocate("run", specs, keep=way == "adopted") as arena:
        arena.weights().publish({"x": np.full(20, np.nan)})
        arena.save(tmp_path / "snapshot")
    if way == "restored":
        arena = shmbuf.restore("run", tmp_path / "snapshot", guard=guard)
        assert "will not be handed out" in caplog.text
    else:
        arena = shmbuf.allocate("run", specs, guard=guard, keep=True, if_exists="adopt")
    with arena:
        weights, own = arena.weights(), {"x": np.zeros(20, "f4")}
        for read in (weights.read, lambda: weights.read_into(own)):
            with pytest.raises(shmbuf.BadValue, match=r"version 1 .* 'x' has nan"):
                read()
        assert not own["x"].any()
        weights.publish({"x": np.ones(20)})
        assert weights.read_into(own) == 2 and own["x"].all()
