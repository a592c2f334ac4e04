"""Seeded runs over combinations of the release's options, which either version can play.

A recipe is a number. The streams avoid the release's wrong results, which main corrects: no
stored-once row is cut off from its successor, "the highest priority so far" is asked for only at
the very end, and no stored-once row that can be sampled is in the newest step.
"""

import numpy as np

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec

RECIPES = range(96)
DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
_SHAPES = ((), (1,), (3,), (2, 5), (70,))


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def _field(random):
    dtype = _pick(random, *DTYPES)
    options = _pick(random, {}, {}, {"check": False}, {} if dtype == "bool" else {"bound": 1e5})
    return Field(_pick(random, *_SHAPES), dtype, **options)


def _fields(random):
    return {
        "x": _field(random),
        "größe": _field(random),
        **_pick(random, {}, {"group": {"a": _field(random), "deeper": {"b": _field(random)}}}),
    }


def specs_of(recipe, priorities=True):
    """The low bits of the number choose the main options, so that every combination occurs."""
    random = np.random.default_rng(recipe)
    prioritized, stacked, paced = (bool(recipe >> bit & 1) for bit in range(3))
    episodic, store_once = (recipe >> 3) % 3 > 0, (recipe >> 3) % 3 == 2
    writers, envs = _pick(random, 1, 2, 3), _pick(random, 1, 1, 4)
    obs = _pick(random, _field(random), {"camera": Field((4, 4), "uint8"), "joints": Field(3)})
    fields = {"obs": obs, **_fields(random), "reward": Field(dtype=_pick(random, "f4", "f8"))}
    fields |= {"next_obs": obs, "done": Field(dtype=_pick(random, "bool", "float32"))}
    episodes = Episodes(
        terminated="done",
        truncated=None,
        store_once=store_once,
        stack={"obs": _pick(random, 2, 4)} if stacked else None,
        pad=_pick(random, "repeat", "zero"),
        mean_length=_pick(random, 5, 50),
    )
    priority = Priority(alpha=_pick(random, 0.6, 1.0), epsilon=_pick(random, 0, 1e-6))
    replay = ReplaySpec(
        fields,
        writers * envs * _pick(random, 37, 64, 400) + _pick(random, 0, 1),
        writers=writers,
        envs_per_writer=envs,
        min_size=_pick(random, 1, 5),
        episodes=episodes if episodic else None,
        priority=priority if prioritized and priorities else None,
        pacing=Pacing(samples_per_insert=1.5, tolerance=1e6) if paced else None,
    )
    window = _pick(random, {}, {"n_step": 3, "gamma": 0.9}, {"length": 4, "burn_in": 2})
    when_full = _pick(random, "block", "drop_oldest")
    specs = {
        "replay": replay,
        "batches": BatchSpec("replay", 8, 2, **(window if episodic else {})),
        "ring": RingSpec(
            {"obs": Field((2, 3, 5)), **_pick(random, {}, {"last": Field((2, 5), "int16")})},
            _pick(random, 4, 5),
            envs=_pick(random, None, 2),
            when_full=when_full,
            writers=2,
        ),
        "policy": WeightsSpec(_fields(random)),
    }
    return {key: specs[key] for key in random.permutation(list(specs)).tolist()}


def _values(random, fields, *leading):
    if not isinstance(fields, Field):
        return {name: _values(random, field, *leading) for name, field in fields.items()}
    dtype = "uint16" if str(fields.dtype) == "bfloat16" else fields.dtype
    return random.integers(0, 100, (*leading, *fields.shape)).astype(dtype)


def _mapped(function, *trees):
    if not isinstance(trees[0], dict):
        return function(*trees)
    return {name: _mapped(function, *(tree[name] for tree in trees)) for name in trees[0]}


def _stream(random, spec, steps, invalid_share):
    """Rows in the order of `add`, and which are valid."""
    envs, rows = spec.envs_per_writer, _values(random, spec.fields, steps * spec.envs_per_writer)
    ends = random.random(steps * envs) < 0.1
    valid = random.random(steps * envs) >= invalid_share
    if spec.episodes and spec.episodes.store_once:
        valid[envs:] |= ~ends[:-envs]
        ends[-2 * envs : -envs], valid[-envs:] = True, False
    rows["done"][:] = ends

    def follow(obs, next_obs):
        next_obs[~ends] = np.roll(obs, -envs, axis=0)[~ends]

    _mapped(follow, rows["obs"], rows["next_obs"])
    return rows, valid


def play(recipe, name="run", priorities=True, invalid_share=0.1):
    """Allocates a kept arena, and uses every buffer in it. Returns the arena."""
    random, specs = np.random.default_rng([recipe, 1]), specs_of(recipe, priorities)
    arena, spec = shmbuf.allocate(name, specs, keep=True), specs["replay"]
    for lane in range(spec.writers):
        replay, start = arena.replay(lane=lane), 0
        rows, valid = _stream(random, spec, _pick(random, 30, 150), invalid_share)
        while start < len(valid):
            part = slice(start, start + spec.envs_per_writer * random.integers(1, 20))
            given = spec.priority and (lane < spec.writers - 1 or start < len(valid) - 10)
            priority = random.integers(2, 9, len(valid[part])) if given else None
            piece = _mapped(lambda array, part=part: array[part], rows)
            replay.add(piece, valid=valid[part], priority=priority)
            start = part.stop
    replay = arena.replay(seed=recipe)
    replay.sample(16, timeout=0)
    if spec.priority:
        ids = next(replay.export()).ids[::3]
        replay.update_priorities(ids, random.integers(1, 20, len(ids)))
    for version in range(1, 7):
        with arena.ring().write(version=version, timeout=0) as slot:
            for field, value in _values(random, specs["ring"].fields).items():
                slot[field] = value
        if version < 4:
            arena.ring().read(timeout=0).discard()
    for _ in range(random.integers(4)):
        arena.weights().publish(_values(random, specs["policy"].fields))
    return arena


def contents(arena):
    """All that the public interface shows of an arena's data. It reads the ring empty."""
    replay, ring, weights, stats = arena.replay(), arena.ring(), arena.weights(), arena.stats()
    rollouts = []
    while len(ring):
        with ring.read(timeout=0) as slot:
            rollouts.append([slot.version, slot.writer, _mapped(np.array, dict(slot))])
    return {
        "specs": arena.specs,
        "sizes": [len(replay), replay.added, stats["replay"].read, stats["replay"].capacity],
        "rows": [replay.get([row]) for chunk in replay.export() for row in chunk.ids[::7]],
        "all rows": replay.get(np.concatenate([chunk.ids for chunk in replay.export()])),
        "priorities": replay.spec.priority and _priorities(replay),
        "rollouts": rollouts,
        "weights": weights.version and weights.read(timeout=0),
    }


def _priorities(replay):
    """Each row's share of the lowest priority, from the importance weights of one large batch."""
    batch = replay.sample(400 * len(replay), beta=1, timeout=0)
    ids, first = np.unique(batch.ids, return_index=True)
    return ids, batch.weights[first].astype(np.float16)
