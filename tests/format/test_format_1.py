"""Format 1 is frozen: its descriptions and offsets are those in the golden file, for good."""

import dataclasses
import json
from pathlib import Path

import pytest

from shmbuf import Episodes, Field, Pacing, Priority, ReplaySpec, WeightsSpec, appo, offpolicy
from shmbuf.format.layout import layout_of

GOLDEN = json.loads((Path(__file__).parent / "golden" / "layouts_v1.json").read_text())
_EYES = {"left": Field((5, 7), "uint8"), "speed": Field(3, "float64", bound=9.5)}
_NESTED = {"obs": _EYES, "next_obs": _EYES, "done": Field(dtype="bool", check=False)}
_STACKED = Episodes(
    reward=None, terminated="done", truncated=None, store_once=True, stack={"obs/left": 4}
)
CASES = {
    "offpolicy": offpolicy(4, 100, 3, 2, 5, 8, 2, writers=2, n_step=3, priority=Priority()),
    "appo": appo(4, 6, 3, 2, 5, when_full="drop_oldest"),
    "stored once": {
        "replay": ReplaySpec(
            _NESTED, 90_001, episodes=_STACKED, pacing=Pacing(samples_per_insert=2, tolerance=64)
        ),
        "policy": WeightsSpec({"w": Field((3, 5), "bfloat16")}),
    },
}


def facts(specs):
    layout = layout_of(specs)
    places = {"arena": layout.regions, **{k: b.regions for k, b in layout.buffers.items()}}
    return {
        "description": layout.description.decode(),
        "size": layout.segment_bytes,
        "regions": {k: {name: list(at) for name, at in v.items()} for k, v in places.items()},
    }


@pytest.mark.parametrize("name", CASES)
def test_the_description_and_every_offset_are_frozen(name):
    assert facts(CASES[name]) == GOLDEN[name]


def test_an_attribute_that_a_spec_gains_is_not_stored():
    @dataclasses.dataclass(frozen=True)
    class Later(WeightsSpec):
        added: int = 1

    fields = {"w": Field()}
    assert facts({"policy": Later(fields)}) == facts({"policy": WeightsSpec(fields)})
