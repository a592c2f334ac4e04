"""How fast a learner samples a two-node Ray pool: python bench/ray_throughput.py

Both nodes are on this machine, in a network namespace that has only loopback. The figures are
therefore Ray's and shmbuf's own cost, which a real network can only add to.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "integrations"))

import numpy as np
import ray
import ray_cluster

import shmbuf
from shmbuf.integrations import ray as shmbuf_ray

ROWS = 100_000
ROW_BYTES = 1720 + 8  # with its id
PAYLOAD_SHARE = 0.94  # of an Ethernet link, after the headers of TCP and IP
WEIGHTS = 1 << 20


@ray.remote(num_cpus=0)
def fill(name):
    with shmbuf_ray.attach(name) as arena:
        replay = arena.replay()
        rows = {key: np.ones((1000, *f.shape), f.dtype) for key, f in replay.spec.fields.items()}
        for _ in range(ROWS // 1000):
            replay.add(rows)


def per_second(call, seconds):
    """The median of three runs, after one to warm up."""

    def run():
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            call()
            calls += 1
        return calls / elapsed

    return statistics.median([run() for _ in range(4)][1:])


def measure(seconds):
    fields = shmbuf.offpolicy(1, 1, 98, 29, 101, 1, 1)["replay"].fields
    specs = {
        "replay": shmbuf.ReplaySpec(fields, ROWS),
        "policy": shmbuf.WeightsSpec({"w": shmbuf.Field(WEIGHTS)}),
    }
    with ray_cluster.two_nodes(), shmbuf_ray.allocate("bench", specs, patience=60) as pool:
        strategies = [shard.scheduling_strategy for shard in pool.shards]
        ray.get([fill.options(scheduling_strategy=where).remote("bench") for where in strategies])
        assert [shard.rows["replay"] for shard in pool.shards] == [ROWS, ROWS]
        print(f"Ray {ray.__version__}, two nodes on {len(os.sched_getaffinity(0))} cores in all\n")
        print("| Batch | Prefetch | Batches/s | Rows/s | MB/s | Network limits below |")
        print("|--:|--:|--:|--:|--:|--:|")
        for batch_size in (256, 2048, 8192):
            for prefetch in (0, 2):
                batches = pool.batches(batch_size, prefetch=prefetch, timeout=60)
                rate = per_second(batches.__next__, seconds)
                bytes_per_second = rate * batch_size * ROW_BYTES
                link = bytes_per_second / 2 * 8 / PAYLOAD_SHARE  # half the rows are the learner's
                print(
                    f"| {batch_size:,} | {prefetch} | {rate:,.0f} | {rate * batch_size:,.0f} | "
                    f"{bytes_per_second / 1e6:,.0f} | {link / 1e9:.2f} Gbit/s |",
                    flush=True,
                )
        weights = {"w": np.ones(WEIGHTS, np.float32)}
        rate = per_second(lambda: pool.publish(weights), seconds)
        print(f"\nPublishing 4 MiB of weights to both nodes takes {1000 / rate:.1f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of each run")
    seconds = parser.parse_args().seconds
    if ray_cluster.is_isolated():
        return measure(seconds)
    if obstacle := ray_cluster.obstacle():
        return f"cannot isolate Ray: {obstacle}"
    return ray_cluster.isolated([sys.executable, __file__, *sys.argv[1:]]).returncode


if __name__ == "__main__":
    sys.exit(main())
