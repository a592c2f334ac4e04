from collections.abc import Callable, Sequence
from collections.abc import Mapping as _Mapping
from typing import Any, Generic, Self, TypeVar, final

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Buffer, disjoint_base

FORMAT: dict[str, int]
DONE: int
NEEDS_UPKEEP: int
NEEDS_CONVERSION: int
STARVED: int
ALL_BAD: int
OVERTAKEN: int
CORRUPT: int
NO_MEMORY: int
UNFINISHED: int

def load_lz4(path: str, /) -> bool: ...
def decode_entries(
    entries: NDArray[Any], values: NDArray[Any], keys: NDArray[Any], out: NDArray[Any], /
) -> bool: ...
def magnitudes(value: object, count: int, /) -> NDArray[Any] | None: ...
def fork_depth() -> int: ...
def choose_vectors(most: int = ..., /) -> str: ...
def read_event(mapping: Mapping, offset: int, number: int, /) -> tuple[int, ...] | None: ...
def shm_get(key: int, size: int = 0, /) -> int: ...
def shm_stat(segment_id: int, /) -> tuple[int, int]: ...
def shm_remove(segment_id: int, /) -> None: ...

@final
class Mapping:
    def __new__(cls, descriptor: int, size: int, segment_id: int = -1, /) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def advise(self, advice: int, offset: int, size: int, /) -> None: ...
    def fallocate(self, offset: int, size: int, /) -> None: ...
    def overlay_file(self, size: int, /) -> None: ...
    def is_locked(self, byte: int, /) -> bool: ...
    def fileno(self) -> int: ...

@final
class Words:
    def __new__(cls, mapping: Mapping, offset: int, count: int, /) -> Self: ...
    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...
    def add(self, index: int, amount: int, /) -> int: ...
    def compare_exchange(self, index: int, old: int, new: int, /) -> bool: ...
    def wait(self, index: int, seen: int, seconds: float, /) -> int: ...
    def notify(self, index: int, /) -> None: ...

@final
class Gauges:
    def configure(
        self,
        directory: str,
        gauges: list[tuple[str, int, int, int, bool, bool, tuple[tuple[int, str, str], ...]]],
        fixed_bytes: int = 0,
        /,
    ) -> None: ...
    def add_processes(self, pids: list[int], /) -> None: ...
    def read(self, elastic_bytes: int, /) -> list[tuple[str, int, int, bool, bool]]: ...

class Checklist:
    def __new__(cls, checks: list[tuple[int, ...]], /) -> Self: ...
    def find(self, record: Buffer | NDArray[Any], most: int, /) -> list[tuple[int, int, int]]: ...

@final
class Store:
    def __new__(
        cls,
        mapping: Mapping,
        regions: dict[str, Any],
        /,
        *,
        index: int,
        lanes: int,
        envs: int,
        geometry: tuple[int, ...],
        pooled: bool,
        elastic: tuple[int, int, bool, bool] | None,
        row_bytes: int,
        final_bytes: int,
        columns: list[tuple[Any, ...]],
        nesting: tuple[Any, ...],
        row_checks: Checklist,
        final_checks: Checklist,
        borrowed_checks: Checklist,
        borrowed_checks_differ: bool,
        episodic: bool,
        pad_with_zeros: bool,
        priority: tuple[float, float, int, int] | None,
        updates: tuple[int, int, int, list[int | None]] | None,
        ticket: int,
    ) -> Self: ...
    def sample(
        self,
        count: int,
        seed: int,
        options: tuple[Any, ...],
        beta: float | None,
        out: object,
        checked_peers: bool,
        /,
    ) -> tuple[Any, ...] | int: ...
    def fill(
        self,
        segments: NDArray[Any],
        seed: int,
        options: tuple[Any, ...],
        regions: dict[str, Any],
        offsets: list[int],
        step_bytes: int,
        step_ids: NDArray[Any] | None = None,
        /,
    ) -> int: ...
    def fetch(
        self, ids: NDArray[Any], picked: bytes | None, /
    ) -> tuple[dict[str, Any], int] | int: ...
    def become_sampler(self, seat: int, /) -> None: ...
    def choose_episodes(self, seed: int, min_steps: int, /) -> list[tuple[int, int]] | int: ...
    def lane(self, index: int, /) -> tuple[int, ...]: ...
    def locate(self, lane: int, position: int, /) -> tuple[int, int, int, int]: ...
    def read_raw(
        self, lane: int, positions: NDArray[Any], column: int, start: int, out: NDArray[Any], /
    ) -> None: ...
    def totals(self) -> tuple[int, int]: ...
    def reserved(self) -> tuple[int, int]: ...
    def hold_memory(self) -> object: ...
    def restore_lane(
        self,
        index: int,
        oldest: int,
        end: int,
        invalid_gone: int,
        invalid_ever: int,
        synced: int,
        next_final: int,
        /,
    ) -> None: ...
    def scan_ahead(self, most_bytes: int, /) -> int: ...
    def update_priorities(self, ids: object, priorities: object, /) -> int | None: ...
    def read_leaves(self, lane: int, position: int, out: NDArray[Any], /) -> None: ...
    def update(
        self, ids: NDArray[Any], values: tuple[NDArray[Any] | None, ...], /
    ) -> int | None: ...
    def apply_updates(self, lane: int, position: int, rows: NDArray[Any], /) -> None: ...
    def close(self, forked: bool, /) -> None: ...

@final
class MemoryWatch:
    def __new__(
        cls,
        gauges: Gauges,
        stores: tuple[Store, ...],
        ticket: int,
        cushion_bytes: int,
        cushion_share: float,
        may_grow: bool,
        /,
    ) -> Self: ...
    def look(self) -> int: ...
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def wait(self, seen: int, /) -> tuple[Any, ...] | None: ...

@final
class Writer:
    def __new__(cls, store: Store, lane: int, ticket: int, gauges: Gauges = ..., /) -> Self: ...
    def add(
        self, rows: object, valid: object, priorities: object, links: object, single: bool, /
    ) -> tuple[int, int, int] | int: ...
    def convert_with(
        self, to_dict: Callable[[Any], object], to_array: Callable[[Any], object], /
    ) -> None: ...
    def pace(self, samples_per_insert: float, tolerance: float, min_size: float, /) -> None: ...
    def cut(self, with_next: NDArray[Any] = ..., /) -> None: ...
    def release(self) -> None: ...

@disjoint_base
class Adder:
    _writer: Writer | None
    _first_id: int
    _id_step: int
    _id_count: int
    def add(
        self,
        rows: _Mapping[str, Any],
        *,
        valid: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds whole steps, with rows along axis 0: step ``t`` of env ``e`` at ``t * envs + e``."""
    def add_one(
        self,
        row: _Mapping[str, Any],
        *,
        valid: bool = True,
        priority: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one row, whose values have no leading axis."""

_Slot = TypeVar("_Slot", bound=Lease)

@final
class Ring(Generic[_Slot]):
    def __new__(
        cls,
        mapping: Mapping,
        regions: dict[str, Any],
        /,
        *,
        index: int,
        slots: int,
        slot_bytes: int,
        drop_oldest: bool,
        checks: Checklist,
        ticket: int,
        liveness_lock: object,
        slot_type: type[_Slot],
        envs: int = 0,
        env_fields: Sequence[tuple[int, int]] = (),
    ) -> Self: ...
    def write(
        self,
        handle: object,
        views: Sequence[object],
        version: int,
        seconds: float,
        writer_number: int,
        checked_peers: bool,
        /,
    ) -> _Slot | None: ...
    def read(
        self, handle: object, views: Sequence[object], min_version: int, seconds: float, /
    ) -> _Slot | None: ...
    def look(self, slot: int, /) -> tuple[Any, ...]: ...
    def scan_slot(self, slot: int, on_bad: Callable[[], object], /) -> bool: ...
    def close(self, forked: bool, /) -> None: ...

@disjoint_base
class Leaser:
    _bad_streak: int
    def write(self, *, version: int = 0, timeout: float | None = None) -> Any: ...
    def read(self, *, min_version: int = 0, timeout: float | None = None) -> Any: ...
    def _route_writes(self, ring: Ring[Any], views: Sequence[object], writer: int, /) -> None: ...
    def _route_reads(self, ring: Ring[Any], views: Sequence[object], /) -> None: ...

@disjoint_base
class Lease:
    version: int
    @property
    def writer(self) -> int: ...
    @property
    def sequence(self) -> int | None: ...
    @property
    def _handle(self) -> Any: ...
    @property
    def _bad(self) -> bool: ...
    @property
    def _valid(self) -> NDArray[Any] | None: ...
    @property
    def _fields(self) -> dict[str, Any]: ...
    def __getitem__(self, key: str, /) -> Any: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def discard(self) -> None: ...
    def _mask(self) -> bool: ...
    def _put_back(self) -> None: ...
    def _report_again(self) -> None: ...
