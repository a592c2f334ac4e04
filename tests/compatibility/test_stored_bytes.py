"""Arenas and snapshots that use nothing new are the release's, and open in either version."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import recipes
from interpreter import api
from plain_values import assert_unchanged

every_recipe = pytest.mark.parametrize("recipe", recipes.RECIPES)

# Of the regions that are arrays of words: a unit's size, and the words that format 1 gives a
# meaning, without futex counters and clocks. The others are room for new counters.
_ARENA_WORDS = (64, [0, 8, 9, 10, 16, 17, 18])
_BUFFER_WORDS = {
    "control": (64, [16, 18, 19, 20, 24, 25, 32, 33, 34, 40, 41, 42, 43]),
    "lanes": (32, [0, 1, 2, 3, 4, 8, 9, 10, 11, 12, 13, 14, 16, 17, 24]),
    "states": (16, range(9)),
}
_TIME_AND_IDENTIFIER, _HEADER_CHECKSUM = slice(24, 48), slice(60, 64)


def regions_of(recipe):
    """Runs in the release, whose internals cannot move, and which so defines format 1."""
    from shmbuf.spec.layout import layout_of

    layout = layout_of(recipes.specs_of(recipe))
    regions = {(None, name): tuple(region) for name, region in layout.regions.items()}
    for key, buffer in layout.buffers.items():
        regions |= {(key, name): tuple(region) for name, region in buffer.regions.items()}
    return regions


def comparable(path, regions):
    """The file's bytes, with zeros for pids, clocks, the identifier and spare words."""
    data = np.fromfile(path, np.uint8)
    data[_TIME_AND_IDENTIFIER] = data[_HEADER_CHECKSUM] = 0
    for (key, name), (offset, size) in regions.items():
        region = data[offset : offset + size]
        if (key, name) == (None, "peers"):
            region[:] = 0
        elif name in _BUFFER_WORDS:
            unit, defined = _BUFFER_WORDS[name] if key else _ARENA_WORDS
            region.view(np.uint64).reshape(-1, unit)[:, np.setdiff1d(range(unit), defined)] = 0
    return data


@every_recipe
def test_an_arena_and_its_snapshot_are_byte_for_byte_the_releases(
    old, new, recipe, shm_dir, tmp_path
):
    regions, arenas, snapshots = old.run(regions_of, recipe), [], []
    for side in (old, new):
        arena = side.hold(recipes.play, recipe, side.version)
        arena.save(tmp_path / side.version)
        arena.close()
        arenas.append(comparable(Path(shm_dir, f"shmbuf.{side.version}"), regions))
        snapshots.append((tmp_path / side.version).read_bytes())
    assert len(arenas[0]) == len(arenas[1])
    differing = np.flatnonzero(arenas[0] != arenas[1])
    places = {
        region: (inside - offset)[:8].tolist()
        for region, (offset, size) in regions.items()
        if len(inside := differing[(offset <= differing) & (differing < offset + size)])
    }
    assert not len(differing), f"the bytes differ at these offsets in these regions: {places}"
    assert snapshots[0] == snapshots[1]


def adopted(recipe, name):
    return api("allocate", name, recipes.specs_of(recipe), keep=True, if_exists="adopt")


@every_recipe
def test_a_kept_arena_and_a_snapshot_open_whole_in_the_other(pair, recipe, shm_dir, tmp_path):
    maker, other = pair
    arena = maker.hold(recipes.play, recipe)
    arena.save(tmp_path / "snapshot")
    arena.close()
    shutil.copy(Path(shm_dir, "shmbuf.run"), Path(shm_dir, "shmbuf.copy"))
    kept, restored = {}, {}
    for side, name in ((maker, "run"), (other, "copy")):
        kept[side.version] = side.hold(adopted, recipe, name).run(recipes.contents)
        arena = side.hold(api, "restore", None, tmp_path / "snapshot")
        restored[side.version] = arena.run(recipes.contents)
    assert len(kept["release"]["all rows"]["ids"]) and len(kept["release"]["rollouts"]) == 3
    assert_unchanged(kept["release"], kept["main"])
    assert_unchanged(restored["release"], restored["main"])
    assert_unchanged(kept["release"]["all rows"], restored["main"]["all rows"])
