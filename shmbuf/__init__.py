"""Shared memory for async actor-learner RL trainers."""

from shmbuf.errors import *  # noqa: F403
from shmbuf.spec import *  # noqa: F403
