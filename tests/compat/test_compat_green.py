import time

import pytest

from shmbuf.compat.green import GreenAgentTracker, GreenMetrics


def test_the_keys_and_their_decimals():
    assert GreenMetrics(1.23456, 2.34567, 7, 3.45678, 4.5678, 5.6789, 6.789).to_dict() == {
        "green_step_time_ms": 1.235,
        "green_avg_step_time_ms": 2.346,
        "green_total_steps": 7,
        "green_total_time_s": 3.457,
        "green_peak_memory_mb": 4.57,
        "green_current_memory_mb": 5.68,
        "green_cpu_percent": 6.8,
    }


def test_steps_are_timed_and_a_reset_starts_afresh():
    tracker = GreenAgentTracker()
    tracker.track_step(lambda: None)
    result, metrics = tracker.track_step(lambda: time.sleep(0.01) or "obs")
    assert (result, metrics["green_total_steps"]) == ("obs", 2)
    assert metrics["green_step_time_ms"] >= 10
    assert 1000 * metrics["green_total_time_s"] == pytest.approx(
        2 * metrics["green_avg_step_time_ms"], abs=0.51
    )
    assert metrics["green_peak_memory_mb"] >= metrics["green_current_memory_mb"] > 1
    assert tracker.get_summary().keys() == metrics.keys()
    assert tracker.track_reset(lambda: "first")[1]["green_total_steps"] == 1
    tracker.reset()
    assert tracker.get_metrics() == GreenMetrics()


def test_a_disabled_tracker_only_calls():
    tracker = GreenAgentTracker(enabled=False)
    assert tracker.track_step(lambda: 3) == tracker.track_reset(lambda: 3) == (3, {})
    assert tracker.get_metrics().total_steps == 0
