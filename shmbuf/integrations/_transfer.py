"""Moves a slot's block of memory to a torch device in one copy."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shmbuf import Batches, Minibatches, ShmbufError, Slot
from shmbuf.integrations._internals import map_slots, slot_number

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PINNED_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Transfers:
    """One process's copies out of one buffer. Closing the arena ends them and unpins its slots."""

    def __init__(self) -> None:
        self._pinned: NDArray[np.uint8] | None = None  # all the slots
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # Each copy holds its block, so that a double buffer does not refill it meanwhile.
        self._in_flight: list[tuple[torch.cuda.Event, NDArray[np.uint8]]] = []
        self._mutex = threading.RLock()

    def pin(self, source: Batches | Slot, device: torch.device) -> None:
        """Pins all of the buffer's slots as one range, since CUDA cannot pin a page twice."""
        if device.type != "cuda" or self._pinned is not None:
            return
        with self._mutex, torch.cuda.device(device):
            if self._pinned is not None or (slots := map_slots(source)) is None:
                return
            register = _runtime().cudaHostRegister
            if status := int(register(address(slots), slots.nbytes, _PINNED_FOR_EVERY_GPU)):
                _clear_pending_error()
                raise ShmbufError(
                    f"cudaHostRegister could not pin the slots' {slots.nbytes:,} bytes (CUDA error "
                    f"{status}). Keep the arena on a tmpfs such as /dev/shm, or do without "
                    "pinning: take tensors on the CPU, and call .to(device) on them"
                )
            self._pinned = slots

    def start(
        self, owner: Minibatches | Slot, block: NDArray[np.uint8], device: torch.device
    ) -> torch.Tensor:
        """Starts to copy the block to the device, and returns a tensor for the current stream.

        The block must not change until `finish`.
        """
        if device.type != "cuda" or self._pinned is None or (slot := slot_number(owner)) is None:
            return torch.from_numpy(block).to(device)
        source = torch.from_numpy(self._pinned[slot])
        with self._mutex, torch.cuda.device(device):
            # On a stream of its own, the copy does not queue behind the last step's updates.
            user = torch.cuda.current_stream()
            if user.device not in self._streams:
                self._streams[user.device] = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            stream = self._streams[user.device]
            with torch.cuda.stream(stream):
                try:
                    target = source.to(user.device, non_blocking=True)
                finally:
                    self._in_flight.append((done := stream.record_event(), block))
            user.wait_event(done)
            target.record_stream(user)  # or its memory could be reused while updates still read it
        return target

    def finish(self) -> None:
        """Waits until no copy reads shared memory."""
        with self._mutex:
            for done, _ in self._in_flight:
                done.synchronize()
            self._in_flight.clear()

    def close(self, forked: bool) -> None:
        if not forked and self._pinned is not None:
            # After a CUDA failure these fail too, and must not keep the arena from closing.
            with contextlib.suppress(RuntimeError):
                self.finish()
            if int(_runtime().cudaHostUnregister(address(self._pinned))):
                _clear_pending_error()
        self._pinned = None


def _clear_pending_error() -> None:
    """CUDA keeps a failed call's error for this thread, and torch would blame its next kernel.

    Torch does not expose cudaGetLastError, but calls it after each launch, so launch one.
    """
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
