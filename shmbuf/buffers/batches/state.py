"""The double buffer: a packer thread samples the next step while the learner uses the last.

Both are in one process, and share three counters that only grow and each have one writer. The
packer fills a step while ``filled - finished < 2``, and the learner takes one while
``taken < filled``. The learner has finished a step when it asks for the next. Wherever Ctrl-C
strikes, the counters cannot be left in a state in which both sides wait.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.base import BufferState, Side
from shmbuf.buffers.batches.blocks import Blocks
from shmbuf.buffers.batches.filling import UPKEEP_SECONDS, Filler, Source
from shmbuf.buffers.batches.minibatches import Minibatches, StepViews
from shmbuf.buffers.replay.sampler import seeds
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import PeerDied
from shmbuf.format import words
from shmbuf.format.slots import batch_format
from shmbuf.peers.session import Session, closed_error
from shmbuf.spec.specs import BatchSpec, shares_of
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import Mutex

_IDLE_SECONDS = 0.1
# A `for` loop drops a step just after it gets the next one, so the packer waits this long for that
# step's slot. If the slot comes later several times in a row, the packer fills private memory
# instead.
_RELEASE_SECONDS, _MOST_LATE_RELEASES = 0.002, 3


def _run(work: list[Callable[[], None]]) -> None:
    for function in work[:]:
        function()


class BatchesState(BufferState[BatchSpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        form = batch_format(self.spec, self.segment.layout.specs)
        self.sources = [
            Source(ReplayState.of(session, source), self.spec, form)
            for source in shares_of(self.spec)
        ]
        self.filler = Filler(self.spec, form, self.sources)
        self._seed: int | None = None
        self.seeds = seeds(None)
        episodic = any(source.replay.spec.episodes for source in self.sources)
        self._views = StepViews(self.spec, form, self.filler.weighted, episodic)
        self._blocks: Blocks | None = None  # until this process is the learner
        self._being_filled: NDArray[np.uint8] | None = None
        self._late_releases = 0
        # Wakes the packer. It is a SimpleQueue because a weak reference's callback may safely put
        # to one.
        self._news: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._steps: dict[int, Minibatches] = {}  # filled and not yet taken, by number modulo 2
        self._filled = self._taken = self._finished = 0
        self._failure: BaseException | None = None
        self._learner_mutex = Mutex()
        self._packer: threading.Thread | None = None
        self._packing = threading.Lock()
        # Ctrl-C inside `Thread.start` can leave the thread referenced for good, so it refers to the
        # arena only through this list, which closing empties.
        self._packers_work: list[Callable[[], None]] = []
        self._started = False
        self._upkeep = Deadline(0)

    def no_room_message(self, side: Side) -> str:
        return f"another live peer reads {self.key!r}; give each learner a BatchSpec of its own"

    def set_seed(self, seed: int | None) -> None:
        """Seeds the stream of steps that all handles share. The same seed again does nothing."""
        if seed not in (None, self._seed):
            self._seed, self.seeds = seed, seeds(seed)

    def set_beta(self, beta: float | None) -> None:
        # If no source has priorities, trying the first one raises the right error.
        for source in [s for s in self.sources if s.prioritized] or self.sources:
            source.options = source.options_with(beta)

    def close(self, forked: bool) -> None:
        self._packers_work.clear()
        if not forked and self.session.ticket:
            self._wake_packer()
            self.wake("readers")
            for source in self.sources:
                source.replay.wake("readers")
            if self._packer and self._packer is not threading.current_thread():
                self._packer.join()
        self._steps, self._being_filled = {}, None
        if self._blocks:
            self._blocks.close()

    def stats(self) -> dict[str, Any]:
        waiting = self.control[words.WRITTEN] - self.control[words.DELIVERED]
        return {"capacity": 2, "held": min(2, max(0, waiting))}

    def _wake_packer(self) -> None:
        if self._news.empty():
            self._news.put(None)

    def _wait_for_news(self, seconds: float) -> bool:
        """Makes the packer wait to be woken, and returns False if the time ran out first."""
        began = time.monotonic_ns()
        try:
            self._news.get(True, seconds)
        except queue.Empty:
            return False
        finally:
            self.control.add(words.WRITERS_WAITED_NS, time.monotonic_ns() - began)
        return True

    def _pack(self) -> None:
        # A Ctrl-C inside Thread.start can lead to a second thread, which must not pack too.
        if not self._packing.acquire(blocking=False):
            return
        self._packer = threading.current_thread()
        while not self.session.closed:
            if self._failure is not None or self._filled - self._finished >= 2:
                self._wait_for_news(_IDLE_SECONDS)
                continue
            try:
                self._fill()
                self._filled += 1
                self.control.add(words.WRITTEN, 1)
            except Exception as error:
                self._failure = error.with_traceback(None)
            self.wake("readers")

    def _fill(self) -> None:
        """Fills a block. This thread also wraps it as a step, to spare the learner the time."""
        if (block := self._being_filled) is None:
            block = self._being_filled = self._wait_for_block()
        step_ids, sources = self.filler.fill(block, lambda: next(self.seeds))
        self._steps[self._filled % 2] = self._views.step(block, step_ids, sources)
        self._being_filled = None

    def _wait_for_block(self) -> NDArray[np.uint8]:
        """Returns memory that nothing views: a slot, if the learner lets go of one in time."""
        blocks, late = self._blocks, False
        assert blocks
        while not self.session.closed:
            # Empty the queue, or wake-ups would pile up in a packer that never has to wait.
            while not self._news.empty():
                self._news.get()
            # Read the counters before looking for a free slot. In the other order, the learner
            # could free a slot and ask for a step in between, and private memory would be filled
            # for no reason.
            all_taken, awaited = self._taken == self._filled, self._finished == self._filled
            if (block := blocks.take_unviewed()) is not None:
                self._late_releases = self._late_releases + 1 if late else 0
                return block
            keeps_steps = blocks.has_spare or self._late_releases >= _MOST_LATE_RELEASES
            if awaited or (late and keeps_steps):
                return blocks.take_new_spare()
            if all_taken and not late:
                late = not self._wait_for_news(_RELEASE_SECONDS)
            else:
                self._wait_for_news(_IDLE_SECONDS)
        raise closed_error()

    def _start_packer(self) -> None:
        self.serve_as("readers")
        for source in filter(self.filler.has_share, self.sources):
            source.take_sampler_place()
        if self._blocks is None:
            slots = self.layout.regions["slots"]
            self._blocks = Blocks(self.segment.mapping, slots, self._news.put)
        work = self._packers_work
        work[:] = [self._pack]
        threading.Thread(target=_run, args=(work,), name="shmbuf-packer", daemon=True).start()
        self._started = True

    def take(self, deadline: Deadline, copy: bool) -> Minibatches:
        """Waits for the next step."""
        self.check_not_halted()
        if self._upkeep.expired:
            self._upkeep = Deadline(UPKEEP_SECONDS)
            for source in filter(self.filler.has_share, self.sources):
                source.replay.sampler.check_writers()
        while True:
            seen = self.signal("readers")
            with self._learner_mutex:
                self.session.check_open()
                if not self._started:
                    self._start_packer()
                self._finish_step()
                ready = self._taken < self._filled
                if self._failure is not None and (isinstance(self._failure, PeerDied) or not ready):
                    failed = self.filler.drawing_from
                    failure, self._failure = self._failure, None
                    self._wake_packer()
                    if failed is None or self.filler.has_share(failed):
                        raise failure
                if ready:
                    return self._take_filled(copy)
            if deadline.expired:
                reason = self.filler.starved_because or "its slot is still being filled"
                raise self.timed_out(deadline, reason)
            self.wait("readers", seen, deadline.left)

    def _finish_step(self) -> None:
        if self._finished < self._taken:
            self._finished = self._taken
            self._wake_packer()

    def _take_filled(self, copy: bool) -> Minibatches:
        place = self._taken % 2
        if (step := self._steps.get(place)) is None or self._blocks is None:
            raise closed_error()
        if copy:
            step = self._views.step(step.block.copy(), step.whole.step_ids, step.whole.sources)
        step._slot = self._blocks.lend(step.block)
        self._taken += 1
        self._steps.pop(place, None)
        self.control.add(words.DELIVERED, 1)
        if copy:
            self._finish_step()
        self._wake_packer()
        return step
