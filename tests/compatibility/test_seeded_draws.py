"""A seed below 2**62 gives the uniform draws that it gave in the release."""

import itertools

import pytest
import recipes
from plain_values import assert_unchanged

SEEDS = (0, 1, 12345, 2**32 + 1, 2**62 - 1)


def draws(arena, seed):
    """Several calls on one handle, so that a call which takes a seed too many shows."""
    replay = arena.replay(seed=seed)
    drawn = [replay.sample(size, timeout=5) for size in (1, 33, 1000)]
    drawn.append(replay.sample(33, out=replay.sample(33, timeout=5), timeout=5))
    if replay.spec.episodes:
        drawn.append(replay.sample(50, n_step=3, gamma=0.9, timeout=5))
        drawn.append(replay.sample_sequences(20, 6, burn_in=2, timeout=5))
    drawn.append(replay.sample(7, timeout=5))
    return drawn


def episodes(arena, seed):
    replay = arena.replay(seed=seed)
    return replay.spec.episodes and [replay.sample_episodes(40, timeout=5) for _ in range(3)]


def steps(arena, seed):
    return [list(step) for step in itertools.islice(arena.batches(seed=seed, copy=True), 3)]


# With most rows invalid, a sampler gives up redrawing and makes a pass over the buffer.
@pytest.mark.parametrize("invalid_share", [0, 0.05, 0.8])
@pytest.mark.parametrize("recipe", recipes.RECIPES[:48:2])
def test_a_seed_draws_the_same_rows(old, new, recipe, invalid_share):
    old.hold(recipes.play, recipe, priorities=False, invalid_share=invalid_share)
    ways = [*itertools.product([draws], SEEDS), (steps, SEEDS[recipe % len(SEEDS)])]
    ways += [(episodes, seed) for seed in SEEDS if invalid_share < 0.5]
    results = []
    for side in (old, new):
        arena = side.attach("run")
        results.append({f"{way.__name__}, seed {seed}": arena.run(way, seed) for way, seed in ways})
        arena.close()
    assert_unchanged(*results)
