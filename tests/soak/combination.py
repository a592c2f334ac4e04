"""One choice from each of the library's features, and the buffers that have them."""

import ast
import dataclasses

from shmbuf import (
    BatchSpec,
    Episodes,
    ExchangeSpec,
    Field,
    Pacing,
    Priority,
    ReplaySpec,
    RingSpec,
    WeightsSpec,
)
from shmbuf.budget import disk
from shmbuf.format import geometry

KEY, DEMOS, BATCHES = "combined", "demos", "combined_batches"
UPDATERS, CLIENTS = 2, 3
PACING = Pacing(samples_per_insert=2, tolerance=2048)
SHARES = {KEY: 0.75, DEMOS: 0.25}
BATCH_SIZE = 64
BALLAST = 32
N_STEP, GAMMA = 3, 0.5
BURN_IN, LENGTH = 2, 4
POLICY = WeightsSpec({name: Field((16384,)) for name in ("first", "second", "third")})
_ROLLOUT = {
    "writer": Field(dtype="int64"),
    "attempt": Field(dtype="int64"),
    "acknowledged": Field(dtype="int64"),
    "obs": Field((4, 1024)),
    "steps": Field(64, "int64"),  # which a writer may fill only in part
}

# So that the log of finals has to grow on demand.
geometry._PLANNED_FINALS_BYTES = 0
# So that a store's cache can be small, and writers have to wait for the disk.
disk._MOST_UNWRITTEN_BYTES = 48 << 10


def _one_of(default, *others):
    return dataclasses.field(default=default, metadata={"choices": (default, *others)})


@dataclasses.dataclass(frozen=True)
class Combination:
    """A choice that is listed twice is drawn twice as often."""

    aimed: bool = _one_of(True, True, True, False)  # or else all processes run flat out
    storage: str = _one_of(
        "elastic", "private", "pooled", "promised", "compressed", "max_bytes", "unsized"
    )
    backing: str = _one_of("shm", "anonymous")
    guard: str | None = _one_of("quarantine", "quarantine", "observe", "halt", None)
    guard_process: bool = _one_of(True, False)  # or else a role stands in for it
    capacity: int = _one_of(2400, 750, 1231)
    writers: int = _one_of(2, 1, 3)
    envs: int = _one_of(2, 1, 5)
    width: int = _one_of(32, 1, 6)  # the floats of a frame
    episodes: bool = _one_of(True, True, True, False)
    store_once: bool = _one_of(True, False)
    frames: int = _one_of(3, 1, 2)
    pad: str = _one_of("repeat", "zero")
    mean_length: int = _one_of(2, 50)
    samplers: int = _one_of(3, 0, 0, 1, 2, 2)
    first_priorities: bool = _one_of(True, False)
    pacing: bool = _one_of(False, False, False, True)
    mutable: int = _one_of(64, 0, 0, 1, 1100)  # the floats of a latent
    batches: str | None = _one_of("mixed", "single", None)
    batch_way: str = _one_of("stride", "rows", "n_step", "along", "sequences", "full")
    batch_fields: bool = _one_of(False, True)
    batch_threads: int = _one_of(2, 1)
    ring: str | None = _one_of("masked", "blocking", "dropping", "masked_dropping", None, None)
    weights: bool = _one_of(False, False, True)
    snapshots: bool = _one_of(True, False)
    follower: bool = _one_of(True, True, False)
    exchange: int = _one_of(0, 0, 0, 0, 3, 20_000)  # the floats of a request
    store: bool = _one_of(False, False, True)
    last_step: bool = _one_of(False, True)
    check_continuity: bool = _one_of(True, True, False)

    @classmethod
    def drawn(cls, random, pinned):
        chosen = {f.name: random.choice(f.metadata["choices"]) for f in dataclasses.fields(cls)}
        chosen |= pinned
        if not chosen["guard"]:
            chosen["guard_process"] = False
        if chosen["storage"] == "private" and "store" not in pinned:
            chosen["store"] = False
        elif chosen["storage"] == "private" and chosen["store"]:
            chosen["storage"] = "pooled"
        if not chosen["episodes"]:
            chosen |= {"store_once": False, "frames": 1, "batch_way": "rows", "last_step": False}
        if chosen["mutable"] > 1000 and "capacity" not in pinned:
            chosen["capacity"] = 750  # each new process must fault all its pages in
        return cls(**chosen)

    @classmethod
    def parse_pin(cls, text):
        """One word of what `str` gives."""
        name, _, value = text.partition("=")
        if name not in {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(text)
        return name, value if value.islower() else ast.literal_eval(value)

    def __str__(self):
        return " ".join(f"{name}={value}" for name, value in vars(self).items())

    @property
    def elastic(self):
        return self.storage not in ("private", "pooled", "promised")

    @property
    def has_ballast(self):
        """A block can be given back only if its rows are wide enough to fill pages."""
        return self.width == BALLAST or self.store or self.storage not in ("private", "pooled")

    @property
    def ranks(self):
        """The samplers' seats that the double buffer leaves."""
        return max(0, self.samplers - bool(self.batches))

    def fields(self):
        frame = Field(self.width, compress=self.storage in ("promised", "compressed"))
        fields = {
            "id": Field(dtype="int64"),
            "source": Field(dtype="int8"),
            "obs": frame,
            "next_obs": frame,
            "reward": Field(),
            "terminated": Field(dtype="bool"),
        }
        if self.has_ballast:
            fields["ballast"] = Field(BALLAST, "int64", compress=frame.compress)
        if self.mutable:
            fields["latent"] = Field(self.mutable, mutable=True)
            fields["stamp"] = Field(3, "int64", mutable=True)
            fields |= {f"own{n}": Field(2, "int64", mutable=True) for n in range(UPDATERS)}
        return fields

    def of_last_step(self):
        """The fields that an n-step row is told to take from its last step."""
        return ["id", *["ballast"] * bool(self.has_ballast)] * self.last_step

    def sampling(self, way):
        """The options that `BatchSpec` shares with `sample` or `sample_sequences`."""
        sequences = {"length": LENGTH, "burn_in": BURN_IN}
        return {
            "rows": {"gamma": GAMMA},
            "n_step": {"n_step": N_STEP, "gamma": GAMMA},
            "along": {"n_step": N_STEP, "gamma": GAMMA, "along": ("next_obs", "reward")},
            "sequences": sequences,
            "stride": sequences | {"stride": 3},
            "full": sequences | {"full": True},
        }[way]

    def specs(self):
        episodes = Episodes(
            truncated=None,
            store_once=self.store_once,
            stack={"obs": self.frames} if self.frames > 1 else None,
            pad=self.pad,
            mean_length=self.mean_length,
            last_step=self.of_last_step() or None,
            check_continuity=self.check_continuity,
        )
        simple = ReplaySpec(
            self.fields(),
            self.capacity,
            writers=self.writers,
            envs_per_writer=self.envs,
            episodes=episodes if self.episodes else None,
        )
        shared = Priority(alpha=1, beta=1, epsilon=0, samplers=max(1, self.samplers))
        replay = dataclasses.replace(
            simple,
            pooled=self.storage != "private",
            min_capacity=self.capacity // 3 if self.elastic else None,
            priority=shared if self.samplers else None,
            pacing=PACING if self.pacing else None,
        )
        if self.storage == "max_bytes":
            row_bytes = sum(field.nbytes for field in self.fields().values()) + 4 * self.mutable
            most = self.capacity * row_bytes + (1 << 20)
            replay = dataclasses.replace(replay, capacity=100 * self.capacity, max_bytes=most)
        elif self.storage == "unsized":
            replay = dataclasses.replace(replay, capacity=None)
        specs = {KEY: replay}
        if self.batches == "mixed":
            specs[DEMOS] = simple
        if self.batches:
            specs[BATCHES] = BatchSpec(
                SHARES if self.batches == "mixed" else KEY,
                BATCH_SIZE,
                2,
                fields=("source", "next_obs", "reward") if self.batch_fields else None,
                threads=self.batch_threads,
                **self.sampling(self.batch_way),
            )
        if self.ring:
            specs[self.ring] = self.ring_spec()
        if self.weights:
            specs["policy"] = POLICY
        if self.exchange:
            specs["exchange"] = self.exchange_spec()
        return specs

    def exchange_spec(self):
        attempt, values = Field(dtype="int64"), Field(self.exchange)
        request = {"attempt": attempt, "obs": values, "must_be_fresh": Field(dtype="bool")}
        reply = {"action": values, "attempt": attempt}
        return ExchangeSpec(request, reply, clients=CLIENTS, envs_per_client=self.envs)

    def ring_spec(self):
        masking = {"envs": 4, "on_bad": "mask"} if "masked" in self.ring else {}
        if "dropping" in self.ring:
            return RingSpec(_ROLLOUT, slots=5, writers=2, when_full="drop_oldest", **masking)
        return RingSpec(_ROLLOUT, slots=4, writers=2, **masking)
