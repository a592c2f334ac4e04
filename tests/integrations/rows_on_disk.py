"""Leaves an arena's rows on disk alone, however few they are."""


def evict(arena):
    """It makes a checkpoint, since only rows that are written can leave memory."""
    arena.checkpoint()
    storage = arena.replay()._state().storage
    for number, lane in enumerate(storage.lanes()):
        storage.native.evict_below(number, lane.end)
    stats = arena.stats()["replay"]
    assert stats.rows_in_memory <= stats.held // 4


def files_of(store):
    """Every byte of a store, but for the note in its lock."""
    paths = (path for path in store.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(store): path.read_bytes() for path in paths}
