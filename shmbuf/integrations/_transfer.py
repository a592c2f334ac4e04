"""Moves a slot's block of memory to a torch device in one copy."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shmbuf import ShmbufError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PINNED_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _mapping_under(block: NDArray[np.uint8]) -> object:
    """The shared memory that the block is a view of, or None if it is in private memory."""
    owner: object = block
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


class Transfers:
    """One process's copies out of one buffer. Closing the arena ends them and unpins its slots."""

    def __init__(self) -> None:
        # A pinned slot must stay mapped. Holding its block instead would keep it from being reused.
        self._pinned: dict[int, object] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # Each copy holds its block, so that a double buffer does not refill it meanwhile.
        self._in_flight: list[tuple[torch.cuda.Event, NDArray[np.uint8]]] = []
        self._mutex = threading.RLock()

    def start(self, block: NDArray[np.uint8], device: torch.device) -> torch.Tensor:
        """The block on the device, for the current stream. It must not change until `finish`."""
        source = torch.from_numpy(block)
        # Private memory may be used only once, and is not worth pinning.
        if device.type != "cuda" or (mapping := _mapping_under(block)) is None:
            return source.to(device)
        with self._mutex, torch.cuda.device(device):
            self._pin(block, mapping)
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

    def _pin(self, block: NDArray[np.uint8], mapping: object) -> None:
        if (start := address(block)) in self._pinned:
            return
        if status := int(_runtime().cudaHostRegister(start, block.nbytes, _PINNED_FOR_EVERY_GPU)):
            _clear_pending_error()
            raise ShmbufError(
                f"cudaHostRegister could not pin a slot of {block.nbytes:,} bytes (CUDA error "
                f"{status}). Keep the arena on a tmpfs such as /dev/shm, or do without pinning: "
                "take tensors on the CPU, and call .to(device) on them"
            )
        self._pinned[start] = mapping

    def close(self, forked: bool) -> None:
        if forked:
            return
        # After a CUDA failure these fail too, and must not keep the arena from closing.
        with contextlib.suppress(RuntimeError):
            self.finish()
        for start in self._pinned:
            if int(_runtime().cudaHostUnregister(start)):
                _clear_pending_error()
        self._pinned.clear()


def _clear_pending_error() -> None:
    """CUDA keeps a failed call's error for this thread, and torch would blame its next kernel.

    Torch does not expose cudaGetLastError, but calls it after each launch, so launch one.
    """
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
