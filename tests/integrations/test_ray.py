"""Runs ray_scenes.py against a real two-node cluster, in namespaces of its own."""

import os
import sys
from pathlib import Path

import pytest

pytest.importorskip("ray")

import ray_cluster

import shmbuf
from shmbuf.integrations import ray as shmbuf_ray


@pytest.mark.timeout(600)
def test_on_a_two_node_cluster():
    if obstacle := ray_cluster.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot isolate Ray: {obstacle}")
    scenes = Path(__file__).with_name("ray_scenes.py")
    options = ["--noconftest", "-p", "no:cacheprovider", "--tb=short", "-v"]
    result = ray_cluster.isolated(
        [sys.executable, "-m", "pytest", *options, scenes],
        capture_output=True,
        text=True,
        timeout=570,
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


def test_it_never_starts_ray_by_itself():
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8)}
    with pytest.raises(shmbuf.ShmbufError, match=r"ray\.init"):
        shmbuf_ray.allocate("run", specs)
    with pytest.raises(shmbuf.ShmbufError, match=r"ray\.init"):
        shmbuf_ray.attach("run")
