"""Writes a release's golden files, each with the values that this release gave back for it.

Run it once for each release, with that release's package on PYTHONPATH, and never again:

    python tests/stored/write_golden.py RELEASE FORMAT
"""

import json
import lzma
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import arena_images
import checkpoints
import dumps
import numpy as np
import pickled_objects
import runs
from plain_values import plain

import shmbuf
from shmbuf.cli.spec_file import read_spec_file


def write_compressed(path, value):
    path.write_bytes(lzma.compress(value if isinstance(value, bytes) else pickle.dumps(value)))


def write_run(folder, name):
    run, path = runs.RUNS[name], folder / name
    with shmbuf.allocate(name, run.specs(), keep=True, **dict(run.options)) as arena:
        cursors = runs.fill(arena, name)
        arena.guard_events()
        arena.save(snapshot := path.with_suffix(".snapshot"))
    write_compressed(path.with_suffix(".snapshot.xz"), snapshot.read_bytes())
    if name == "killed":
        # A restore makes the newest step of a dead writer readable. In the kept arena, that step
        # waits for the lane's next writer.
        with shmbuf.restore(None, snapshot) as arena, open(f"{path}.restored", "wb") as file:
            np.savez_compressed(file, **runs.contents(arena))
    snapshot.unlink()
    image = arena_images.image_of(Path(os.environ["SHMBUF_DIR"], f"shmbuf.{name}"))
    write_compressed(path.with_suffix(".arena.xz"), image)
    with shmbuf.allocate(name, run.specs(), if_exists="adopt", **dict(run.options)) as arena:
        values = runs.rows_since(arena, cursors) | runs.contents(arena)
    shmbuf.unlink(name)
    np.savez_compressed(path.with_suffix(".npz"), **values)
    if all(cursors.values()):
        path.with_suffix(".cursors").write_bytes(pickle.dumps(cursors))


def write_dump(folder, name, scratch):
    dumps.WRITERS[name](scratch / name)
    shutil.copyfile(scratch / name / "nan_dump_latest.npz", path := folder / f"{name}.npz")
    report = dumps.report("inspect", path)
    del report["dump"]  # its path
    path.with_suffix(".json").write_text(json.dumps(report, indent=1) + "\n")


def write_checkpoints(folder, version):
    for name, (since, _, _) in checkpoints.SB3.items():
        if since <= version:
            (folder / f"sb3_{name}.pkl").write_bytes(pickled := checkpoints.sb3_pickle(name))
            np.savez_compressed(folder / f"sb3_{name}.npz", **checkpoints.sb3_contents(pickled))
    with shmbuf.allocate(None, {"replay": checkpoints.torchrl_spec()}) as arena:
        checkpoints.save_with_torchrl(arena, folder)
        np.savez_compressed(folder / "torchrl.npz", **checkpoints.torchrl_contents(arena))


def main(release, version, scratch):
    root = Path(__file__).with_name("golden") / release
    for part in ("runs", "dumps", "checkpoints"):
        (root / part).mkdir(parents=True)
    for name, run in runs.RUNS.items():
        if run.since <= version <= run.until:
            write_run(root / "runs", name)
    for name in dumps.WRITERS:
        write_dump(root / "dumps", name, scratch)
    write_checkpoints(root / "checkpoints", version)
    write_compressed(root / "pickles.xz", pickled_objects.pickles(scratch))
    # The spec files are written by hand, before this runs.
    read = {path.name: plain(read_spec_file(str(path)).specs) for path in root.glob("specs/*")}
    write_compressed(root / "specs.xz", read)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="shmbuf-test-", dir="/dev/shm") as mount,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ["SHMBUF_DIR"], tempfile.tempdir = mount, scratch
        main(sys.argv[1], int(sys.argv[2]), Path(scratch))
