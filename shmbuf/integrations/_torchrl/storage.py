"""A replay buffer as a TorchRL storage.

TorchRL picks indices in one call and fetches their rows in another, which is not safe beside
writers that it does not know of. Here shmbuf draws the rows in the first call, and the storage
holds them until the second asks for their ids.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Container, Iterator, Mapping
from pathlib import Path as FilePath
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import Subset
from torchrl.data import ReplayBuffer, Storage  # type: ignore[import-untyped]

from shmbuf import Batch, Replay, ReplaySpec, SchemaError, ShmbufError
from shmbuf.adapter import origin, read_runs
from shmbuf.integrations._internals import check_room_to_copy, finish_draw, held_ids, store_of
from shmbuf.integrations._torchrl import stock_buffers
from shmbuf.integrations._torchrl.checkpoint import Checkpointer, load_records, saved_records
from shmbuf.integrations._torchrl.groups import guess_group_shapes
from shmbuf.integrations._torchrl.order import Path
from shmbuf.integrations.torch import as_tensors

_NO_CAPACITY = 1 << 48  # TorchRL needs a number, and an ensemble sums those of its members
_MOST_DRAWS_HELD = 16
_CPU = torch.device("cpu")


class _Draws(threading.local):
    """For each thread, the indices that a sampler has drawn, with their rows until fetched."""

    def __init__(self) -> None:
        self.held: deque[tuple[torch.Tensor, TensorDict]] = deque(maxlen=_MOST_DRAWS_HELD)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Draws, ()

    def take(self, index: torch.Tensor) -> TensorDict | None:
        """Returns the rows that were drawn for this index, or None.

        An ensemble copies a draw's index, and may ask for it in several parts.
        """
        for place in reversed(range(len(self.held))):
            drawn, rows = self.held[place]
            if index is drawn or (index.ndim and index.equal(drawn[: len(index)])):
                if (count := len(index)) < len(drawn):
                    self.held[place] = drawn[count:], rows[count:]
                    return rows[:count]
                del self.held[place]
                return rows
        return None


class ShmStorage(Storage):  # type: ignore[misc]
    """A replay buffer's rows as TensorDicts, nested as its fields are. Use it with `ShmWriter`.

    An index is a row's id, as in a sample's ``"index"``, and is never used for another row. A
    slice counts the rows now held, oldest first.

    Args:
        replay: The buffer, from `Arena.replay`.

    Raises:
        SchemaError: ``replay`` is something else.
    """

    _default_checkpointer = Checkpointer

    def __init__(self, replay: Replay) -> None:
        if not isinstance(replay, Replay):
            raise SchemaError(f"expected arena.replay(), got {replay!r:.200}")
        super().__init__(_most_rows(replay.spec))
        self.replay = replay
        self._draws = _Draws()
        self._group_shapes = guess_group_shapes(replay.spec)

    def attach(self, buffer: Any) -> None:
        if isinstance(buffer, ReplayBuffer):
            stock_buffers.adapt(buffer)
        super().attach(buffer)

    def _check_samplers(self) -> None:
        for buffer in self._attached_entities:
            if isinstance(buffer, ReplayBuffer) and buffer.initialized:
                stock_buffers.check_sampler(buffer.sampler)

    def __len__(self) -> int:
        return len(self.replay)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    @property
    def _is_full(self) -> bool:
        return bool(len(self) >= self.max_size)

    def _can_sample(self, batch_size: int) -> bool:
        spec = self.replay.spec
        if len(self) < spec.min_size:
            return False
        if spec.pacing is None:
            return True
        arena, key = origin(self.replay)
        counts = arena.stats()[key]
        earned = (counts.written - spec.min_size) * spec.pacing.samples_per_insert
        return counts.read + batch_size <= earned + spec.pacing.tolerance

    def _seeded_replay(self) -> Replay:
        """The handle for one draw, which follows the buffer's ``generator`` if it has one."""
        if (generator := self._rng) is None:
            return self.replay
        seed = torch.randint(1 << 62, (), generator=generator, device=generator.device)
        arena, key = origin(self.replay)
        return arena.replay(key, seed=int(seed))

    def _rand_given_ndim(self, batch_size: int) -> torch.Tensor:
        """What TorchRL's default sampler calls."""
        replay = self._seeded_replay()
        batch = finish_draw(lambda wait: replay.sample(batch_size, uniform=True, timeout=wait))
        self._hold(index := torch.from_numpy(batch.ids), self._tensordict(batch))
        return index

    def _hold(self, index: torch.Tensor, rows: TensorDict) -> None:
        self._draws.held.append((index, rows))

    def _tensordict(self, batch: Batch, unshaped_groups: Container[Path] = ()) -> TensorDict:
        size = batch.ids.shape if batch.mask is None else batch.mask.shape
        rows = _wrapped(batch, torch.Size(size))
        for path, shape in self._group_shapes.items():
            if path not in unshaped_groups and (group := rows.get(path, None)) is not None:
                group.batch_size = (*size, *shape)
        return rows

    def _ids_at(self, places: Any) -> Any:
        """Turns places among the rows now held into ids.

        For a slice that counts from one end, only the rows at that end are listed.
        """
        if isinstance(places, slice) and places.step in (None, 1):
            start, stop = places.start or 0, places.stop
            if start < 0 and (stop is None or stop < 0):
                return held_ids(self.replay, -int(start), newest=True)[places]
            if start >= 0 and stop is not None and stop >= 0:
                return held_ids(self.replay, int(stop))[places]
        return held_ids(self.replay)[places]

    def get(self, index: Any) -> Any:
        if isinstance(index, torch.Tensor) and (drawn := self._draws.take(index)) is not None:
            return drawn
        self._check_samplers()
        if isinstance(index, tuple) and len(index) == 1:
            return self.get(index[0])
        if isinstance(index, str | tuple):
            return self.get(slice(None))[index]
        if isinstance(index, slice) or index is ... or np.asarray(index).dtype == bool:
            ids = self._ids_at(index)
            check_room_to_copy(self.replay, len(ids), stock_buffers.READ_IN_PARTS)
            return self._tensordict(self.replay.get(ids))
        ids = np.asarray(index, None if np.size(index) else np.int64)
        batch = self.replay.get(ids.reshape(-1)) if (ids >= 0).all() else None
        if batch is None or len(batch.ids) < ids.size:
            gone = np.setdiff1d(ids, batch.ids) if batch else ids[ids < 0]
            raise IndexError(
                f"no row has the id {gone[0]}, or it was overwritten. An index is an id from a "
                "sample; take rows by their place with a slice, such as buffer[-10:]"
            )
        return self._tensordict(batch).reshape(ids.shape)

    def __iter__(self) -> Iterator[TensorDict]:
        for run in read_runs(self.replay):
            yield from self._tensordict(self.replay.get(run.ids[run.valid])).unbind(0)

    def as_dataset(self) -> Subset[Any]:
        """Makes a dataset of the rows now held, oldest first.

        Returns:
            The dataset. Reading a row that has since been overwritten raises.
        """
        return Subset(super().as_dataset(), held_ids(self.replay).tolist())

    def contains(self, item: Any) -> Any:
        ids = np.asarray(item)
        found = np.isin(ids, self.replay.get(ids[ids >= 0]).ids)
        return torch.from_numpy(found) if ids.ndim else bool(found)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        refuse_assignment()

    def _bump_mutation_revision(self) -> None:
        """TorchRL calls this after it has written to ``storage[:]``, which here is a copy."""
        refuse_assignment()

    def _empty(self) -> None:
        if len(self):
            remedy = ", with a new store=" if store_of(origin(self.replay)[0]) else ""
            raise ShmbufError(
                f"rows that processes share cannot be emptied; allocate a new arena{remedy}"
            )

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise SchemaError(
            "a copy of a ShmStorage would share its rows. For a separate buffer, allocate another "
            "arena and call load_state_dict(buffer.state_dict()) on a buffer there"
        )

    def loads(self, path: str | FilePath) -> None:
        self.checkpointer.loads(self, path)

    def state_dict(self) -> dict[str, Any]:
        remedy = "Call arena.checkpoint(), or stream the rows to a file with dumps"
        check_room_to_copy(self.replay, len(self), remedy)
        stream = map(bytearray, saved_records(self.replay))
        return {"rows": [torch.frombuffer(record, dtype=torch.uint8) for record in stream]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "rows" not in state_dict:
            raise SchemaError(
                "this state is not a ShmStorage's. Load it into a TorchRL buffer, and pass that "
                "buffer's [:] to this one's extend"
            )
        saved = state_dict["rows"]
        load_records(self.replay, lambda: (record.cpu().numpy().tobytes() for record in saved))


def _wrapped(arrays: Mapping[str, Any], size: torch.Size) -> TensorDict:
    """Makes a TensorDict without its checks of each array, which take longer than the draw."""
    members: dict[Any, Any] = {}
    for name, value in arrays.items():
        if isinstance(value, dict):
            members[name] = _wrapped(value, size)
        elif value.dtype.isbuiltin == 1 and value.flags.carray:
            members[name] = torch.from_numpy(value)
        else:
            members[name] = as_tensors({name: value})[name].contiguous()
    return TensorDict._new_unsafe(members, size, _CPU, non_blocking=False, nested=False)


def refuse_assignment() -> NoReturn:
    raise SchemaError(
        "a ShmStorage's rows cannot be assigned. Add rows with extend, on a buffer that has "
        "writer=ShmWriter(). To change a value, declare its Field with mutable=True and call "
        "replay.update(ids, values)"
    )


def _most_rows(spec: ReplaySpec) -> int:
    if spec.capacity is None:
        return _NO_CAPACITY
    if spec.pooled:
        return -(-spec.capacity // spec.envs_per_writer) * spec.envs_per_writer
    return spec.capacity - spec.capacity % (spec.envs_per_writer * spec.writers)
