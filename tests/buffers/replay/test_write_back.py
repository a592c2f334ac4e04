"""`Field(mutable=True)` and `Replay.update`."""

import os
import time
from dataclasses import replace

import numpy as np
import pytest
from processes import eventually, running
from replay_kit import STEP_FIELDS, episodes, exported, guard_without_process, one_replay, steps

import shmbuf
from shmbuf import Field, ReplaySpec

LATENT = {"deter": Field(600, mutable=True), "stoch": Field(3, "int16", mutable=True, bound=9000)}
FIELDS = STEP_FIELDS | {"latent": LATENT}
KINDS = {
    "fixed": (FIELDS, {}),
    "pooled": (FIELDS, {"pooled": True}),
    "elastic": (FIELDS, {"min_capacity": 4}),
    "compressed": (FIELDS | {"obs": Field(64, compress=True), "next_obs": Field(64)}, {}),
}


def latents(numbers):
    numbers = np.asarray(numbers)[..., None]
    stoch = np.repeat(numbers, 3, -1).astype(np.int16)
    return {"latent": {"deter": np.repeat(numbers, 600, -1).astype(np.float32), "stoch": stoch}}


def add(replay, numbers, done=False):
    rows, shape = steps(numbers, done=done), replay.spec.fields["obs"].shape
    rows |= dict.fromkeys(("obs", "next_obs"), np.zeros((len(rows["obs"]), *shape)))
    replay.add(rows | latents(numbers))


def held(replay):
    """Each row's latent, which must be one number throughout."""
    (chunk,) = replay.export()
    return whole(chunk).tolist()


def whole(batch):
    both = np.concatenate([batch["latent"]["deter"], batch["latent"]["stoch"]], -1)
    assert (both == both[..., :1]).all(), "a mix of old and new"
    return both[..., 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("no_guard_process")
def test_sequences_are_written_back_by_their_step_ids_and_survive_a_snapshot(kind, tmp_path):
    fields, options = KINDS[kind]
    with one_replay(fields, 12, episodes=episodes(), **options) as (arena, replay):
        add(replay, range(12), done=np.arange(12) % 4 == 3)
        batch = replay.sample_sequences(200, 3, burn_in=1)
        assert replay.update(batch.step_ids, latents(batch.step_ids + 100)) == 0
        assert held(replay) == [*range(100, 112)]
        add(replay, [12, 13])
        assert replay.update([0, 1, 2, 99], latents([7, 7, 7, 7])) == 3
        assert held(replay) == (expected := [7, *range(103, 112), 12, 13])
        assert arena.stats()["replay"].late_updates == 3
        arena.save(tmp_path / "run")
    frozen = {name: replace(field, mutable=False) for name, field in LATENT.items()}
    for specs in (None, {"replay": ReplaySpec(fields | {"latent": frozen}, 12)}):
        with shmbuf.restore(None, tmp_path / "run", specs=specs) as arena:
            assert held(arena.replay()) == expected


def test_an_update_of_one_field_keeps_the_others():
    with one_replay(FIELDS, 4) as (_, replay):
        add(replay, [1, 2])
        replay.update([0, 1], {"latent/stoch": [[5] * 3, [6] * 3]})
        assert replay.update([], {"latent/deter": []}) == 0
        replay.update(1, {"latent": {"deter": np.full(600, 6)}})
        latent = replay.get([0, 1], fields="latent")["latent"]
        assert (latent["deter"][:, -1].tolist(), latent["stoch"][:, 0].tolist()) == ([1, 6], [5, 6])


def test_the_double_buffer_delivers_updates():
    specs = {"replay": ReplaySpec(FIELDS, 4), "batches": shmbuf.BatchSpec("replay", 8)}
    with shmbuf.allocate(None, specs) as arena:
        add(arena.replay(), [1])
        arena.replay().update([0], latents([2]))
        assert (whole(next(arena.batches(timeout=30)).whole) == 2).all()


@pytest.mark.parametrize(
    ("message", "ids", "values"),
    [
        ("no field 'latents/deter'.*Did you mean", [0], {"latents": latents([5])["latent"]}),
        ("'reward' is not mutable", [0], latents([5]) | {"reward": [1.0]}),
        ("'latent' is a group", [0], {"latent": np.zeros((1, 603))}),
        (r"expected shape \(2, 600\), got \(1, 600\)", [0, 1], latents([5])),
        (
            "could lose information",
            [0],
            {"latent/deter": np.ones((1, 600)), "latent/stoch": [[0.5] * 3]},
        ),
        ("values must be a dict", [0], {}),
        ("values must be a dict", [0], np.zeros(3)),
        ("ids must be", [0, -2], latents([5, 5])),
        ("ids must be", [0.0], latents([5])),
        ("only sequences have step_ids", None, latents([5])),
        ("give step_ids", [0], latents([[5, 5]])),
    ],
)
def test_a_bad_update_says_why_and_writes_nothing(message, ids, values):
    with one_replay(FIELDS, 4) as (_, replay):
        add(replay, [1, 2])
        with pytest.raises(shmbuf.SchemaError, match=message):
            replay.update(ids, values)
        assert held(replay) == [1, 2]


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("both compressed and mutable", lambda: Field(99, compress=True, mutable=True)),
        ("ends episodes", lambda: spec_with("done", episodes())),
        ("two rows share", lambda: spec_with("obs", episodes(store_once=True))),
        ("two rows share", lambda: spec_with("next_obs", episodes(store_once=True))),
    ],
)
def test_what_cannot_be_mutable_is_refused_with_the_reason(message, make):
    with pytest.raises(shmbuf.SchemaError, match=message):
        make()


def spec_with(name, way):
    fields = STEP_FIELDS | {name: replace(STEP_FIELDS[name], mutable=True)}
    return ReplaySpec(fields, 8, episodes=way)


def test_other_buffers_ignore_mutable_and_a_plain_replay_says_how_to_get_it():
    assert not shmbuf.RingSpec(LATENT).fields["deter"].mutable
    with (
        one_replay(STEP_FIELDS, 4) as (_, replay),
        pytest.raises(shmbuf.SchemaError, match="mutable=True"),
    ):
        replay.update([0], {"reward": [1.0]})


@pytest.mark.usefixtures("no_guard_process")
def test_quarantine_turns_a_bad_update_down_and_dumps_it(tmp_path):
    with one_replay(FIELDS, 8, guard=shmbuf.Guard(dump_dir=tmp_path)) as (arena, replay):
        add(replay, range(4))
        values = latents([5, 6])
        values["latent"]["deter"][1, 17] = np.inf
        assert replay.update([1, 2], values) == 0
        assert held(replay) == [0, 5, 2, 3]
        (event,) = eventually(lambda: [event for event in arena.guard_events() if event.dump])
        assert (event.field, event.step, event.element) == ("latent/deter", 2, (17,))
        with np.load(event.dump) as dump:
            (name,) = (name for name in dump if name.endswith("latent/deter"))
            assert np.isinf(dump[name]).sum() == 1 and np.isinf(dump[name].reshape(-1, 600)[-1, 17])


def test_a_bad_update_is_stored_under_observe_until_quarantine_begins(tmp_path):
    with one_replay(FIELDS, 8) as (arena, replay):
        guard_without_process(arena, tmp_path, "observe")
        add(replay, [1])
        replay.update([0], latents([9001]))
        replay.update([0], {"latent/deter": np.full((1, 600), 9001.0)})
        assert held(replay) == [9001] and [e.field for e in arena.guard_events()] == [
            "latent/stoch"
        ]
        guard_without_process(arena, tmp_path)
        assert held(replay) == [1]


def test_a_bad_update_halts_a_run_that_asks_for_it(tmp_path):
    with one_replay(FIELDS, 8) as (arena, replay):
        guard_without_process(arena, tmp_path, "halt")
        add(replay, [1])
        replay.sample(1)
        replay.update([0], latents([9001]))
        with pytest.raises(shmbuf.BadValue):
            replay.sample(1)


def test_returns_are_summed_from_relabelled_rewards():
    spec = spec_with("reward", episodes())
    with one_replay(spec.fields, 8, episodes=spec.episodes) as (_, replay):
        replay.add(steps(range(3)))
        replay.update([1], {"reward": [10]})
        batch = replay.sample(50, n_step=3, gamma=0.5)
        assert dict(zip(batch.ids, batch["reward"], strict=True)) == {0: 6.25, 1: 10.5, 2: 1}
        assert exported(replay, "reward") == [1, 10, 1]


def test_readers_see_no_mix_while_two_processes_update():
    def updater():
        values, ids = latents(np.arange(64) + os.getpid() % 1000), np.arange(64) % 2
        while True:
            replay.update(ids, values)

    with one_replay(FIELDS, 2) as (_, replay):
        add(replay, [0, 0])
        with running(updater), running(updater):
            seen = set()
            eventually(lambda: seen.update(whole(replay.sample(256))) or len(seen) > 40)


def hold(replay, row, journal, target):
    """Leaves a row as an updater of this process would who is stopped in mid-copy."""
    state = replay._state()
    form, region = state.storage.updates, state.storage.region
    region("updates", "uint64")[row * form.cell_bytes // 8] = journal + 1
    journals = region("journals", "uint64").reshape(form.journals, -1)
    journals[journal % form.journals, :2] = state.session.ticket, 1 << 63 | target + 1


def test_each_updater_that_holds_a_row_is_waited_for_once():
    with one_replay(FIELDS, 4) as (_, replay):
        add(replay, range(4))
        for row in (0, 1):
            hold(replay, row, journal=row, target=row)
        ids, started = np.arange(9000) % 3, time.monotonic()
        assert replay.update(ids, {"latent/stoch": np.ones((9000, 3), np.int16)}) == 6000
        assert 0.04 <= time.monotonic() - started < 60


def test_a_damaged_state_is_not_waited_for():
    with one_replay({"value": Field(mutable=True)}, 6000) as (_, replay):
        replay.add({"value": np.zeros(6000)})
        for row in range(1, 6000):
            hold(replay, row, journal=row % 31 * 8, target=0)
        started = time.monotonic()
        assert replay.update(range(6000), {"value": np.ones(6000)}) == 5999
        assert time.monotonic() - started < 60


def test_journals_whose_holders_are_damaged_are_taken_back():
    with one_replay(FIELDS, 4) as (_, replay):
        add(replay, [1])
        storage = replay._state().storage
        storage.region("journals", "int64").reshape(storage.updates.journals, -1)[:, 0] = -1
        assert replay.update([0], latents([2])) == 0 and held(replay) == [2]


@pytest.mark.parametrize("shape", [(600,), (2, 300), (100, 3, 2)])
@pytest.mark.usefixtures("no_guard_process")
def test_a_large_update_is_converted_in_pieces_and_checked_whole(shape, tmp_path):
    with one_replay(FIELDS, 600) as (arena, replay):
        add(replay, np.zeros(600))
        ids = np.arange(600).reshape(shape)
        deter, stoch = (np.repeat(ids[..., None], width, -1) for width in (600, 3))
        values = {"latent": {"deter": deter.astype(np.float64), "stoch": stoch}}
        stoch.flat[-1] = 1 << 20
        with pytest.raises(shmbuf.SchemaError, match="do not fit"):
            replay.update(ids, values)
        assert not any(held(replay))
        stoch.flat[-1] = 599
        assert replay.update(ids, values) == 0 and held(replay) == [*range(600)]
        arena.save(tmp_path / "run")
    with shmbuf.restore(None, tmp_path / "run") as arena:
        assert held(arena.replay()) == [*range(600)]


def test_ids_may_be_unaligned_as_in_a_packed_record():
    ids = np.frombuffer(bytes(1) + np.int64(1).tobytes(), np.int64, offset=1)
    with one_replay(FIELDS, 4, priority=shmbuf.Priority()) as (_, replay):
        add(replay, [1, 2])
        assert replay.update(ids, latents([7])) == replay.update_priorities(ids, [1e9]) == 0
        assert whole(replay.sample(5)).tolist() == [7] * 5
