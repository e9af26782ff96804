BIN := .venv/bin
# Python 3.12 as the Arm nodes see it.
NODE_PYTHON ?= /usr/bin/python3.12
PYTEST := $(BIN)/python -m pytest
MARKS ?= not full and not gpu and not new_slurm
TRL_VERSION := 1.20.0
TRL := .tools/trl-$(TRL_VERSION)

.PHONY: setup setup-launcher setup-arm apptainer chat-templates example-pythons lock run lint test test-full test-unit test-engines test-jobs test-gpu test-trainer test-launcher test-slurm-new soak gpu-kit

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

# The tests of episodes use the models' real chat templates, which TRL's wheel ships.
chat-templates: $(TRL)

$(TRL): | .venv/.ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --link-mode copy --target $@.partial trl==$(TRL_VERSION)
	mv $@.partial $@

# OpenEnv and verifiers conflict with vLLM, so the tests of their examples give each a Python of its own.
example-pythons: .tools/openenv/.ready .tools/verifiers/.ready

.tools/%/.ready: recipes/%/requirements.txt | .venv/.ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode --link-mode copy --requirements $<
	touch $@

lock:
	scripts/environment.sh lock

run: setup
	$(BIN)/python -m launcher submit --follow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run containers/*.sh scripts/*.sh tests/minislurm tests/newslurm

# The engine tests run beside the others, which mostly wait for Slurm or for one process.
test: lint test-unit
	$(MAKE) --jobs 2 --output-sync test-engines test-jobs

# The tests marked `idle` must start a run within its time limit, so they come last and alone.
test-full: lint test-unit example-pythons
	$(MAKE) --jobs 2 --keep-going test-engines test-jobs MARKS='not gpu and not new_slurm and not idle'
	$(PYTEST) tests/e2e -m idle

test-unit: setup
	$(PYTEST) tests/unit -m '$(MARKS)' --numprocesses 2 --dist loadfile

test-engines: setup chat-templates
	$(PYTEST) tests/engines -m '$(MARKS)'

# Each worker of the Slurm tests has a cluster of its own.
test-jobs: setup
	$(PYTEST) tests/slurm -m '$(MARKS)' --numprocesses 6 --dist worksteal
	$(PYTEST) tests/compat tests/e2e tests/gpu -m '$(MARKS)'

# Other names for the two halves.
test-trainer: test-engines
test-launcher: test-unit test-jobs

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
	$(BIN)/python -m tests.support.soak $(SOAK)
