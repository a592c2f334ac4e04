"""The recipe for hindsight relabelling, in examples/hindsight.py."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shmbuf

recipe = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples/hindsight.py")))


@pytest.mark.parametrize("hindsight", [0.8, 0])
def test_it_learns_only_with_hindsight(hindsight, capsys):
    recipe.train(hindsight, rounds=8, seed=0)
    success = float(capsys.readouterr().out.split()[-1])
    assert success > 0.9 if hindsight else success < 0.1


@pytest.mark.parametrize("pause", [1, 7, 30])
def test_each_goal_is_from_later_in_its_episode_even_if_rows_are_missed(pause):
    def bits(numbers):
        return (numbers[:, None] >> np.arange(recipe.BITS)) % 2 == 1

    specs = {
        "played": shmbuf.ReplaySpec(recipe.TRANSITION | recipe.WHOSE, 24, envs_per_writer=2),
        "relabelled": shmbuf.ReplaySpec(recipe.TRANSITION, 1000),
    }
    with shmbuf.allocate(None, specs) as arena:
        played, relabelled = arena.replay("played"), arena.replay("relabelled")
        relabeller = recipe.Relabeller(played, relabelled, np.random.default_rng(0))
        relabeller.catch_up()
        for time in range(210):
            episode, step = np.divmod(time, lengths := np.array([5, 7]))
            state = 100_000 * np.arange(2) + 100 * episode + step
            rows = {"state": bits(state), "next_state": bits(state + 1), "goal": bits(0 * state)}
            whose = {"env": [0, 1], "episode": episode, "last": step == lengths - 1}
            played.add(rows | whose | {"action": [0, 0]})
            if time % pause == pause - 1:
                relabeller.catch_up()
        (rows,) = relabelled.export()
    state, goal = (rows[name] @ (1 << np.arange(recipe.BITS)) for name in ("state", "goal"))
    assert len(set(state)) == len(state) == 420 - relabeller.missed
    assert bool(relabeller.missed) == (pause == 30)
    assert (goal > state).all() and (goal // 100 == state // 100).all() and (goal > state + 1).any()
