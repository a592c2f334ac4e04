"""Every public name, argument, default, flag and key of the release is still there."""

import public_interface
import pytest
import recipes
from plain_values import assert_unchanged, differences, outline

# Defaults that are now None, so that leaving the argument out can be told from giving it.
# Each must still act as the release's, which a test below shows.
NOW_NONE = {
    "the result['ShmReplayBuffer']['arguments']['gamma']['default'] was '0.99' and is 'None'",
    *(
        f"the result[{name!r}]['arguments']['reserve']['default'] was '0' and is 'None'"
        for name in ("allocate", "plan", "ShmReplayBuffer")
    ),
}


def assert_still_accepted(old, new):
    assert [line for line in differences(old, new) if line not in NOW_NONE] == []
    assert list(public_interface.new_demands(old, new)) == []


@pytest.mark.parametrize("module", public_interface.MODULES)
def test_names_arguments_and_defaults(old, new, module):
    assert_still_accepted(*(side.run(public_interface.names_in, module) for side in (old, new)))


def sb3_default_gamma():
    from gymnasium.spaces import Box

    from shmbuf.integrations.sb3 import ShmReplayBuffer

    return ShmReplayBuffer(10, Box(0, 1, (1,)), Box(0, 1, (1,)), "cpu").gamma


def refusals_by_default():
    import shmbuf

    specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(256)}, 1 << 20, writers=4)}
    plans = [shmbuf.plan(specs, memory_limit=f"{n}m", elsewhere=True) for n in (1150, 1230, 2000)]
    return [plan.verdict == "refuse" for plan in plans]


def test_defaults_that_are_now_none_act_as_before(old, new):
    assert new.run(sb3_default_gamma) == old.run(sb3_default_gamma)
    assert new.run(refusals_by_default) == old.run(refusals_by_default) == [True, False, False]


def test_commands_and_flags(old, new):
    before, after = (side.run(public_interface.commands) for side in (old, new))
    assert "--largest" in before["commands"]["plan"]["arguments"]
    assert_still_accepted(before, after)


def test_the_keys_of_statistics_and_of_json_output(old, new, released):
    old.hold(recipes.play, 17)
    commands = [
        ["ls"],
        ["gc", "--dry-run"],
        ["top", "run", "--interval", 0.1],
        ["doctor"],
        ["plan", released / "tests/budget/golden/specs_v1.toml", "--memory-limit", "1TiB"],
    ]
    keys = [
        {command[0]: side.report(*command) for command in commands}
        | {"stats": side.attach("run").stats(flat=True)}
        for side in (old, new)
    ]
    assert_unchanged(*map(outline, keys))


def _released(a, b=1, *, c=2): ...
def _renamed(a, other=1, *, c=2): ...
def _reordered(a, c=2, b=1): ...
def _other_default(a, b=1, *, c=3): ...
def _no_default(a, b=1, *, c): ...
def _by_name_only(a, *, b=1, c=2): ...
def _demanding(a, b=1, *, c=2, d): ...
def _extended(a, b=1, c=2, *, d=None, **more): ...


@pytest.mark.parametrize(
    "changed",
    [_renamed, _reordered, _other_default, _no_default, _by_name_only, _demanding, _extended],
)
def test_a_change_is_found_exactly_if_it_breaks_a_call(changed):
    old, new = ({"arguments": public_interface.arguments_of(f)} for f in (_released, changed))
    found = [*differences(old, new), *public_interface.new_demands(old, new)]
    assert bool(found) == (changed is not _extended)
