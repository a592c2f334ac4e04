"""Frames to compress: Atari games, a rendered 3D scene and noise."""

import functools

import numpy as np
import pytest

STACK = 4


class Film:
    """Steps that can be added over and over, since the last one ends an episode.

    ``frames`` has every episode's first and final frame, and ``finals`` marks the latter. A row's
    action is its number here, so that a sample can be checked.
    """

    def __init__(self, frames, finals=None):
        self.frames, places = frames, np.arange(len(frames))
        finals = (places == places[-1]) | (False if finals is None else finals)
        self._places = places[~finals]
        self._starts = np.maximum.accumulate(places * np.r_[True, finals[:-1]])[~finals]
        self.rows = {
            "obs": frames[self._places],
            "next_obs": frames[self._places + 1],
            "action": np.arange(len(self._places), dtype=np.int32),
            "reward": np.zeros(len(self._places), np.float32),
            "terminated": finals[self._places + 1],
        }

    def __len__(self):
        return len(self._places)

    def windows(self, steps):
        """For each step, its stack and then the frame that follows."""
        places = self._places[steps, None] + np.arange(1 - STACK, 2)
        return self.frames[np.maximum(places, self._starts[steps, None])]

    def check(self, steps, obs, next_obs):
        windows = self.windows(steps)
        assert np.array_equal(next_obs[:, -1], windows[:, -1])
        # A buffer pads the stacks of its very oldest rows, which a sample seldom has.
        same = (obs == windows[:, :-1]) & (next_obs == windows[:, 1:])
        assert same.reshape(len(steps), -1).all(1).sum() >= len(steps) - 2


@functools.cache
def atari(game, count):
    """Random play under Gymnasium's preprocessing: 84x84, grey, four frames to a step."""
    ale_py, gymnasium, _ = map(pytest.importorskip, ("ale_py", "gymnasium", "cv2"))
    gymnasium.register_envs(ale_py)
    with gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(f"ALE/{game}-v5", frameskip=1)
    ) as env:
        env.action_space.seed(0)
        played = [(env.reset(seed=0)[0], False)]
        while len(played) < count:
            frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
            played.append((frame, terminated or truncated))
            if played[-1][1] and len(played) < count - 1:
                played.append((env.reset()[0], False))
            elif played[-1][1]:
                break
    return Film(*map(np.array, zip(*played, strict=True)))


def noise(count):
    return Film(np.random.default_rng(0).integers(0, 256, (count, 84, 84), np.uint8))


def _render(time, camera_speed, texture):
    """Casts rays at three lit balls that roll on a textured floor, under a graded sky."""
    down, across = np.meshgrid(*2 * [np.linspace(-0.5, 0.5, 84)], indexing="ij")
    rays = np.stack([across, -down - 0.25, np.ones_like(down)], -1)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    eye = np.array([np.sin(camera_speed * time), 1.5, np.cos(camera_speed * time) - 5])
    on_floor = rays[..., 1] < 0
    depth = np.where(on_floor, -eye[1] / np.minimum(rays[..., 1], -1e-3), 1e4)
    texels = (16 * (eye + depth[..., None] * rays)).astype(int) % len(texture)
    sky = (0.8 - rays[..., 1:2]) * [0.6, 0.8, 1]
    image = np.where(on_floor[..., None], texture[texels[..., 0], texels[..., 2]], sky)
    for ball, colour in enumerate(0.2 + 0.8 * np.eye(3)):
        angle = 0.05 * time + 2.1 * ball
        to_centre = np.array([np.cos(angle), 0.4, np.sin(angle)]) - eye
        along = rays @ to_centre
        inside = 0.4**2 - to_centre @ to_centre + along**2
        distance = along - np.sqrt(np.abs(inside))
        hit = (inside > 0) & (distance < depth)
        normals = (distance[hit, None] * rays[hit] - to_centre) / 0.4
        image[hit] = colour * (0.3 + 0.7 * np.maximum(normals @ [0.5, 0.7, -0.5], 0))[:, None]
        depth[hit] = distance[hit]
    return 255 * image


def scene(count, camera_speed=0.0, sensor_noise=0.0):
    """84x84 in colour. ``sensor_noise`` is a standard deviation, in levels of 255."""
    rng = np.random.default_rng(0)
    texture = rng.uniform(0.4, 0.6, (64, 64, 1)) * [1, 0.8, 0.6]
    images = np.array([_render(time, camera_speed, texture) for time in range(count)])
    images += rng.normal(0, sensor_noise, images.shape)
    return Film(images.round().clip(0, 255).astype(np.uint8))
