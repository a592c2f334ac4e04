"""The golden store opens whole, in shmbuf and in a reader that was written from the format."""

import tarfile

import numpy as np
import pytest
from golden_store import ENVS, GOLDEN, SPECS, is_valid, row
from store_reader import INVALID, read_rows

import shmbuf
from shmbuf.persistence.store.inspection import inspect_store

STATES = [(1, 60, 1), (2, 120, 2), (None, 160, 3)]


@pytest.fixture
def store(tmp_path):
    with tarfile.open(GOLDEN) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    return tmp_path / "store"


def flat(values):
    return {
        "/".join(filter(None, (name, part))): np.asarray(value).tolist()
        for name, group in values.items()
        for part, value in (group.items() if hasattr(group, "items") else [("", group)])
    }


@pytest.mark.parametrize(("checkpoint", "end", "version"), STATES)
def test_numpy_alone_reads_it(store, checkpoint, end, version):
    rows = read_rows(store, "replay", checkpoint)
    assert sorted(rows) == [(lane, position) for lane in range(2) for position in range(end)]
    for (lane, position), values in rows.items():
        assert (not values.pop("flags") & INVALID) == is_valid(position)
        if is_valid(position):
            assert values.pop("first_priority") == position // ENVS * ENVS + 1
            assert flat(values) == flat(row(lane, position))
    demos = read_rows(store, "demos", checkpoint)
    assert {at: x["x"][0] for (_, at), x in demos.items()} == {at: 5 * at for at in range(50, 150)}


@pytest.mark.parametrize(("checkpoint", "end", "version"), STATES)
def test_it_resumes(store, checkpoint, end, version):
    assert not inspect_store(str(store)).problems
    with shmbuf.allocate(None, SPECS, store=store, resume=checkpoint or "latest") as arena:
        ids = [2 * at + lane for at in range(end - ENVS) for lane in range(2) if is_valid(at)]
        batch = arena.replay("replay").get(ids)
        assert batch.ids.tolist() == ids
        expected = [flat(row(row_id % 2, row_id // 2)) for row_id in ids]
        assert flat(batch) == {name: [each[name] for each in expected] for name in expected[0]}
        labels = arena.replay("demos").get([101, 102, 103])["label"].tolist()
        assert labels == [number * (number <= version) for number in (1, 2, 3)]
        assert arena.weights().read()[1]["w"].tolist() == [version] * 3
        with arena.ring().read(timeout=0) as slot:
            assert slot["x"].tolist() == [3, 4]
