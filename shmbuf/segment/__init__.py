"""An arena's file: its name, header, pages and peers."""

from shmbuf.segment.collect import ArenaFile, collect_garbage, survey, unlink

__all__ = ["ArenaFile", "collect_garbage", "survey", "unlink"]
