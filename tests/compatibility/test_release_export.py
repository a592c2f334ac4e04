"""The release's files are found in a full clone and in a shallow one, and missed aloud."""

import subprocess

import pytest
import release


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    command = ["git", "-C", folder, *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def first_commit(tmp_path):
    """Of a repository with two, which has a shallow clone beside it."""
    git(tmp_path, "init", "full")
    for text in ("released", "later"):
        (tmp_path / "full" / "file").write_text(text)
        git(tmp_path / "full", "add", "file")
        git(tmp_path / "full", "commit", "-m", text)
    git(tmp_path, "clone", "--depth=1", (tmp_path / "full").as_uri(), "shallow")
    return git(tmp_path / "full", "rev-parse", "HEAD~")


@pytest.mark.parametrize("clone", ["full", "shallow"])
def test_a_clone_gives_the_releases_files(tmp_path, first_commit, clone):
    release.export(tmp_path / clone, tmp_path / "exported", first_commit)
    assert (tmp_path / "exported" / "file").read_text() == "released"


def test_missing_history_is_named_with_its_remedy(tmp_path, first_commit):
    git(tmp_path / "shallow", "remote", "remove", "origin")
    with pytest.raises(release.ReleaseUnavailable, match=r"not in the git history.*--unshallow"):
        release.export(tmp_path / "shallow", tmp_path / "exported", first_commit)
