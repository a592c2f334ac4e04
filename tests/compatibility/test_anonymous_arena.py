"""The release refuses an anonymous arena, which is format 2, and never takes it for garbage."""

import os

import pytest
from interpreter import Raised, api

import shmbuf

SPECS = {"policy": shmbuf.WeightsSpec({"w": shmbuf.Field(4)})}


@pytest.mark.parametrize("state", ["live", "kept", "dead"])
def test_the_release_says_to_upgrade_and_leaves_it_alone(old, new, state, shm_dir):
    arena = new.hold(api, "allocate", "run", SPECS, backing="anonymous", keep=state == "kept")
    if state == "kept":
        arena.close()
    elif state == "dead":
        new.kill()
    with pytest.raises(Raised, match=r"CorruptSegment.*format 2.*upgrade shmbuf"):
        old.attach("run")
    with pytest.raises(Raised, match=r"NameTaken.*format 2"):
        old.run(allocate, "run")
    old.run(allocate, "other")
    assert old.run(api, "collect_garbage") == []
    assert [row["state"] for row in old.report("ls")["arenas"]] == ["foreign"]
    assert os.listdir(shm_dir) == ["shmbuf.run"]
    if state != "dead":
        shmbuf.attach("run").close()


def allocate(name):
    specs = {"policy": shmbuf.WeightsSpec({"w": shmbuf.Field(4)})}
    shmbuf.allocate(name, specs, keep=name == "run", if_exists="adopt").close()
