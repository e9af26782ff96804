BIN := .venv/bin
# Python 3.12 as the Arm nodes see it.
NODE_PYTHON ?= /usr/bin/python3.12
PYTEST := $(BIN)/python -m pytest
MARKS ?= not full and not gpu and not new_slurm

.PHONY: setup setup-launcher setup-arm apptainer lock run lint test test-full test-gpu test-trainer test-launcher test-slurm-new soak gpu-kit

setup: .venv/.ready

.venv/.ready: requirements.lock setup.cfg
	scripts/environment.sh native
	touch $@

# For a login node whose jobs run in an image.
setup-launcher:
	scripts/environment.sh launcher

setup-arm:
	scripts/environment.sh arm '$(NODE_PYTHON)'

# The container tests use this Apptainer where there is none on PATH.
apptainer: .tools/apptainer/bin/apptainer

.tools/apptainer/bin/apptainer:
	micromamba create --yes --quiet --prefix '$(CURDIR)/.tools/apptainer' --override-channels --channel conda-forge 'apptainer>=1.4'

lock:
	scripts/environment.sh lock

run: setup
	$(BIN)/python -m launcher submit --follow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run containers/*.sh scripts/*.sh tests/minislurm tests/newslurm

# Side by side, since one half mostly waits for Slurm.
test: lint
	$(MAKE) --jobs 2 --output-sync test-trainer test-launcher

# One after the other, since some of these tests must start a run within its time limit.
test-full: lint
	$(MAKE) --jobs 1 test-trainer test-launcher MARKS='not gpu and not new_slurm'

test-trainer: setup
	$(PYTEST) tests/engines -m '$(MARKS)'

# Each worker has a cluster of its own.
test-launcher: setup
	$(PYTEST) tests/slurm -m '$(MARKS)' --numprocesses 6 --dist worksteal
	$(PYTEST) --ignore tests/slurm --ignore tests/engines -m '$(MARKS)'

# The Slurm tests again under Slurm 24.11, with those that need it.
test-slurm-new: MARKS = not full and not gpu
test-slurm-new: setup
	tests/newslurm $(PYTEST) tests/slurm -m '$(MARKS)' --numprocesses 6 --dist worksteal

test-gpu: setup
	$(BIN)/python -m pytest -m gpu

# For a machine with a GPU and no network.
gpu-kit: setup
	$(BIN)/python -m gpu_kit.build

soak: setup
	$(BIN)/python -m tests.soak $(SOAK)
