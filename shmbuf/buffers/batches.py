"""The double buffer: a packer thread samples into one slot while the learner uses the other.

Both are in one process, so the hand-over is three counters that only grow, each with one writer:
the packer fills slot ``filled % 2`` while ``filled - released < 2``, and the learner takes slot
``taken % 2`` while ``taken < filled``. No interrupt can leave those in a state that blocks.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from shmbuf import _native
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.end import End, FindingHook, Handle, Side
from shmbuf.buffers.replay.sampler import seeds
from shmbuf.buffers.replay.state import ReplayEnd
from shmbuf.buffers.values import field_view
from shmbuf.errors import PeerDied, SchemaError
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.link import Link
from shmbuf.segment.member import Member
from shmbuf.spec.fields import leaves, nest
from shmbuf.spec.layout import Region, batch_format
from shmbuf.spec.specs import BatchSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Minibatches(Sequence[Batch]):
    """The minibatches of one slot. Their fields may be strided.

    ``whole`` is all of them as one batch, and ``block`` the bytes that its arrays are views of,
    so that one copy moves everything to a device. Only ``ids`` are copies.
    """

    def __init__(self, block: NDArray[np.uint8], whole: Batch, batch_size: int) -> None:
        self.block = block
        self.whole = whole
        self._batch_size = batch_size
        self._arrays = list(leaves(whole))

    def __len__(self) -> int:
        return len(self.whole.ids) // self._batch_size

    def __repr__(self) -> str:
        return f"<shmbuf.Minibatches: {len(self)} of {self._batch_size:,} rows>"

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, str):
            raise SchemaError(
                f"a step is a sequence of minibatches: loop over it, or use step.whole[{index!r}]"
            )
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start = range(len(self))[index] * self._batch_size
        rows, whole = slice(start, start + self._batch_size), self.whole
        extras: list[Any] = [
            None if array is None else array[rows]
            for array in (whole.ids, whole.weights, whole.discounts, whole.mask)
        ]
        return Batch(nest((path, array[rows]) for path, array in self._arrays), *extras)


class BatchesEnd(End[BatchSpec]):
    def __init__(self, member: Member, key: str) -> None:
        super().__init__(member, key)
        self.replay = ReplayEnd.of(member, self.spec.replay)
        self.form = batch_format(self.spec, self.replay.storage.form)
        self.set_beta(self.spec.beta)
        self.seeds = seeds(None)
        self._blocks = self.segment.array(self.layout.regions["slots"]).reshape(2, -1)
        self._slots = [self._views(block) for block in self._blocks]
        self._steps: dict[int, Minibatches] = {}
        self._filled = self._taken = self._released = 0
        self._failure: BaseException | None = None
        self._unmet = "its slot is still being filled"
        self._learner_mutex = threading.Lock()
        self._packer: threading.Thread | None = None
        self._packing = threading.Lock()
        self._started = False
        self._upkeep = Deadline(0)

    def no_seat_message(self, side: Side) -> str:
        return f"another live peer reads {self.key!r}; give each learner a BatchSpec of its own"

    def set_beta(self, beta: float | None) -> None:
        spec = self.spec
        self.options = self.replay.sampler.options(
            spec.n_step, spec.gamma, beta, spec.length, spec.burn_in
        )

    def close(self, forked: bool) -> None:
        if not forked:
            self.wake("writers")
            self.wake("readers")
            self.replay.wake("readers")
            if self._packer and self._packer is not threading.current_thread():
                self._packer.join()

    def _views(self, block: NDArray[np.uint8]) -> Batch:
        form, spec = self.form, self.replay.spec

        def part(name: str, dtype: str) -> NDArray[Any]:
            offset, size = form.regions[name]
            return block[offset : offset + size].view(dtype)

        leading = (form.rows, form.steps_per_row) if self.spec.length else (form.rows,)
        records = part("steps", "uint8").reshape(*leading, form.step_bytes)
        fields = nest(
            (column.path, field_view(records, form.offsets[number], column.sampled))
            for number, column in enumerate(self.replay.storage.form.columns)
        )
        return Batch(
            fields,
            part("ids", "int64"),
            part("weights", "float32") if spec.priority else None,
            part("discounts", "float32") if spec.episodes and not self.spec.length else None,
            part("mask", "bool").reshape(leading) if self.spec.length else None,
        )

    def _pack(self) -> None:
        # A Ctrl-C inside Thread.start can lead to a second thread, which must not pack too.
        if not self._packing.acquire(blocking=False):
            return
        self._packer = threading.current_thread()
        while not self.member.closed:
            seen = self.signal("writers")
            if self._failure is not None or self._filled - self._released >= 2:
                self.wait("writers", seen, 1.0)
                continue
            try:
                self.replay.sampler.draw(
                    self._fill, self.form.rows, Deadline(None), self._note_starved
                )
                self._steps[self._filled % 2] = self._step_of(self._filled % 2)
                self._filled += 1
                self.control.add(_native.WRITTEN, 1)
            except Exception as error:
                self._failure = error.with_traceback(None)
            self.wake("readers")

    def _fill(self) -> tuple[()] | int:
        self._unmet = "its slot is still being filled"
        form = self.form
        start = self.layout.regions["slots"].offset + self._filled % 2 * form.slot_bytes
        regions = {name: Region(start + at, size) for name, (at, size) in form.regions.items()}
        offsets = [form.offsets[number] for number in range(len(form.offsets))]
        outcome = self.replay.storage.native.fill(
            form.rows,
            self.spec.batch_size,
            next(self.seeds),
            self.options,
            regions,
            offsets,
            form.step_bytes,
        )
        return outcome or ()

    def _step_of(self, index: int) -> Minibatches:
        """Made by the packer, off the learner's time. NumPy's own copy would give up the GIL."""
        slot = self._slots[index]
        ids = np.frombuffer(bytearray(slot.ids.data), np.int64)
        whole = Batch(dict(slot), ids, slot.weights, slot.discounts, slot.mask)
        return Minibatches(self._blocks[index], whole, self.spec.batch_size)

    def _note_starved(self, unmet: str) -> None:
        self._unmet = f"{self.spec.replay!r} cannot be sampled: {unmet}"

    def _start_packer(self) -> None:
        self.serve_as("readers")
        if self.replay.spec.priority:
            self.replay.sampler.own_priorities()
        threading.Thread(target=self._pack, name="shmbuf-packer", daemon=True).start()
        self._started = True

    def take(self, deadline: Deadline, copy: bool) -> Minibatches:
        """Ends the lease on the last step, and waits for the next."""
        self.check_not_halted()
        if self._upkeep.expired:
            self._upkeep = Deadline(0.1)
            self.replay.sampler.check_writers()
        while True:
            seen = self.signal("readers")
            with self._learner_mutex:
                self.member.check_open()
                if not self._started:
                    self._start_packer()
                self._release()
                ready = self._taken < self._filled
                if self._failure is not None and (isinstance(self._failure, PeerDied) or not ready):
                    failure, self._failure = self._failure, None
                    self.wake("writers")
                    raise failure
                if ready:
                    return self._take_filled(copy)
            if deadline.expired:
                raise self.timed_out(deadline, self._unmet)
            self.wait("readers", seen, deadline.left)

    def _release(self) -> None:
        if self._released < self._taken:
            self._released = self._taken
            self.wake("writers")

    def _take_filled(self, copy: bool) -> Minibatches:
        step = self._steps[self._taken % 2]
        if copy:
            ids, whole = step.whole.ids, self._views(block := step.block.copy())
            whole.ids = ids
            step = Minibatches(block, whole, self.spec.batch_size)
        self._taken += 1
        self.control.add(_native.DELIVERED, 1)
        if copy:
            self._release()
        return step


class Batches(Handle, Iterator[Minibatches]):
    """The steps of a double buffer, without end, from `Arena.batches`.

    A step is valid until the next is asked for. After `Timeout` or `PeerDied`, iterate again.
    """

    def __init__(
        self, link: Link, key: str, on_finding: FindingHook, timeout: float | None, copy: bool
    ) -> None:
        super().__init__(link, key, on_finding)
        self._timeout = timeout
        self._copy = copy

    def _arguments(self) -> tuple[Any, ...]:
        return self._timeout, self._copy

    def _end(self) -> BatchesEnd:
        return BatchesEnd.of(self._link.member(), self._key)

    @property
    def spec(self) -> BatchSpec:
        return self._end().spec

    @property
    def beta(self) -> float | None:
        """The exponent of the importance weights, for slots that are filled from now on."""
        end = self._end()
        return end.options.beta if end.replay.spec.priority else None

    @beta.setter
    def beta(self, beta: float) -> None:
        self._end().set_beta(beta)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Minibatches:
        end = self._end()
        try:
            return end.take(Deadline(self._timeout), self._copy)
        finally:
            self._on_finding(end.member)
