"""TorchRL: a replay buffer, a storage and a writer that sample what any process adds."""

from shmbuf.integrations._torchrl.buffer import ShmReplayBuffer
from shmbuf.integrations._torchrl.storage import ShmStorage
from shmbuf.integrations._torchrl.writer import ShmWriter

__all__ = ["ShmReplayBuffer", "ShmStorage", "ShmWriter"]
