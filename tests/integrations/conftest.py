import gc
import sys

import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """SB3's buffer runs the cycle collector, which would walk all the frameworks' objects."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def seeded_frameworks():
    """The frameworks draw from global generators, whose state would depend on earlier tests."""
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
