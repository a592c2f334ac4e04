"""Every deliberate breakage still fits the code. `make test-broken` builds and runs them."""

import broken
import pytest


@pytest.mark.parametrize("name", broken.BREAKAGES)
def test_the_text_to_break_is_in_one_file(name):
    old = broken.BREAKAGES[name].old
    found = [path.name for path in broken.sources_in(broken.ROOT) if old in path.read_text()]
    assert len(found) == 1, f"make the edit in tests/soak/broken.py fit today's code: {old!r}"
