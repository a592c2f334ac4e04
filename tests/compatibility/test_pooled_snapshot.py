"""The release refuses a pool's snapshot, and reads it once it has been converted to fixed lanes."""

import os
from dataclasses import replace

import pytest
import release
from interpreter import Raised, api

import shmbuf

SNAPSHOT = release.ROOT / "tests" / "snapshot" / "format-2.snapshot"


def test_the_release_says_to_upgrade(old, shm_dir):
    with pytest.raises(Raised, match=r"CorruptSegment: cannot restore.*format 2.*upgrade shmbuf"):
        old.hold(api, "restore", "run", str(SNAPSHOT))
    assert os.listdir(shm_dir) == []


def transitions(path):
    with shmbuf.restore(None, path) as arena:
        chunks = list(arena.replay().export())
    return sorted(
        [int(a), int(b)] for c in chunks for a, b in zip(c["obs"], c["next_obs"], strict=True)
    )


def test_the_release_reads_it_after_a_conversion(old, tmp_path):
    with shmbuf.restore(None, SNAPSHOT) as arena:
        spec = replace(arena.specs["replay"], pooled=False, writers=1)
    with shmbuf.restore(None, SNAPSHOT, specs={"replay": spec}) as arena:
        arena.save(path := str(tmp_path / "fixed"))
    assert old.run(transitions, path) == transitions(SNAPSHOT) != []
