# Each target makes the environment it needs in .venv, with CuPy if nvidia-smi finds a GPU.
PYTHON ?= python3
BIN := .venv/bin
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
GPU := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
# Without a GPU the tests bring their own NVRTC. With one they use CuPy's.
TOOLKIT := $(or $(GPU),nvrtc)
comma := ,

TIME ?= 60
BACKEND ?= $(if $(GPU),cuda,numpy)
SEED ?= 0

.PHONY: demo test fuzz lint bench

demo: .venv/with-cli
	$(BIN)/gpukde demo

test: .venv/with-dev
	$(BIN)/python -m pytest -n 2

fuzz: .venv/with-dev
	$(BIN)/python -m tests.fuzz --backend $(BACKEND) --seconds $(TIME) --first $(SEED)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/python -m bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-cli: EXTRAS = cli$(if $(GPU),$(comma)$(GPU))
.venv/with-dev: EXTRAS = dev,$(TOOLKIT)
.venv/with-bench: EXTRAS = bench$(if $(GPU),$(comma)bench-gpu$(comma)$(GPU))
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
