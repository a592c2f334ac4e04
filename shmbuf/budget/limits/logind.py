"""Tells whether systemd will delete this user's arenas at their last logout."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import re
from collections.abc import Iterator
from typing import NamedTuple

from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.kernel_files import is_absent, read_text
from shmbuf.support.arguments import DEFAULT_DIRECTORY

REMEDY = "run `loginctl enable-linger`, or name a tmpfs that logind does not clean in SHMBUF_DIR"

_FIRST_REGULAR_UID = 1000
_CONFIG_DIRECTORIES = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
_FALSE, _TRUE = ("no", "n", "false", "f", "off", "0"), ("yes", "y", "true", "t", "on", "1")
_RED_HAT_FAMILY = re.compile(r"^ID(_LIKE)?=.*\b(rhel|centos)\b", re.M)


class RemoveIpc(NamedTuple):
    at_risk: bool
    reason: str


def remove_ipc_risk(directory: str, uid: int) -> RemoveIpc:
    path = f"{os.path.realpath(directory)}/"
    runtime = re.match(r"/run/user/([0-9]{1,10})/", path)
    if not (runtime or path.startswith(f"{DEFAULT_DIRECTORY}/")):
        return RemoveIpc(False, f"logind cleans only {DEFAULT_DIRECTORY} and /run/user")
    if is_absent("/run/systemd/system"):
        return RemoveIpc(False, "no systemd is visible here")
    with contextlib.suppress(KeyError, OverflowError):  # a user without a name cannot linger
        name = pwd.getpwuid(int(runtime[1]) if runtime else uid).pw_name
        if os.path.exists(f"{kernel_files.ROOT}/var/lib/systemd/linger/{name}"):
            return RemoveIpc(False, f"{name} lingers after logging out")
    if runtime:
        return RemoveIpc(True, f"{runtime[0]} is removed whatever RemoveIPC says")
    if uid < _FIRST_REGULAR_UID:
        return RemoveIpc(False, "root and system users are exempt")
    value, source = _setting()
    return RemoveIpc(value.lower() not in _FALSE, f"RemoveIPC={value} ({source})")


def _setting() -> tuple[str, str]:
    """Returns the last value that is set, reading the main file and then the sorted drop-ins."""
    main = [path for d in _CONFIG_DIRECTORIES if not is_absent(path := f"{d}/logind.conf")][-1:]
    drop_ins = {
        name: f"{directory}/logind.conf.d/{name}"
        for directory in _CONFIG_DIRECTORIES
        for name in glob.glob("*.conf", root_dir=f"{kernel_files.ROOT}{directory}/logind.conf.d")
    }
    setting = _default(main)
    for path in main + [drop_ins[name] for name in sorted(drop_ins)]:
        for value in _assignments(read_text(path) or ""):
            setting = value, path
    return setting


def _assignments(text: str) -> Iterator[str]:
    """Yields the values that systemd accepts: booleans under [Login], with no comment after."""
    text = re.sub(r"^[ \t]*[#;].*\n?", "", text.removeprefix("\ufeff"), flags=re.M)
    section = ""
    for line in map(str.strip, text.replace("\\\n", " ").split("\n")):
        section = line if line.startswith("[") else section
        key, _, value = map(str.strip, line.partition("="))
        if (section, key) == ("[Login]", "RemoveIPC") and value.lower() in _FALSE + _TRUE:
            yield value


def _default(main_files: list[str]) -> tuple[str, str]:
    """The default is compiled in, and the main file comes with it as an entry commented out."""
    release = read_text("/etc/os-release") or read_text("/usr/lib/os-release") or ""
    if _RED_HAT_FAMILY.search(release):
        return "no", "this distribution's default"
    for path in main_files:
        if shown := re.search(r"^#RemoveIPC=(\w+)", read_text(path) or "", re.M):
            return shown[1], f"the default that {path} shows"
    return "yes", "the default"
