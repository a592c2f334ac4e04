"""The replay buffer. `storage` alone knows where its rows lie."""

from shmbuf.buffers.replay.handle import Replay

__all__ = ["Replay"]
