import disk_shim
import pytest


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    """The library that `disk_shim.run_with_shim` preloads."""
    return disk_shim.build(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def no_patience(monkeypatch):
    """A store that is held is refused at once."""
    monkeypatch.setattr("shmbuf.persistence.store.lock._PATIENCE_SECONDS", 0)
