"""The C has no cycle among its modules, and its layers depend only on those below them."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

NATIVE = Path(__file__).resolve().parents[2] / "shmbuf" / "_native"
SOURCES = sorted(NATIVE.rglob("*.[ch]"))
LAYERS = {
    "kernels": 1,
    "_native": 2,
    "memory": 3,
    "replay": 4,
    "disk": 4,
    "ring": 4,
    "exchange": 4,
    "binding": 6,
}


def included(path):
    names = re.findall(r'^#include "(.*)"', path.read_text(), re.M)
    return [(path.parent / name).resolve() for name in names]


def test_no_modules_include_each_other():
    graph = TopologicalSorter()
    for path in SOURCES:
        graph.add(path.stem, *(other.stem for other in included(path) if other.stem != path.stem))
    assert "module" in list(graph.static_order())  # which raises for a cycle


def test_no_file_includes_a_higher_layer():
    def layer(path):
        # Writers read the limits, and the monitor drives the buffers.
        return {"shared": 0, "monitor": 5}.get(path.stem, LAYERS[path.parent.name])

    assert [(a.name, b.name) for a in SOURCES for b in included(a) if layer(b) > layer(a)] == []


def test_a_header_declares_only_its_own_modules_functions():
    """Otherwise two modules could call each other with no include to show it."""
    declared = re.compile(r"^(?!static|typedef|#)\w[\w *]*?(\w+)\([^;{]*\);", re.M)
    for header in NATIVE.rglob("*.h"):
        text = re.sub(r"__attribute__\(\(\w+\)\) ", "", header.read_text())
        for name in set(declared.findall(text)) - {"crash_point"}:
            if header.name == "exports.h":  # nothing calls module.c, so its calls close no cycle
                users = [path.name for path in SOURCES if name in path.read_text()]
                assert len(users) == 3 and "module.c" in users, name
            else:
                source = header.with_suffix(".c").read_text()
                assert re.search(rf"^\w.*\b{name}\(", source, re.M), name
