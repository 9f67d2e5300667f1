# Every target sets up what it needs in .venv. Pass flags as ARGS, as in: make bench ARGS="--models sdxl"
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: test test-quick lint bench report

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 6 $(ARGS)

test-quick: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 6 -m "not slow and not exhaustive and not gpu" $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(INSTALLED)
	$(BIN)/python -m compilefast.bench $(ARGS)

report: $(INSTALLED)
	$(BIN)/python -m compilefast.bench publish
	$(BIN)/python notebooks/execute.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
