"""The Stable-Baselines3 buffer with a store: stock's results, and no route that loses a row."""

import copy
import gc
import pickle
import shutil
import tempfile

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from gymnasium import spaces
from rows_on_disk import evict, files_of
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecFrameStack
from test_sb3 import LINE, PUSH, assert_alike, collected, counters
from test_sb3_stock import ARRAYS, N_STEP, model_of, rows_of, stacked

import shmbuf
from shmbuf.integrations.sb3 import ShmReplayBuffer
from shmbuf.testing import pretend_limits

pytestmark = pytest.mark.filterwarnings("ignore:Treating image space")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """It has a directory to itself, and temporary stores another."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    yield tmp_path / "disk" / "store"
    gc.collect()
    assert not list(tmp_path.glob("*/store.copy-*"))


def buffer_of(kind=ShmReplayBuffer, size=60, space=LINE, **options):
    return kind(size, space, PUSH, "cpu", 2, **options)


def fill(buffer, first, stop):
    shape = (2, *buffer.obs_shape)
    for step in range(first, stop):
        obs, later, ends = np.full(shape, step), np.full(shape, step + 1), [step % 7 == 6] * 2
        buffer.add(obs, later, np.zeros((2, 1)), np.array([step, -step]), np.array(ends), [{}] * 2)
    return buffer


def stock(first, stop, **options):
    return fill(
        buffer_of(NStepReplayBuffer if "n_steps" in options else ReplayBuffer, **options),
        first,
        stop,
    )


def left_behind(store, steps=20, **options):
    fill(buffer_of(store=store, **options), 0, steps).reset()
    return files_of(store)


def beside(store):
    return sorted(path.name for path in store.parent.iterdir())


@pytest.mark.parametrize(
    ("stock_class", "env_options", "options"),
    [
        (ReplayBuffer, {}, {}),
        (DictReplayBuffer, {"as_dict": True}, {"compress": True}),
        (NStepReplayBuffer, {}, N_STEP),
        (NStepReplayBuffer, {}, {"store_once": True, **N_STEP}),
    ],
)
def test_rows_on_disk_give_the_stock_samples_and_arrays(stock_class, env_options, options, store):
    returns = N_STEP if "n_steps" in options else {}
    theirs = collected(counters(**env_options), stock_class, **returns).replay_buffer
    ours = collected(counters(**env_options), ShmReplayBuffer, store=store, **options).replay_buffer
    evict(ours.arena)
    assert_alike(ours, theirs)
    for name in ARRAYS[2 * bool(env_options) :]:
        assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name
    ours.reset()
    assert_alike(buffer_like(theirs, store=store, resume="latest", **options), theirs)


def buffer_like(other, **options):
    spaces = other.observation_space, other.action_space
    return ShmReplayBuffer(
        other.buffer_size * other.n_envs, *spaces, "cpu", other.n_envs, **options
    )


@pytest.mark.parametrize("kind", ["vector", "dict", "reset"])
def test_frames_are_resumed_along_their_axes(kind, store):
    stock_class = DictReplayBuffer if kind == "dict" else ReplayBuffer
    theirs = model_of(stacked(kind), stock_class, 60).learn(100).replay_buffer
    options = {"store": store, "frame_stack": 3, "resume": "latest"}
    ours = model_of(stacked(kind), ShmReplayBuffer, 60, **options).learn(100).replay_buffer
    evict(ours.arena)
    assert_alike(ours, theirs)
    ours.reset()
    assert_alike(resumed := buffer_like(theirs, **options), theirs)
    assert_alike(copy.deepcopy(resumed), theirs)


def test_a_buffer_beyond_memory_is_offered_a_store_and_then_trains(store):
    wide = spaces.Box(-1e6, 1e6, (2048,))
    with pretend_limits(memory_limit="256MiB"):
        with pytest.raises(shmbuf.BudgetExceeded, match=r"would\. .*kwargs=\{'store': "):
            fill(buffer_of(size=20_000, space=wide), 0, 1)
        with pytest.raises(shmbuf.BudgetExceeded, match=r"buffer_size=\d+ would\. Give store"):
            fill(buffer_of(size=20_000, space=wide, store=store, max_disk="50MiB"), 0, 1)
        ours = fill(buffer_of(size=20_000, space=wide, store=store, max_bytes="2MiB"), 0, 300)
        assert ours.arena.stats()["replay"].rows_in_memory < 200
        assert_alike(ours, theirs := stock(0, 300, size=20_000, space=wide))
        assert_alike(copy.deepcopy(ours), theirs)


def test_training_has_the_stock_weights(store):
    def trained(kind, **options):
        model = collected(counters(), kind, 60, **options)
        if options:
            evict(model.replay_buffer.arena)
        model.learning_starts = 0
        return model.learn(6, reset_num_timesteps=False).policy.parameters_to_vector()

    assert np.array_equal(trained(ShmReplayBuffer, store=store), trained(ReplayBuffer))


@pytest.mark.parametrize("options", [{}, {"store_once": True}], ids=str)
@pytest.mark.parametrize("first", [10, 45])
def test_a_second_run_goes_on_as_if_it_had_not_stopped(first, options, store):
    before = left_behind(store, first, **options)
    with pytest.raises(shmbuf.NameTaken, match=r"(?s)has data.*'resume': 'latest'"):
        fill(buffer_of(store=store, **options), 0, 1)
    with pytest.raises(shmbuf.SchemaError, match="other specs") as refusal:
        buffer_of(store=store, resume="latest", compress=True, **options).size()
    assert "n_envs" in refusal.value.__notes__[0] and files_of(store) == before
    resumed = fill(buffer_of(store=store, resume="latest", **options, **N_STEP), first, first + 9)
    assert_alike(resumed, stock(0, first + 9, **N_STEP))


@pytest.mark.parametrize("size", [20, 200])
def test_a_resume_takes_another_buffer_size(size, store):
    left_behind(store, 45)
    resumed = fill(buffer_of(size=size, store=store, resume="latest"), 45, 50)
    held = resumed.size()
    assert held == 10 if size == 20 else 35 <= held < 50
    assert sorted(resumed.rewards[:held, 0]) == list(range(50 - held, 50))
    assert rows_of(pickle.loads(pickle.dumps(resumed))) == rows_of(stock(50 - held, 50, size=size))


def test_two_buffers_cannot_share_a_store(store):
    first = fill(buffer_of(store=store), 0, 20)
    second = buffer_of(store=store, resume="latest")
    with pytest.raises(shmbuf.NameTaken, match=r"(?s)in use.*reset\(\)"):
        second.sample(1)
    assert_alike(fill(first, 20, 22), stock(0, 22))
    del first
    assert_alike(second, stock(0, 22))


def test_a_reset_keeps_the_stores_rows_beside_it(store, caplog):
    buffer = fill(buffer_of(store=store), 0, 20)
    buffer.reset()
    assert buffer.size() == 0 and beside(store) == ["store"]
    assert_alike(fill(buffer, 100, 105), stock(100, 105))
    assert f"are now in {store}.earlier-1" in caplog.text
    buffer.pos, buffer.full = 0, False
    fill(buffer, 200, 203).reset()
    for suffix, steps in {".earlier-1": (0, 20), ".earlier-2": (100, 105), "": (200, 203)}.items():
        assert_alike(buffer_of(store=f"{store}{suffix}", resume="latest"), stock(*steps))


def test_a_reset_gives_no_right_to_another_runs_store(store):
    before = left_behind(store)
    (buffer := buffer_of(store=store)).reset()
    with pytest.raises(shmbuf.NameTaken, match="has data"):
        fill(buffer, 0, 1)
    assert files_of(store) == before and beside(store) == ["store"]


def test_a_copy_has_rows_of_its_own_and_leaves_the_store_alone(store, caplog):
    original = fill(buffer_of(store=store), 0, 40)
    evict(original.arena)
    for duplicate in (copy.copy, lambda buffer: pickle.loads(pickle.dumps(buffer))):
        assert_alike(fill(duplicate(original), 40, 44), stock(0, 44))
    assert "is a copy" in caplog.text
    original.reset()
    gc.collect()
    assert beside(store) == ["store"]
    assert_alike(buffer_of(store=store, resume="latest"), stock(0, 40))


def test_a_pickle_opens_whole_where_the_store_cannot_be(store):
    wide = spaces.Box(-1e6, 1e6, (2048,))
    options = {"size": 20_000, "space": wide}
    saved = pickle.dumps(fill(buffer_of(store=store, max_bytes="2MiB", **options), 0, 150))
    shutil.rmtree(store.parent)
    store.parent.touch()
    for limit, is_on_disk in (("8GiB", False), ("256MiB", True)):
        with pretend_limits(memory_limit=limit):
            loaded = pickle.loads(saved)
        assert_alike(loaded, stock(0, 150, **options))
        assert bool(list(store.parents[1].glob("temporary/store.copy-*"))) == is_on_disk


@pytest.mark.parametrize("options", [{}, {"frame_stack": 3}], ids=str)
def test_loading_replaces_the_store_only_at_the_next_step(options, store, tmp_path):
    def run(kind, **keywords):
        model = model_of(VecFrameStack(counters(), 3), kind, 60, **keywords).learn(70)
        model.save_replay_buffer(tmp_path / "rows")
        earlier = model.learn(10, reset_num_timesteps=False).replay_buffer
        model.load_replay_buffer(tmp_path / "rows")
        assert not store.with_name("store.earlier-1").exists()
        return earlier, model.learn(20).replay_buffer

    theirs, ours = run(ReplayBuffer), run(ShmReplayBuffer, store=store, **options)
    assert beside(store) == ["store", "store.earlier-1"]
    for buffer, other in zip(ours, theirs, strict=True):
        assert_alike(buffer, other)
    ours[1].reset()
    resumed = buffer_like(theirs[1], store=store, resume="latest", **options)
    assert rows_of(resumed) == rows_of(theirs[1])


def test_a_load_fills_a_new_store_or_leaves_none(store, tmp_path):
    theirs = stock(0, 20)
    saved = pickle.dumps(fill(buffer_of(), 0, 20))
    model = collected(counters(), ShmReplayBuffer, 0, store=store)
    (tmp_path / "rows.pkl").write_bytes(saved[:-3])
    with pytest.raises((pickle.UnpicklingError, EOFError)):
        model.load_replay_buffer(tmp_path / "rows")
    assert buffer_of(store=store, resume="latest").size() == 0
    (tmp_path / "rows.pkl").write_bytes(saved)
    model.load_replay_buffer(tmp_path / "rows")
    model.replay_buffer.reset()
    assert beside(store) == ["store"]
    assert_alike(buffer_of(store=store, resume="latest"), theirs)


def test_a_store_that_cannot_be_replaced_is_put_back(store, tmp_path):
    before = left_behind(store)
    (tmp_path / "rows.pkl").write_bytes(pickle.dumps(fill(buffer_of(), 50, 60)))
    model = collected(counters(), ShmReplayBuffer, 0, store=store, max_disk="1KiB")
    model.load_replay_buffer(tmp_path / "rows")
    with pytest.raises(shmbuf.BudgetExceeded, match="max_disk"):
        fill(model.replay_buffer, 60, 61)
    assert files_of(store) == before and beside(store) == ["store"]
    assert_alike(model.replay_buffer, stock(50, 60))


def test_a_loaded_model_opens_its_store_only_to_learn(store, tmp_path):
    path = tmp_path / "model"
    model = collected(counters(), ShmReplayBuffer, 20, store=store)
    number = model.replay_buffer.arena.checkpoint()
    model.learn(10).save(path)
    loaded = SAC.load(path, counters())
    loaded.predict(np.zeros(2))
    model.replay_buffer.reset()
    with pytest.raises(shmbuf.NameTaken, match=r"load\(\) takes"):
        loaded.learn(2)

    keywords = {"store": store, "resume": number}
    loaded = SAC.load(path, counters(), replay_buffer_kwargs=keywords)
    assert loaded.replay_buffer.size() == 10 and keywords["resume"] == number
    loaded.learn(16).save(path)
    loaded.replay_buffer.reset()
    assert SAC.load(path, counters()).replay_buffer.size() == 18  # it did not go back again


@pytest.mark.parametrize(
    "options",
    [{"resume": "latest"}, {"max_disk": "1GiB"}, {"store": 3}, {"store": "x", "resume": "last"}],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(shmbuf.SchemaError, match=r"store|resume"):
        buffer_of(**options)
