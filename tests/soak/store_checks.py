"""What must hold of a store once every process of the campaign is gone."""

import shutil

import numpy as np
from combination import KEY, SHARES
from replay_roles import lost_blocks
from roles import ARENA, Owner

import shmbuf
from shmbuf.format import words
from shmbuf.persistence.store.directory import peek


def check_store(stage):
    """Resumes a copy of the store as if the arena had been lost, and then adopts the arena."""
    tally, keys = stage.tallies[Owner][0], [key for key in SHARES if key in stage.specs]
    options = {"guard": False, **stage.store_options}
    with shmbuf.attach(ARENA) as left:
        durable = {key: left.replay(key)._state().control[words.DISK_DURABLE_ROWS] for key in keys}
    copy = shutil.copytree(options["store"], f"{stage.disk}/copy")
    with shmbuf.allocate(None, stage.specs, **options | {"store": copy}) as resumed:
        for key in keys:
            lanes = resumed.replay(key)._storage().lanes()
            tally.lost += max(0, durable[key] - sum(lane.end for lane in lanes))
        _check_rows(stage, resumed, keys)
    if (number := tally.checkpoint) in peek(copy).numbers:  # unless two were made unnoted
        going_back = options | {"store": copy, "resume": number}
        with shmbuf.allocate(None, stage.specs, **going_back) as resumed:
            added = resumed.replay(KEY).added
            tally.wrong_checkpoints += not tally.added_before <= added <= tally.added_after
            _check_rows(stage, resumed, keys)
        tally.gone_back += 1
    options |= {"keep": True, "if_exists": "adopt", "backing": stage.combination.backing}
    with shmbuf.allocate(ARENA, stage.specs, **options) as adopted:
        tally.lost += sum(lost_blocks(adopted, key) for key in keys)


def _check_rows(stage, arena, keys):
    tally = stage.tallies[Owner][0]
    for source, key in enumerate(keys):
        for chunk in arena.replay(key).export():
            tally.torn += np.count_nonzero(stage.rows.wrong_transitions(chunk, source))
            tally.lost += not stage.combination.episodes and stage.rows.gaps(chunk.ids)
            tally.resumed += len(chunk.ids)
