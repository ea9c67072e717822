PYTHON ?= python3
BIN := .venv/bin
SIDE_BY_SIDE := -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-end-to-end test-slow test-installed lint

demo: .venv/.installed
	$(BIN)/fedsim run hospitals

test: .venv/.installed-dev
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m 'not slow and not end_to_end'

test-end-to-end: .venv/.installed-dev
	$(BIN)/pytest -q $(SIDE_BY_SIDE) -m 'not slow and end_to_end'

test-slow: .venv/.installed-dev
	$(BIN)/pytest -q -m slow

test-installed: .venv/.installed-dev
	$(BIN)/pytest -q -m slow tests/test_packaging.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedsim needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@ .venv/.installed
