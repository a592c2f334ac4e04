"""Finds the model that is making or loading a replay buffer, and reads its settings.

SB3 gives a custom buffer neither the model nor its ``n_steps`` and ``gamma``. The model is on the
call stack, and looking there leaves SB3's own classes unchanged.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from shmbuf import BatchSpec, SchemaError
from shmbuf.adapter import real_number, whole_number

# SB3 gives this warning for every custom class, but this one does use n_steps.
warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored because .*\(`ShmReplayBuffer`\)")


def _callers(method: str, variable: str) -> Iterator[Any]:
    """Yields that local variable from each caller with that name, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method:
            yield frame.f_locals.get(variable)


def _model_in(method: str) -> OffPolicyAlgorithm | None:
    models = (each for each in _callers(method, "self") if isinstance(each, OffPolicyAlgorithm))
    return next(models, None)


def model_making_buffer() -> OffPolicyAlgorithm | None:
    return _model_in("_setup_model")


def model_loading_buffer() -> OffPolicyAlgorithm | None:
    return _model_in("load_replay_buffer")


def file_being_saved() -> Any:
    """The file that ``save_replay_buffer`` has opened, or None."""
    return next(_callers("save_to_pkl", "file"), None)


def is_being_loaded(model: OffPolicyAlgorithm | None) -> bool:
    """Whether the model, and so its ``replay_buffer_kwargs``, comes from a file."""
    return model is not None and type(model) in _callers("load", "cls")


def forget_checkpoint(model: OffPolicyAlgorithm | None) -> None:
    """Changes the model's ``resume`` to "latest", in case the model is saved.

    If a saved model named the checkpoint that this run began at, loading it would go back there,
    and discard all the rows that have been added since.
    """
    if model is not None and model.replay_buffer_kwargs.get("resume") is not None:
        model.replay_buffer_kwargs = {**model.replay_buffer_kwargs, "resume": "latest"}


def return_settings(
    model: OffPolicyAlgorithm | None, n_steps: int | None, gamma: float | None
) -> tuple[int, float]:
    """Returns the buffer's ``n_steps`` and ``gamma``: those given, or else the model's."""
    models_steps = getattr(model, "n_steps", 1)
    n_steps = whole_number("n_steps", models_steps if n_steps is None else n_steps)
    if models_steps not in (1, n_steps):
        raise SchemaError(
            f"the model has n_steps={models_steps}, but its replay_buffer_kwargs have "
            f"n_steps={n_steps}; leave it out of replay_buffer_kwargs"
        )
    if gamma is None and model is None and n_steps > 1:
        raise SchemaError(
            f"n_steps={n_steps} needs the discount, and this buffer has no model to take it from; "
            "pass gamma=model.gamma"
        )
    if gamma is None:
        gamma = getattr(model, "gamma", 0.99)
    return BatchSpec("replay", 1, n_step=n_steps).n_step, real_number("gamma", gamma, 0, 1)
