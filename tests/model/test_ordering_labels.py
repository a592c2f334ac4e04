"""Every memory ordering in the C has a label such as [claim], and every label has both sides."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

SOURCES = sorted((Path(__file__).parents[2] / "shmbuf" / "_native").rglob("*.[ch]"))
_FULL = r"memory_order_seq_cst|atomic_compare_exchange\w+\(.*\*/"
SIDES = {
    "release": re.compile(rf"\b(store|fence)_release\(|__ATOMIC_RELEASE|{_FULL}"),
    "acquire": re.compile(rf"\b(load|fence)_acquire\(|__ATOMIC_ACQUIRE|{_FULL}"),
}
LABEL = re.compile(r"/\* \[([a-z][a-z -]+)\]")


def faults_in(lines):
    sides_of, faults = defaultdict(set), []
    for line in lines:
        sides = {side for side, pattern in SIDES.items() if pattern.search(line)}
        if label := LABEL.search(line):
            sides_of[label[1]] |= sides
        elif sides and not line.startswith("#define"):
            faults.append(f"no label: {line.strip()}")
    for label, sides in sides_of.items():
        faults += [f"[{label}] has no {side}" for side in SIDES if side not in sides]
    return faults


def native_text():
    return "".join(source.read_text() for source in SOURCES)


def test_every_ordering_is_labelled_and_paired():
    assert "[claim]" in native_text()
    assert faults_in(native_text().splitlines()) == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("fence_release(); /* [reuse] */", "", "[reuse] has no release"),
        (
            "load_acquire(&lane->vouched)",
            "load_relaxed(&lane->vouched)",
            "[vouched] has no acquire",
        ),
        ("fence_release(); /* [claim] */", "fence_release();", "no label: fence_release();"),
    ],
)
def test_a_missing_side_or_label_is_found(old, new, fault):
    assert fault in faults_in(native_text().replace(old, new).splitlines())
