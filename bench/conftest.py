import gc

import pytest

from bench import report
from bench.run import Run
from bench.timing import Race
from bench.workers import pin

RUN = pytest.StashKey[Run]()
# The order of running, and so of the report's rows. Other files follow these.
ORDER = (
    *("small_rows", "large_rows", "contention", "ring_hand_over"),
    *("guard_cost", "replay_features", "pool", "elastic", "compression"),
    *("inputs", "scaling", "growth", "store_growth", "startup"),
)


def pytest_addoption(parser):
    group = parser.getgroup("shmbuf benchmarks")
    group.addoption("--full", action="store_true", help="all peers, full sizes, and the chart")
    group.addoption("--alone", action="store_true", help="leave out the other libraries")
    group.addoption(
        "--scale",
        type=float,
        default=1.0,
        help="shrink buffers and turns by this factor, such as 0.02, to debug the suite",
    )


def pytest_configure(config):
    if not 0 < config.getoption("scale") <= 1:
        raise pytest.UsageError("--scale must be above 0 and at most 1")
    if config.getoption("numprocesses", None):
        raise pytest.UsageError("benchmarks must not run beside each other: leave out -n")
    config.stash[RUN] = Run(*map(config.getoption, ("full", "scale", "alone")))
    # pytest-benchmark's own table has only shmbuf's turns, so it is shown when they are compared.
    config.option.benchmark_quiet = not config.option.benchmark_compare


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(ORDER)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def run(pytestconfig):
    return pytestconfig.stash[RUN]


@pytest.fixture
def race(benchmark, run):
    race = Race(benchmark, run)
    yield race
    run.lines += race.lines
    gc.collect()  # the next case is sized to the memory that is free


@pytest.fixture
def one_core():
    """Holds all threads to one core, so that a helper thread cannot pass for speed."""
    pin(0)
    yield
    pin(None)


@pytest.fixture
def bytecode(monkeypatch, tmp_path_factory):
    """An installed package has its bytecode. Here the round of warming up writes it."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


def pytest_terminal_summary(terminalreporter, config):
    run, outcomes = config.stash[RUN], terminalreporter.stats
    if not run.lines:
        return
    for skipped in outcomes.get("skipped", []):
        run.left_out[skipped.head_line] = skipped.longrepr[2].removeprefix("Skipped: ")
    failed = [
        failure.head_line for kind in ("failed", "error") for failure in outcomes.get(kind, [])
    ]
    terminalreporter.section("shmbuf against its peers")
    terminalreporter.line(report.publish(run, failed, config.rootpath))
