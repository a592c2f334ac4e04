"""Every release's Stable-Baselines3 pickles and TorchRL checkpoints load whole."""

import checkpoints
import numpy as np
import pytest
import torch
from test_golden_files import assert_gives, each

import shmbuf
from shmbuf.integrations.torchrl import ShmReplayBuffer


@pytest.mark.skipif(np.__version__ == "1.26.0", reason="it cannot read NumPy 2's pickles")
@each("checkpoints/sb3_*.pkl")
def test_an_sb3_pickle_gives_its_transitions(path):
    assert_gives(path.with_suffix(".npz"), checkpoints.sb3_contents(path.read_bytes()))


@pytest.mark.parametrize("way", ["loads", "load_state_dict"])
@each("checkpoints/torchrl.npz")
def test_a_torchrl_checkpoint_gives_its_rows(path, way):
    with shmbuf.allocate(None, {"replay": checkpoints.torchrl_spec()}) as arena:
        saved = path.with_suffix("") if way == "loads" else torch.load(path.with_suffix(".pt"))
        getattr(ShmReplayBuffer(arena.replay()), way)(saved)
        assert_gives(path, checkpoints.torchrl_contents(arena))
