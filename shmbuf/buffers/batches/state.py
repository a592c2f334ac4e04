"""The double buffer: a packer thread samples into one slot while the learner uses the other.

Both are in one process, so the hand-over is three counters that only grow, each with one writer:
the packer fills slot ``filled % 2`` while ``filled - released < 2``, and the learner takes slot
``taken % 2`` while ``taken < filled``. No interrupt can leave those in a state that blocks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers.base import BufferState, Side
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.batches.filling import Filler, Source
from shmbuf.buffers.batches.minibatches import Minibatches
from shmbuf.buffers.replay.sampler import seeds
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.values import field_view
from shmbuf.errors import PeerDied
from shmbuf.format import words
from shmbuf.format.batch_slots import batch_format
from shmbuf.format.regions import Region
from shmbuf.peers.session import Session
from shmbuf.spec.fields import nest
from shmbuf.spec.specs import BatchSpec, shares_of
from shmbuf.support.deadline import Deadline

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _run(work: list[Callable[[], None]]) -> None:
    for function in work[:]:
        function()


class BatchesState(BufferState[BatchSpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        self.form = form = batch_format(self.spec, self.segment.layout.specs)
        self.sources = [
            Source(ReplayState.of(session, source), self.spec, form)
            for source in shares_of(self.spec)
        ]
        self.filler = Filler(self.spec, form, self.sources)
        self.seeds = seeds(None)
        slots = self.layout.regions["slots"]
        self._blocks = self.segment.array(slots).reshape(2, -1)
        self._regions = [
            {name: Region(start + at, size) for name, (at, size) in form.regions.items()}
            for start in (slots.offset, slots.offset + form.slot_bytes)
        ]
        self._slots = [self._views(block) for block in self._blocks]
        self._steps: dict[int, Minibatches] = {}
        self._filled = self._taken = self._released = 0
        self._failure: BaseException | None = None
        self._learner_mutex = threading.Lock()
        self._packer: threading.Thread | None = None
        self._packing = threading.Lock()
        # Ctrl-C inside `Thread.start` can leave the thread referenced for good, so it refers to the
        # arena only through this list, which closing empties.
        self._packers_work: list[Callable[[], None]] = []
        self._started = False
        self._upkeep = Deadline(0)

    def no_room_message(self, side: Side) -> str:
        return f"another live peer reads {self.key!r}; give each learner a BatchSpec of its own"

    def set_beta(self, beta: float | None) -> None:
        # If no source has priorities, the first one says so.
        for source in [s for s in self.sources if s.prioritized] or self.sources:
            source.options = source.options_with(beta)

    def close(self, forked: bool) -> None:
        self._packers_work.clear()
        if not forked and self.session.ticket:
            self.wake("writers")
            self.wake("readers")
            for source in self.sources:
                source.replay.wake("readers")
            if self._packer and self._packer is not threading.current_thread():
                self._packer.join()

    def stats(self) -> dict[str, Any]:
        waiting = self.control[words.WRITTEN] - self.control[words.DELIVERED]
        return {"capacity": 2, "held": min(2, max(0, waiting))}

    def _views(self, block: NDArray[np.uint8]) -> Batch:
        form = self.form
        episodic = any(source.replay.spec.episodes for source in self.sources)

        def part(name: str, dtype: str) -> NDArray[Any]:
            offset, size = form.regions[name]
            return block[offset : offset + size].view(dtype)

        leading = (form.rows, form.steps_per_row) if self.spec.length else (form.rows,)
        records = part("steps", "uint8").reshape(*leading, form.step_bytes)
        fields = nest(
            (path, field_view(records, form.offsets[path], field))
            for path, field in form.fields.items()
        )
        return Batch(
            fields,
            part("ids", "int64"),
            part("weights", "float32") if self.filler.weighted else None,
            part("discounts", "float32") if episodic and not self.spec.length else None,
            part("mask", "bool").reshape(leading) if self.spec.length else None,
        )

    def _pack(self) -> None:
        # A Ctrl-C inside Thread.start can lead to a second thread, which must not pack too.
        if not self._packing.acquire(blocking=False):
            return
        self._packer = threading.current_thread()
        while not self.session.closed:
            seen = self.signal("writers")
            if self._failure is not None or self._filled - self._released >= 2:
                self.wait("writers", seen, 1.0)
                continue
            try:
                self._steps[self._filled % 2] = self._fill(self._filled % 2)
                self._filled += 1
                self.control.add(words.WRITTEN, 1)
            except Exception as error:
                self._failure = error.with_traceback(None)
            self.wake("readers")

    def _fill(self, index: int) -> Minibatches:
        """Fills a slot, and wraps it as a step in this thread too, to spare the learner the time.

        The ids are copied through a bytearray, since NumPy's own copy would release the GIL.
        """
        slot = self._slots[index]
        private = self.filler.fill(self._regions[index], slot.weights, lambda: next(self.seeds))
        ids = np.frombuffer(bytearray(slot.ids.data), np.int64)
        extras = slot.weights, slot.discounts, slot.mask, *private
        whole = Batch(dict(slot), ids, *extras)
        return Minibatches(self._blocks[index], whole, self.spec.batch_size)

    def _start_packer(self) -> None:
        self.serve_as("readers")
        for source in filter(self.filler.has_share, self.sources):
            source.take_sampler_place()
        work = self._packers_work
        work[:] = [self._pack]
        threading.Thread(target=_run, args=(work,), name="shmbuf-packer", daemon=True).start()
        self._started = True

    def take(self, deadline: Deadline, copy: bool) -> Minibatches:
        """Ends the lease on the last step, and waits for the next."""
        self.check_not_halted()
        if self._upkeep.expired:
            self._upkeep = Deadline(0.1)
            for source in filter(self.filler.has_share, self.sources):
                source.replay.sampler.check_writers()
        while True:
            seen = self.signal("readers")
            with self._learner_mutex:
                self.session.check_open()
                if not self._started:
                    self._start_packer()
                self._release()
                ready = self._taken < self._filled
                if self._failure is not None and (isinstance(self._failure, PeerDied) or not ready):
                    failed = self.filler.drawing_from
                    failure, self._failure = self._failure, None
                    self.wake("writers")
                    if failed is None or self.filler.has_share(failed):
                        raise failure
                if ready:
                    return self._take_filled(copy)
            if deadline.expired:
                reason = self.filler.starved_because or "its slot is still being filled"
                raise self.timed_out(deadline, reason)
            self.wait("readers", seen, deadline.left)

    def _release(self) -> None:
        if self._released < self._taken:
            self._released = self._taken
            self.wake("writers")

    def _take_filled(self, copy: bool) -> Minibatches:
        step = self._steps[self._taken % 2]
        if copy:
            own, whole = step.whole, self._views(block := step.block.copy())
            whole.ids, whole.step_ids, whole.sources = own.ids, own.step_ids, own.sources
            step = Minibatches(block, whole, self.spec.batch_size)
        self._taken += 1
        self.control.add(words.DELIVERED, 1)
        if copy:
            self._release()
        return step
