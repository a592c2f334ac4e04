"""SIGKILL and SIGSTOP at every crash point in the C source.

A point in a loop is visited hundreds of times. `make test-every-step` strikes at every visit.
Otherwise it is each of the first twelve, and then every seventh.
"""

import os
import signal
from functools import partial
from pathlib import Path

import crash_cache_scenes as cache
import crash_disk_scenes as disk
import crash_elastic_scenes as elastic
import crash_exchange_scenes as exchange
import crash_mask_scenes as mask
import crash_pool_scenes as pool
import crash_scenes as scenes
import crash_update_scenes as updates
import crash_view_scenes as views
import crash_weights_scenes as weights
import pytest
from crash_replay_scenes import AddingBreaks, LateMark, LateSlotMark, SavingEpisodes
from crash_victim import at_crash_point, package_in_use, sweep
from crash_workers import copy_with_crash_points, crash_point_names, warm_process

from shmbuf._native import _core

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(600)]  # they need a build of their own

_STRIDE = 1 if os.environ.get("SHMBUF_TEST_EVERY_STEP") else 7
VISITS = [*range(1, 12), *range(12, 10_000, _STRIDE)]

# By a point's name, or else its first word. A point that no scene reaches fails its test.
SCENES = {
    "append": [
        scenes.Adding,
        scenes.AddingEpisodes,
        AddingBreaks,
        pool.PoolingBreaks,
        pool.LeavingAnEmptyBlock,
        pool.LeavingFinals,
        pool.LeavingFinalsNotYetReused,
        *cache.WRITING,
    ],
    "pool": [
        pool.Pooling,
        pool.PoolingItsOwnAgain,
        pool.PoolingItsOwnAgainInPages,
        pool.PoolingEpisodes,
        pool.PoolingFewFinals,
        pool.TakingAPartFilledBlock,
        pool.ReusingADeadWritersFinals,
        elastic.Growing,
        elastic.Shrinking,
        cache.CachingEpisodes,
        cache.ShrinkingTheCache,
        cache.TakingABlockThatGetsRows,
    ],
    "encode": [elastic.Compressing, cache.CachingCompressed],
    "elastic": [elastic.Growing, elastic.Shrinking, cache.GrowingTheIndex, cache.ShrinkingTheCache],
    "cache": [cache.Caching],
    "log": [cache.FreeingADeadWritersLog],
    "block": [
        pool.Pooling,
        pool.PoolingAfterLoss,
        pool.PoolingInPages,
        pool.TakingAPartFilledBlock,
        pool.LeavingAnEmptyBlock,
        cache.CachingEpisodes,
    ],
    "successor": [pool.Succeeding, cache.FreeingADeadWritersLog],
    "count": [pool.Counting, pool.CountingPrivateLanes],
    "lane": [scenes.Adding, scenes.AddingEpisodes],
    "sample": [scenes.Sampling, scenes.Prioritizing, *updates.READING, *updates.SAVING],
    "raw": [*updates.SAVING, SavingEpisodes],
    "raw.entries_found": [disk.EvictingUnderASave],
    "disk": [disk.Evicting, disk.EvictingAll],
    "update": updates.UPDATING,
    "leaves": updates.SHARING,
    "priority": [scenes.Prioritizing],
    "tree": [scenes.Prioritizing],
    "ring": [scenes.Leasing, scenes.Dropping, scenes.Guarding, views.KeepingViews],
    "views": [views.KeepingViews, views.KeepingAWritersViews],
    "mask": [mask.Masking],
    "exchange": [exchange.Asking, exchange.Serving],
    "publish": weights.PUBLISHING,
    "pin": weights.READING,
    "signal": [scenes.Leasing],
    "scan": [scenes.Guarding],
    "findings": [scenes.Guarding],
}

each_signal = pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name
)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crash-points")
    copy_with_crash_points(folder)
    with warm_process(folder) as call:
        assert call(package_in_use) == folder / "shmbuf"
        yield call


@pytest.fixture
def strikes_at(call, shm_dir):
    def strikes_at(point, scene, number):
        return call(sweep, scene, partial(at_crash_point, point), number, shm_dir, VISITS)

    return strikes_at


@each_signal
@pytest.mark.parametrize("point", crash_point_names())
def test_the_promises_hold(strikes_at, point, number, record_property):
    strikes = sum(
        strikes_at(point, scene, number)
        for scene in SCENES.get(point) or SCENES[point.partition(".")[0]]
    )
    record_property("strikes", strikes)
    assert strikes, "no scene reaches this point"


@each_signal
@pytest.mark.parametrize("point", ["ring.published", "signal.changed"])
def test_a_lost_wake_up_strands_no_reader(strikes_at, point, number, record_property):
    record_property("strikes", 1)
    assert strikes_at(point, scenes.Waking, number) == 1


@pytest.mark.parametrize("scene", [pool.KeepingTheCapacity, pool.KeepingASharedCapacity])
@pytest.mark.parametrize(
    "point",
    [
        *("pool.offered", "pool.locked", "pool.evicted", "pool.disowned", "pool.owned"),
        *("block.counted", "block.entered", "append.written", "append.committed"),
    ],
)
def test_deaths_while_taking_a_block_cost_no_capacity(strikes_at, scene, point):
    assert strikes_at(point, scene, signal.SIGKILL)


@pytest.mark.parametrize(
    ("scene", "point"), [(LateMark, "scan.found"), (LateSlotMark, "ring.reporting")]
)
def test_a_late_mark_costs_no_event(strikes_at, scene, point):
    assert strikes_at(point, scene, signal.SIGSTOP) == 1


@each_signal
@pytest.mark.parametrize(
    "point", ["ring.scanned", "ring.reporting", "findings.unsealed", "ring.storing_verdict"]
)
def test_a_reader_masks_wherever_the_guard_is(strikes_at, point, number):
    assert strikes_at(point, mask.MaskingUnderTheGuard, number)


@each_signal
@pytest.mark.parametrize(
    ("scene", "point"),
    [(updates.Updating, "update.half_copied"), (updates.Sharing, "leaves.listed")],
)
def test_what_is_half_written_back_is_whole_to_the_others(strikes_at, scene, point, number):
    assert strikes_at(point, scene, number)


@pytest.mark.parametrize("scene", [updates.Overslept, updates.OversleptByColumn])
def test_a_reader_that_resumes_takes_no_page_back(strikes_at, scene):
    assert strikes_at("sample.drawn", scene, signal.SIGSTOP)


@pytest.mark.parametrize(
    ("scene", "point"),
    [
        (disk.EvictingCompressed, "disk.using"),
        (disk.Deleting, "disk.located"),
        (disk.Deleting, "disk.read"),
    ],
)
def test_rows_leave_the_cache_or_the_disk_under_a_stopped_reader(strikes_at, scene, point):
    assert strikes_at(point, scene, signal.SIGSTOP)


def test_a_stopped_updater_keeps_one_cell_which_is_not_counted_as_given_back(strikes_at):
    assert strikes_at("update.half_copied", updates.KeepingACell, signal.SIGSTOP)


def test_the_normal_build_has_no_crash_points():
    assert crash_point_names()
    assert b"SHMBUF_CRASH_AT" not in Path(_core.__file__).read_bytes()
