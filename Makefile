PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TESTS := test

.PHONY: demo test test-compiled test-interpreted test-latest lint bench

demo: $(VENV)/demo
	$(BIN)/python examples/world_model.py

# Triton either compiles or interprets for the life of a process, so the tests need two. They share
# the cores, where torch's threads would spin while they wait for each other.
test: export OMP_WAIT_POLICY = PASSIVE
test: $(VENV)/$(TESTS)
	$(MAKE) --jobs=2 --keep-going --no-print-directory test-compiled test-interpreted

test-compiled: $(VENV)/$(TESTS)
	$(BIN)/python -m pytest -q

test-interpreted: $(VENV)/$(TESTS)
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -q -p no:cacheprovider

# Without h5py and TorchRL, which hold Python and tensordict back.
test-latest:
	$(MAKE) --no-print-directory PYTHON=python3.15 VENV=.venv-latest TESTS=test-core test-compiled

lint: $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench
	$(BIN)/python -m benchmarks.report

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these files says that the extra of its name is installed.
$(addprefix $(VENV)/,demo test test-core lint bench): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@
