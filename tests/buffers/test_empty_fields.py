import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.guard.scanner import Scanner


@pytest.mark.parametrize("episodes", [{}, {"store_once": True}, {"stack": {"obs": 2}}], ids=str)
@pytest.mark.parametrize("rest", [{}, {"x": Field(3)}], ids=["alone", "beside"])
@pytest.mark.usefixtures("no_guard_process")
def test_an_empty_part_passes_through_every_buffer(tmp_path, episodes, rest):
    obs = {"none": Field((2, 0)), **rest}
    fields = {"obs": obs, "next_obs": obs, "reward": Field(), "terminated": Field(dtype="bool")}
    specs = {
        "r": ReplaySpec(fields, 64, episodes=Episodes(truncated=None, **episodes)),
        "b": BatchSpec("r", 4, 2, n_step=2),
        "q": RingSpec({**obs, "y": Field(2)}, envs=2),
        "w": WeightsSpec({**obs, "y": Field(2)}),
    }
    shape = (2, 2, 0) if "stack" in episodes else (2, 0)
    seen = {name: np.ones((9, *field.shape)) for name, field in obs.items()}
    rows = {
        "obs": seen,
        "next_obs": seen,
        "reward": np.ones(9),
        "terminated": np.arange(9) % 3 == 2,
    }
    one = {**{name: value[0] for name, value in seen.items()}, "y": np.ones(2)}
    with shmbuf.allocate(None, specs, guard=shmbuf.Guard(dump_dir=tmp_path)) as arena:
        arena.replay().add(rows)
        assert arena.replay().sample(5, n_step=2)["next_obs"]["none"].shape == (5, *shape)
        assert arena.replay().sample_sequences(5, 3)["obs"]["none"].shape == (5, 3, *shape)
        assert next(arena.batches())[1]["obs"]["none"].shape == (4, *shape)
        arena.weights().publish(one)
        with arena.ring().write() as slot:
            for name, value in one.items():
                slot[name] = value
        arena.save(tmp_path / "saved")
        arena.replay().add({**rows, "reward": np.full(9, np.nan)})
        assert Scanner(arena._ref.session()).scan_round()
        assert (arena.replay().sample(50)["reward"] == 1).all()
        assert arena.guard_events()[0].field == "reward"
    assert (tmp_path / "nan_dump_latest.npz").exists()
    with shmbuf.restore(None, tmp_path / "saved") as arena, arena.ring().read() as slot:
        assert slot["none"].shape == arena.weights().read()[1]["none"].shape == (2, 0)
        assert sum(len(chunk["obs"]["none"]) for chunk in arena.replay().export()) == 9
