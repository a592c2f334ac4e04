import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.format.description import decode_specs, encode_specs
from shmbuf.format.layout import layout_of

dims = st.integers(1, 300)


def test_the_g1_task_has_its_published_sizes_and_little_overhead():
    replay = shmbuf.offpolicy(2048, 512, 98, 29, 101, 8192, 8)
    ring = shmbuf.appo(2048, 24, 98, 29, 101)
    payloads = {key: b.payload_bytes for key, b in layout_of(replay | ring).buffers.items()}
    assert payloads == {"replay": 1_803_550_720, "batches": 225_443_840, "rollouts": 188_973_056}
    for plan in map(shmbuf.plan, (replay, ring)):
        assert plan.payload_bytes < plan.segment_bytes < 1.02 * plan.payload_bytes


@given(dims, dims, dims, dims, st.integers(0, 300), dims, st.integers(1, 8))
def test_stock_payloads_follow_the_formulas(envs, steps, obs, action, critic, batch, count):
    row = 4 * (2 * obs + action + 3 + 2 * critic)
    specs = shmbuf.offpolicy(envs, steps, obs, action, critic, batch, count)
    assert layout_of(specs).payload_bytes == row * (envs * steps + 2 * batch * count)
    slot = 4 * envs * (steps * (obs + critic + action + 4) + obs + critic)
    specs = shmbuf.appo(envs, steps, obs, action, critic, count)
    assert layout_of(specs).payload_bytes == slot * count


def test_a_million_atari_transitions_plan_within_7_3_gb():
    def specs(frame, episodes):
        fields = {
            "obs": frame,
            "next_obs": frame,
            "action": Field(dtype="int64"),
            "reward": Field(),
        }
        fields |= dict.fromkeys(("terminated", "truncated"), Field(dtype="bool"))
        return {"replay": ReplaySpec(fields, 1_000_000, episodes=episodes)}

    once = specs(Field((84, 84), "uint8"), Episodes(store_once=True, stack={"obs": 4}))
    assert shmbuf.plan(once).segment_bytes <= 7.3e9
    assert shmbuf.plan(specs(Field((4, 84, 84), "uint8"), None)).segment_bytes > 56e9


def everything():
    obs = {"camera": Field((5, 3), "uint8"), "joints": Field(3, "float64", bound=7)}
    fields = {"obs": obs, "next_obs": obs, "reward": Field(dtype="float16", check=False)}
    episodes = Episodes(terminated=None, truncated=None, store_once=True, stack={"obs/camera": 3})
    return {
        "replay": ReplaySpec(
            fields, 1001, writers=3, envs_per_writer=2, episodes=episodes, priority=Priority()
        ),
        "batches": BatchSpec("replay", 7, 3, length=4, burn_in=1, beta=0.5),
        "ring": RingSpec({"x": Field((3, 5, 7), "int16")}, 5, envs=3, when_full="drop_oldest"),
        "weights": WeightsSpec({"layer.0": {"w": Field((9, 9), "bfloat16")}}),
    }


def test_the_plan_gives_the_files_exact_size_and_every_page_is_reserved(shm_dir, no_guard_process):
    with shmbuf.allocate("run", everything()):
        status = os.stat(f"{shm_dir}/shmbuf.run")
    assert status.st_size == shmbuf.plan(everything()).segment_bytes <= status.st_blocks * 512


def test_regions_do_not_overlap():
    layout = layout_of(everything())
    groups = [layout.regions, *(buffer.regions for buffer in layout.buffers.values())]
    regions = sorted(region for group in groups for region in group.values())
    ends = [offset + size for offset, size in regions]
    assert np.all(np.array(ends) <= [*(offset for offset, _ in regions[1:]), layout.segment_bytes])


def test_specs_survive_their_description():
    decoded = decode_specs(encode_specs(everything()))
    assert decoded == everything()
    assert {hash(spec) for spec in decoded.values()} == set(map(hash, everything().values()))


def test_a_spec_does_not_follow_later_changes_to_its_dict():
    fields = {"x": Field()}
    spec = ReplaySpec(fields, 10)
    fields["y"] = Field()
    assert list(spec.fields) == ["x"]
    with pytest.raises(TypeError):
        spec.fields["y"] = Field()
