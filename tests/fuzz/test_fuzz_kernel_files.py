"""Whatever /proc and the cgroup files say, a plan comes out, and can be printed."""

import re

import fuzzing
import pytest

import shmbuf
from shmbuf.budget.limits import kernel_files

TOP = "sys/fs/cgroup"
SPECS = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(100)}, 1_000_000)}
_HOST = {
    "proc/meminfo": "MemTotal: 9000000 kB\nMemFree: 1 kB\nMemAvailable: 8000000 kB\nDirty: 5 kB\n"
    "CommitLimit: 7000000 kB\nCommitted_AS: 100 kB\n",
    "proc/sys/vm/overcommit_memory": "2\n",
    "proc/self/status": "VmSize: 100 kB\n",
}
_V1_LEVEL = {
    "memory.limit_in_bytes": "4294967296\n",
    "memory.usage_in_bytes": "1073741824\n",
    "memory.memsw.limit_in_bytes": "9223372036854771712\n",
    "memory.use_hierarchy": "1\n",
    "memory.oom_control": "oom_kill 0\n",
    "memory.stat": "hierarchical_memory_limit 2147483648\ntotal_active_file 4096\ntotal_dirty 1\n",
}
_V2_LEVEL = {
    "memory.max": "4294967296\n",
    "memory.high": "max\n",
    "memory.current": "1073741824\n",
    "memory.events": "oom_kill 0\n",
    "memory.stat": "anon 4096\nactive_file 8192\ninactive_file 4096\nfile_dirty 4096\n",
}


def machine(membership, mount, level):
    files = {f"{TOP}/{at}{name}": text for at in ("", "a/", "a/b/") for name, text in level.items()}
    mounts = f"26 1 0:22 / /dev/shm rw - tmpfs shm rw,size=64k\n30 24 0:26 / /{TOP} rw - {mount}\n"
    return {**_HOST, **files, "proc/self/cgroup": membership, "proc/self/mountinfo": mounts}


MACHINES = {
    "v1": machine("4:cpu,memory:/a/b\n0::/\n", "cgroup cgroup rw,cpu,memory", _V1_LEVEL),
    "v2": machine("0::/a/b\n", "cgroup2 cgroup2 rw", _V2_LEVEL),
}
_ODD_TOKENS = [
    *(
        b"",
        b"0",
        b"1",
        b"-1",
        b"-5",
        b"max",
        b"1e9",
        b"9" * 19,
        b"9" * 20,
        b"9" * 5000,
        b"\xd9\xa3",
    ),
    *(b"/", b"/..", b"/../..", b"/a/../b", b"/" + b"x" * 5000, b"/a" * 3000, b"/.." * 3000),
    *(b"\\040", b"\\000", b"\\777", b"\0", b"\xff", b"\n", b" - ", b":", b"memory", b"cgroup2"),
]


def damaged(chance, content):
    if chance.random() < 0.3:
        return fuzzing.garbled(chance, content)
    tokens = re.split(rb"([ :\n])", content)
    tokens[chance.randrange(0, len(tokens), 2)] = chance.choice(_ODD_TOKENS)
    return b"".join(tokens)


@pytest.mark.parametrize("version", MACHINES)
def test_garbled_files_give_a_plan(tmp_path, monkeypatch, version):
    files = {tmp_path / path: text.encode() for path, text in MACHINES[version].items()}
    for file, content in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    assert any(limit.limit_bytes == 4 << 30 for limit in shmbuf.plan(SPECS).limits)
    leading = [tmp_path / "proc/self/cgroup", tmp_path / "proc/self/mountinfo"]

    def case(chance):
        chosen = chance.sample([*files, *leading * 4], chance.randint(1, 4))
        for file in chosen:
            file.write_bytes(damaged(chance, files[file]))
        plan = shmbuf.plan(SPECS)
        assert plan.verdict in ("ok", "warn", "refuse") and str(plan).encode()
        assert all((limit.used_bytes or 0) >= 0 for limit in plan.limits)
        for file in chosen:
            file.write_bytes(files[file])

    fuzzing.each_case(120, case)
