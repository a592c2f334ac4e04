"""The two stock layouts. Every field is float32, and ``dones`` is terminated or truncated."""

from __future__ import annotations

from typing import Literal

from shmbuf.errors import SchemaError
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.fields import Field
from shmbuf.spec.options import Episodes, Pacing, Priority
from shmbuf.spec.specs import BatchSpec, ReplaySpec, RingSpec, Spec
from shmbuf.support.arguments import whole_number
from shmbuf.support.sizes import Size


def offpolicy(
    num_envs: int,
    replay_buffer_n: int | None,
    obs_dim: int,
    action_dim: int,
    critic_dim: int,
    batch_size: int,
    updates_per_step: int,
    *,
    writers: int = 1,
    pooled: bool = True,
    min_capacity: int | None = None,
    max_bytes: Size | None = None,
    min_size: int = 1,
    n_step: int = 1,
    gamma: float = 0.99,
    store_once: bool = False,
    mean_length: int = 50,
    priority: Priority | None = None,
    pacing: Pacing | None = None,
    threads: int = 1,
) -> dict[str, Spec]:
    """Makes ready-made specs for an off-policy trainer, such as SAC or TD3.

    A row has the fields ``obs``, ``next_obs``, ``actions``, ``rewards``, ``dones``, ``truncated``,
    ``critic`` and ``next_critic``. All are float32. Set ``dones`` where an episode is either
    terminated or truncated.

    Args:
        num_envs: The number of envs, over all the writers.
        replay_buffer_n: How many steps of each env to hold. None makes the buffer elastic, with no
            capacity.
        obs_dim: The size of an observation.
        action_dim: The size of an action.
        critic_dim: The size of the critic's own observation. With 0, ``critic`` and ``next_critic``
            are left out.
        batch_size: The rows in one minibatch.
        updates_per_step: The minibatches that the learner gets at a time.
        writers: The number of actors. Each has an equal share of the envs.
        pooled: As for `ReplaySpec`.
        min_capacity: As for `ReplaySpec`.
        max_bytes: As for `ReplaySpec`.
        min_size: As for `ReplaySpec`.
        n_step: As for `BatchSpec`.
        gamma: As for `BatchSpec`.
        store_once: As for `Episodes`.
        mean_length: As for `Episodes`.
        priority: As for `ReplaySpec`.
        pacing: As for `ReplaySpec`.
        threads: As for `BatchSpec`.

    Returns:
        A `ReplaySpec` under the key ``"replay"``, and a `BatchSpec` under ``"batches"``.

    Raises:
        SchemaError: An argument is invalid, or ``num_envs`` is not a multiple of ``writers``.
    """
    num_envs, writers = whole_number("num_envs", num_envs), whole_number("writers", writers)
    if num_envs % writers:
        raise SchemaError(f"num_envs={num_envs} must divide evenly among writers={writers}")
    obs = Field(whole_number("obs_dim", obs_dim))
    fields = {"obs": obs, "next_obs": obs, "actions": Field(whole_number("action_dim", action_dim))}
    fields |= dict.fromkeys(("rewards", "dones", "truncated"), Field())
    if whole_number("critic_dim", critic_dim, 0):
        fields |= dict.fromkeys(("critic", "next_critic"), Field(critic_dim))
    replay = ReplaySpec(
        fields,
        None
        if replay_buffer_n is None
        else whole_number("replay_buffer_n", replay_buffer_n) * num_envs,
        writers=writers,
        envs_per_writer=num_envs // writers,
        min_size=min_size,
        episodes=Episodes(
            reward="rewards", terminated="dones", store_once=store_once, mean_length=mean_length
        ),
        priority=priority,
        pacing=pacing,
        pooled=pooled,
        min_capacity=min_capacity,
        max_bytes=max_bytes,
    )
    batches = BatchSpec(
        "replay", batch_size, updates_per_step, n_step=n_step, gamma=gamma, threads=threads
    )
    return checked_specs({"replay": replay, "batches": batches})


def appo(
    num_envs: int,
    steps_per_env: int,
    obs_dim: int,
    action_dim: int,
    critic_dim: int,
    num_slots: int = 4,
    *,
    writers: int = 1,
    when_full: Literal["block", "drop_oldest"] = "block",
    on_bad: Literal["drop", "mask"] = "drop",
) -> dict[str, Spec]:
    """Makes ready-made specs for an asynchronous on-policy trainer, such as APPO or IMPALA.

    A rollout has the fields ``obs``, ``critic``, ``actions``, ``log_probs``, ``rewards``, ``dones``
    and ``truncated``, shaped ``(num_envs, steps_per_env, ...)``. It also has ``last_obs`` and
    ``last_critic``, shaped ``(num_envs, ...)``. All are float32.

    Args:
        num_envs: The number of envs in one rollout.
        steps_per_env: The number of steps in one rollout.
        obs_dim: The size of an observation.
        action_dim: The size of an action.
        critic_dim: The size of the critic's own observation. With 0, ``critic`` and ``last_critic``
            are left out.
        num_slots: How many rollouts the ring has room for.
        writers: As for `RingSpec`.
        when_full: As for `RingSpec`.
        on_bad: As for `RingSpec`.

    Returns:
        A `RingSpec` under the key ``"rollouts"``.

    Raises:
        SchemaError: An argument is invalid.
    """
    envs, steps = whole_number("num_envs", num_envs), whole_number("steps_per_env", steps_per_env)
    observed = {"obs": whole_number("obs_dim", obs_dim)}
    if whole_number("critic_dim", critic_dim, 0):
        observed["critic"] = critic_dim
    fields = {name: Field((envs, steps, size)) for name, size in observed.items()}
    fields["actions"] = Field((envs, steps, whole_number("action_dim", action_dim)))
    fields |= dict.fromkeys(("log_probs", "rewards", "dones", "truncated"), Field((envs, steps)))
    fields |= {f"last_{name}": Field((envs, size)) for name, size in observed.items()}
    slots = whole_number("num_slots", num_slots)
    ring = RingSpec(
        fields, slots, envs=envs, steps=steps, when_full=when_full, writers=writers, on_bad=on_bad
    )
    return {"rollouts": ring}
