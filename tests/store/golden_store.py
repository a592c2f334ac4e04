"""The run that wrote golden-1.tar.xz, which is a store of version 1.

Once a version is released, its file never changes. To write it: python tests/store/golden_store.py
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec

GOLDEN = Path(__file__).with_name("golden-1.tar.xz")
ENVS = 2
_OBS = {"pixels": Field(96, "uint8", compress=True), "speed": Field(2, "float16")}
SPECS = {
    "policy": WeightsSpec({"w": Field(3)}),
    "replay": ReplaySpec(
        {"obs": _OBS, "next_obs": _OBS, "reward": Field(), "terminated": Field(dtype="bool")},
        400,
        writers=2,
        envs_per_writer=ENVS,
        episodes=Episodes(truncated=None, store_once=True),
        priority=Priority(alpha=1, epsilon=0),
    ),
    "demos": ReplaySpec({"x": Field(5, "int64"), "label": Field(dtype="int8", mutable=True)}, 100),
    "rollouts": RingSpec({"x": Field(2)}, slots=2),
}


def observation(lane, position):
    pixels = np.arange(96, dtype=np.uint8) * 37 % 251
    pixels[position % 96] = lane
    return {"pixels": pixels, "speed": np.array([lane, position], np.float16)}


def row(lane, position):
    """Episodes last 9 steps, and end in an observation that no row has."""
    ends = position // ENVS % 9 == 8
    after = observation(lane + 5 * ends, position + ENVS)
    return {
        "obs": observation(lane, position),
        "next_obs": after,
        "reward": position,
        "terminated": ends,
    }


def is_valid(position):
    return position % 31 != 7


def _add(arena, lane, positions):
    for start in positions[::ENVS]:
        rows = [row(lane, start + env) for env in range(ENVS)]
        step = {name: [each[name] for each in rows] for name in ("reward", "terminated")}
        for name in ("obs", "next_obs"):
            step[name] = {part: np.stack([each[name][part] for each in rows]) for part in _OBS}
        valid = [is_valid(start + env) for env in range(ENVS)]
        arena.replay("replay", lane=lane).add(step, valid=valid, priority=start + 1)


def _run(store):
    with shmbuf.allocate(None, SPECS, store=store, max_disk="512KiB") as arena:
        demos = arena.replay("demos")
        demos.add({"x": np.arange(750).reshape(150, 5), "label": np.zeros(150, np.int8)})
        for number, positions in enumerate((range(60), range(60, 120), range(120, 160)), 1):
            for lane in range(2):
                _add(arena, lane, positions)
            demos.update([100 + number], {"label": [number]})
            arena.weights().publish({"w": np.full(3, number)})
            if number == 1:
                with arena.ring().write() as slot:
                    slot["x"] = [3, 4]
            if number < 3:
                arena.checkpoint()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _run(folder)
        Path(folder, "lock").write_bytes(b"")  # it names this machine
        with tarfile.open(GOLDEN, "w:xz") as archive:
            archive.add(folder, "store")
