# Every option of version 1 of the spec file.
version: 1
processes: 6
reserve: 2GiB
guard: true
buffers:
  replay:
    kind: replay
    capacity: 1000000
    writers: 4
    envs_per_writer: 250
    min_size: 10000
    priority: {alpha: 0.7, beta: 0.5, epsilon: 1e-5}
    pacing: {samples_per_insert: 8, tolerance: 5000.5}
    fields:
      obs: &observation
        fields:
          pixels: {shape: [16, 16], dtype: uint8}
          joints: 12
      after: *observation
      action: {shape: [4], bound: 100.0}
      logits: {shape: [4], dtype: float16, check: false}
      gain: []
      done: {dtype: bool}
    episodes:
      reward: gain
      terminated: done
      truncated: null
      next_of: {after: obs}
      store_once: true
      stack: {obs/pixels: 4}
      pad: zero
      mean_length: 200
  returns:
    kind: batches
    replay: replay
    batch_size: 256
    updates_per_step: 4
    n_step: 3
    gamma: 0.95
    beta: 0.6
  sequences:
    kind: batches
    replay: replay
    batch_size: 32
    length: 80
    burn_in: 40
  rollouts:
    kind: ring
    slots: 6
    envs: 64
    steps: 24
    when_full: drop_oldest
    writers: 2
    fields:
      obs: [64, 24, 98]
  policy:
    kind: weights
    fields:
      w: [256, 98]
      b: 256
