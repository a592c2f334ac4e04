"""Processes of the release and of main. Tests that need the release are not in `make test`."""

import interpreter
import pytest
import release

_NEED_THE_RELEASE = {"old", "released"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(release.ROOT / "tests" / "compatibility") and (
            _NEED_THE_RELEASE.intersection(item.fixturenames)
        ):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session")
def released():
    """The release's folder."""
    try:
        return release.build()
    except release.ReleaseUnavailable as error:
        pytest.fail(str(error), pytrace=False)


@pytest.fixture(scope="session")
def idle_interpreters():
    idle = {}
    yield idle
    for each in idle.values():
        each.kill()


def _borrow(idle, version, directory):
    """Tests share an interpreter, unless one kills it or leaves it in mid-call."""
    borrowed = idle.pop(version, None) or interpreter.Interpreter(version)
    borrowed.run(interpreter.start_afresh, directory)
    yield borrowed
    if borrowed.process.poll() is None and not borrowed.busy:
        borrowed.run(interpreter.start_afresh, directory)
        idle[version] = borrowed
    else:
        borrowed.kill()


@pytest.fixture
def old(released, idle_interpreters, shm_dir):
    yield from _borrow(idle_interpreters, "release", shm_dir)


@pytest.fixture
def new(idle_interpreters, shm_dir):
    yield from _borrow(idle_interpreters, "main", shm_dir)


@pytest.fixture(params=["release_first", "main_first"])
def pair(request, old, new):
    """Both versions, in either order."""
    return (old, new) if request.param == "release_first" else (new, old)
