"""Small TorchRL batches whose rows can be told by their observations, and buffers for them."""

import contextlib

import torch
from tensordict import TensorDict

import shmbuf
from shmbuf import Episodes, ReplaySpec
from shmbuf.integrations.torchrl import ShmReplayBuffer

EPISODES = Episodes(reward="next/reward", terminated="next/terminated", truncated="next/done")


def steps(count=20, episode=5, first=0):
    """Observations count up from ``first``, and every reward is 1."""
    obs = torch.arange(count + 1.0)[:, None] + first
    done = (torch.arange(count) % episode == episode - 1)[:, None]
    later = {"observation": obs[1:], "reward": torch.ones(count, 1), "done": done}
    later["terminated"] = done.clone()
    return TensorDict({"observation": obs[:-1].clone(), "next": later}, [count])


def seen(data):
    return data["observation"][..., 0].long().tolist()


class Buffers(contextlib.ExitStack):
    """Makes buffers, each in an arena that lasts as long as this does."""

    def replay(self, like, capacity=120, **spec):
        fields = shmbuf.fields_like(like.reshape(-1)[0].exclude("td_error"))
        spec = ReplaySpec(fields, capacity, **{"episodes": EPISODES, **spec})
        return self.enter_context(shmbuf.allocate(None, {"replay": spec})).replay(seed=0)

    def holding(self, data, options=(), **spec):
        buffer = ShmReplayBuffer(self.replay(data, **spec), **dict(options))
        buffer.extend(data.clone())
        return buffer
