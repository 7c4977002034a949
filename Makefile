# `make train ARGS="trainer.devices=2"` passes ARGS on; so do the test targets, `bench` and `gpu-check`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2

.PHONY: train test test-quick test-all lint bench gpu-check install

train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)

test: lint
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not exhaustive and not slow and not network" $(ARGS)

test-all: lint
	$(PYTEST) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/speed.py $(if $(DATA),--data "$(DATA)") $(if $(VIDEOS),--videos "$(VIDEOS)") $(ARGS)

gpu-check: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

install: $(VENV)/.installed-dev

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
