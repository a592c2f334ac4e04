"""An arena in a forked child, which holds none of its memory until the child first uses it."""

from __future__ import annotations

import contextlib
import io
import os

from shmbuf.errors import Closed, CorruptSegment, NotFound, PeerDied, ShmbufError
from shmbuf.format.header import read_header
from shmbuf.memory.names import OutOfReach
from shmbuf.memory.segment import Segment, map_arena


class InheritedSegment:
    """Lets go of the parent's segment, and keeps what is needed to map the arena again."""

    def __init__(self, segment: Segment, parent: int) -> None:
        self._address, self._header, self._layout = segment.address, segment.header, segment.layout
        self._parent, self._parents_descriptor = parent, segment.descriptor
        # Dropping the reference would not unmap it. The frames of the parent's other threads still
        # refer to it, and the child never frees those.
        self._vacated = segment.mapping
        self._vacated.vacate()

    def open(self) -> Segment:
        """Maps the arena. Raises `Closed` or `PeerDied` if it is gone."""
        try:
            with self._address.opened(other_users=True) as descriptor:
                return self._map(descriptor)
        except (NotFound, CorruptSegment) as error:
            problem = error if isinstance(error, OutOfReach) else None
        # An arena outlives its name, which `unlink` or logind may have removed.
        path = f"/proc/{self._parent}/fd/{self._parents_descriptor}"
        with contextlib.suppress(
            FileNotFoundError, ProcessLookupError, PermissionError, NotFound, CorruptSegment
        ):
            if os.path.isfile(path):
                with io.FileIO(path, "r+") as file:
                    return self._map(file.fileno())
        raise problem or self._gone()

    def _map(self, descriptor: int) -> Segment:
        header = self._header
        is_whole = os.fstat(descriptor).st_size == header.segment_bytes
        if not (is_whole and read_header(descriptor).uuid == header.uuid):
            raise NotFound("this is another arena")
        mapping = map_arena(self._address, descriptor, header, self._vacated)
        return Segment(self._address, mapping, header, self._layout)

    def _gone(self) -> ShmbufError:
        arena = f"arena {self._address.name!r}"
        if os.path.exists(f"/proc/{self._parent}/exe"):  # which a zombie does not have
            return Closed(
                f"the owner of {arena} closed it before this forked process first used it"
            )
        return PeerDied(
            f"{arena} is gone, and so is the process that this one was forked from. A program "
            "that daemonizes must allocate after its last fork"
        )
