"""A robot learns from pixels, with more data than memory: python examples/robot.py

Two noisy cameras show a gripper and its goal. The policy predicts chunks of actions. It learns from
demonstrations, mixed with its own episodes, whose actions a teacher corrects (DAgger). The policy
is linear, so that this needs only NumPy.

No buffer has a size. Run it with SHMBUF_MEMORY_LIMIT=128MiB, and most rows are sampled from disk.
Send it SIGTERM, and it makes a checkpoint. Run it again, and it goes on from there.
"""

import argparse
import contextlib
import multiprocessing
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

import shmbuf
from shmbuf import Field, ReplaySpec

CAMERAS = {"top": [0, 1], "front": [0, 2]}  # the two axes that each one sees
PIXELS, PATCH, ENVS, EPISODE_STEPS, CHUNK = 64, 8, 8, 16, 4
FEATURES = len(CAMERAS) * 3 * (PIXELS // PATCH) ** 2
DEMO_ROWS, BATCH_SIZE, LEARNING_RATE, TARGET_SUCCESS = 2048, 32, 1.0, 0.75
FIELDS = {
    "obs": {camera: Field((3, PIXELS, PIXELS), "uint8") for camera in CAMERAS},
    "action": Field(3),
    "truncated": Field(dtype="bool"),
}
COMMON = {"envs_per_writer": ENVS, "episodes": shmbuf.Episodes(reward=None, terminated=None)}
PACING = shmbuf.Pacing(samples_per_insert=3, tolerance=1000)  # one update for each step of the envs
SPECS = {
    "demos": ReplaySpec(FIELDS, **COMMON),
    "online": ReplaySpec(FIELDS, pacing=PACING, **COMMON),
    "batches": shmbuf.BatchSpec(
        {"demos": 0.25, "online": 0.75}, BATCH_SIZE, n_step=CHUNK, along=["action"]
    ),
    "policy": shmbuf.WeightsSpec({"matrix": Field((FEATURES, CHUNK * 3))}),
}


def photograph(goal, gripper, rng):
    """Each camera's images, in which the goal is a red square and the gripper a green one."""
    images = {}
    for camera, axes in CAMERAS.items():
        images[camera] = rng.integers(32, size=(ENVS, 3, PIXELS, PIXELS), dtype=np.uint8)
        for colour, place in enumerate([goal, gripper]):
            near = abs(np.linspace(-4 / 3, 4 / 3, PIXELS) - place[:, axes, None]) < 1 / 3
            images[camera][:, colour][near[:, 0, :, None] & near[:, 1, None, :]] += 200
    return images


def features(obs):
    """The mean brightness of each patch, less that of the noise."""
    pixels = np.concatenate([obs[camera] for camera in CAMERAS], axis=1)
    strips = pixels.reshape(len(pixels), -1, PATCH, PIXELS).sum(2, dtype=np.float32)
    return (strips.reshape(len(pixels), FEATURES, PATCH).mean(2) / PATCH - 15.5) / 255


def play(matrix, rng, replay=None):
    """Returns which envs succeed in one episode. With no policy, the teacher plays it."""
    goal, gripper = rng.uniform(-1, 1, (2, ENVS, 3))
    for t in range(EPISODE_STEPS):
        obs, taught = photograph(goal, gripper, rng), (goal - gripper) / 4
        if replay is not None:
            truncated = np.full(ENVS, t == EPISODE_STEPS - 1)
            replay.add({"obs": obs, "action": taught, "truncated": truncated})
        if matrix is not None and t % CHUNK == 0:
            chunk = (features(obs) @ matrix).reshape(ENVS, CHUNK, 3)
        gripper = np.clip(gripper + (taught if matrix is None else chunk[:, t % CHUNK]), -1, 1)
    return np.linalg.norm(goal - gripper, axis=1) < 0.25


def act(arena, rng):
    with arena, contextlib.suppress(shmbuf.Closed, shmbuf.PeerDied, KeyboardInterrupt):
        online, weights = arena.replay("online"), arena.weights()
        while True:
            play(weights.read()[1]["matrix"], rng, online)


def update(matrix, batch):
    """One step of gradient descent. The mask leaves out actions beyond an episode's end."""
    seen = features(batch["obs"])
    errors = ((seen @ matrix).reshape(-1, CHUNK, 3) - batch["action"]) * batch.mask[..., None]
    matrix -= LEARNING_RATE * seen.T @ errors.reshape(BATCH_SIZE, -1) / BATCH_SIZE


def report(arena, matrix, updates, rng):
    """Prints the progress, and returns the share of new episodes that succeed."""
    success = np.mean([play(matrix, rng) for _ in range(8)])
    buffers = [arena.stats()[key] for key in ("demos", "online")]
    rows, in_memory = sum(b.held for b in buffers), sum(b.rows_in_memory for b in buffers)
    print(f"updates {updates}  rows {rows}  in memory {in_memory}  success {success:.2f}")
    return success


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--name", default="robot", help="of the arena, NAME.npz and NAME.store")
    parser.add_argument("--updates", type=int, default=640)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append("stop"))
    multiprocessing.set_start_method("fork")  # the actor inherits the handler, and so lives on

    path, store = Path(f"{args.name}.npz"), f"{args.name}.store"
    saved = dict(np.load(path)) if path.exists() else {}
    matrix = saved.get("matrix", np.zeros((FEATURES, CHUNK * 3), np.float32))
    updates, resume = int(saved.get("updates", 0)), int(saved["buffer"]) if saved else "latest"
    rng = np.random.default_rng([args.seed, updates])
    with shmbuf.allocate(args.name, SPECS, store=store, resume=resume) as arena:
        demos, weights, steps = arena.replay("demos"), arena.weights(), arena.batches(timeout=60)
        while len(demos) < DEMO_ROWS:
            play(None, rng, demos)
        success = report(arena, matrix, updates, rng)
        weights.publish({"matrix": matrix})
        multiprocessing.Process(target=act, args=(arena, *rng.spawn(1))).start()
        stopping = False
        while updates < args.updates and not stopping:
            update(matrix, next(steps).whole)
            weights.publish({"matrix": matrix})
            updates, stopping = updates + 1, bool(notices)
            if stopping or updates % 128 == 0 or updates == args.updates:
                success = report(arena, matrix, updates, rng)
                draft = path.with_suffix(".draft.npz")
                np.savez(draft, matrix=matrix, updates=updates, buffer=arena.checkpoint())
                draft.replace(path)
    if stopping:
        print(f"stopped at update {updates}; run this again to go on")
        return 128 + signal.SIGTERM
    path.unlink(missing_ok=True)  # a finished example leaves no files
    shutil.rmtree(store)
    return 0 if success >= TARGET_SUCCESS else 1


if __name__ == "__main__":
    sys.exit(main())
