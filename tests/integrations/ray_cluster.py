"""A two-node Ray cluster that can reach nothing and leaves nothing.

`isolated` wraps a command in new namespaces: a network with only loopback, a process tree that
ends with the command, and a scratch tmpfs that goes with it. `two_nodes` runs only in there.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

OBJECT_STORE_BYTES = 200 << 20
_UNSHARE = [
    *("unshare", "--user", "--map-root-user", "--net", "--uts", "--mount"),
    *("--pid", "--fork", "--mount-proc", "--kill-child"),
]
# The host name is one that resolves without a name server.
_PREPARE = (
    'ip link set lo up && hostname localhost && mount -t tmpfs -o size=1g tmpfs "$RAY_TMPDIR" '
    '&& mkdir "$SHMBUF_DIR" && exec "$@"'
)


def obstacle():
    """Why `isolated` cannot work here, or None."""
    if missing := [tool for tool in ("unshare", "ip", "hostname") if not shutil.which(tool)]:
        return f"needs {' and '.join(missing)}"
    return isolated(["true"], capture_output=True, text=True).stderr or None


def isolated(command, **run_options):
    # Directly under /tmp, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        environment |= {
            "HOME": scratch,
            "TMPDIR": scratch,
            "RAY_TMPDIR": scratch,
            "SHMBUF_DIR": f"{scratch}/shm",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
            ),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray then takes loopback for its address, and does not look for a route to the world.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        wrapped = [*_UNSHARE, "sh", "-c", _PREPARE, "sh", *command]
        return subprocess.run(wrapped, env=environment, check=False, **run_options)


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "RAY_TMPDIR" in os.environ


def attempts_to_leave():
    """How often anything in this network namespace has tried an address beyond loopback."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    version_6 = Path("/proc/net/snmp6")
    words = version_6.read_text().split() if version_6.exists() else ["Ip6OutNoRoutes", 0]
    return int(counts[names.index("OutNoRoutes")]) + int(words[words.index("Ip6OutNoRoutes") + 1])


@contextlib.contextmanager
def two_nodes(second_node=None):
    """Yields the cluster, with this process as a driver on its head node.

    The other node starts inside the context ``second_node``, and inherits its environment.
    """
    assert is_isolated(), "Ray is only started through isolated()"
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    node = {
        "num_cpus": 1,
        "resources": {"TPU": 0},  # Ray would ask a metadata address about any that it found
        "node_ip_address": "127.0.0.1",
        "object_store_memory": OBJECT_STORE_BYTES,
        "plasma_directory": os.environ["SHMBUF_DIR"],
    }
    quick_to_notice = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 3,
    }
    cluster = Cluster(shutdown_at_exit=False)
    try:
        # With the dashboard and usage statistics off, Ray still starts the dashboard's process,
        # which asks the clouds' metadata addresses where it runs.
        with mock.patch.object(Node, "start_api_server"):
            cluster.add_node(include_dashboard=False, _system_config=quick_to_notice, **node)
        with second_node or contextlib.nullcontext():
            cluster.add_node(**node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
