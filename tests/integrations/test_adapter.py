"""`shmbuf.adapter`, and the rule that the adapters use nothing else."""

import ast
import itertools
from pathlib import Path

import numpy as np
import pytest
from processes import eventually, running

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec, RingSpec, adapter
from shmbuf.integrations._internals import row_reader
from shmbuf.integrations._row_stream import RunReader, records

PACKAGE = Path(shmbuf.__file__).parent
ADAPTERS = sorted(
    path
    for top in ("integrations", "compat")
    for path in PACKAGE.glob(f"{top}/**/*.py")
    if not path.name.endswith("_internals.py")
)
PUBLIC = {"shmbuf": shmbuf.__all__, "shmbuf.adapter": adapter.__all__}
# The private names of other libraries that the adapters rely on.
FOREIGN = {
    "_torchrl": {
        "_DEFAULT_TRAJECTORY_KEYS",
        "_consume_after_n_samples",
        "_export_dataset",
        "_init_checkpointer",
        "_init_collate_fn",
        "_new_unsafe",
        "_query_source",
        "_sample_unit",
    }
}


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def names_defined_in(path):
    for node in nodes_of(path):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_adapter_uses_only_public_names(path):
    nodes, folder = nodes_of(path), path.parent
    beside = ("shmbuf.integrations", "shmbuf.compat", "shmbuf.testing")
    for node in nodes:
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("shmbuf.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("shmbuf"):
            names = {alias.name for alias in node.names}
            assert node.module.startswith(beside) or names <= set(PUBLIC.get(node.module, ()))
    # An adapter with a folder of its own shares its private names among its files.
    files = [path] if folder.parent == PACKAGE else folder.glob("*.py")
    own = {name for file in files for name in names_defined_in(file)}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    assert private - own - FOREIGN.get(folder.name, set()) <= {"_replace", "_asdict"}


def steps(numbers):
    """Two envs. Env 1's episodes end at every fourth step."""
    obs = (np.array(numbers)[:, None] + [0, 1000]).reshape(-1).astype(np.float32)
    ends = (obs > 999) & (obs % 4 == 3)
    return {"obs": obs, "next_obs": obs + 1, "reward": obs, "terminated": ends}


def allocated(capacity=80, pooled=False, **episodes):
    fields = {
        **dict.fromkeys(("obs", "next_obs", "reward"), Field()),
        "terminated": Field((), bool),
    }
    episodes = Episodes(truncated=None, mean_length=2, **episodes)
    spec = ReplaySpec(
        fields, capacity, writers=2, envs_per_writer=2, episodes=episodes, pooled=pooled
    )
    return shmbuf.allocate(None, {"replay": spec})


def windows(arena):
    batch = arena.replay(seed=0).sample(3000, n_step=3)
    return {tuple(np.hstack(row)) for row in zip(*batch.values(), strict=True)}


@pytest.mark.parametrize("episodes", [{}, {"stack": {"obs": 3}, "pad": "zero"}], ids=str)
def test_adding_the_runs_again_gives_the_same_windows(episodes):
    with allocated(**episodes) as arena, allocated(**episodes) as copy:
        first, second = arena.replay(lane=0), arena.replay(lane=1)
        first.add(steps(range(6)), valid=np.arange(12) != 4)
        first.break_episodes()
        first.add(steps(range(6, 10)))
        second.add(steps(range(100, 105)))
        runs = list(adapter.read_runs(first))
        assert [(run.lane, len(run.ids)) for run in runs] == [(0, 12), (0, 8), (1, 10)]
        assert runs[1].after_break and runs[0].valid.tolist() == list(np.arange(12) != 4)
        lanes = [copy.replay(lane=lane) for lane in range(2)]
        for run in runs:
            if run.after_break:
                lanes[run.lane].break_episodes()
            ids = adapter.add_rows(lanes[run.lane], run.rows, valid=run.valid)
            assert ids.tolist() == run.ids.tolist()
        assert windows(copy) == windows(arena)


def add_runs(runs, arena):
    lanes = [arena.replay(lane=lane) for lane in range(2)]
    for run in runs:
        if run.after_break:
            lanes[run.lane].break_episodes()
        lanes[run.lane].add(run.rows, valid=run.valid)


@pytest.mark.parametrize("capacity", [80, 2400], ids=["blocks of one step", "of several"])
def test_a_pools_runs_rebuild_its_windows_and_the_order_of_its_ageing(capacity):
    def held(arena):
        return {x for chunk in arena.replay().export() for x in chunk["obs"].tolist()}

    def every_window(arena):
        batch = arena.replay(seed=0).sample(50_000, n_step=3)
        return set(zip(*(array.tolist() for array in batch.values()), strict=True))

    with allocated(capacity, True) as arena, allocated(capacity, True) as copy:
        busy, slow, turns = arena.replay(lane=0), arena.replay(lane=1), capacity // 4
        for turn in range(turns):
            busy.add(steps(range(3 * turn, 3 * turn + 3)), valid=np.arange(6) != turn % 11)
            slow.add(steps([50_000 + turn]))
            if turn % 7 == 0:
                slow.release_lane()  # which is a break in time
        add_runs(adapter.read_runs(busy), copy)
        assert every_window(copy) == every_window(arena)
        for each in (arena, copy):
            each.replay(lane=1).add(steps(range(90_000, 90_000 + capacity // 4)))
        assert held(copy) == held(arena)


def test_a_pools_runs_are_whole_and_in_each_lanes_order_beside_its_writers():
    def write(name, lane):
        with shmbuf.attach(name) as arena:
            for first in itertools.count(0, 5):
                arena.replay(lane=lane).add(steps(np.arange(first, first + 5) % 999))

    arena = allocated(2400, True)
    with arena, running(write, arena.name, 0), running(write, arena.name, 1):
        eventually(lambda: arena.replay().added > 5000)
        passes = [list(adapter.read_runs(arena.replay())) for _ in range(3)]
    for runs, lane in itertools.product(passes, range(2)):
        ids = [id_ for run in runs if run.lane == lane for id_ in run.ids]
        assert (np.diff(ids) == 2).all()
    for run in itertools.chain(*passes):
        step, env = np.divmod(run.ids // 2, 2)
        assert (run.rows["obs"] == (step % 999 + 1000 * env) * run.valid).all()


def test_runs_start_at_the_oldest_row_and_are_of_bounded_size():
    with shmbuf.allocate(None, {"r": ReplaySpec({"x": Field(1 << 16)}, 40)}) as arena:
        arena.replay().add({"x": np.arange(50.0)[:, None].repeat(1 << 16, 1)})
        runs = list(adapter.read_runs(arena.replay()))
    assert max(run.rows["x"].nbytes for run in runs) == 2 << 20
    assert [x for run in runs for x in run.rows["x"][:, 0]] == list(range(10, 50))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("episodes", [{}, {"stack": {"obs": 3}, "pad": "zero"}], ids=str)
def test_a_row_reader_gives_many_rows_as_get_gives_each(episodes, threads):
    with allocated(2400, True, **episodes) as arena:
        replay = arena.replay(lane=0)
        for first in range(0, 1500, 100):
            replay.add(steps(np.arange(first, first + 100) % 999), valid=np.arange(200) != 77)
        ids = np.random.default_rng(0).integers(-5, 3200, 1000) * 2
        rows, found = row_reader(replay, ["obs", "next_obs"], threads=threads)(ids)
        singles = [replay.get([id_]) for id_ in ids[ids >= 0]]
        assert found.tolist() == [id_ for one in singles for id_ in one.ids]
        assert 600 < len(found) < 900 and list(rows) == ["obs", "next_obs"]
        for name, array in rows.items():
            assert np.array_equal(array, np.concatenate([one[name] for one in singles]))


def test_rows_read_by_id_beside_a_lapping_writer_are_their_ids_own():
    def write(name):
        with shmbuf.attach(name) as arena:
            for first in itertools.count(0, 50):
                arena.replay().add({"x": np.arange(first, first + 50)[:, None].repeat(64, 1)})

    arena = shmbuf.allocate(None, {"r": ReplaySpec({"x": Field(64, "int64")}, 600)})
    with arena, running(write, arena.name):
        replay = arena.replay()
        eventually(lambda: replay.added > 600)
        read, count = row_reader(replay), 0
        while count < 1_000_000:
            rows, found = read(replay.added - np.arange(650))
            assert (rows["x"] == found[:, None]).all()
            count += len(found)


def test_local_state_is_one_for_each_buffer_and_closes_with_the_arena():
    class State(list):
        close = list.append

    specs = dict.fromkeys("ab", RingSpec({"x": Field(3, "uint8")}))
    with shmbuf.allocate(None, specs) as arena, arena.ring("b").write() as slot:
        state = adapter.local_state(slot, State)
        assert state is adapter.local_state(arena.ring("b"), State)
        assert state is not adapter.local_state(arena.ring("a"), State)
        assert (adapter.origin(slot)[0].name, adapter.origin(slot)[1]) == (arena.name, "b")
        slot["x"] = [1, 2, 3]
        assert adapter.slot_bytes(slot)[:3].tolist() == [1, 2, 3]
    assert state == [False]


def test_a_damaged_length_in_a_row_stream_is_refused_before_the_rest_piles_up():
    with allocated() as arena:
        spec = arena.replay().spec
    reader = RunReader(spec, print)
    reader.feed(next(records(spec, [])))
    with pytest.raises(shmbuf.CorruptSegment, match="damaged"):
        reader.feed((1 << 40).to_bytes(12, "little"))
