import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """SB3's buffer runs the cycle collector, which would walk all the frameworks' objects."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
