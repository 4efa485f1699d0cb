# Each target makes the environment it needs in .venv, with CuPy if nvidia-smi finds a GPU.
PYTHON ?= python3
BIN := .venv/bin
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
# CUDA 13 cannot compile for cards below compute capability 7.5, though their driver may report it.
OLD_CARD := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '$$1 < 7.5')
GPU := $(if $(CUDA),$(if $(or $(OLD_CARD),$(filter 12,$(CUDA))),cuda12,cuda13))
# Without a GPU the tests bring their own NVRTC. With one they use CuPy's.
TOOLKIT := $(or $(GPU),nvrtc)
comma := ,

TIME ?= 60
BACKEND ?= $(if $(GPU),cuda,numpy)
SEED ?= 0

.PHONY: demo test test-lowest fuzz lint bench

demo: .venv/with-cli
	$(BIN)/gpukde demo

# Two processes fill two cores, and BLAS's threads would only wait for them.
test: .venv/with-dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

# The oldest versions that pyproject.toml allows, in an environment of their own.
test-lowest:
	$(PYTHON) -m venv build/lowest
	grep -oE '[a-z0-9-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml | sed 's/\[.*\]//; s/>=/==/' > build/lowest.txt
	build/lowest/bin/python -m pip install --quiet --constraint build/lowest.txt --editable ".[dev,$(TOOLKIT)]"
	build/lowest/bin/python -m pytest -n 2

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
