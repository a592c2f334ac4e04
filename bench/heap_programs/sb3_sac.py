"""Stable-Baselines3's SAC with two env processes, as its users write it."""

import multiprocessing

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from shmbuf.integrations.sb3 import ShmReplayBuffer

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    torch.set_num_threads(1)
    started_by = {"start_method": multiprocessing.get_start_method()}
    envs = make_vec_env("Pendulum-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=started_by)
    model = SAC("MlpPolicy", envs, replay_buffer_class=ShmReplayBuffer).learn(500)
    print(f"updates {model._n_updates}")
