"""Arenas with an index and a cache, but no files and no flusher: the test plays its part."""

import contextlib
import functools
from unittest import mock

from shmbuf import ReplaySpec
from shmbuf.budget import footprint
from shmbuf.format import words
from shmbuf.format.geometry import Stored
from shmbuf.format.layout import layout_of


@contextlib.contextmanager
def two_levels(unwritten_bytes=1 << 20, rows=10_000):
    """For the arenas allocated meanwhile. A buffer with no capacity holds ``rows``."""

    @functools.wraps(layout_of)
    def with_cache(specs, *arguments, **options):
        replays = (key for key, spec in specs.items() if isinstance(spec, ReplaySpec))
        options["stored"] = dict.fromkeys(replays, Stored(rows, unwritten_bytes))
        return layout_of(specs, *arguments, **options)

    with mock.patch.object(footprint, "layout_of", with_cache):
        yield


def lane_words(replay):
    return replay._storage().region("lanes", "uint64").reshape(-1, words.LANE_BYTES // 8)


def mark_written(replay, lanes=None):
    """Says that all the rows that can be written are on disk."""
    state = replay._state()
    for lane in range(state.spec.writers) if lanes is None else lanes:
        lane_words(replay)[lane, words.LANE_WRITTEN] = state.storage.native.unwritten(lane)[1]
    state.wake("writers")
