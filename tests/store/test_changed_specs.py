"""A resume may add, change and remove the buffers that store nothing, wherever they stood."""

import pytest
from store_kit import EVERYTHING, FIELDS, files_of, opened, state_of, step

import shmbuf
from shmbuf import BatchSpec, ExchangeSpec, Field, ReplaySpec

ASKING = {"asking": ExchangeSpec({"x": Field()}, {"y": Field()}, clients=1)}
BATCHES = {"batches": BatchSpec("replay", 4)}


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_batches_and_exchanges_come_and_go(tmp_path, from_snapshot):
    specs, store = ASKING | BATCHES | EVERYTHING, tmp_path / "store"
    with opened(specs, None if from_snapshot else store) as arena:
        step(arena, 1)
        wanted = state_of(arena)
        if from_snapshot:
            arena.save(tmp_path / "saved")
    if from_snapshot:
        shmbuf.restore("run", tmp_path / "saved", store=store).close()
    for specs in (BATCHES | EVERYTHING, EVERYTHING, ASKING | EVERYTHING):
        with opened(specs, store, "latest") as arena:
            assert dict(arena.specs) == specs and state_of(arena) == wanted


def test_a_buffer_with_data_is_neither_removed_nor_replaced_by_one_without(tmp_path):
    with opened(EVERYTHING, tmp_path) as arena:
        step(arena, 1)
    before, rest = files_of(tmp_path), {k: x for k, x in EVERYTHING.items() if k != "policy"}
    for specs in (
        rest,
        rest | {"policy": ASKING["asking"]},
        EVERYTHING | {"b": ReplaySpec(FIELDS)},
    ):
        with pytest.raises(shmbuf.SchemaError, match="other specs"):
            opened(specs, tmp_path, "latest")
    assert files_of(tmp_path) == before
