import json
import os

import pytest
from click.testing import CliRunner

import shmbuf
from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.logind import remove_ipc_risk
from shmbuf.cli import _shmbuf


def doctor(*arguments):
    return CliRunner().invoke(_shmbuf, ["doctor", *map(str, arguments)], catch_exceptions=False)


def test_it_shows_what_fills_the_mount_and_changes_nothing(with_own_mounts):
    done = with_own_mounts("""
    import signal, sys
    from shmbuf.cli.doctor import command
    mount("size=64m")
    live = shmbuf.allocate("live", rows(4 * MIB))
    if not (child := os.fork()):
        sys.frozen = True  # so that it has no clean-up process
        doomed = shmbuf.allocate("killed", rows(8 * MIB))
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    os.mkdir("/dev/shm/cache")
    for name in ("cache/a", "cache/b", "torch\\x1b[2J"):
        with open(f"/dev/shm/{name}", "wb") as file:
            file.write(bytes(MIB))
            file.truncate(50 * MIB)
    os.posix_fallocate(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR), 0, 3 * MIB)
    before = os.listdir("/dev/shm"), used()
    command([], standalone_mode=False)
    assert (os.listdir("/dev/shm"), used()) == before
    live.close()
    from shmbuf.cli.plan import command
    flags = "appo --obs-dim 9 --action-dim 2 --steps-per-env 4 --largest envs"
    command(flags.split(), standalone_mode=False)
    """)
    rows = {tuple(line.split()[:1]): " ".join(line.split()) for line in done.stdout.splitlines()}
    assert rows["shmbuf.killed",].endswith("dead arena")
    assert rows["shmbuf.live",].endswith("live arena")
    assert "2.00 MiB" in rows["cache",]
    assert "1.00 MiB" in rows["torch\\x1b[2J",]
    assert "3.00 MiB" in rows["deleted",]
    assert "shmbuf gc" in done.stdout
    assert "default of 64 MiB" in done.stdout
    assert ("huge",) in rows
    assert "Dead arenas hold 8." in done.stderr


@pytest.mark.parametrize("version", [1, 2])
def test_it_shows_limits_and_past_kills(tree, tmp_path, version):
    if version == 2:
        tree.container(4)
        counter = "/sys/fs/cgroup/memory.events"
    else:
        tree.member("4:memory:/", tree.v1_mount())
        tree.v1("/sys/fs/cgroup/memory", 4)
        counter = "/sys/fs/cgroup/memory/memory.oom_control"
    tree.write(counter, "oom_kill_disable 0\noom 7\noom_kill 3")
    assert f"3 in {counter}" in doctor("--directory", tmp_path).stdout
    found = json.loads(doctor("--directory", tmp_path, "--json").stdout)
    assert found["oom_kills"] == {counter: 3}
    assert 4 << 30 in [limit["headroom_bytes"] for limit in found["limits"]]


def test_a_missing_directory_fails_but_the_rest_is_still_shown(tmp_path):
    result = doctor("--directory", tmp_path / "gone")
    assert result.exit_code == 1
    assert "SHMBUF_DIR" in result.stdout
    assert "/proc/meminfo" in result.stdout


def test_remove_ipc_follows_loginds_configuration(tree):
    assert not remove_ipc_risk("/dev/shm", 1000).at_risk
    tree.write("/run/systemd/system/unit", "")
    tree.write("/etc/systemd/logind.conf", "[Login]\n#RemoveIPC=yes")
    assert remove_ipc_risk("/dev/shm", 1000).at_risk
    assert not remove_ipc_risk("/dev/shm", 0).at_risk
    assert not remove_ipc_risk("/mnt/fast", 1000).at_risk
    tree.write("/etc/systemd/logind.conf", "[Login]\nRemoveIPC = no")
    assert not remove_ipc_risk("/dev/shm", 1000).at_risk
    tree.write("/usr/lib/systemd/logind.conf.d/20-site.conf", "[Login]\nRemoveIPC=true")
    assert "20-site.conf" in remove_ipc_risk("/dev/shm", 1000).reason
    tree.write("/etc/systemd/logind.conf.d/20-site.conf", "")
    assert not remove_ipc_risk("/dev/shm", 1000).at_risk


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/os-release", 'NAME="Red Hat Enterprise Linux"\nID="rhel"\nID_LIKE="fedora"'),
        ("/usr/lib/os-release", 'ID="rocky"\nID_LIKE="rhel centos fedora"'),
        ("/usr/lib/systemd/logind.conf", "[Login]\n#RemoveIPC=no"),
    ],
)
def test_remove_ipc_has_the_distributions_default(tree, path, text):
    tree.write("/run/systemd/system/unit", "")
    tree.write(path, text)
    assert not remove_ipc_risk("/dev/shm", 1000).at_risk
    tree.write("/etc/systemd/logind.conf.d/site.conf", "[Login]\nRemoveIPC=yes")
    assert remove_ipc_risk("/dev/shm", 1000).at_risk


def test_a_missing_arena_names_remove_ipc_only_where_it_is_on(tree, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(shmbuf.NotFound) as without_systemd:
        shmbuf.attach("never-made", directory="/dev/shm")
    assert "RemoveIPC" not in str(without_systemd.value)
    tree.write("/run/systemd/system/unit", "")
    with pytest.raises(shmbuf.NotFound, match=r"RemoveIPC=yes.*loginctl enable-linger"):
        shmbuf.attach("never-made", directory="/dev/shm")


@pytest.mark.parametrize("kind", ["ext4", "btrfs", "tmpfs"])
def test_only_a_tmpfs_gets_the_advice_for_one(tmp_path, monkeypatch, kind):
    device = os.stat(tmp_path).st_dev
    number = "0:9999" if kind == "btrfs" else f"{os.major(device)}:{os.minor(device)}"
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/mountinfo").write_text(f"1 0 {number} / / rw - {kind} x rw\n")
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(1 << 20, "uint8")}, 1 << 24)}
    report = str(shmbuf.plan(specs, directory=tmp_path))
    assert ("remount" in report) == ("--tmpfs" in report) == (kind == "tmpfs")
    assert (f"on a disk ({kind})" in report) == (kind != "tmpfs")
    advice = json.loads(doctor("--directory", tmp_path, "--json").stdout)["advice"]
    assert any("on a disk" in line for line in advice) == (kind != "tmpfs")
