"""Every member that the adapter inherits from TorchRL gives the stock result, or is refused."""

import copy
import pickle
import subprocess
import sys

import pytest

pytest.importorskip("torchrl")

import torch
from inherited import assert_all_decided, inherited_members
from torchrl.data import (
    HERReplayBuffer,
    LazyTensorStorage,
    RandomSampler,
    SliceSampler,
    Storage,
    TensorDictReplayBuffer,
    TensorStorageCheckpointer,
)
from torchrl.data.replay_buffers.sample_units import Sequence
from torchrl.envs.transforms import RenameTransform
from torchrl_kit import Buffers, steps

from shmbuf import Priority, ShmbufError
from shmbuf.integrations.torchrl import ShmReplayBuffer, ShmStorage, ShmWriter

ONE, ZERO = torch.ones(1, 1), torch.zeros(1, dtype=torch.long)
PATCH = {"index": ZERO, "generation": ZERO, "patch": {"observation": ONE}}
UPDATE = "replay.update"
# By part and member: a call of it on a buffer, and the replacement that its error names.
REFUSED = {
    "buffer": {
        "__setitem__": (lambda b: b.__setitem__("observation", torch.ones(20, 1)), UPDATE),
        "write_all": (lambda b: b.write_all(steps()), UPDATE),
        "set_": (lambda b: b.set_("observation", torch.ones(20, 1)), UPDATE),
        "set_at_": (lambda b: b.set_at_("observation", ONE, ZERO), UPDATE),
        "update_": (lambda b: b.update_(steps()), UPDATE),
        "update_if_present": (lambda b: b.update_if_present(**PATCH), UPDATE),
        "submit_update_if_present": (lambda b: b.submit_update_if_present(**PATCH), UPDATE),
        "empty": (lambda b: b.empty(), "new arena"),
        "mark_update": (lambda b: b.mark_update(ZERO), "update_priority"),
        "set_storage": (lambda b: b.set_storage(LazyTensorStorage(9)), "another ShmReplayBuffer"),
        "set_sampler": (lambda b: b.set_sampler(SliceSampler(slice_len=2)), "length="),
        "register_save_hook": (lambda b: b.register_save_hook(print), r"buffer\[:\]"),
        "register_load_hook": (lambda b: b.register_load_hook(print), r"buffer\[:\]"),
        "as_remote": (lambda b: b.as_remote(), "integrations.ray"),
        "_ServiceClass": (
            lambda b: ShmReplayBuffer(b.storage.replay, service_backend="ray"),
            "integrations.ray",
        ),
    },
    "storage": {
        "set": (lambda b: b.storage.set(0, steps()[0]), "ShmWriter"),
        "__setitem__": (lambda b: b.storage.__setitem__(0, steps()[0]), UPDATE),
        "_bump_mutation_revision": (lambda b: b.storage._bump_mutation_revision(), UPDATE),
        "_empty": (lambda b: b.storage._empty(), "new arena"),
        "register_save_hook": (lambda b: b.storage.register_save_hook(print), r"buffer\[:\]"),
        "register_load_hook": (lambda b: b.storage.register_load_hook(print), r"buffer\[:\]"),
    },
    "sampler": {
        "mark_update": (lambda b: b.sampler.mark_update(ZERO), "update_priority"),
        "default_priority": (lambda b: b.sampler.default_priority, "update_priority"),
    },
    "writer": {},
    "checkpointer": {
        name: (lambda b, name=name: getattr(b.storage.checkpointer, name)(print), r"buffer\[:\]")
        for name in ("register_save_hook", "register_load_hook")
    },
}
AS_STOCK = {
    "buffer": """
        __init__ __len__ __getitem__ __iter__ __repr__ __getstate__ __setstate__ add extend sample
        next can_sample wait_until_sampleable query export as_dataset read_all_in_order stats
        write_count update_priority update_tensordict_priority priority_key state_dict
        load_state_dict dumps dump save loads load append_transform insert_transform transform
        storage sampler writer set_writer set_rng batch_size dim_extend share shared initialized
        start shutdown synchronize is_alive client service_backend
        """
    # Setting up, counting, locking and prefetching, which do not depend on the storage.
    """
        _init _initialized _delayed_init _init_storage _init_sampler _init_writer _init_collate_fn
        _init_transform _init_transform_factory _init_checkpointer _init_generator _init_compilable
        _init_consume_after_n_samples _maybe_make_storage _maybe_make_sampler _maybe_make_writer
        _maybe_make_transform _get_collate_fn _collate_fn _storage _sampler _writer _transform _rng
        _batch_size _dim_extend _pin_memory _is_tensordict _iterator _getattr _setattr
        _warned_batch_size_conflict _counter_value _increment_counter _set_counter
        _sample_call_count_value _sampled_item_count_value _replay_lock _futures_lock _write_lock
        _readiness_condition _notify_replay_state_change _service_shutdown _requires_shared_state
        _share_replay_buffer_transform _share_transform_state _reset_worker_state _prefetch
        _prefetch_cap _prefetch_queue _prefetch_executor _clone_prefetch_result
        _synchronize_futures_locked _capture_prefetch_state _clear_prefetch_queue_locked
        _validate_prefetch_state _restore_prefetch_queue_locked _dump_prefetch_state
        _load_prefetch_state _state_without_prefetch _torchrl_checkpoint_detach_from_load_path
        _add _extend _sample _set_index_in_td _export_dataset _synchronize_export_devices
        """
    # What only serves a refused member or option, or another kind of sampler.
    """
        _accepts_transport_backend _start_distributed_service _bootstrap_distributed_extend
        _bootstrap_distributed_sample _bootstrap_distributed_priority _distributed_control_client
        _distributed_service_client _shutdown_distributed_service _conditional_update_device
        _stage_conditional_update _pending_update_futures _sample_dependency _update_executor
        _consume_after_n_samples _is_consuming _maybe_make_consuming_sampler
        _validate_consuming_sampler _validate_consuming_writer _get_batch_size _cat_write_indices
        _cursor_write_indices _transpose _sample_unit _anchor_reduced_priority
        _initialize_prioritized_sampler _get_priority_item _get_priority_vector
        """,
    "storage": """
        __init__ __len__ __getitem__ __iter__ __contains__ __getstate__ __setstate__ get contains
        attach as_dataset flatten shape ndim max_size checkpointer state_dict load_state_dict dumps
        dump save loads load supports_conditional_update _default_checkpointer _checkpointer _rng
        _rand_given_ndim _is_full _attached_entities _attached_entities_iter
        _attached_entities_list _compilable _share_memory_ _content_devices _fork_safe
        _max_size_along_dim0
        """
    # What only TorchRL's refused samplers, writers and checkpointers use.
    """
        _mutation_revision _mutation_revision_value _last_cursor_index _last_cursor_index_value
        _set_last_cursor
        """,
    "sampler": """
        __repr__ __getstate__ sample can_sample add extend update_priority ran_out state_dict
        load_state_dict dumps loads requires_shared_state _remaining_batches _rng _sampleable_count
        _set_sample_names _empty
        """,
    "writer": """
        __init__ __repr__ __getstate__ add extend register_storage tracks_generations
        generations_of state_dict load_state_dict dumps loads _empty _rng _replicate_index
        """,
    "checkpointer": "__init__ dumps loads _detach_from_load_path _set_hooks_shift_is_full",
}


@pytest.fixture
def buffers():
    with Buffers() as made:
        yield made


def stock_buffer(**options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(120), **options)
    buffer.extend(steps())
    return buffer


@pytest.mark.parametrize("part", AS_STOCK)
def test_every_inherited_member_is_on_a_list(buffers, part):
    ours = buffers.holding(steps())
    kind, stock = {
        "buffer": (ShmReplayBuffer, stock_buffer(prefetch=1, batch_size=1)),
        "storage": (ShmStorage, Storage(1)),
        "sampler": (type(ours.sampler), RandomSampler()),
        "writer": (ShmWriter, None),
        "checkpointer": (type(ours.storage.checkpointer), None),
    }[part]
    members = inherited_members(kind, "torchrl", stock)
    assert_all_decided(members, AS_STOCK[part].split(), REFUSED[part])


@pytest.mark.parametrize(("part", "name"), [(p, name) for p in REFUSED for name in REFUSED[p]])
def test_a_refused_member_names_its_replacement_and_changes_nothing(buffers, part, name):
    call, replacement = REFUSED[part][name]
    buffer = buffers.holding(steps(), priority=Priority())
    with pytest.raises(ShmbufError, match=replacement):
        call(buffer)
    assert (buffer[:] == steps()).all()


@pytest.mark.parametrize("name", ["set_", "set_at_", "update_", "write_all", "empty"])
def test_torchrls_own_buffer_cannot_assign_to_shared_rows_either(buffers, name):
    buffer = TensorDictReplayBuffer(storage=ShmStorage(buffers.replay(steps())), writer=ShmWriter())
    buffer.extend(steps())
    call, replacement = REFUSED["buffer"][name]
    with pytest.raises(ShmbufError, match=replacement):
        call(buffer)


@pytest.mark.parametrize(
    ("options", "replacement"),
    [
        ({"sampler": SliceSampler(slice_len=2)}, "spec's priorities"),
        ({"sample_unit": Sequence(length=2)}, "length="),
        ({"consume_after_n_samples": 1}, "Pacing"),
        ({"dim_extend": 1}, "envs_per_writer"),
        ({"checkpointer": TensorStorageCheckpointer()}, "Leave out checkpointer"),
    ],
    ids=lambda value: min(value) if isinstance(value, dict) else "",
)
def test_an_option_that_cannot_work_on_shared_rows_is_refused(buffers, options, replacement):
    storage = ShmStorage(buffers.replay(steps()))
    with pytest.raises(ShmbufError, match=replacement):
        TensorDictReplayBuffer(storage=storage, writer=ShmWriter(), **options)


def test_hindsight_replay_and_deep_copies_are_refused(buffers):
    buffer = buffers.holding(steps())
    with pytest.raises(ShmbufError, match="load_state_dict"):
        copy.deepcopy(buffer)
    with pytest.raises(ShmbufError, match="by their place"):
        HERReplayBuffer(storage=buffer.storage, writer=ShmWriter(), reward_fn=print)


class Exporter:
    def to_external(self, dataset):
        return [dataset[place] for place in range(len(dataset))]


READS = {
    "len": lambda b: (len(b), b.write_count, b.stats(), b.storage.shape, b.storage.max_size),
    "state": lambda b: (b.initialized, b.is_alive, b.service_backend, b.dim_extend, b.batch_size),
    "ready": lambda b: (b.can_sample(), b.wait_until_sampleable(timeout=0), b.sampler.ran_out),
    "one": lambda b: (b[3], b.storage[3], b[(3,)], b.storage.get(torch.tensor(3))),
    "several": lambda b: (b[[1, 7]], b[range(3)], b[torch.tensor([[1], [2]])]),
    "slices": lambda b: (b[:], b[-3:], b[2:9:3], b.read_all_in_order(), b.read_all_in_order(4)),
    "mask": lambda b: b[torch.arange(20) % 3 == 0],
    "keys": lambda b: (b["observation"], b["next", "reward"]),
    "iteration": lambda b: list(b.storage),
    "contains": lambda b: (3 in b.storage, 20 in b.storage),
    "query": lambda b: [found.data for found in b.query(lambda t: t.observation.max() > 5)],
    "export": lambda b: b.export(Exporter()),
    "dataset": lambda b: Exporter().to_external(b.storage.flatten().as_dataset()),
    "pickle": lambda b: pickle.loads(pickle.dumps(b))[:],
    "transform": lambda b: b.append_transform(RenameTransform(["observation"], ["x"]))[:],
    "shapes": lambda b: [s.shape for s in (b.next(), next(iter(b)), *b.as_dataset(num_batches=2))],
    "counts": lambda b: (b.sample().device, set(b.sample(return_info=True)[1]), b.stats()),
    "add": lambda b: (b.add(steps()[0]), b.extend(steps(3)), b[20:]),
}


def plain(value):
    if hasattr(value, "batch_size"):
        leaves = value.exclude("index").items(True, True)
        return value.batch_size, {key: plain(leaf) for key, leaf in leaves}
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    return [plain(part) for part in value] if isinstance(value, tuple | list) else value


@pytest.mark.filterwarnings("ignore:No trajectory id")
@pytest.mark.parametrize("read", READS)
def test_a_public_member_gives_the_stock_result(buffers, read):
    ours, stock = buffers.holding(steps(), {"batch_size": 4}), stock_buffer(batch_size=4)
    assert plain(READS[read](ours)) == plain(READS[read](stock))


UNCHANGED = """
import sys, torchrl.data
modules = [m for name, m in sys.modules.items() if name.startswith("torchrl.data")]
classes = {c for m in modules for c in vars(m).values() if isinstance(c, type)}
def members():
    return {(id(o), name, id(v)) for o in (*modules, *classes) for name, v in vars(o).items()}
before = members()
import shmbuf.integrations.torchrl
assert members() == before, members() ^ before
"""


@pytest.mark.exhaustive
def test_importing_the_adapter_changes_nothing_in_torchrl():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True)
