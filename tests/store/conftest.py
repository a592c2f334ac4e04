import disk_shim
import pytest


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    """The library that `disk_shim.run_with_shim` preloads."""
    return disk_shim.build(tmp_path_factory.mktemp("shim"))
