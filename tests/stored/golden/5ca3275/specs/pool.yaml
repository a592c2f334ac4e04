offpolicy:
  {num_envs: 8, replay_buffer_n: 1k, obs_dim: 5, action_dim: 2, critic_dim: 3, batch_size: 4,
   updates_per_step: 2, writers: 2, pooled: yes, store_once: true, threads: 2}
