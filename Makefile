PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-compiled test-interpreted lint bench

demo: .venv/demo
	$(BIN)/python examples/world_model.py

# Triton either compiles or interprets for the life of a process, so the tests need two.
test: .venv/test
	$(MAKE) --jobs=2 --keep-going --no-print-directory test-compiled test-interpreted

test-compiled: .venv/test
	$(BIN)/python -m pytest -q

test-interpreted: .venv/test
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -q -p no:cacheprovider

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench
	$(BIN)/python -m benchmarks.report

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these files says that the extra of its name is installed.
.venv/demo .venv/test .venv/lint .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@
