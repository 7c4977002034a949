# `make train ARGS="trainer.devices=2"` passes ARGS on; so do the test targets and the benchmarks.
ifneq ($(filter test-current install-current,$(MAKECMDGOALS)),)
PYTHON ?= python3.12
VENV ?= .venv-current
endif
ifneq ($(filter test-lmms,$(MAKECMDGOALS)),)
VENV ?= .venv-lmms
endif
ifneq ($(filter test-cuda test-architectures,$(MAKECMDGOALS)),)
VENV ?= .venv-cuda
endif
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
# The tests start many interpreters, and each would otherwise compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-quick test-all test-current test-lmms test-cuda test-architectures test-integration lint bench bench-commands gpu-check install install-current

train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)

test: lint
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not exhaustive and not slow and not network" $(ARGS)

test-all: lint
	$(PYTEST) $(ARGS)

# The suite on megatron-core's current release, which needs Python 3.12, in an environment of its own.
test-current: install-current
	$(PYTEST) -m "not exhaustive" $(ARGS)

# In an environment of its own, as lmms-eval needs older releases of some libraries.
test-lmms: $(VENV)/.installed-lmms
	$(BIN)/python -c 'import nemo_vlm.evaluation.lmms'
	$(BIN)/python -m pytest tests/evaluation/test_lmms.py $(ARGS)

# The GPU's code paths, on the CUDA build of torch. It needs no GPU. Each folder patches torch in its
# own way, so each has its own processes.
test-cuda: $(VENV)/.installed-cuda
	$(PYTEST) -m "not exhaustive" tests/cuda/fake $(ARGS)
	$(PYTEST) tests/cuda/interpreted $(ARGS)
	$(PYTEST) -m "torchvision and not exhaustive" tests/models/transformers $(ARGS)

# The transformers backend on every architecture. Many of their processors need torchvision.
test-architectures: $(VENV)/.installed-cuda
	$(PYTEST) tests/models/transformers/test_architectures.py $(ARGS)

# The image, SLURM, two hosts, installed packages and a notebook, all real. It needs root on Debian.
test-integration: $(VENV)/.installed-integration
	scripts/install-integration.sh
	$(BIN)/python -m pytest tests/integration $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/speed.py $(if $(DATA),--data "$(DATA)") $(if $(VIDEOS),--videos "$(VIDEOS)") $(ARGS)

bench-commands: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.commands $(ARGS)

gpu-check: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

install: $(VENV)/.installed-dev

install-current: $(VENV)/megatron-oldest $(VENV)/.installed-dev

# Off the import path: a test moves a checkpoint between this release and the current one.
$(VENV)/megatron-oldest: requirements.txt | $(BIN)/python
	@$(BIN)/python -c 'import sys; sys.version_info >= (3, 12) or sys.exit( \
		"$(VENV) has a Python older than 3.12. Set PYTHON to a newer one, and VENV to a new folder.")'
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		$(firstword $(shell grep -o '^megatron-core==[0-9.]*' requirements.txt))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.txt | $(BIN)/python
	scripts/install.sh $(BIN)/python --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml requirements.txt | $(BIN)/python
	scripts/install.sh $(BIN)/python --quiet --no-compile --editable ".[dev]"
	@# On every core, unlike pip. Like pip, it passes over the files meant for other Pythons.
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@ $(VENV)/.installed

$(VENV)/.installed-integration: $(VENV)/.installed-dev
	scripts/install.sh $(BIN)/python --quiet --editable ".[integration]"
	touch $@

$(VENV)/.installed-lmms: pyproject.toml requirements.txt | $(BIN)/python
	scripts/install.sh $(BIN)/python --quiet --editable ".[lmms-eval]" pytest
	$(BIN)/python -m pip install --quiet --no-deps lmms-eval==0.7.3
	touch $@

$(VENV)/.installed-cuda: pyproject.toml requirements.txt tests/cuda/requirements.txt | $(BIN)/python
	grep -v '^torch==' requirements.txt > $(VENV)/constraints.txt
	$(BIN)/python -m pip install --quiet --no-compile --constraint $(VENV)/constraints.txt \
		--requirement tests/cuda/requirements.txt --editable .
	touch $@
