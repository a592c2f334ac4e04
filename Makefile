# Every target installs what it needs into one virtual environment. docs/development.md lists the
# Debian packages that the slower checks need besides.
PYTHON ?= python3
VENV ?= .venv
# The release that the adapters are tested against. `TORCH=torch` keeps one that is installed.
TORCH ?= torch==2.13.0
# What `test-newest` fetches from conda-forge.
NEWEST_PYTHON ?= 3.15

# The tests start hundreds of Pythons, and without cached bytecode each would compile the package.
unexport PYTHONDONTWRITEBYTECODE

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
PYTEST := $(PY) -m pytest -q
IN_PARALLEL := -n 2 --dist worksteal
NATIVE := $(wildcard shmbuf/_native/*.[ch] shmbuf/_native/*/*.[ch])
C_FILES := $(NATIVE) $(wildcard tests/native/*.[ch])
BUILT := $(VENV)/.built
# The tests that need torch, Stable-Baselines3, TorchRL or Ray.
HEAVY := $(filter-out %/test_gymnasium.py,$(wildcard tests/integrations/test_*.py)) \
	tests/stored/test_golden_checkpoints.py
WITHOUT_HEAVY := $(HEAVY:%=--ignore=%)

.PHONY: demo install-adapters test test-all test-long test-rest test-adapters test-anonymous test-every-step test-kernel test-native test-sanitized test-model \
	test-newest test-oldest test-conda test-package test-broken soak lint format \
	bench bench-full bench-commit bench-heaps elastic-chart test-elastic test-store clean

demo: $(BUILT)
	$(PY) -m shmbuf demo

test: $(BUILT) $(VENV)/.has-test
	$(PYTEST) $(IN_PARALLEL) -m "not exhaustive" $(WITHOUT_HEAVY)

test-all: test test-rest test-adapters

# What CI leaves out or shortens.
test-long: test-rest test-anonymous test-sanitized test-model test-kernel test-elastic test-package \
	test-store test-conda test-broken soak

install-adapters: $(VENV)/.has-adapters

test-rest: $(BUILT) $(VENV)/.has-test $(VENV)/.has-adapters
	$(PYTEST) $(IN_PARALLEL) -m exhaustive $(WITHOUT_HEAVY) $(ARGS)

test-adapters: $(BUILT) $(VENV)/.has-test $(VENV)/.has-adapters
	$(PYTEST) $(IN_PARALLEL) $(HEAVY)

# In an IPC namespace of its own, which takes along any segment that a failing test leaves.
test-anonymous: $(BUILT) $(VENV)/.has-test
	SHMBUF_TEST_BACKING=anonymous unshare --ipc $(if $(filter 0,$(shell id -u)),,--map-root-user) \
		$(PYTEST) $(IN_PARALLEL) -m "not exhaustive" tests/lifetime tests/crash $(ARGS)

test-every-step: $(BUILT) $(VENV)/.has-test
	SHMBUF_TEST_EVERY_STEP=1 $(PYTEST) $(IN_PARALLEL) tests/crash $(ARGS)

test-kernel: $(BUILT)
	$(PY) tests/kernel/sweep.py $(ARGS)
	$(PY) tests/kernel/measured_jobs.py $(ARGS)

test-elastic: $(BUILT)
	$(PY) tests/kernel/elastic_jobs.py $(ARGS)

test-store: $(BUILT)
	$(PY) tests/kernel/store_jobs.py $(ARGS)

test-model: | $(PY)
	$(PY) tests/model/check.py

test-native: | $(PY)
	$(PY) tests/native/run.py

test-sanitized: $(BUILT) $(VENV)/.has-test
	SHMBUF_TEST_FUZZ=$${SHMBUF_TEST_FUZZ:-1} $(PY) tests/native/sanitized_suite.py $(ARGS)

test-package: $(VENV)/.has-test $(VENV)/.has-conda
	$(PY) tests/package/check_package.py

# Both Pythons build the extension in place, so each must do that again after the other.
test-newest: $(VENV)/.has-conda
	rm -f $(BUILT) $(VENV)-$(NEWEST_PYTHON)/.built
	python=$$($(PY) tests/package/conda_python.py $(NEWEST_PYTHON)) && \
		$(MAKE) test PYTHON="$$python" VENV=$(VENV)-$(NEWEST_PYTHON)

test-oldest: | $(PY)
	$(PY) tests/integrations/oldest.py $(ARGS)

test-conda: $(VENV)/.has-conda
	$(PY) tests/package/check_conda.py $(ARGS)

test-broken: $(BUILT) $(VENV)/.has-test
	$(PY) tests/soak/broken.py $(ARGS)

soak: $(BUILT) $(VENV)/.has-soak
	$(PY) tests/soak/campaign.py $(ARGS)

lint: $(BUILT) $(VENV)/.has-lint $(VENV)/.has-adapters
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	CFLAGS=-Werror $(PY) setup.py --quiet build_ext --force --build-lib build/lint --build-temp build/lint

format: $(VENV)/.has-lint
	$(PY) -m ruff check --fix-only .
	$(PY) -m ruff format .
	$(VENV)/bin/clang-format -i $(C_FILES)

bench: $(BUILT) $(VENV)/.has-bench
	$(PYTEST) bench

bench-full: $(BUILT) $(VENV)/.has-bench $(VENV)/.has-adapters $(VENV)/.has-peers
	$(PYTEST) bench --full

bench-commit: $(BUILT) $(VENV)/.has-bench $(VENV)/.has-test
	$(PY) -m bench.against_commit $(ARGS)

bench-heaps: $(BUILT) $(VENV)/.has-adapters
	$(PY) -m bench.heaps $(ARGS)

elastic-chart: $(BUILT) $(VENV)/.has-charts
	$(PY) -m bench.elastic_chart docs/images/elastic.png

clean:
	rm -rf $(VENV) $(VENV)-$(NEWEST_PYTHON) build dist *.egg-info shmbuf/_native/*.so

$(PY):
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"

$(BUILT): $(NATIVE) setup.py pyproject.toml | $(PY)
	$(PIP) --editable .
	touch $@

$(VENV)/.has-adapters: ALSO := "$(TORCH)"
$(VENV)/.has-%: pyproject.toml | $(PY)
	$(PIP) --group $* $(ALSO)
	touch $@
