"""The release's pickles, which name its modules, load whole and lack no attribute of today's."""

import os
import pickle
import tempfile

import pickled_objects
import pytest

import shmbuf

GOLDEN = pickled_objects.read_golden()


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    with (
        tempfile.TemporaryDirectory(prefix="shmbuf-test-", dir="/dev/shm") as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SHMBUF_DIR", directory)
        with pickled_objects.allocate(None, tmp_path_factory.mktemp("dumps")) as arena:
            return pickled_objects.settings() | pickled_objects.results(arena)


@pytest.mark.parametrize("name", GOLDEN["objects"])
def test_a_golden_pickle_loads(name, fresh):
    pickled_objects.check_object(GOLDEN, name, fresh[name])


def test_golden_specs_and_a_golden_guard_allocate():
    pickled_objects.check_specs_allocate(GOLDEN)


def test_golden_handles_reach_their_arena(shm_dir):
    pickled_objects.check_handles(GOLDEN, shm_dir)


def public_classes():
    return [name for name in shmbuf.__all__ if isinstance(getattr(shmbuf, name), type)]


def test_the_golden_file_has_every_class_of_the_release(old):
    pickles = b"".join([*GOLDEN["objects"].values(), *GOLDEN["handles"].values()])
    missing = [name for name in old.run(public_classes) if name.encode() not in pickles]
    assert missing == ["Slot"]  # a lease cannot be pickled


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickles_of_other_protocols_load(old, protocol, fresh, shm_dir, tmp_path):
    dumped = old.run(pickled_objects.dump_all, tmp_path, protocol)
    for name in dumped["objects"]:
        pickled_objects.check_object(dumped, name, fresh[name])
    os.unlink(f"{shm_dir}/shmbuf.{pickled_objects.NAME}")
    pickled_objects.check_handles(dumped, shm_dir)
