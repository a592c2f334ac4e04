"""`fields=`, `uniform=`, `stride=`, `full=`, `threads=`, `out=` and `last_ids`."""

import gc
import os
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
from processes import run_to_end
from replay_kit import STEP_FIELDS, assert_near, episodes, guard_without_process, one_replay, steps

import shmbuf
from shmbuf import Field, Priority
from shmbuf.budget.limits import kernel_files
from shmbuf.spec.fields import leaves

NESTED = {"obs": {"pixels": Field(3, "uint8"), "state": {"q": Field(2)}}, "reward": Field()}
several_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one CPU")


def nested_rows(count):
    numbers = np.arange(count)
    obs = {"pixels": np.repeat(numbers, 3).reshape(-1, 3), "state": {"q": np.ones((count, 2))}}
    return {"obs": obs, "reward": numbers}


def paths(batch):
    return ["/".join(path) for path, _ in leaves(batch)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["reward"], ["reward"]),
        ("reward", ["reward"]),
        (("reward", "obs/state", "reward"), ["obs/state/q", "reward"]),
        ({"obs"}, ["obs/pixels", "obs/state/q"]),
        (np.array(["obs/pixels"]), ["obs/pixels"]),
        ({"reward": None}.keys(), ["reward"]),
    ],
)
def test_only_the_named_fields_are_copied_and_the_rows_stay_the_same(fields, expected):
    with one_replay(NESTED, 100) as (arena, replay):
        replay.add(nested_rows(100))
        whole, part = arena.replay(seed=3).sample(9), arena.replay(seed=3).sample(9, fields=fields)
        assert paths(part) == paths(replay.get([1], fields=fields)) == expected
        assert (whole.ids == part.ids).all()
        assert all((dict(leaves(whole))[path] == array).all() for path, array in leaves(part))


def test_a_list_of_fields_can_change_between_calls():
    with one_replay(NESTED, 8) as (_, replay):
        replay.add(nested_rows(8))
        names = ["reward"]
        replay.sample(1, fields=names)
        names[0] = "obs/pixels"
        assert paths(replay.sample(1, fields=names)) == names


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("no field 'rewards'.*Did you mean 'reward'", {"fields": ["rewards"]}),
        ("list of names", {"fields": []}),
        ("list of names", {"fields": 3}),
        ("by a string", {"fields": [["obs"]]}),
        ("beta or uniform", {"uniform": True, "beta": 0.5}),
        ("uniform must be True or False", {"uniform": "yes"}),
        ("threads must be at least 1", {"threads": 0}),
        ("beta must be a finite number", {"beta": 1.5}),
        ("beta must be a number", {"beta": True}),
        ("unknown 'obs'", {"fields": ["reward"], "out": {"reward": np.zeros(4, "f"), "obs": 1}}),
        ("expected a writable", {"fields": ["reward"], "out": {"reward": np.zeros((2, 2), "f")}}),
        ("expected a writable", {"fields": ["reward"], "out": {"reward": np.zeros(4, ">f")}}),
    ],
)
def test_a_bad_option_says_why(message, options):
    with one_replay(NESTED, 8, priority=Priority()) as (_, replay):
        replay.add(nested_rows(8))
        replay.sample(4, beta=0.5)
        with pytest.raises(shmbuf.SchemaError, match=message):
            replay.sample(4, **options)


def test_out_is_filled_in_place_and_beta_counts_on_every_call():
    with one_replay(NESTED, 2, priority=Priority(alpha=1, epsilon=0)) as (_, replay):
        replay.add(nested_rows(2), priority=[1.0, 4.0])
        out = replay.sample(64)
        for beta in (0.5, 1.0, 0.0):
            batch = replay.sample(64, beta=beta, out=out)
            assert batch["obs"]["pixels"] is out["obs"]["pixels"]
            assert (out["obs"]["pixels"][:, 0] == batch.ids).all()
            assert batch.weights.min() == pytest.approx(0.25**beta)


def test_a_field_beside_a_damaged_image_is_read_without_decoding_it():
    fields = {"image": Field(4096, "uint8", compress=True), "reward": Field()}
    with one_replay(fields, 64) as (_, replay):
        replay.add({"image": np.ones((8, 4096), np.uint8), "reward": np.arange(8)})
        replay._state().storage.region("log")[:256] = 0xFF
        batch = replay.sample(50, fields=["reward"])
        assert (batch["reward"] == batch.ids).all()
        with pytest.raises(shmbuf.CorruptSegment):
            replay.sample(50)


def test_a_uniform_sample_ignores_priorities_and_takes_no_seat():
    with one_replay(STEP_FIELDS, 20, priority=Priority(alpha=1, epsilon=0)) as (arena, replay):
        replay.add(steps(range(20)), priority=1.0 * (np.arange(20) == 7))
        with shmbuf.attach(arena.name) as other:
            evaluation = other.replay(seed=1)
            batch = evaluation.sample(20_000, uniform=True)
            assert batch.weights is None
            assert_near(np.bincount(batch.ids), np.ones(20))
            assert set(replay.sample(100).ids) == {7}
            with pytest.raises(shmbuf.ShmbufError, match=r"Priority\(samplers=2\)"):
                evaluation.sample(1)


def add_episodes(replay, lengths, **options):
    t = np.concatenate([np.arange(length) for length in lengths])
    replay.add(steps(t, done=np.append(t[1:] == 0, True)), **options)
    return t, np.repeat(lengths, lengths)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("full", [False, True])
def test_every_start_that_a_stride_allows_is_as_likely(full, pooled):
    with one_replay(STEP_FIELDS, 2000, episodes=episodes(), pooled=pooled) as (_, replay):
        t, lengths = add_episodes(replay, [900, 41, 3, 700, 1, 500, 77])
        batch = replay.sample_sequences(40_000, 5, burn_in=1, stride=20, full=full, fields="obs")
        allowed = (t % 20 == 0) & (np.arange(len(t)) >= 900)  # the first start has aged out
        allowed &= (not full) | ((t > 0) & (t + 5 <= lengths))
        counts = np.bincount(batch.ids, minlength=len(t))
        assert not counts[~allowed].any() and (batch.mask.all() or not full)
        assert_near(counts[allowed], np.ones(allowed.sum()))


@pytest.mark.parametrize("others", [1.0, 1e9])
def test_strided_starts_are_drawn_by_priority_whatever_the_other_rows_have(others):
    priority = Priority(alpha=1, epsilon=0)
    with one_replay(STEP_FIELDS, 200, episodes=episodes(), priority=priority) as (_, replay):
        given = np.where(np.arange(200) % 10, others, 1 + np.arange(200) / 10)
        add_episodes(replay, [200], priority=given)
        batch = replay.sample_sequences(20_000, 2, stride=10, beta=1, timeout=30)
        assert_near(np.bincount(batch.ids)[::10], given[::10])
        assert batch.weights == pytest.approx(1 / given[batch.ids])
        assert (replay.sample(200).ids % 10).any()  # the others have kept theirs


def test_a_task_that_never_ends_keeps_its_stride_after_its_start_has_aged_out():
    with one_replay(STEP_FIELDS, 60, episodes=episodes(), envs_per_writer=3) as (_, replay):
        replay.add(steps(np.repeat(np.arange(103), 3)))
        assert set(replay.sample_sequences(500, 2, stride=8)["obs"][:, 0]) == {88, 96}


@pytest.mark.parametrize("stack", [None, {"obs": 2}])
@pytest.mark.parametrize("by", ["restore", "export"])
def test_no_stride_counts_across_the_seam_of_two_lanes(tmp_path, stack, by):
    joined = shmbuf.ReplaySpec(STEP_FIELDS, 200, episodes=episodes(stack=stack))
    with one_replay(STEP_FIELDS, 100, writers=2, episodes=joined.episodes) as (arena, replay):
        for lane in range(2):
            t = np.arange(63) % 20
            arena.replay(lane=lane).add(steps(t, done=t == 19, reward=t))
        arena.save(tmp_path / "run")
        chunks = list(replay.export())
    if by == "restore":
        joined = shmbuf.ReplaySpec(STEP_FIELDS, 102, episodes=joined.episodes)
        arena = shmbuf.restore(None, tmp_path / "run", specs={"replay": joined})
    else:
        arena = shmbuf.allocate(None, {"replay": joined})
        for chunk in chunks:
            arena.replay().add(chunk)
    with arena:
        starts = arena.replay().sample_sequences(2000, 2, stride=4)["reward"][:, 0]
        assert set(starts) == {0, 4, 8, 12, 16}


def test_full_sequences_that_can_never_be_held_are_refused():
    with one_replay(STEP_FIELDS, 40, envs_per_writer=2, episodes=episodes()) as (_, replay):
        with pytest.raises(shmbuf.SchemaError, match=r"needs 21 steps.*at most 20"):
            replay.sample_sequences(1, 20, burn_in=1, full=True)
        batches = shmbuf.BatchSpec("replay", 1, length=21, full=True)
        with pytest.raises(shmbuf.SchemaError, match="needs 21 steps"):
            shmbuf.plan({"replay": replay.spec, "batches": batches})


@pytest.mark.parametrize(("chunk_rows", "warnings"), [(2, 1), (4, 0), (100, 0)])
def test_adding_chunks_that_split_steps_says_what_it_costs(caplog, chunk_rows, warnings):
    with (
        one_replay(STEP_FIELDS, 30, envs_per_writer=3, episodes=episodes()) as (_, source),
        one_replay(STEP_FIELDS, 60, envs_per_writer=3, episodes=episodes()) as (_, copy),
    ):
        source.add(steps(range(12)))
        for chunk in source.export(chunk_rows=chunk_rows):
            copy.add(chunk)
    assert caplog.text.count("less than one step of 3 envs") == warnings


def gather_threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return sum(name == "shmbuf-gather\n" for name in names)


def fill_with_images(replay):
    rng = np.random.default_rng(0)
    images = np.repeat(rng.integers(0, 255, (201, 64)), 64, axis=1).astype(np.uint8)
    reward = np.where(rng.random(200) < 0.05, np.nan, rng.random(200))
    rows = {"obs": images[:-1], "next_obs": images[1:], "reward": reward}
    replay.add(rows | {"done": rng.random(200) < 0.05})


def image_fields(compress=False):
    image = Field(4096, "uint8", compress=compress)
    return STEP_FIELDS | {"obs": image, "next_obs": image}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("options", [{}, {"store_once": True, "stack": {"obs": 3}}])
def test_a_seed_gives_the_same_batch_on_any_number_of_threads(compress, options, tmp_path):
    with one_replay(image_fields(compress), 256, episodes=episodes(**options)) as (arena, replay):
        guard_without_process(arena, tmp_path)
        fill_with_images(replay)
        for way in (
            lambda handle, **more: handle.sample(700, **more),
            lambda handle, **more: handle.sample(40, n_step=3, **more),
            lambda handle, **more: handle.sample_sequences(9, 6, burn_in=2, **more),
        ):
            alone, shared = (way(arena.replay(seed=5), threads=count) for count in (1, 4))
            assert (alone.ids == shared.ids).all()
            assert all((alone[name] == shared[name]).all() for name in alone)


@pytest.mark.parametrize("store_once", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_streamed_sample_equals_one_that_is_copied_row_by_row(store_once, n_step):
    batches = []
    for mutable in (False, True):  # which rules out copying by columns
        fields = image_fields() | {"reward": Field(mutable=mutable)}
        with one_replay(fields, 256, episodes=episodes(store_once=store_once)) as (_, replay):
            fill_with_images(replay)
            batches.append(replay.sample(601, n_step=n_step))
    assert all(batches[0][name].tobytes() == batches[1][name].tobytes() for name in fields)


def test_an_array_is_used_again_only_once_it_is_out_of_reach():
    with one_replay({"x": Field(2)}, 1000) as (_, replay):
        replay.add({"x": np.arange(2000).reshape(-1, 2)})
        view, weak = replay.sample(8)["x"][2:], weakref.ref(replay.sample(8)["x"])
        kept = view.copy()
        replay.sample(8)["x"].flags.writeable = False
        replay.sample(8)["x"].resize(16, refcheck=False)
        for _ in range(4):
            batch = replay.sample(8)
            assert (batch["x"][:, 0] == 2 * batch.ids).all() and batch["x"].flags.writeable
            assert batch["x"] is not weak()
        assert (view == kept).all()


@several_cpus
def test_threads_start_at_first_use_keep_to_the_jobs_cpus_and_start_again_after_a_fork():
    def child():
        cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cpus)})
        replay.sample(256, threads=2)
        assert gather_threads() == 0
        os.sched_setaffinity(0, sorted(cpus)[:2])
        batch = replay.sample(256, threads=8)
        assert gather_threads() == 1
        assert (batch["obs"] == replay.get(batch.ids)["obs"]).all()

    with one_replay(image_fields(), 256) as (_, replay):
        fill_with_images(replay)
        replay.sample(256, threads=2)
        run_to_end(child)


@several_cpus
def test_ctrl_c_reaches_a_threaded_sampler_and_spoils_nothing():
    def child():
        gc.disable()  # Python drops an interrupt that lands in a collection
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    replay.sample(256, threads=2)
            batch = replay.sample(64, threads=2)
            assert (batch["obs"] == replay.get(batch.ids)["obs"]).all()

    with one_replay(image_fields(), 256) as (_, replay):
        fill_with_images(replay)
        run_to_end(child)


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "20", "cpu/cpu.cfs_period_us": "10"}, 2),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, np.inf),
    ],
)
def test_a_cgroups_cpu_quota_is_found(tmp_path, monkeypatch, membership, files, cpus):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    assert kernel_files.cpu_quota.__wrapped__() == cpus


def test_last_ids_are_each_handles_own_and_outlast_a_refused_add():
    with one_replay(STEP_FIELDS, 40, writers=2) as (arena, _):
        first, second = arena.replay(lane=1), arena.replay(lane=1)
        assert first.last_ids.tolist() == [] and first.last_ids.dtype == np.int64
        for start in (0, 3):
            first.add(steps(range(start, start + 3), reward=np.float32(0)))
        second.add_one({"obs": 9, "next_obs": 9, "reward": 0, "done": False})
        with pytest.raises(shmbuf.SchemaError):
            first.add({"obs": [1]})
        assert first.get(first.last_ids)["obs"].tolist() == [3, 4, 5]
        assert first.get(second.last_ids)["obs"].tolist() == [9]


@pytest.mark.parametrize("envs", [1, 3])
def test_last_ids_follow_the_rows_of_a_chunk_that_was_rearranged(envs):
    with (
        one_replay(STEP_FIELDS, 30, envs_per_writer=3, episodes=episodes()) as (_, source),
        one_replay(STEP_FIELDS, 30, envs_per_writer=envs, episodes=episodes()) as (_, copy),
    ):
        source.add(steps(range(12)), valid=np.arange(12) % 5 > 0)
        (chunk,) = source.export()
        copy.add(chunk)
        assert copy.get(copy.last_ids)["obs"].tolist() == chunk.ids.tolist()


def test_a_batch_that_is_refilled_has_the_ids_of_its_new_rows():
    with one_replay({"x": Field()}, 1000) as (_, replay):
        replay.add({"x": np.arange(1000)})
        batch = replay.sample(8)
        for _ in range(3):
            replay.sample(8, out=batch)
            assert (batch["x"] == batch.ids).all()
