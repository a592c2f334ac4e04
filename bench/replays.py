"""Every replay buffer behind one interface.

`adder` and `sampler` return the call that is timed. Whatever can be prepared beforehand, such as
turning arrays into the buffer's own types, is done outside that call.
"""

import contextlib
import copy
import itertools
import math
import mmap
from functools import partial

import numpy as np

import shmbuf
from bench import limits
from bench.run import LIMIT, OURS, SMALL_PAGES, allocate
from bench.workloads import POOL_ROWS


class Buffer:
    quick = False

    def __init__(self, workload, capacity):
        self.workload, self.capacity = workload, capacity

    def one_adder(self, rows):
        """The buffer's call for a single row, where it has one."""
        return self.adder(rows)

    def slot_filler(self, count):
        """A sample into memory that is used again, where the buffer can do that."""
        return self.sampler(count)

    def fields(self, sampled):
        return sampled

    def fill(self, rows=None):
        add = self.adder(self.workload.pool)
        for _ in range((rows or self.capacity) // POOL_ROWS):
            add()

    def joined(self):
        """This buffer in a forked process."""
        return contextlib.nullcontext(self)

    def close(self):
        vars(self).clear()


class Shmbuf(Buffer):
    name, huge_pages = OURS, True

    def __init__(self, workload, capacity, specs=None, **options):
        super().__init__(workload, capacity)
        specs = specs or workload.specs(capacity)
        self.arena = allocate(specs, huge_pages=self.huge_pages, **options)
        self.replay = self.arena.replay()

    def adder(self, rows):
        return partial(self.replay.add, rows)

    def one_adder(self, rows):
        return partial(self.replay.add_one, {name: array[0] for name, array in rows.items()})

    def sampler(self, count):
        return partial(self.replay.sample, count)

    @contextlib.contextmanager
    def joined(self):
        peer = copy.copy(self)
        with shmbuf.attach(self.arena.name) as peer.arena:
            peer.replay = peer.arena.replay()
            yield peer

    def close(self):
        self.arena.close()
        super().close()


class ShmbufSmallPages(Shmbuf):
    name, huge_pages = SMALL_PAGES, False


class Cpprb(Buffer):
    name, module, quick, kind = "cpprb", "cpprb", True, "ReplayBuffer"

    def __init__(self, workload, capacity):
        import cpprb

        super().__init__(workload, capacity)
        fields = {name: {"shape": shape or 1} for name, shape in workload.shapes.items()}
        self.buffer = getattr(cpprb, self.kind)(capacity, fields)

    def adder(self, rows):
        return partial(self.buffer.add, **rows)

    def sampler(self, count):
        return partial(self.buffer.sample, count)

    def fields(self, sampled):
        return {name: sampled[name] for name in self.workload.shapes}


class CpprbShared(Cpprb):
    name, kind = "cpprb MP", "MPReplayBuffer"


def one_thread_torch():
    import torch

    torch.set_num_threads(1)
    return torch


class TorchRL(Buffer):
    """The plain `ReplayBuffer`, which skips the indices that `TensorDictReplayBuffer` adds."""

    name, module, shared = "TorchRL", "torchrl", False

    def __init__(self, workload, capacity):
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        super().__init__(workload, capacity)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(capacity))
        self.fill(POOL_ROWS)  # the storage is made by the first rows, and only then can be shared
        if self.shared:
            self.buffer.share(True)
            # TorchRL does this when a buffer is pickled for a new process, which a fork skips.
            self.buffer.storage._storage.share_memory_()

    def _tensors(self, rows):
        from tensordict import TensorDict

        tensors = {name: one_thread_torch().from_numpy(array) for name, array in rows.items()}
        return TensorDict(tensors, batch_size=[len(rows["obs"])])

    def adder(self, rows):
        return partial(self.buffer.extend, self._tensors(rows))

    def one_adder(self, rows):
        return partial(self.buffer.add, self._tensors(rows)[0])

    def sampler(self, count):
        return partial(self.buffer.sample, count)

    def fields(self, sampled):
        return {name: sampled[name].numpy() for name in self.workload.shapes}


class TorchRLShared(TorchRL):
    shared = True


class StableBaselines(Buffer):
    """It is spared ``truncated``, which it would read from a dict for each env.

    The critic's observation rides at the end of the actor's, joined beforehand.
    """

    name, module, kind = "Stable-Baselines3", "stable_baselines3", "ReplayBuffer"

    def __init__(self, workload, capacity, **options):
        from gymnasium.spaces import Box
        from stable_baselines3.common import buffers

        one_thread_torch()
        super().__init__(workload, capacity)
        self.buffer = getattr(buffers, self.kind)(
            capacity,
            Box(-np.inf, np.inf, (workload.obs + workload.critic,)),
            Box(-np.inf, np.inf, (workload.action,)),
            device="cpu",
            n_envs=workload.envs,
            handle_timeout_termination=False,
            **options,
        )

    def _arrays(self, rows):
        obs, next_obs = rows["obs"], rows["next_obs"]
        if self.workload.critic:
            obs = np.hstack([obs, rows["critic"]])
            next_obs = np.hstack([next_obs, rows["next_critic"]])
        return obs, next_obs, rows["actions"], rows["rewards"], rows["dones"]

    def adder(self, rows):
        return partial(self.buffer.add, *self._arrays(rows), [])

    def fill(self, rows=None):
        """Straight into its arrays, since its `add` takes only one step at a time."""
        names = ("observations", "next_observations", "actions", "rewards", "dones")
        for name, array in zip(names, self._arrays(self.workload.pool), strict=True):
            getattr(self.buffer, name).reshape(-1, *array.shape)[:] = array
        self.buffer.full = True

    def sampler(self, count):
        return partial(self.buffer.sample, count)

    def fields(self, sampled):
        fields = {name: getattr(sampled, name).numpy() for name in ("actions", "rewards", "dones")}
        for prefix in ("", "next_"):
            joined = getattr(sampled, f"{prefix}observations").numpy()
            fields[f"{prefix}obs"], critic = np.hsplit(joined, [self.workload.obs])
            if self.workload.critic:
                fields[f"{prefix}critic"] = critic
        return fields


class PackedTensor(Buffer):
    """One shared tensor of packed rows and a cursor, with no lock and no checks.

    This is UniLab's technique, tuned: `cat` writes straight into the storage, the gather is
    `index_select`, a slot is filled in place, and the fields are strided views of the rows.
    """

    name, module = "packed torch tensor", "torch"

    def __init__(self, workload, capacity):
        super().__init__(workload, capacity)
        self.torch = torch = one_thread_torch()
        self.widths = [math.prod(shape) for shape in workload.shapes.values()]
        self.storage = torch.empty(capacity, workload.width).share_memory_()
        self.added = memoryview(torch.zeros(1, dtype=torch.int64).share_memory_().numpy())

    def adder(self, rows):
        count = len(rows["obs"])
        parts = [self.torch.from_numpy(rows[n].reshape(count, -1)) for n in self.workload.shapes]
        cat, storage, added, capacity = self.torch.cat, self.storage, self.added, self.capacity

        def add():
            start = added[0] % capacity
            cat(parts, 1, out=storage[start : start + count])
            added[0] += count

        return add

    def sampler(self, count, out=None):
        torch, storage, added, widths = self.torch, self.storage, self.added, self.widths

        def sample():
            drawn = torch.randint(min(added[0], self.capacity), (count,))
            return torch.index_select(storage, 0, drawn, out=out).split_with_sizes(widths, 1)

        return sample

    def slot_filler(self, count):
        return self.sampler(count, self.torch.zeros(count, self.workload.width))

    def fields(self, sampled):
        return {n: part.numpy() for n, part in zip(self.workload.shapes, sampled, strict=True)}


class NumPyShared(Buffer):
    """One array of packed rows on shared memory, and a cursor, with no lock and no checks.

    `concatenate` writes straight into the array, `take` gathers without testing its indices, a slot
    is filled in place, and the fields are strided views of the rows.
    """

    name, module, quick = "NumPy on shared memory", "numpy", True

    def __init__(self, workload, capacity):
        super().__init__(workload, capacity)
        self.stack, self.random = contextlib.ExitStack(), np.random.default_rng(0)
        self.storage = self.memory(4 * workload.width * capacity).view("f4").reshape(capacity, -1)
        self.added = memoryview(mmap.mmap(-1, 8)).cast("q")
        ends = np.cumsum([math.prod(shape) for shape in workload.shapes.values()]).tolist()
        self.columns = [np.s_[:, start:end] for start, end in itertools.pairwise([0, *ends])]

    def memory(self, size):
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)

    def parts(self, rows):
        return [rows[name].reshape(len(rows["obs"]), -1) for name in self.workload.shapes]

    def adder(self, rows):
        parts, count = self.parts(rows), len(rows["obs"])
        flat = [part[0] for part in parts]
        concatenate, storage, added = np.concatenate, self.storage, self.added
        capacity = self.capacity

        def add():
            start = added[0] % capacity
            concatenate(parts, 1, storage[start : start + count])
            added[0] += count

        def add_one():
            concatenate(flat, 0, storage[added[0] % capacity])
            added[0] += 1

        return add if count > 1 else add_one

    def sampler(self, count, out=None):
        random, take = self.random.random, self.storage.take
        added, capacity, columns = self.added, self.capacity, self.columns

        def sample():
            drawn = (random(count) * min(added[0], capacity)).astype(np.intp)
            rows = take(drawn, 0, out, "clip")
            return [rows[column] for column in columns]

        return sample

    def slot_filler(self, count):
        return self.sampler(count, np.zeros((count, self.workload.width), np.float32))

    def fields(self, sampled):
        return dict(zip(self.workload.shapes, sampled, strict=True))

    def close(self):
        self.stack.close()
        super().close()


class NumPyJoined(NumPyShared):
    """The fastest way found to add one row from Python. It writes bytes, and so cannot cast."""

    name = "NumPy, bytes joined"

    def adder(self, rows):
        if len(rows["obs"]) > 1:
            return super().adder(rows)
        parts, join, memory = self.parts(rows), b"".join, memoryview(self.storage).cast("B")
        added, capacity, size = self.added, self.capacity, 4 * self.workload.width

        def add_one():
            start = added[0] % capacity * size
            memory[start : start + size] = join(parts)
            added[0] += 1

        return add_one


class Bare(NumPyShared):
    """The limit. It adds rows that are packed already, and leaves what it samples packed."""

    name, most_bytes = LIMIT, 512 << 20  # which no cache holds

    def __init__(self, workload, capacity):
        most = self.most_bytes // (4 * workload.width * POOL_ROWS) * POOL_ROWS
        super().__init__(workload, min(capacity, most))

    def memory(self, size):
        return self.stack.enter_context(limits.memory(size))

    def fill(self, rows=None):
        packed = np.hstack(self.parts(self.workload.pool))
        self.storage.reshape(-1, *packed.shape)[:] = packed

    def adder(self, rows):
        return limits.Append(self.storage, np.hstack(self.parts(rows)))

    def sampler(self, count, **options):
        return limits.Gather(self.storage, count, **options)

    def slot_filler(self, count):
        return self.sampler(count)

    def fields(self, sampled):
        return super().fields([sampled[column] for column in self.columns])


BOTH_PAGE_SIZES = (Shmbuf, ShmbufSmallPages)
PEERS = (Cpprb, CpprbShared, TorchRL, StableBaselines, PackedTensor, NumPyShared, Bare)
SHARED_PEERS = (CpprbShared, TorchRLShared, PackedTensor, NumPyJoined)
LIBRARIES = tuple(peer.name for peer in PEERS if not issubclass(peer, NumPyShared))


@contextlib.contextmanager
def opened(run, workload, wanted, peers, *, ours=BOTH_PAGE_SIZES, specs_for=None, full=True):
    """shmbuf and those of the peers that take part, by name, of the same capacity."""
    specs_for, peers = specs_for or workload.specs, run.available(peers)
    bare = min(1, Bare.most_bytes / (4 * workload.width * wanted))
    copies = len(ours) + sum(bare if peer is Bare else 1 for peer in peers)
    capacity = run.fit(specs_for, wanted, copies=copies, step=POOL_ROWS)
    with contextlib.ExitStack() as stack:
        buffers = {}
        for kind in (*ours, *peers):
            specs = [specs_for(capacity)] if kind in ours else []
            buffers[kind.name] = buffer = kind(workload, capacity, *specs)
            stack.callback(buffer.close)
            if full:
                buffer.fill()
        yield buffers


def sized(buffers, wanted):
    """The options of a `Line` that say how large these buffers are."""
    ours = buffers[OURS]
    # A buffer that is only a tenth smaller than planned is still far too large for a cache.
    reduced = ours.capacity < 0.9 * wanted
    return {"size": ours.workload.describe(ours.capacity), "reduced": reduced}
