PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow check-gpu format

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/dist-la demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -rs -n 2 -m "not slow"

# SLURM, the browser, installation, the demo, the soak and the full-size networks.
test-slow: install
	$(BIN)/pytest -q -rs -m slow

# The CUDA tests and the benchmarks, on a node's GPUs. Writes gpu-check.md.
check-gpu: install
	$(BIN)/python -m tools.check_gpu

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
