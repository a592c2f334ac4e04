appo: {<<: &task {num_envs: 8, obs_dim: 5, action_dim: 2, critic_dim: 0}, steps_per_env: 4}
offpolicy: {<<: *task, replay_buffer_n: 9, batch_size: 3, updates_per_step: 1, writers: 2}
