"""Stable-Baselines3: a replay buffer whose memory is checked and reserved before it is used."""

from shmbuf.integrations._sb3.buffer import ShmReplayBuffer
from shmbuf.integrations._sb3.pickling import _loaded, _Loader

__all__ = ["ShmReplayBuffer"]

# Saved models and buffers name these three by this module.
for _named in (ShmReplayBuffer, _Loader, _loaded):
    _named.__module__ = __name__
