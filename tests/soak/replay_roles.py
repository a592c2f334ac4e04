"""What the writers and readers of the replay buffer do in one step, and what they check."""

import os
import pickle

import content
import numpy as np
from combination import BATCH_SIZE, BATCHES, DEMOS, KEY, PACING, SHARES
from content import Marks, priorities_of, ranks_disagree, undone_updates
from elastic_kit import let_grow
from roles import Role

from shmbuf.format import words

MOST_ADDED, MOST_SAMPLED = 200, 384
_LARGE_BATCH = 1024
_SYNC_SECONDS = 0.03
_UPDATED_AT_EACH_END = 24
_WAYS = ("rows", "n_step", "along", "sequences", "stride", "full")


class ReplayRole(Role):
    source = 0

    def prepare(self):
        self.rows = self.stage.rows
        self.open()

    def open(self):
        self.replay = self.arena.replay(KEY, seed=self.random.getrandbits(32))

    def marks(self, kind):
        return [Marks(tally.marks) for tally in self.tallies.get(kind, ())]

    def written(self):
        """The updates that have been acknowledged so far."""
        return [marks.copy() for marks in self.marks(Updater)]

    def some_of(self, names):
        return self.random.sample(list(names), self.random.randint(1, len(names)))

    def some_fields(self):
        return self.random.choice((None, self.some_of(self.replay.spec.fields)))

    def check(self, batch, way="rows", written=(), sources=0, along=None):
        options, tally = self.combination.sampling(way), self.tally
        fields, ids = batch, batch.ids if batch.step_ids is None else batch.step_ids
        arrays = [batch[name] for name in ("obs", "next_obs", "latent") if name in batch]
        if "length" in options:
            self.count_faults(False, *arrays)
            wrong = self.rows.wrong_sequences(batch, sources)
            if way == "full":
                wrong |= ~batch.mask.all(axis=1)
            elif way == "stride":
                wrong |= self.off_stride(batch.ids, options["stride"], sources)
            tally.wrong_sequences += np.count_nonzero(wrong)
            tally.sequences += len(batch.ids)
        elif along := along or options.get("along"):
            self.count_faults(False, *arrays)
            tally.wrong_chunks += np.count_nonzero(self.rows.wrong_chunks(batch, sources, along))
            tally.chunks += len(batch.ids)
            chunks = {name: batch[name] for name in along}
            tally.undone_updates += undone_updates(chunks, self.rows.chunk_ids(batch), written)
            fields = {name: values for name, values in batch.items() if name not in along}
        else:
            self.count_faults(self.rows.wrong_transitions(batch, sources), *arrays)
            tally.windows += len(batch.ids) * (way == "n_step")
            tally.rows += len(batch.ids) * (way == "rows")
        tally.undone_updates += undone_updates(fields, ids, written)

    def off_stride(self, ids, stride, sources):
        wrong = np.zeros(len(ids), bool)
        for kind in (Writer, DemosWriter):
            for lane, cuts in enumerate(self.marks(kind)):
                own = (sources == kind.source) & (ids % self.combination.writers == lane)
                wrong[own] = self.rows.off_stride(ids[own], stride, cuts)
        return wrong


class Writer(ReplayRole):
    """Its marks are the steps at which it, or a predecessor, may have begun anew."""

    buffer, bursts = KEY, True

    @classmethod
    def partners(cls, combination):
        return ("Reader", "LargeReader", "Rank") if combination.pacing else ()

    def open(self):
        self.replay = self.arena.replay(self.buffer, lane=self.number)
        self.unbroken_from = self.unbroken_to = None

    def lane(self):
        return self.replay._state().storage.lane(self.number)

    def step(self):
        envs, spec, end = self.combination.envs, self.replay.spec, self.lane().end
        self.tally.lost += max(0, self.tally.acknowledged - end)
        count = envs * self.random.randint(1, MOST_ADDED // envs)
        ids = self.rows.ids(self.number, end, end + count)
        if end != self.unbroken_to:
            self.unbroken_from = end
            Marks(self.tally.marks).set(ids[:1])
        self.unbroken_to = None  # an add that is interrupted may begin anew with nothing added
        tags, given = content.tags_of(ids), spec.priority and self.combination.first_priorities
        added = self.replay.added
        self.call(
            self.replay.add,
            self.rows.added(ids, self.source),
            valid=~content.INVALID[tags],
            priority=np.ones(count, np.float32) if given else None,
            timeout=max(self.timeout, _SYNC_SECONDS * self.combination.store),
        )
        self.tally.acknowledged = self.unbroken_to = end + count
        self.tally.poisoned += np.count_nonzero(self.rows.poisoned[tags])
        self.tally.out_of_order += not np.array_equal(self.replay.last_ids, ids)
        is_promised = self.combination.store or not self.combination.elastic
        if spec.pooled and spec.capacity and is_promised:
            self.check_floor(end, added)
        if (chance := self.random.random()) < 1 / 6:
            self.audit(end + count)
        elif chance < 1 / 3 and spec.pacing:
            self.check_pace()
        elif chance > 31 / 32:
            self.unbroken_to = None
            self.call(self.replay.release_lane)
            self.replay.break_episodes()  # claims it again, so that the lane's end stays its own

    def check_floor(self, first, added_before):
        """In a pool, the other writers may not take rows that are newer than half the capacity."""
        oldest, block_rows = self.lane().oldest, self.replay._state().storage.geometry.block_rows
        if self.replay.added - added_before < self.replay.spec.capacity // 2:
            self.tally.lost += max(0, oldest - first - block_rows)

    def audit(self, end):
        """Every row of its own that is above the floor is still there."""
        due = self.due(end)
        batch = self.replay.get(due)
        self.check(batch, sources=self.source)
        due = self.due(end)
        self.tally.lost += len(np.setdiff1d(due, batch.ids))
        self.tally.audited += len(due)
        self.tally.breaks += np.count_nonzero(content.BREAKS[content.tags_of(due)])
        spec = self.replay.spec
        if not spec.pooled:
            kept = spec.capacity // spec.writers - MOST_ADDED
            self.tally.lost += max(0, self.lane().oldest - max(0, end - kept))

    def due(self, end):
        envs = self.combination.envs
        start = max(self.unbroken_from, self.lane().oldest) + self.combination.frames * envs
        return self.rows.due(self.rows.ids(self.number, start, end - envs))

    def check_pace(self):
        """Each writer may pass the tolerance by one call, and a starved sampler lets one in."""
        ratio, added = PACING.samples_per_insert, self.replay.added
        ahead = ratio * (added - 1) - self.arena.stats()[KEY].read
        slack = ratio * MOST_ADDED * (self.combination.writers + 1)
        self.tally.out_of_pace += ahead > PACING.tolerance + slack


class DemosWriter(Writer):
    buffer, source, bursts = DEMOS, 1, False

    @classmethod
    def partners(cls, combination):
        return ()


class Reader(ReplayRole):
    """Samples uniformly, in every way that the buffer allows."""

    by_priority = False

    @classmethod
    def partners(cls, combination):
        return ("Writer",) if combination.pacing else ()

    def step(self):
        way = self.random.choice(_WAYS) if self.combination.episodes else "rows"
        options, written = self.combination.sampling(way), self.written()
        sample = self.replay.sample_sequences if "length" in options else self.replay.sample
        fields = self.some_fields()
        if "along" in options:
            options["along"] = self.some_of(fields or self.replay.spec.fields)
        with self.refused_if_halted():
            batch = self.call(
                sample,
                self.batch_size(options),
                fields=fields,
                uniform=not self.by_priority,
                threads=self.random.randint(1, 3),
                timeout=self.timeout,
                **options,
            )
        self.tally.attempts += len(batch.ids)
        self.tally.from_disk += self.count_on_disk(batch.ids)
        self.tally.torn += batch.keys() != set(fields or self.replay.spec.fields)
        self.check(batch, way, written, along=options.get("along"))
        if self.combination.pacing:
            readers = [
                t for kind in (Reader, LargeReader, Rank) for t in self.tallies.get(kind, ())
            ]
            ahead = sum(t.attempts for t in readers) - PACING.samples_per_insert * self.replay.added
            slack = MOST_SAMPLED * (len(readers) - 1) + _LARGE_BATCH  # one call of each
            self.tally.out_of_pace += ahead > PACING.tolerance + slack
        return batch

    def count_on_disk(self, ids):
        floors = np.array([lane.cache_floor for lane in self.replay._state().storage.lanes()])
        return np.count_nonzero(ids // len(floors) < floors[ids % len(floors)])

    def batch_size(self, options):
        return self.random.randint(1, MOST_SAMPLED // (4 if "length" in options else 1))


class LargeReader(Reader):
    """Its long copies meet the writers more often. Under pacing, the others must not starve it."""

    def batch_size(self, options):
        rows = _LARGE_BATCH * (1 if self.combination.pacing else self.random.choice((1, 2, 8)))
        return rows // (8 if "length" in options else 1)


class Rank(Reader):
    """Its marks are the rows whose priority it has set, which every rank must draw by from then."""

    by_priority = True

    def step(self):
        before = [marks.copy() for marks in self.marks(Rank)]
        batch = super().step()
        self.tally.wrong_priorities += ranks_disagree(
            batch,
            lambda ids: sum(marks.get(ids) for marks in before) > 0,
            self.combination.first_priorities,
        )
        self.tally.priorities += len(batch.ids)
        ids = batch.ids[: self.random.choice((8, 32, MOST_SAMPLED))]
        repeated = np.tile(ids, self.random.choice((1, 1, 1, 8)))  # to lap the others in its log
        self.call(self.replay.update_priorities, repeated, priorities_of(repeated))
        Marks(self.tally.marks).set(ids)


class Updater(ReplayRole):
    """Updates the ends of a lane, where it meets the other updater and the writer's next lap.

    Its marks are the counts that it has been seen to write.
    """

    def step(self):
        lane, span = self.random.randrange(self.combination.writers), _UPDATED_AT_EACH_END
        state, own = self.replay._state().storage.lane(lane), f"own{self.number}"
        ids = np.union1d(
            self.rows.ids(lane, state.oldest, min(state.end, state.oldest + span)),
            self.rows.ids(lane, max(state.oldest, state.end - span), state.end),
        )
        self.tally.attempts += 1
        count, poisoned = self.tally.attempts, -1
        values = self.rows.updated(ids, self.number, count)
        if (chance := self.random.random()) < 1 / 4:
            values = {own: values[own]}
        elif chance < 1 / 3 and self.quarantine and len(ids):
            values["latent"][-1, -1], poisoned = np.nan, ids[-1]
            self.tally.poisoned += 1
        written = self.written()
        late = self.call(self.replay.update, ids, values)
        batch = self.call(self.replay.get, ids)
        self.check(batch, written=written)
        landed = batch[own][:, 1] == count
        self.tally.bad_values += np.count_nonzero(landed & (batch.ids == poisoned))
        missing = np.count_nonzero(~landed & (batch.ids != poisoned))
        self.tally.undone_updates += max(0, missing - late)
        self.tally.updates += np.count_nonzero(landed)
        Marks(self.tally.marks).set(batch.ids[landed], count)


class Follower(ReplayRole):
    """Each valid row between two cursors is given once, or counted as missed."""

    def step(self):
        path = os.path.join(self.scratch, "cursor")
        if not os.path.exists(path):
            self.keep(self.replay.cursor(), path)
        with open(path, "rb") as file:
            since = pickle.load(file)
        written, given = self.written(), [np.zeros(0, np.int64)]
        export = self.replay.export(
            since=since, fields=self.some_fields(), chunk_rows=self.random.choice((None, 150))
        )
        while (chunk := self.call(next, export, None)) is not None:
            self.check(chunk, written=written)
            given.append(chunk.ids)
        given = np.concatenate(given)
        passed = np.concatenate(
            [
                self.rows.ids(lane, first.position, last.position)
                for lane, (first, last) in enumerate(
                    zip(since._marks, export.cursor._marks, strict=True)
                )
            ]
        )
        valid = passed[~content.INVALID[content.tags_of(passed)]]
        self.tally.out_of_order += len(given) - len(np.intersect1d(given, valid))
        self.tally.lost += abs(len(valid) - len(given) - export.missed)
        self.tally.exported += len(given)
        self.keep(export.cursor, path)

    def keep(self, cursor, path):
        with open(f"{path}.part", "wb") as file:
            pickle.dump(cursor, file)
        os.replace(file.name, path)


class BatchLearner(ReplayRole):
    @classmethod
    def partners(cls, combination):
        """A buffer that has shrunk may hold no sequence of the kind that it wants."""
        choosy = combination.batch_way in ("stride", "full")
        return ("Writer", "DemosWriter") if combination.pacing or choosy else ()

    def open(self):
        seed = self.random.getrandbits(32)
        self.batches = self.arena.batches(BATCHES, timeout=self.timeout, seed=seed)
        self.kept = []

    def step(self):
        batch, sources = self.call(next, self.batches).whole, 0
        if self.combination.batches == "mixed":
            sources = batch.sources
            self.take_sources_off(batch)
            demos = sources.reshape(-1, BATCH_SIZE).sum(axis=1)
            self.tally.wrong_shares += np.count_nonzero(demos != SHARES[DEMOS] * BATCH_SIZE)
        # The ids are a copy, so a step that is refilled while it is kept no longer matches them.
        self.kept.append((batch, sources))
        for kept, its_sources in self.kept:
            self.check(kept, self.combination.batch_way, sources=its_sources)
        self.kept = [each for each in self.kept if self.random.random() < 1 / 3]
        if batch.weights is not None:
            self.tally.wrong_priorities += not ((batch.weights > 0) & (batch.weights <= 1)).all()

    def take_sources_off(self, batch):
        """Leaves each id as its own buffer gives it. One with a wrong source then names no row."""
        index = {key: index for index, key in enumerate(self.arena.specs)}
        tags = np.array([(index[key] + 1 << 52) + (1 << 30) for key in SHARES])[batch.sources]
        batch.ids = batch.ids - tags
        if batch.step_ids is not None:
            batch.step_ids = batch.step_ids - tags[:, None] * batch.mask


def lost_blocks(arena, key):
    """With every other peer gone, one writer must be able to take every block."""
    replay = arena.replay(key, lane=0)
    spec = replay.spec
    if not (spec.pooled and spec.capacity) or spec.pacing or spec.max_bytes:
        return 0
    let_grow(replay)
    storage = replay._state().storage
    count = 2 * storage.geometry.rows
    replay.add({name: np.zeros((count, *f.shape), f.dtype) for name, f in spec.fields.items()})
    owners = storage.region("blocks", "uint64")[words.UNIT_OWNER :: words.BLOCK_BYTES // 8]
    first = storage.lane(0).end - count
    return int(
        np.count_nonzero(owners < words.OWNER_PRESENT | first << words.OWNER_LANE_BITS)
        + np.count_nonzero(owners % (1 << words.OWNER_LANE_BITS))
    )
