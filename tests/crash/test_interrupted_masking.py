"""A reader that masks is interrupted, killed or stopped at each step of its Python."""

import contextlib
import signal

import pytest
from crash_mask_scenes import Masking, MaskScene, read_masked, write_bad
from crash_scenes import assert_all_slots_are_free
from crash_victim import at_line, sweep
from crash_workers import warm_process
from test_interrupts import (  # noqa: F401  (fixtures)
    forgotten_unraisables,
    interrupted_everywhere,
    quick_collections,
)


def test_ctrl_c_strands_no_slot_and_leaves_none_half_masked(interrupted_everywhere):  # noqa: F811
    with contextlib.ExitStack() as stack:
        scene = MaskScene(stack)
        ring = scene.ring
        assert read_masked(ring) == 1 and scene.dumped() == {1}
        for _ in interrupted_everywhere(lambda _: read_masked(ring), lambda: write_bad(ring, 2)):
            assert [read_masked(ring) for _ in range(len(ring))] in ([], [2])
            assert_all_slots_are_free(ring)


class MaskingFromTheStart(Masking):
    """The victim may be struck before it has the rollout, or while it waits for the dump."""

    def while_stopped(self):
        for _ in range(len(self.ring)):
            assert read_masked(self.ring) == 1
        super().while_stopped()


@pytest.mark.exhaustive
def test_a_reader_is_killed_at_any_line(shm_dir):
    with warm_process() as call:
        assert (
            call(sweep, MaskingFromTheStart, at_line, signal.SIGKILL, shm_dir, range(1, 5000, 7))
            > 10
        )
