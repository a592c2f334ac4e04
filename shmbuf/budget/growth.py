"""The cushion, and how far elastic buffers can be expected to grow under some limits."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple, cast

from shmbuf import _native
from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.format.geometry import BY_CACHED_ROW, BY_ROW
from shmbuf.format.layout import BufferLayout
from shmbuf.format.rows import row_format, worst_log_bytes
from shmbuf.spec.specs import ReplaySpec, least_rows
from shmbuf.support.sizes import Size, parse_size

_FAIRNESS_SHARE = 1 / 40  # as in _native/memory/cushion.h


class Cushion(NamedTuple):
    """The headroom that elastic buffers leave: a size, or a share of the smallest limit."""

    size_bytes: int = 0
    share: float = 0.1
    small_share: float = 0.0  # a larger share, for as long as that is at most 1 GiB

    @classmethod
    def parse(cls, cushion: Size | None) -> Cushion:
        if cushion is None:
            return DEFAULT_CUSHION
        if isinstance(cushion, str) and cushion.rstrip().endswith("%"):
            percent = re.fullmatch(r"\s*(\d{1,2}(\.\d*)?|\.\d+)\s*%\s*", cushion, re.ASCII)
            if percent:
                return cls(0, float(percent[1]) / 100)
            raise SchemaError(
                f"cushion={cushion!r:.100} is not a usable share; pass one from '0%' to "
                "below '100%', such as '10%', or a size, such as '512MiB'"
            )
        if (size := parse_size(cushion, "cushion")) < 1024 and str(cushion).strip() != "0":
            raise SchemaError(
                f"cushion={cushion!r} would be read as bytes; write a share as '10%', a size as "
                "'512MiB', or 0 for none"
            )
        return cls(size, 0.0)

    def under(self, limit: Limit, limits: Iterable[Limit]) -> int:
        """Returns the cushion's size in bytes under ``limit``, which is one of ``limits``."""
        caps = (each.limit_bytes for each in limits if each.kind == "memory")
        is_mount = limit.kind != "memory"
        cap = limit.limit_bytes or 0 if is_mount else min(filter(None, caps), default=0)
        return _native.cushion_bytes(self, cap, is_mount)


# Under a small limit, one ordinary tensor can take 30% of it, faster than a buffer can free memory.
DEFAULT_CUSHION = Cushion(0, 0.1, 0.3)


def growth_within(spare_bytes: int, least_bytes: int) -> int:
    """By how much a buffer grows, with that much headroom beyond the cushion."""
    return max(0, int((spare_bytes - _FAIRNESS_SHARE * least_bytes) / (1 + _FAIRNESS_SHARE)))


def expected_rows(buffer: BufferLayout, grown_bytes: int) -> int:
    """The rows that an elastic buffer has room for once it has grown by that much, uncompressed."""
    geometry, regions, spec = buffer.row_geometry, buffer.regions, cast(ReplaySpec, buffer.spec)
    assert geometry
    growing = (*BY_CACHED_ROW, "cache_blocks") if buffer.cache else (*BY_ROW, "tree", "blocks")
    each = sum(regions[name].size for name in regions.keys() & growing) / geometry.rows
    row, final = worst_log_bytes(row_format(spec.fields, spec.episodes))
    each += row + (final / spec.episodes.mean_length if spec.episodes else 0)
    rows = least_rows(spec) if row else geometry.least_blocks * geometry.block_rows
    index_least, index_most = buffer.index_bytes
    rows += int(max(0, grown_bytes - (index_most - index_least)) / each)
    return (
        geometry.rows
        if buffer.least_bytes + grown_bytes >= buffer.segment_bytes
        else min(rows, geometry.rows)
    )
