"""Windows stop wherever a next observation is not the following row's observation."""

import dataclasses
import threading

import gymnasium
import numpy as np
import pytest
from replay_kit import FLAG, STEP_FIELDS, episodes, one_replay, steps

import shmbuf
from shmbuf import BatchSpec, Field, Priority, ReplaySpec, SchemaError, _native
from shmbuf.adapter import read_runs
from shmbuf.integrations.gymnasium import Recorder, transition_fields

WIDE = Field(40)
# The observation's field, the options of the spec, and those of its episodes.
STORAGES = {
    "fixed": (WIDE, {"pooled": False}, {}),
    "pooled": (WIDE, {"pooled": True}, {}),
    "elastic": (WIDE, {"min_capacity": 2000}, {}),
    "prioritized": (WIDE, {"priority": Priority()}, {}),
    "compressed": (dataclasses.replace(WIDE, compress=True), {"min_capacity": 2000}, {}),
    "stored once": (WIDE, {}, {"store_once": True, "mean_length": 1}),
    "mutable": (dataclasses.replace(WIDE, mutable=True), {}, {}),
}
every_storage = pytest.mark.parametrize("storage", STORAGES)


def nested_spec(storage, **more):
    wide, options, of_episodes = STORAGES[storage]
    obs = {"time": Field(), "wide": wide}
    fields = {**STEP_FIELDS, "obs": obs, "next_obs": obs}
    return ReplaySpec(fields, 2000, episodes=episodes(**of_episodes | more), **options)


def nested_steps(times):
    """Only the last element of the second member tells the trajectories apart."""
    rows = steps(times)
    for name in ("obs", "next_obs"):
        wide = np.zeros((len(times), 40), np.float32)
        wide[:, -1] = rows[name]
        rows[name] = {"time": np.zeros(len(times)), "wide": wide}
    return rows


def with_resets(count, length):
    return np.arange(count) + 1000 * (np.arange(count) // length)


def interleaved(count, envs):
    return np.arange(count) // envs + 1000 * (np.arange(count) % envs)


def assert_right_and_full_length(batch, obs="obs", next_obs="next_obs"):
    obs, next_obs = batch[obs], batch[next_obs]
    if isinstance(obs, dict):
        obs, next_obs = obs["wide"][:, -1], next_obs["wide"][:, -1]
    assert np.array_equal(next_obs - obs, batch["reward"]) and batch["reward"].max() == 3


def three_steps(replay):
    return replay.sample(1000, n_step=3, gamma=1.0, timeout=10)


@every_storage
@pytest.mark.parametrize("at_a_time", [1, 300])
def test_no_window_spans_a_reset_without_an_end_flag(storage, at_a_time, tmp_path):
    specs = {"replay": nested_spec(storage), "batches": BatchSpec("replay", 500, n_step=3, gamma=1)}
    with shmbuf.allocate(None, specs) as arena:
        replay = arena.replay(seed=0)
        for times in with_resets(300, 10).reshape(-1, at_a_time):
            replay.add(nested_steps(times))
        assert_right_and_full_length(three_steps(replay))
        assert_right_and_full_length(next(arena.batches(timeout=10))[0])
        sequences = replay.sample_sequences(500, 4, burn_in=2)
        ids = sequences.ids[:, None] + np.arange(-2, 4)
        assert not (sequences.mask & (ids // 10 != sequences.ids[:, None] // 10)).any()
        arena.save(tmp_path / "saved")
    for other in (storage, "pooled", "stored once"):
        specs["replay"] = nested_spec(other)
        with shmbuf.restore(None, tmp_path / "saved", specs=specs) as arena:
            assert_right_and_full_length(three_steps(arena.replay()))


@pytest.fixture(params=[0, 2], ids=["baseline", "widest"])
def vectors(request):
    _native.choose_vectors(request.param)
    yield
    _native.choose_vectors(2)


@pytest.mark.parametrize("envs", [1, 3, 700])
@pytest.mark.parametrize("width", [1, 3, 7, 15, 68, 129, 401, 20_000])
@pytest.mark.parametrize("order", [("obs", "next_obs"), ("next_obs", "obs")])
def test_one_differing_byte_is_found_wherever_it_is(envs, width, order, vectors):
    """Large adds are streamed, and each way of packing compares in its own way."""
    random, count = np.random.default_rng(0), min(4000 // envs, max(3, 400_000 // width // envs))
    if count * envs * width > 4 << 20:
        envs = 20
    frames = random.integers(0, 256, (2 * count + 1, envs, width), np.uint8)
    obs, jumps = frames[:-1].copy(), random.random((2 * count, envs)) < 0.3
    obs[(*np.nonzero(jumps), random.integers(width, size=jumps.sum()))] ^= 1
    fields = {**dict.fromkeys(order, Field(width, "uint8")), "reward": Field(), "done": FLAG}
    with one_replay(fields, obs.size // width, envs_per_writer=envs, episodes=episodes()) as (_, r):
        for part in np.s_[:count, count:]:
            given = {"obs": obs[part], "next_obs": frames[1:][part]}
            given = {name: array.reshape(-1, width) for name, array in given.items()}
            r.add(steps(np.zeros(count * envs)) | given)
        batch = r.sample(50_000, n_step=2, gamma=1.0, fields=["reward"])
    goes_on = np.append(~jumps[1:], np.zeros(envs))
    assert np.array_equal(batch["reward"], 1 + goes_on[batch.ids])


@every_storage
@pytest.mark.parametrize("rows", [10, 1800])
def test_values_are_compared_as_they_are_stored(storage, rows):
    given = nested_steps(with_resets(rows, 5))
    given["obs"]["wide"] = given["obs"]["wide"].astype(np.float64) * (1 + 1e-12)
    with shmbuf.allocate(None, {"replay": nested_spec(storage)}) as arena:
        arena.replay().add(given)
        assert_right_and_full_length(three_steps(arena.replay()))


def test_a_stack_starts_afresh_at_a_jump():
    with one_replay(STEP_FIELDS, 100, episodes=episodes(stack={"obs": 3})) as (_, replay):
        replay.add(steps([0, 1, 2, 50, 51]))
        assert replay.get([2, 3, 4])["obs"].tolist() == [[0, 1, 2], [50, 50, 50], [50, 50, 51]]


def test_ends_and_invalid_rows_are_not_looked_across():
    with one_replay(STEP_FIELDS, 1000, episodes=episodes()) as (_, replay):
        replay.add(steps(with_resets(300, 1), done=True))
        replay.add(steps(with_resets(300, 1)), valid=np.arange(300) % 2 == 0)
        assert set(three_steps(replay)["reward"]) == {1}


def test_a_next_action_need_not_be_the_following_action():
    fields = {**STEP_FIELDS, "action": Field(), "next_action": Field()}
    with one_replay(fields, 1000, episodes=episodes()) as (_, replay):
        replay.add(steps(t := np.arange(200.0)) | {"action": t, "next_action": -t})
        assert_right_and_full_length(three_steps(replay))


@every_storage
def test_mixed_envs_are_refused_by_every_reader_and_after_a_restore(storage, tmp_path):
    specs = {"replay": nested_spec(storage), "batches": BatchSpec("replay", 8, n_step=3)}

    def assert_refused(arena):
        replay = arena.replay()
        for call in (
            lambda: three_steps(replay),
            lambda: replay.sample_sequences(4, 3, full=True, timeout=10),
            lambda: replay.sample_episodes(1, timeout=10),
            lambda: next(arena.batches(timeout=10)),
        ):
            with pytest.raises(SchemaError, match=r"(?s)399 of its 399.*obs/wide.*per_writer=4"):
                call()
        assert len(replay.sample(5).ids) == 5

    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add(nested_steps(interleaved(400, 4)))
        with shmbuf.attach(arena.name) as other:
            assert_refused(other)
        arena.save(tmp_path / "saved")
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        assert_refused(arena)


def test_stacks_of_mixed_envs_are_refused_too():
    with one_replay(STEP_FIELDS, 1000, episodes=episodes(stack={"obs": 3})) as (_, replay):
        replay.add(steps(interleaved(400, 4)))
        with pytest.raises(SchemaError, match="do not join up"):
            replay.sample(5)
        assert len(replay.sample(5, fields=["reward"]).ids) == 5


def test_the_refusal_follows_the_steps_that_are_held():
    with one_replay(STEP_FIELDS, 200, episodes=episodes(), pooled=False) as (_, replay):
        jumps = []
        for step, jumping in enumerate([True] * 80 + [False] * 300 + [True] * 150):
            jumps.append(jumping)
            replay.add(steps([step + 1000 * sum(jumps)]))
            held = jumps[1:][-200:]
            if len(held) >= 64 and 2 * sum(held) > len(held) + 6:  # it counts a little late
                with pytest.raises(SchemaError, match=f"{sum(held)} of its {len(held)} steps"):
                    replay.sample(1, n_step=2)
            elif len(held) < 64 or 2 * sum(held) <= len(held):
                replay.sample(1, n_step=2)


@pytest.mark.parametrize("share", [0.45, 0.55])
def test_a_large_buffer_is_judged_by_all_its_parts(share):
    jumps = np.arange(400_000) >= 400_000 * (1 - share)
    with one_replay(STEP_FIELDS, 400_000, episodes=episodes()) as (_, replay):
        replay.add(steps(np.arange(400_000) + np.cumsum(jumps)))
        if share < 0.5:
            assert_right_and_full_length(three_steps(replay))
        else:
            with pytest.raises(SchemaError, match="do not join up"):
                three_steps(replay)


def test_a_normaliser_keeps_whole_episodes_and_gets_windows_without_the_check(tmp_path):
    t = np.arange(200.0)
    with one_replay(STEP_FIELDS, 1000, episodes=episodes()) as (arena, replay):
        replay.add(steps(t, t + 1.5, done=t % 20 == 19))
        assert {len(episode.ids) for episode in replay.sample_episodes(500)} == {20}
        assert [run.after_break for run in read_runs(replay)] == [False]
        with pytest.raises(SchemaError, match="check_continuity=False"):
            three_steps(replay)
        arena.save(tmp_path / "saved")
        chunks = list(replay.export())
    specs = {"replay": ReplaySpec(STEP_FIELDS, 1000, episodes=episodes(check_continuity=False))}
    with shmbuf.restore(None, tmp_path / "saved", specs=specs) as arena:
        arena.replay().add(*chunks)
        batch = three_steps(arena.replay())
    assert np.array_equal(batch["reward"], np.minimum(3, 20 - batch["obs"] % 20))


def test_a_restore_that_turns_the_check_on_finds_the_old_jumps(tmp_path):
    with one_replay(STEP_FIELDS, 1000, episodes=episodes(check_continuity=False)) as (arena, r):
        r.add(steps(with_resets(300, 10)))
        assert (r.sample(1000, n_step=3)["next_obs"] % 1000 % 10 == 1).any()
        arena.save(tmp_path / "saved")
    specs = {"replay": ReplaySpec(STEP_FIELDS, 1000, episodes=episodes())}
    with shmbuf.restore(None, tmp_path / "saved", specs=specs) as arena:
        assert_right_and_full_length(three_steps(arena.replay()))


def test_an_updated_observation_breaks_no_window_even_after_a_restore(tmp_path):
    fields = {**STEP_FIELDS, "obs": Field(mutable=True)}
    with one_replay(fields, 1000, episodes=episodes(), pooled=True) as (arena, replay):
        replay.add(steps(np.arange(200)))
        replay.update(np.arange(200), {"obs": np.zeros(200)})
        arena.save(tmp_path / "saved")
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        batch = three_steps(arena.replay())
    assert np.array_equal(batch["reward"], np.minimum(3, 200 - batch.ids))


@pytest.mark.parametrize("edit", ["in place", "as a dict"])
def test_an_edited_chunk_mixes_no_envs(edit):
    options = {"envs_per_writer": 2, "episodes": episodes()}
    with one_replay(STEP_FIELDS, 1000, **options) as (_, replay):
        replay.add(steps(interleaved(400, 2)), valid=np.arange(400) % 50 != 7)
        (chunk,) = replay.export()
    if edit == "in place":
        chunk["obs"][100:] += 5000
        chunk["next_obs"][100:] += 5000
    with one_replay(STEP_FIELDS, 1000, **options) as (_, copy):
        copy.add(chunk if edit == "in place" else {**chunk})
        assert_right_and_full_length(three_steps(copy))


@pytest.mark.parametrize(("envs", "other_envs"), [(1, 4), (4, 2), (2, 8), (4, 4)])
@pytest.mark.parametrize("stack", [None, {"obs": 3}])
def test_chunks_keep_their_windows_among_any_number_of_envs(envs, other_envs, stack):
    way = episodes(stack=stack)
    with one_replay(STEP_FIELDS, 1000, envs_per_writer=envs, episodes=way) as (_, replay):
        replay.add(steps(interleaved(400, envs)))
        chunks = list(replay.export(chunk_rows=200 + (envs > 1)))
    with one_replay(STEP_FIELDS, 1000, envs_per_writer=other_envs, episodes=way) as (_, copy):
        for chunk in chunks:
            copy.add(chunk)
        batch = three_steps(copy)
        assert len(copy) == 400 and batch["reward"].mean() > 2.7
    obs, next_obs = (batch[name].reshape(1000, -1) for name in ("obs", "next_obs"))
    assert np.array_equal(next_obs[:, -1] - obs[:, -1], batch["reward"])
    assert not stack or np.array_equal(obs[:, -1] - obs[:, 0], np.minimum(2, obs[:, -1] % 1000))


def without_next(times):
    return {name: array for name, array in steps(times).items() if name != "next_obs"}


@pytest.mark.parametrize("has_next", [False, True])
def test_threads_with_a_handle_each_never_share_a_window(has_next):
    make = steps if has_next else without_next
    fields = {name: STEP_FIELDS[name] for name in make([0])}
    with one_replay(fields, 2000, episodes=episodes()) as (arena, replay):
        turn = threading.Barrier(3)

        def act(env, handle):
            for times in np.arange(400).reshape(-1, 4):
                handle.add(make(1000 * env + times))
                turn.wait(10)

        threads = [threading.Thread(target=act, args=(n, arena.replay())) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        batch = replay.sample_sequences(2000, 6)
    assert (np.diff(batch["obs"])[batch.mask[:, 1:]] == 1).all() and batch.mask[:, 3].any()


def test_handles_that_take_turns_are_refused_where_nothing_can_be_compared():
    fields = {name: STEP_FIELDS[name] for name in without_next([0])}
    with one_replay(fields, 100, episodes=episodes()) as (arena, replay):
        for t in range(100):  # each handle is gone before the next one comes
            arena.replay().add(without_next([t]))
        assert replay.sample_sequences(1, 100, full=True, timeout=10).mask.all()
        handles = [arena.replay(), arena.replay()]
        for t in range(100):
            handles[t % 2].add(without_next([t]))
        for call in (lambda: replay.sample_sequences(1, 2), lambda: replay.sample_episodes(1)):
            with pytest.raises(SchemaError, match=r"another handle.*lane="):
                call()


def test_a_second_recorder_starts_afresh_even_without_the_check():
    def made():
        return gymnasium.make_vec("CartPole-v1", 1, "sync")

    way = shmbuf.Episodes(check_continuity=False)
    with one_replay(transition_fields(made()), 100, episodes=way) as (_, replay):
        for seed in range(2):
            envs = Recorder(made(), replay)
            envs.reset(seed=seed)
            for step in range(4):
                envs.step(np.array([step % 2]))
        batch = replay.sample(200, n_step=3, gamma=1.0)
    assert np.array_equal(batch["reward"], np.minimum(3, 4 - batch.ids % 4))


def test_the_plan_counts_what_a_writer_keeps_to_compare():
    def planned(check):
        fields = {**STEP_FIELDS, "obs": Field(1024), "next_obs": Field(1024)}
        way = episodes(check_continuity=check)
        spec = ReplaySpec(fields, 4096, writers=2, envs_per_writer=512, episodes=way)
        return shmbuf.plan({"replay": spec}, reserve=0).memory_bytes

    assert planned(True) - planned(False) == pytest.approx(2 * 512 * 4096, rel=0.01)
