"""What must hold of a store once every process of the campaign is gone."""

import shutil

import numpy as np
from combination import SHARES
from replay_roles import lost_blocks
from roles import ARENA, Owner

import shmbuf
from shmbuf.format import words


def check_store(stage):
    """Adopts the arena, and resumes a copy of the store as if the arena had been lost."""
    tally, keys = stage.tallies[Owner][0], [key for key in SHARES if key in stage.specs]
    options = {"guard": False, **stage.store_options}
    with shmbuf.attach(ARENA) as left:
        durable = {key: left.replay(key)._state().control[words.DISK_DURABLE_ROWS] for key in keys}
    copy = shutil.copytree(options["store"], f"{stage.disk}/copy")
    with shmbuf.allocate(None, stage.specs, **options | {"store": copy}) as resumed:
        for source, key in enumerate(keys):
            replay = resumed.replay(key)
            tally.lost += max(0, durable[key] - sum(x.end for x in replay._storage().lanes()))
            for chunk in replay.export():
                tally.torn += np.count_nonzero(stage.rows.wrong_transitions(chunk, source))
                tally.lost += not stage.combination.episodes and stage.rows.gaps(chunk.ids)
                tally.resumed += len(chunk.ids)
    options |= {"keep": True, "if_exists": "adopt", "backing": stage.combination.backing}
    with shmbuf.allocate(ARENA, stage.specs, **options) as adopted:
        tally.lost += sum(lost_blocks(adopted, key) for key in keys)
