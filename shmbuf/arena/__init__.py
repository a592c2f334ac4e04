"""Arenas as users hold them: allocating, attaching, statistics and upkeep."""
