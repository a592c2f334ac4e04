"""What the guard takes back after a checkpoint has saved it is gone from the next checkpoint."""

import numpy as np
import pytest
from store_kit import PLAIN, opened, rows

from shmbuf import Guard
from shmbuf.format import words
from shmbuf.guard.settings import write_settings


def scan_torn_bytes(state, row):
    """Leaves what a scan does that the cache's floor overtakes: a verdict that does not count."""
    value = state.storage.region("rows", "float32").reshape(-1, 4)[row]
    kept, value[:] = value.copy(), np.nan
    state.storage.native.scan_ahead(1 << 20)
    value[:] = kept
    state.storage.region("lanes", "uint64")[words.LANE_SCANNED_END] = 0


@pytest.mark.parametrize("resumes_between", [False, True])
def test_a_good_row_is_not_quarantined_after_a_resume(tmp_path, no_guard_process, resumes_between):
    store, added = tmp_path / "store", rows(0, 100)
    added["obs"][5] = np.nan
    arena = opened(PLAIN, store)
    try:
        write_settings(arena._ref.session().segment, Guard(dump_dir=tmp_path))
        arena.replay().add(added)
        arena.checkpoint()  # so that the disk has the true bytes
        scan_torn_bytes(arena.replay()._state(), 70)
        number = arena.checkpoint()
        if resumes_between:
            arena.close()
            arena = opened(PLAIN, store, number)
        assert arena.replay()._state().storage.native.scan_ahead(1 << 20) == 100
        number = arena.checkpoint()
    finally:
        arena.close()
    with opened(PLAIN, store, number) as arena:
        assert set(arena.replay(seed=0).sample(5000).ids.tolist()) == set(range(100)) - {5}
