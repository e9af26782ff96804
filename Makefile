BIN := .venv/bin
# Python 3.12 as the Arm nodes see it.
NODE_PYTHON ?= /usr/bin/python3.12
# These mostly wait for Slurm, so several run at once, each worker with a cluster of its own.
SCHEDULER_TESTS := $(BIN)/python -m pytest tests/slurm --numprocesses 6 --dist worksteal
OTHER_TESTS := $(BIN)/python -m pytest --ignore tests/slurm

.PHONY: setup setup-arm lock run lint test test-full test-gpu soak

setup: .venv/.ready

.venv/.ready: requirements.lock setup.cfg
	scripts/environment.sh native
	touch $@

setup-arm:
	scripts/environment.sh arm '$(NODE_PYTHON)'

lock:
	scripts/environment.sh lock

run: setup
	$(BIN)/python -m launcher submit --follow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run scripts/*.sh tests/minislurm

test: lint
	$(SCHEDULER_TESTS) -m 'not full'
	$(OTHER_TESTS) -m 'not full and not gpu'

test-full: lint
	$(SCHEDULER_TESTS)
	$(OTHER_TESTS)

test-gpu: setup
	$(BIN)/python -m pytest -m gpu

soak: setup
	$(BIN)/python -m tests.soak $(SOAK)
